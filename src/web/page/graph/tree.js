// Turns the steps of a run's outline into a tree, in which each step holds the operations that it has asked for.

export const keyOf = (runId, step) => JSON.stringify([runId, step]);

const branch = (key, step) => ({ key, step, parent: null, depth: 0, children: [], after: new Set() });

function adopt(parent, child) {
  child.parent = parent;
  child.depth = parent.depth + 1;
  parent.children.push(child);
}

/** Links only siblings: an edge into or out of a group becomes an edge of that group. */
function link(from, to) {
  while (from.depth > to.depth) from = from.parent;
  while (to.depth > from.depth) to = to.parent;
  while (from.parent !== to.parent) {
    from = from.parent;
    to = to.parent;
  }
  if (from !== to) to.after.add(from);
}

/** Returns the `root` and each step's branch `byId`. The undos share one branch, which has no step. */
export function stepTree(runId, steps) {
  const root = branch(keyOf(runId, null), null);
  const undos = branch(`undos ${root.key}`, null);
  const byId = new Map();
  // An operation is listed after the step that asked for it.
  for (const step of steps) {
    const added = branch(keyOf(runId, step.id), step);
    if (step.kind === "undo" && !undos.parent) adopt(root, undos);
    adopt(step.kind === "undo" ? undos : (byId.get(step.parent) ?? root), added);
    byId.set(step.id, added);
  }
  for (const to of byId.values()) {
    for (const id of to.step.follows) if (byId.has(id)) link(byId.get(id), to);
  }
  return { runId, steps, root, byId };
}

const URGENT_FIRST = ["failed", "waiting", "running", "suspended", "queued", "partial"];

/** How much a status deserves a look. It is 0 for a step that has not begun, or has ended with nothing to see. */
export function urgency(status) {
  return URGENT_FIRST.includes(status) ? URGENT_FIRST.length - URGENT_FIRST.indexOf(status) : 0;
}

/** Counts steps by their status, as in "1 failed, 2,000 complete". */
export function tally(steps) {
  const groups = [...Map.groupBy(steps, (step) => step.status)].sort(([a], [b]) => urgency(b) - urgency(a));
  return groups.map(([status, all]) => `${all.length.toLocaleString()} ${status}`).join(", ");
}
