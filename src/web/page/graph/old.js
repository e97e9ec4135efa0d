// A run's steps as a graph, from left to right.

import { badge, h, svg } from "../dom.js";
import { confidence, meter } from "../format.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [196, 76, 56, 20];
const px = (number) => `${number}px`;

/** Puts each step one column to the right of all the steps that it needs, and centres the columns. */
function layout(steps) {
  const [byId, depths, columns] = [new Map(steps.map((step) => [step.id, step])), new Map(), []];
  const depth = (id) => {
    if (!depths.has(id)) depths.set(id, Math.max(-1, ...byId.get(id).needs.map(depth)) + 1);
    return depths.get(id);
  };
  for (const step of steps) (columns[depth(step.id)] ??= []).push(step.id);
  const rows = Math.max(...columns.map((column) => column.length));
  const positions = columns.flatMap((column, x) =>
    column.map((id, y) => [id, { x: x * (WIDTH + GAP_X), y: GAP_Y + (y + (rows - column.length) / 2) * (HEIGHT + GAP_Y) }]));
  return { positions: new Map(positions), width: columns.length * (WIDTH + GAP_X) - GAP_X, height: rows * (HEIGHT + GAP_Y) + GAP_Y };
}

/** An edge that passes a column goes over the top, where no step hides it. */
function edge(from, to, status) {
  const [x1, y1, x2, y2, bend] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2, GAP_X / 2];
  const curve = (xa, ya, xb, yb) => `C${xa + bend} ${ya} ${xb - bend} ${yb} ${xb} ${yb}`;
  const top = GAP_Y / 2;
  const way = x2 - x1 > GAP_X
    ? `${curve(x1, y1, x1 + GAP_X, top)}H${x2 - GAP_X}${curve(x2 - GAP_X, top, x2 - 4, y2)}`
    : curve(x1, y1, x2 - 4, y2);
  return svg("path", { class: "edge", "data-status": status, d: `M${x1} ${y1}${way}H${x2 - 1}m-5 -4l5 4l-5 4` });
}

const KINDS = { sleep: "sleep", wait_for: "signal", ask: "question", approve: "approval", first: "first to end" };

/** Without a `position`, the step is placed by its container. */
export function stepNode(step, position, progress, isChosen, choose) {
  const live = step.status === "running" ? progress : null;
  const fraction = step.items ? step.items_done / step.items : live?.fraction;
  const detail = [
    step.parent != null && `from ${step.parent}`,
    step.confidence !== null && step.agent && `confidence ${confidence(step.confidence)}`,
    step.stalled ?? live?.note,
  ].filter(Boolean).join(" · ");
  const attributes = {
    "data-key": step.id,
    "data-status": step.status,
    "aria-pressed": String(isChosen),
    "aria-description": step.needs.length ? `needs ${step.needs.join(", ")}` : null,
    title: [step.id, detail].filter(Boolean).join(": "),
    style: position ? { left: px(position.x), top: px(position.y), width: px(WIDTH), height: px(HEIGHT) } : {},
    onclick: () => choose(isChosen ? null : step.id),
  };
  return h("button.step", attributes,
    h("span.name", h("strong", step.id), badge(step.status)),
    h("small", step.agent || (KINDS[step.kind] ?? step.kind), step.items !== null && ` · ${step.items_done} of ${step.items} items`),
    h("small", detail),
    step.status === "running" && fraction != null && meter(fraction));
}

/** `progress` has the latest progress report of each step, and `chosen` is the step that the timeline is narrowed to. */
export function graph({ steps, progress, chosen }, choose) {
  if (steps.length === 0) return h("p.muted.unplanned", "No step has been planned yet.");
  const { positions, width, height } = layout(steps);
  const edges = steps.flatMap((step) => step.needs.map((need) => edge(positions.get(need), positions.get(step.id), step.status)));
  return h("div.canvas", { style: { width: px(width), height: px(height) } },
    svg("svg", { width, height, "aria-hidden": "true" }, edges),
    steps.map((step) => stepNode(step, positions.get(step.id), progress[step.id], step.id === chosen, choose)));
}
