// Cancels or retries all the runs that match a filter, after showing how many they are.

import { failure, post } from "./api.js";
import { confirmDialog, facts, field, h, sentence } from "./dom.js";
import { chips, count, runLink, time } from "./format.js";

const ERRORS_SHOWN = 10;

function asJson({ labels, ...parts }) {
  const split = (label) => /^([^=]*)=?(.*)$/s.exec(label).slice(1);
  const given = Object.entries(parts).filter(([, value]) => value);
  const byKey = Object.fromEntries(labels.map(split));
  // An object would keep only the last, and so match runs that the list does not show.
  if (Object.keys(byKey).length < labels.length) throw failure("A label is given two values.", "Remove one of them.");
  return { ...Object.fromEntries(given), labels: byKey };
}

/** Returns the count, the filter in words, and a function that acts on no run that was submitted after the count. */
async function countRuns(route, filter) {
  const { matched, since, until } = (await post(route, { filter: asJson(filter) })).report;
  const description = facts([
    ["Status", filter.status],
    ["Target", filter.target],
    ["Session", filter.session_id],
    ["Labels", filter.labels.length > 0 && chips(filter.labels)],
    ["Submitted from", since && time(since)],
    ["Submitted before", time(until)],
  ]);
  const apply = async (more = {}) => {
    const body = { filter: { ...asJson(filter), since, until }, confirm: true, ...more };
    return (await post(route, body)).report.runs;
  };
  return { matched, description, apply };
}

function outcome(summary, runs = []) {
  const failed = runs.filter((run) => run.error);
  const line = (run) => h("p.words", runLink(run.run_id), ": ", sentence(run.error));
  return h(failed.length > 0 ? "div.caveat" : "div.notice",
    h("p", summary, failed.length > 0 && ` That was not possible for ${count(failed.length, "other run")}.`),
    failed.slice(0, ERRORS_SHOWN).map(line),
    failed.length > ERRORS_SHOWN && h("p", `And ${(failed.length - ERRORS_SHOWN).toLocaleString()} more.`));
}

/** Resolves to a node that says what was done, or to nothing if the user went back or has left the view. */
export async function cancelMatching(filter, signal) {
  const { matched, description, apply } = await countRuns("bulk/cancel", filter);
  if (signal.aborted) return null;
  if (matched === 0) return outcome("No unfinished run matches, so there is nothing to cancel.");
  const reason = h("input", { placeholder: "Optional" });
  let runs = [];
  const isDone = await confirmDialog({
    title: `Cancel ${count(matched, "run")}?`,
    content: [h("p", "These are the unfinished runs that match, on all pages."), description, field("Reason", reason)],
    action: `Cancel ${count(matched, "run")}`,
    isDangerous: true,
    work: async () => (runs = await apply({ reason: reason.value.trim() || null })),
  });
  return isDone && outcome(`Asked for ${count(runs.filter((run) => !run.error).length, "run")} to be cancelled.`, runs);
}

/** Like `cancelMatching`. */
export async function retryMatching(filter, signal) {
  const { matched, description, apply } = await countRuns("bulk/retry", filter);
  if (signal.aborted) return null;
  const kinds = filter.status === "complete" ? "complete" : "failed, cancelled or partial";
  if (matched === 0) return outcome(`No ${kinds} run matches, apart from any that a retry by filter has made.`);
  const explanation = `These are the ${kinds} runs that match, on all pages. Each gets one retry, which reuses its `
    + "finished steps. Retries that were made this way are not retried in turn.";
  let runs = [];
  const isDone = await confirmDialog({
    title: `Retry ${count(matched, "run")}?`,
    content: [h("p", explanation), description],
    action: `Retry ${count(matched, "run")}`,
    work: async () => (runs = await apply()),
  });
  const started = runs.filter((run) => run.retry_id && !run.joined).length;
  const joined = runs.filter((run) => run.joined).length;
  const earlier = joined > 0 ? ` ${count(joined, "run")} had a retry already.` : "";
  return isDone && outcome(`Retried ${count(started, "run")}.${earlier}`, runs);
}
