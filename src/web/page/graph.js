// A run's steps as a graph, from left to right, or downwards where the page is narrow.
//
// The steps become a tree (graph/tree.js), and the open part of that a scene (graph/scene.js), which is drawn on a
// canvas in a viewport. This file holds what the user has opened, chosen and focused, and keeps it across updates.

import { fill, h, keyed, sentence, svg } from "./dom.js";
import { count } from "./format.js";
import { boxStyle, cardBox, newCard, statusOf, updateCard } from "./graph/card.js";
import { neighbour } from "./graph/keys.js";
import { nestedRuns, runsAround } from "./graph/nested.js";
import { buildScene } from "./graph/scene.js";
import { keyOf, stepTree, tally, urgency } from "./graph/tree.js";
import { createViewport } from "./graph/viewport.js";

const NARROW_WIDTH = 560;
const UNBUNDLED_AT_ONCE = 10;
const HELP = "Arrow keys move between steps, and Enter chooses one. Plus and minus zoom, and Shift with an arrow pans.";

function frame(node) {
  const attributes = { "data-key": node.key, "data-status": statusOf(node), style: boxStyle(node) };
  return h("div.graph-frame", attributes, node.notice && h("p", { role: "status" }, sentence(node.notice)));
}

function edge({ to, line, arrowhead }) {
  const paths = [svg("path", { d: line }), svg("path", { d: arrowhead })];
  return svg("g", { class: "graph-edge", "data-status": statusOf(to) }, paths);
}

/** The node that most deserves a look. Of a group and a step inside it, that is the step. */
function mostUrgent(nodes) {
  const urgent = nodes.filter((node) => urgency(statusOf(node)) > 0);
  // A bundle comes after the steps that are as urgent as it is.
  const weight = (node) => urgency(statusOf(node)) - (node.bundle ? 0.5 : 0);
  const first = urgent.sort((a, b) => weight(b) - weight(a))[0];
  return (first?.inner && mostUrgent(first.inner.nodes)) ?? first;
}

/**
 * Returns the graph's `nodes`, and `update({steps, progress, chosen})`. `progress` has the latest report of each step
 * by its id. `chosen` is null or `{runId, step}`, like the argument of `onChoose`, and may name a nested run.
 */
