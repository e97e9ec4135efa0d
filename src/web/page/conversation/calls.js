// A tool call or an operation as a card, with its approval and its result.

import { path, query } from "../api.js";
import { badge, h, sentence } from "../dom.js";
import { content, draft, value } from "./content.js";

const KINDS = { mcp: "tool", built_in: "built-in tool", question: "question", target: "call", refused: "refused" };
const APPROVALS = { approved: "Approved", edited: "Approved with other arguments", rejected: "Rejected" };
const UNSETTLED = ["pending", "queued", "running", "waiting", "suspended"];

/** Whether a call's card can still change. */
export const isUnsettled = (call) => UNSETTLED.includes(call.status);

const row = (label, ...body) => h("div.call-row", h("span.call-label", label), h("div.call-value", body));

function approvalRow({ status, by, reason, arguments: edited }) {
  if (status === "waiting") return row("Approval", "It waits for a person.");
  if (status === "closed") return row("Approval", "Nobody answered before the call was given up.");
  const said = `${APPROVALS[status]}${by ? ` by ${by}` : ""}${reason ? `: ${reason}` : ""}`;
  return row("Approval", h("div.words", said), status === "edited" && value(edited));
}

function resultRow({ status, result, task_id: taskId }) {
  if (result) return row(status === "failed" ? "Error" : "Result", content(result));
  if (status === "skipped") return row("Result", h("span.muted", "The call was not made: no tool could be called."));
  if (!taskId || !UNSETTLED.includes(status)) return null;
  const writing = row("Writing", draft());
  writing.dataset.task = taskId;
  writing.hidden = true;
  return writing;
}

function link({ step, nested_run_id: nestedId }, runId) {
  if (nestedId) return h("a", { href: path`#/runs/${nestedId}` }, "Open its run");
  return step && h("a", { href: path`#/runs/${runId}` + query({ step }) }, "Open its step");
}

/** The card has a hidden row with `data-task`, if the task that the call became may stream text. */
export function callCard(call, runId) {
  const hasArguments = call.arguments !== null && JSON.stringify(call.arguments) !== "{}";
  // The model is usually told this very error, so the result has it.
  const hasOwnError = call.arguments_error && call.arguments_error !== call.result?.text;
  return h("div.call", { role: "group", "aria-label": `Call of ${call.name}`, "data-status": call.status },
    h("div.call-head",
      h("code.call-name", call.name),
      KINDS[call.kind] && h("span.muted", KINDS[call.kind]),
      badge(call.status),
      link(call, runId)),
    hasArguments && row("Arguments", value(call.arguments)),
    hasOwnError && row("Arguments", h("div.words", sentence(call.arguments_error))),
    call.approval && approvalRow(call.approval),
    resultRow(call));
}
