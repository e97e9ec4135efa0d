// Chooses which of a handler's operations are drawn. There may be thousands, so the rest become bundles: "37 more".

import { ranks } from "./layout.js";
import { urgency } from "./tree.js";

/** A group with no more steps than this is drawn whole. */
const FEW = 8;
const MOST_URGENT = 4;
const SIDE_BY_SIDE = 3;

/** The pinned branches, the most urgent ones, the first and the last two. */
function pick(branches, rankOf, isPinned) {
  const kept = new Set();
  const widths = new Map();
  const keep = (branch) => {
    const width = widths.get(rankOf.get(branch)) ?? 0;
    if (kept.has(branch) || width === SIDE_BY_SIDE) return;
    widths.set(rankOf.get(branch), width + 1);
    kept.add(branch);
  };
  const byStatus = Map.groupBy(branches, (branch) => urgency(branch.step.status));
  byStatus.delete(0);
  // Two of each status, so that many failures do not hide what the handler is waiting for now.
  const urgent = [...byStatus].sort(([a], [b]) => b - a).flatMap(([, all]) => all.slice(0, 2));
  [...urgent.slice(0, MOST_URGENT), branches[0], ...branches.slice(-2)].forEach(keep);
  for (const branch of branches) if (isPinned(branch)) kept.add(branch);
  return kept;
}

/**
 * Splits sibling branches into parts, each a list: one branch that is drawn, or several that are bundled. A bundle is
 * the rest of one layer, or whole layers in a row, so bundling never makes a cycle.
 */
export function fold(branches, isPinned) {
  if (branches.length <= FEW) return branches.map((branch) => [branch]);
  const rankOf = ranks(branches, (branch) => branch.after);
  const kept = pick(branches, rankOf, isPinned);
  const layers = [...Map.groupBy(branches, (branch) => rankOf.get(branch))].sort(([a], [b]) => a - b);
  const parts = [];
  let hiddenLayers = null;
  for (const [, layer] of layers) {
    const shown = layer.filter((branch) => kept.has(branch));
    const hidden = layer.filter((branch) => !kept.has(branch));
    if (shown.length > 0) {
      hiddenLayers = null;
      for (const branch of shown) parts.push([branch]);
      if (hidden.length > 0) parts.push(hidden);
    } else if (hiddenLayers) {
      for (const branch of hidden) hiddenLayers.push(branch);
    } else {
      hiddenLayers = hidden;
      parts.push(hiddenLayers);
    }
  }
  return parts;
}
