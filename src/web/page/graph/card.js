// What a node looks like, and what a screen reader says of it.

import { h, paint } from "../dom.js";
import { confidence, count, duration } from "../format.js";
import { icon } from "./icons.js";
import { HEADER_HEIGHT } from "./scene.js";
import { tally, urgency } from "./tree.js";

const KINDS = { sleep: "sleep", wait_for: "signal", ask: "question", approve: "approval", first: "first to end" };
const NAMED_NEIGHBOURS = 6;

const joined = (parts, separator = " · ") => parts.filter(Boolean).join(separator);
const stepsOf = (branches) => branches.map((branch) => branch.step);

export const boxStyle = ({ x, y, width, height }) => {
  return { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` };
};

/** The part of a node that takes the focus, which for an open group is its header. */
export const cardBox = ({ x, y, width, height, isOpen }) => ({ x, y, width, height: isOpen ? HEADER_HEIGHT : height });

/** A node that stands for several steps has the most urgent of their statuses. */
export function statusOf(node) {
  if (node.step) return node.step.status;
  const statuses = stepsOf(node.bundle ?? node.branch.children).map((step) => step.status);
  return statuses.reduce((worst, status) => (urgency(status) > urgency(worst) ? status : worst));
}

function nameOf(node) {
  if (node.bundle) return `${node.bundle.length.toLocaleString()} more`;
  return node.step?.id ?? "Undo";
}

function lookOf({ step, branch, bundle }) {
  if (bundle) return "bundle";
  if (!step) return "undo";
  if (step.kind !== "agent") return step.kind;
  if (step.items != null) return "items";
  if (step.nested_run_id) return "nested";
  if (step.is_model_turn) return "model";
  return branch.children.length > 0 ? "code" : "agent";
}

function describeStep({ step, branch }, progress) {
  const live = step.status === "running" ? progress : null;
  const hasItems = step.items != null;
  const failed = step.items_failed ?? 0;
  const operations = step.kind === "first" ? 0 : branch.children.length;
  const about = joined([
    hasItems && `${step.items_done.toLocaleString()} of ${count(step.items, "item")}`,
    step.agent && step.confidence != null && `confidence ${confidence(step.confidence)}`,
    operations > 0 && count(operations, "operation"),
    step.is_model_turn ? "model turn" : step.agent !== step.id && (step.agent || (KINDS[step.kind] ?? step.kind)),
  ]);
  const note = step.stalled ?? (hasItems ? null : (live?.note ?? step.question));
  let bar = live?.fraction == null ? null : { done: Math.min(1, live.fraction), failed: 0 };
  if (step.items > 0) bar = { done: Math.max(0, step.items_done - failed) / step.items, failed: failed / step.items };
  return {
    detail: note || about || "agent",
    isStalled: Boolean(step.stalled),
    failures: failed > 0 && `${failed.toLocaleString()} failed`,
    took: step.duration_ms != null && duration(step.duration_ms),
    bar,
  };
}

/** The edges in words. */
function connections(node) {
  const list = (nodes) => {
    const rest = nodes.length - NAMED_NEIGHBOURS;
    return nodes.slice(0, NAMED_NEIGHBOURS).map(nameOf).join(", ") + (rest > 0 ? ` and ${rest} others` : "");
  };
  return joined([
    node.parent && `Part of ${nameOf(node.parent)}.`,
    node.before.length > 0 && `After ${list(node.before)}.`,
    node.after.length > 0 && `Before ${list(node.after)}.`,
    node.bundle && "Press to show more of them.",
  ], " ");
}

function face({ look, name, status, detail, isStalled, failures, took, bar }) {
  const share = (tone, fraction) => h("span", { "data-status": tone, style: { width: `${fraction * 100}%` } });
  return [
    h("span.graph-name", icon(look), h("strong", name)),
    h(isStalled ? "small.graph-detail.stalled" : "small.graph-detail", detail),
    look !== "bundle" && h("span.graph-state",
      h("span.graph-status", icon(status), status),
      failures ? h("small.graph-failures", failures) : h("small", took)),
    bar && h("span.graph-bar",
      share(status === "running" ? status : "complete", bar.done),
      bar.failed > 0 && share("failed", bar.failed)),
  ];
}

/** An element for a node, to be filled by `updateCard`. It lasts as long as the node, and so keeps the focus. */
export const newCard = () => h("div.graph-node",
  h("button.graph-step", { type: "button" }),
  h("button.graph-toggle", { type: "button" }, icon("chevron")));

export function updateCard(element, node, { progress, isChosen }) {
  const [button, toggle] = element.children;
  const facts = node.step
    ? describeStep(node, progress)
    : { detail: tally(stepsOf(node.bundle ?? node.branch.children)) };
  const shown = { look: lookOf(node), name: nameOf(node), status: statusOf(node), ...facts };
  Object.assign(element.style, boxStyle(cardBox(node)));
  Object.assign(element.dataset, { look: shown.look, status: shown.status });
  element.classList.toggle("open", Boolean(node.isOpen));
  paint(button, shown, face);
  button.title = joined([shown.name, shown.detail], "\n");
  button.ariaLabel = joined([shown.name, !node.bundle && shown.status, shown.detail, shown.failures, shown.took], ", ");
  button.ariaPressed = node.step ? String(isChosen) : null;
  button.setAttribute("aria-description", connections(node));
  toggle.hidden = !node.canOpen;
  toggle.ariaExpanded = String(Boolean(node.isOpen));
  toggle.ariaLabel = `Steps inside ${shown.name}`;
  toggle.title = node.isOpen ? "Hide its steps" : "Show its steps";
}
