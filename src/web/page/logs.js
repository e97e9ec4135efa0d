// What a task has printed, and the tracebacks of its failures.

import { get, path, query } from "./api.js";
import { attempt, folded, h } from "./dom.js";
import { count, place, time } from "./format.js";

const ENDINGS = {
  failed: "failed",
  worker_died: "its worker died",
  stopped: "was stopped",
  suspended: "was suspended",
};
/** A step of many items has as many logs, and each page of the server's may have thousands. */
const SHOWN = 20;

const block = (label, text) => h("pre.log", { tabindex: 0, role: "group", "aria-label": label }, text);

/** The last line of a traceback from Python says what has happened, so it is scrolled into view. */
function traceback(text) {
  const node = block("Traceback", text);
  node.classList.add("traceback");
  if (!text.includes("Traceback (most recent call last)")) return node;
  const observer = new ResizeObserver(() => {
    if (node.clientHeight === 0) return;
    node.scrollTop = node.scrollHeight;
    observer.disconnect();
  });
  observer.observe(node);
  return node;
}

function printed(log) {
  const lines = count(log.printed.split("\n").length, "line");
  const details = folded(log.truncated ? `The last ${lines} printed` : `${lines} printed`, () =>
    block("Printed lines", log.printed));
  details.open = log.ended !== "complete" && log.ended !== "suspended";
  return details;
}

function startLog(log, taskId) {
  const ending = ENDINGS[log.ended];
  return h("div.start-log",
    h("div.speaker",
      h("strong", `Attempt ${log.attempt}${ending ? `: ${ending}` : ""}`),
      log.task_id !== taskId && h("code", place(log)),
      h("span", log.replica),
      time(log.timestamp)),
    log.traceback && traceback(log.traceback),
    log.printed && printed(log));
}

/** The logs of one task or, without `taskId`, of a step or the whole run. The node is hidden if there are none. */
export function taskLogs({ runId, step, taskId, signal }) {
  const route = taskId ? path`runs/${runId}/tasks/${taskId}/logs` : path`runs/${runId}/logs`;
  const list = h("div.stack");
  const errors = h("div");
  const more = h("button.small", { type: "button", hidden: true, onclick: showMore }, "Show more logs");
  const node = h("section.logs", { "aria-label": "Logs", hidden: true }, h("h2", "Logs"), list, more, errors);
  let unshown = [];
  /** Undefined before the first page, and null after the last. */
  let next;

  async function showMore() {
    await attempt(node, errors, async () => {
      if (unshown.length === 0) {
        ({ logs: unshown, next } = await get(route + query({ step: !taskId && step, after: next }), signal));
      }
      list.append(...unshown.splice(0, SHOWN).map((log) => startLog(log, taskId)));
      more.hidden = unshown.length === 0 && next === null;
    });
    node.hidden = signal.aborted || !(list.hasChildNodes() || errors.hasChildNodes());
  }

  showMore();
  return node;
}
