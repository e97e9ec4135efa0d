// Decides what is drawn and where: the nodes, with open groups around theirs, and the edges.
//
// A node is a step, a bundle of steps, or the group of a run's undos. `links` join the nodes of one group.

import { fold } from "./fold.js";
import { layered } from "./layout.js";

export const HEADER_HEIGHT = 38;
const CARD = { width: 184, height: 70 };
const NARROW_CARD = { width: 156, height: 70 };
const BUNDLE_HEIGHT = 48;
const GROUP_PADDING = 12;
const MIN_GROUP_WIDTH = 260;
const NOTICE_HEIGHT = 60;
/** A handler's group starts closed beyond either of these, which bounds the graph of a recursive handler. */
const OPEN_DEPTH = 3;
const OPEN_NODES = 40;

/** The nodes and links for the children of `branch`, which belongs to `tree`. */
function content(tree, branch, parent, view) {
  // The steps of a workflow or team are always drawn.
  const parts = branch === tree.root ? branch.children.map((it) => [it]) : fold(branch.children, view.isPinned);
  view.drawn += parts.length;
  const nodeOf = new Map();
  const nodes = parts.map((part) => {
    const node = { runId: tree.runId, parent, depth: parent ? parent.depth + 1 : 0, before: [], after: [] };
    if (part.length > 1) Object.assign(node, { key: `bundle ${part[0].key}`, bundle: part });
    else Object.assign(node, { key: part[0].key, step: part[0].step, branch: part[0] });
    for (const member of part) nodeOf.set(member, node);
    return node;
  });
  const links = [];
  for (const [index, to] of nodes.entries()) {
    const sources = new Set();
    for (const member of parts[index]) for (const earlier of member.after) sources.add(nodeOf.get(earlier));
    sources.delete(to);
    for (const from of sources) {
      links.push({ from, to });
      from.after.push(to);
      to.before.push(from);
    }
    to.siblings = nodes;
    if (to.branch) expand(tree, to, view);
  }
  return { nodes, links };
}

/** Gives a node that is open its `inner` content, or a `notice` while a nested run has none. */
function expand(tree, node, view) {
  const nestedId = node.step?.nested_run_id;
  node.canOpen = Boolean(nestedId) || node.branch.children.length > 0;
  if (!node.canOpen) return;
  // The choice is kept, so that a group does not close by itself as the run grows.
  if (!view.open.has(node.key)) {
    view.open.set(node.key, !nestedId && node.depth < OPEN_DEPTH && view.drawn < OPEN_NODES);
  }
  node.isOpen = view.open.get(node.key);
  if (!node.isOpen) return;
  const nested = nestedId && view.nested(nestedId);
  if (!nested) node.inner = content(tree, node.branch, node, view);
  else if (nested.tree?.steps.length > 0) node.inner = content(nested.tree, nested.tree.root, node, view);
  if (nested && (nested.error || !node.inner)) {
    node.notice = nested.error ?? (nested.tree ? "No step has been planned yet." : "Loading…");
  }
}

/** Sizes the nodes from the inside out, and lays out each group. */
function measure(group, isVertical) {
  for (const node of group.nodes) {
    Object.assign(node, isVertical ? NARROW_CARD : CARD);
    if (node.bundle) node.height = BUNDLE_HEIGHT;
    if (node.isOpen) {
      if (node.inner) measure(node.inner, isVertical);
      node.width = Math.max(MIN_GROUP_WIDTH, (node.inner?.width ?? 0) + 2 * GROUP_PADDING);
      node.height = HEADER_HEIGHT;
      if (node.inner) node.height += node.inner.height + 2 * GROUP_PADDING;
      if (node.notice) node.height += NOTICE_HEIGHT;
    }
    node.main = isVertical ? node.height : node.width;
    node.cross = isVertical ? node.width : node.height;
  }
  group.layout = layered(group.nodes, group.links);
  group.width = isVertical ? group.layout.cross : group.layout.main;
  group.height = isVertical ? group.layout.main : group.layout.cross;
}

/** The SVG paths of the `line` along `route`, and of its `arrowhead`. */
function pathsOf(route, point) {
  const at = (main, cross) => Object.values(point(main, cross)).join(" ");
  const last = route.at(-1);
  let line = `M${at(route[0].start, route[0].cross)}L${at(route[0].end, route[0].cross)}`;
  for (const [index, to] of route.slice(1).entries()) {
    const from = route[index];
    // The curve ends early, so that the arrowhead sits on a straight line.
    const end = to === last ? to.start - 7 : to.start;
    const middle = (from.end + end) / 2;
    line += `C${at(middle, from.cross)} ${at(middle, to.cross)} ${at(end, to.cross)}L${at(to.end, to.cross)}`;
  }
  const barb = (side) => at(last.end - 5, last.cross + 4 * side);
  return { line, arrowhead: `M${barb(-1)}L${at(last.end, last.cross)}L${barb(1)}` };
}

function place(group, left, top, scene) {
  const point = (main, cross) => {
    return scene.isVertical ? { x: left + cross, y: top + main } : { x: left + main, y: top + cross };
  };
  for (const node of group.nodes) {
    const { main, cross, rank } = group.layout.places.get(node);
    Object.assign(node, point(main, cross), { rank });
    scene.nodes.set(node.key, node);
    if (!node.inner) continue;
    place(node.inner, node.x + (node.width - node.inner.width) / 2, node.y + HEADER_HEIGHT + GROUP_PADDING, scene);
  }
  for (const [link, route] of group.layout.routes) scene.edges.push({ ...link, ...pathsOf(route, point) });
}

/**
 * `open` says by key which groups are open, and gains the groups that are new. `isPinned(branch)` keeps a step out of
 * bundles. `nested(runId)` gives the `tree` or the `error` of a nested run, as far as it is known.
 */
export function buildScene(tree, { open, isPinned, nested, isVertical }) {
  const top = content(tree, tree.root, null, { open, isPinned, nested, drawn: 0 });
  measure(top, isVertical);
  const scene = { top: top.nodes, nodes: new Map(), edges: [], width: top.width, height: top.height, isVertical };
  place(top, 0, 0, scene);
  return scene;
}
