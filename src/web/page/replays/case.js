// One case of a replay: its input, what was found, and the recorded and the replayed task side by side.

import { path, query } from "../api.js";
import { conversation } from "../conversation.js";
import { badge, h, sentence, table } from "../dom.js";
import { cost, count, duration, place, tokens } from "../format.js";
import { payload } from "../json.js";
import { diff } from "./diff.js";
import { caseBadges } from "./findings.js";
import { score } from "./summary.js";

const SIDES = { before: "Recorded", after: "Replayed" };
const CALL_CHANGES = {
  dropped: { text: "no longer made", tone: "skipped" },
  unrecorded: { text: "new, not made", tone: "partial" },
  live: { text: "new, made", tone: "running" },
};

const part = (title, ...content) => h("section.replay-part", { "aria-label": title }, h("h3", title), content);
const code = (value) => h("code.words", value);
const json = (value) => (value === undefined ? h("span.muted", "absent") : code(JSON.stringify(value)));

function side(item, which) {
  const { run_id: runId, status, error, version, duration_ms: ms, usage } = item[which];
  const step = which === "before" ? query({ step: item.step, item: item.item?.toString() }) : "";
  const link = h("a.id", { href: path`#/runs/${runId}` + step }, runId);
  const figures = [
    ms != null && duration(ms),
    tokens(usage),
    cost(usage) && `cost ${cost(usage)}`,
  ];
  const origin = [version && `version ${version}`, which === "before" && `step ${place(item)}`];
  return h("section.replay-run", { "aria-label": SIDES[which] },
    h("div.actions", h("strong", SIDES[which]), badge(status), link),
    h("small.words", [origin, figures].map((line) => line.filter(Boolean).join(" · ")).join("\n").trim()),
    error && h("div.problem", h("strong", error.code), h("p", sentence(error.message))));
}

function brokenContract({ step, consumer, message, mismatches }) {
  const who = step === null ? ["The output of ", code(consumer)] : ["Step ", code(step), ", for ", code(consumer)];
  const mismatch = ({ path, expected, actual }) => h("p", code(path), `: expected ${expected}, got ${actual}`);
  const why = mismatches.length > 0 ? mismatches.map(mismatch) : h("p", sentence(message));
  return h("div.problem", h("strong", who), why);
}

function flips(all) {
  const row = ({ step, key, condition, before, after }) => {
    return [h("span.words", step), [h("span.muted", `${key} `), code(condition)], before, h("strong", after)];
  };
  return table(["Step", "Condition", SIDES.before, SIDES.after], all.map(row), { stacked: true });
}

function calls(all) {
  const row = ({ change, kind, name, input }) => {
    const { text = change, tone = "skipped" } = CALL_CHANGES[change] ?? {};
    const call = [h("span.muted", `${kind} `), h("span.words", name)];
    return [call, h("span.badge", { "data-status": tone }, text), json(input)];
  };
  return table(["Call", "Change", "Input"], all.map(row), { stacked: true });
}

/** The changes that the outputs do not show: those of the status, the confidence and the states. */
function otherChanges({ changes, more_changes: more }) {
  const others = changes.filter((change) => !change.path.startsWith("$"));
  const row = ({ path, before, after }) => [code(path), json(before), json(after)];
  const columns = ["Field", SIDES.before, SIDES.after];
  const total = count(changes.length + more, "change");
  return [
    others.length > 0 && part("Other changes", table(columns, others.map(row), { stacked: true })),
    more > 0 && h("p.muted", `There are ${total}. Some of those outside the output may not be listed.`),
  ];
}

function judgement({ run_id: runId, score: given, reason, error }) {
  const link = runId && h("a", { href: path`#/runs/${runId}` }, "The judge's run");
  return [
    h("div.actions", given != null && h("strong", `Score ${score(given)}`), link),
    reason && h("p.words", reason),
    error && h("p.caveat", sentence(error)),
  ];
}

function outputs(item) {
  const output = (which) => (item[which].error ? undefined : item[`${which}_output`]);
  const before = output("before");
  const after = output("after");
  if (before === undefined && after === undefined) return null;
  return part("Output", diff({ label: "Recorded and replayed output", titles: Object.values(SIDES), before, after }));
}

/** The style sheet hides this unless one of the tasks has a conversation. */
function conversations(item, signal) {
  const column = (which) => {
    const { run_id: runId, task_id: taskId } = item[which];
    const label = `${SIDES[which]} conversation`;
    const talk = h("div.stack.replay-talk", taskId && conversation({ runId, taskId, signal }).nodes);
    return part(label, talk);
  };
  return h("div.pair.replay-conversations", Object.keys(SIDES).map(column));
}

export function caseView(item, signal) {
  return [
    h("div.chips", caseBadges(item)),
    h("div.pair", Object.keys(SIDES).map((which) => side(item, which))),
    part("Input", payload(item.input)),
    item.breaks.length > 0 && part("Contracts that would break", item.breaks.map(brokenContract)),
    item.flips.length > 0 && part("Gates and conditions that flip", flips(item.flips)),
    item.calls.length > 0 && part("Calls that differ", calls(item.calls)),
    outputs(item),
    otherChanges(item),
    item.judgement && part("Judge", judgement(item.judgement)),
    conversations(item, signal),
  ];
}
