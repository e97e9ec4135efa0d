// The steps that a run gains as it goes: the operations of its handlers, and its undo. There may be thousands, so they
// are laid out in rows below the graph, and only some are drawn at first.

import { h } from "./dom.js";
import { stepNode } from "./graph.js";

export const FIRST_SHOWN = 10;
const MORE = 100;
const ENDED = ["complete", "partial", "skipped", "cancelled"];

export const isPlanned = (step) => step.parent == null && step.kind !== "undo";

/** The ids of the step `id` and of all the operations below it. */
export function family(steps, id) {
  const ids = new Set([id]);
  // An operation comes after the step that asked for it.
  for (const step of steps) if (ids.has(step.parent)) ids.add(step.id);
  return ids;
}

/** Picks at most `limit` steps, in their order: the chosen one, those that are open or have failed, and then the latest. */
export function pick(steps, chosen, limit) {
  const rank = (step) => (step.id === chosen ? 0 : ENDED.includes(step.status) ? 2 : 1);
  const picked = new Set(steps.toReversed().sort((a, b) => rank(a) - rank(b)).slice(0, limit));
  const counts = [...Map.groupBy(steps, ({ status }) => status)].map(([status, all]) => `${all.length.toLocaleString()} ${status}`);
  return { shown: steps.filter((step) => picked.has(step)), left: steps.length - picked.size, summary: counts.join(", ") };
}

export function stepRows(title, { shown, left, summary }, { progress, chosen }, choose, showMore) {
  return shown.length > 0 && h("section.rows", { "aria-label": title },
    h("h3", `${title}: ${summary}`),
    h("div.cells", shown.map((step) => stepNode(step, null, progress[step.id], step.id === chosen, choose))),
    left > 0 && h("div.actions", h("button", { "data-key": title, onclick: () => showMore(MORE) }, `Show more (${left.toLocaleString()} left)`)));
}