export function createGraph({ runId, onChoose, signal }) {
  const frames = h("div");
  const edges = svg("svg", { class: "graph-edges", "aria-hidden": "true" });
  const cards = h("div", { onclick: onClick, onfocusin: onFocus });
  const viewport = createViewport(h("div.graph-canvas", frames, edges, cards));
  const summary = h("small.graph-summary");
  const unplanned = h("p.muted.graph-unplanned", { hidden: true }, "No step has been planned yet.");
  const root = h("div.graph-view", { role: "group", "aria-label": "Steps", "aria-description": HELP, onkeydown: onKey },
    unplanned, viewport.element, h("div.graph-foot", summary, viewport.controls));

  const nested = nestedRuns(signal, redraw);
  const open = new Map();
  const unbundled = new Set();
  let tree = stepTree(runId, []);
  let scene = null;
  let progress = {};
  let chosen = null;
  /** The keys of the chosen step and of the groups around it. They stay out of bundles. */
  let chosenPath = new Set();
  /** The nested runs that lead to the chosen step. */
  let chosenRuns = [];
  /** Whether the chosen step is still to be brought into view, which has to wait if its run is not loaded. */
  let isChoiceNew = false;
  /** The key of the node that has the focus, or had it last. */
  let current = null;

  const chosenKey = () => chosen && keyOf(chosen.runId, chosen.step);
  const nodeAt = (target) => scene?.nodes.get(target.closest(".graph-node")?.dataset.key);
  const cardOf = (key) => [...cards.children].find((card) => card.dataset.key === key);

  function openAroundChoice() {
    for (const { runId, byId } of [tree, ...nested.trees()]) {
      const home = runId === chosen.runId ? byId.get(chosen.step) : null;
      const holder = [...byId.values()].find(({ step }) => chosenRuns.includes(step.nested_run_id));
      for (let branch = home ?? holder; branch; branch = branch.parent) {
        chosenPath.add(branch.key);
        if (branch !== home) open.set(branch.key, true);
      }
    }
  }

  async function findChosenRuns() {
    const key = chosenKey();
    const runs = await runsAround(chosen.runId, runId, signal);
    if (key !== chosenKey() || signal.aborted) return;
    chosenRuns = runs;
    redraw();
  }

  function updateCards() {
    const stop = [current, chosenKey()].find((key) => scene.nodes.has(key)) ?? scene.nodes.keys().next().value;
    for (const card of cards.children) {
      const node = scene.nodes.get(card.dataset.key);
      const hasProgress = node.runId === runId && node.step && Object.hasOwn(progress, node.step.id);
      const isChosen = node.key === chosenKey();
      updateCard(card, node, { progress: hasProgress ? progress[node.step.id] : null, isChosen });
      for (const button of card.children) button.tabIndex = node.key === stop ? 0 : -1;
    }
  }

  function draw() {
    const focused = cards.contains(document.activeElement) ? document.activeElement : null;
    const focusedKey = focused && current;
    // The step that has the focus must not vanish into a bundle when later ones arrive.
    const isPinned = ({ key }) => unbundled.has(key) || chosenPath.has(key) || key === focusedKey;
    const isVertical = root.clientWidth > 0 && root.clientWidth < NARROW_WIDTH;
    const previous = scene?.nodes.get(current);
    scene = buildScene(tree, { open, isPinned, nested: nested.use, isVertical });
    const nodes = [...scene.nodes.values()];
    const groups = nodes.filter((node) => node.isOpen);
    nested.keepOnly(new Set(groups.map((node) => node.step?.nested_run_id)));

    fill(frames, groups.map(frame));
    // Edges that lead to work in progress come last, so that they are on top where edges share a lane.
    fill(edges, scene.edges.toSorted((a, b) => urgency(statusOf(a.to)) - urgency(statusOf(b.to))).map(edge));
    keyed(cards, nodes, (node) => node.key, newCard);
    updateCards();
    unplanned.hidden = nodes.length > 0;
    viewport.element.hidden = nodes.length === 0;
    viewport.controls.parentNode.hidden = nodes.length === 0;
    if (nodes.length > 0) viewport.resize(scene);
    if (focused && document.activeElement !== focused) {
      const heir = cardOf(previous?.parent?.key) ?? cards.firstElementChild;
      (focused.isConnected ? focused : heir?.firstElementChild)?.focus({ preventScroll: true });
    }
  }

  /** Draws, and keeps the user's place. Until the user has one, the view follows what the run is doing. */
  function redraw() {
    if (isChoiceNew) openAroundChoice();
    viewport.keeping(() => scene?.nodes.get(current), draw);
    const choice = scene.nodes.get(chosenKey());
    const isFollowing = current === null && !viewport.isMoved();
    const busiest = mostUrgent(choice ? (choice.inner?.nodes ?? []) : scene.top);
    const wanted = isFollowing ? (busiest ?? choice) : isChoiceNew && choice;
    if (wanted) viewport.reveal(cardBox(wanted));
    if (choice) isChoiceNew = false;
  }

  function focus(node) {
    const button = cardOf(node.key).firstElementChild;
    button.focus({ preventScroll: true });
    viewport.reveal(cardBox(node));
    button.scrollIntoView({ block: "nearest" });
  }

  function toggle(node) {
    open.set(node.key, !node.isOpen);
    // A choice that has not been found must not open the group again.
    isChoiceNew = false;
    // A group that is opened again starts with its bundles whole.
    for (const child of node.branch.children) unbundled.delete(child.key);
    redraw();
    viewport.reveal(scene.nodes.get(node.key));
  }

  function unbundle({ bundle }) {
    const first = bundle.toSorted((a, b) => urgency(b.step.status) - urgency(a.step.status));
    for (const branch of first.slice(0, UNBUNDLED_AT_ONCE)) unbundled.add(branch.key);
    redraw();
    focus(scene.nodes.get(first[0].key));
  }

  function onClick({ target }) {
    const node = nodeAt(target);
    if (!node) return;
    current = node.key;
    if (node.bundle) unbundle(node);
    else if (!node.step || target.closest(".graph-toggle")) toggle(node);
    else onChoose(node.key === chosenKey() ? null : { runId: node.runId, step: node.step.id });
  }

  function onFocus({ target }) {
    const node = nodeAt(target);
    current = node.key;
    updateCards();
    // Under a pointer that is pressed, the step must stay where it is.
    if (target.matches(":focus-visible")) viewport.reveal(cardBox(node));
  }

  function onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (viewport.handleKey(event)) return event.preventDefault();
    const node = nodeAt(event.target);
    const next = node && neighbour(scene, node, event.key);
    if (!next) return;
    event.preventDefault();
    focus(next);
  }

  // Drawing changes the height, which an observer must not do to what it observes. So it observes a ruler.
  const ruler = root.appendChild(h("span.graph-ruler"));
  const observer = new ResizeObserver(() => scene && requestAnimationFrame(redraw));
  observer.observe(ruler);
  signal.addEventListener("abort", () => observer.disconnect());

  function update(next) {
    const keyBefore = chosenKey();
    const hasNewSteps = next.steps !== tree.steps;
    progress = next.progress ?? {};
    chosen = next.chosen ?? null;
    const hasNewChoice = chosenKey() !== keyBefore;
    if (hasNewChoice) {
      isChoiceNew = chosen !== null;
      chosenPath = new Set();
      chosenRuns = [];
      if (chosen && chosen.runId !== runId && !scene?.nodes.has(chosenKey())) findChosenRuns();
    }
    if (hasNewSteps) {
      tree = stepTree(runId, next.steps);
      summary.textContent = `${count(next.steps.length, "step")}: ${tally(next.steps)}`;
      nested.refresh();
    }
    // Streamed text brings many updates a second, which need no new layout.
    if (hasNewSteps || hasNewChoice) redraw();
    else updateCards();
  }

  return { nodes: [root], update };
}
