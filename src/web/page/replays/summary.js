// A replay as a whole: what it compares, how far it has come, and what it has found.

import { facts, h, table } from "../dom.js";
import { cost, count, duration, meter, time } from "../format.js";
import { FINDINGS, findingCounts } from "./findings.js";

const number = (value) => value.toLocaleString();

export const score = (value) => value?.toLocaleString([], { maximumFractionDigits: 2 });

export function stateBadge({ finished }) {
  return h("span.badge", { "data-status": finished ? "skipped" : "running" }, finished ? "finished" : "unfinished");
}

function judgeScores({ scored, failed, mean, lowest }) {
  const scores = scored > 0 && `mean ${score(mean)}, lowest ${score(lowest)}, of ${count(scored, "case")}`;
  return [scores, failed > 0 && `${number(failed)} not scored`].filter(Boolean).join("; ");
}

export function about(replay) {
  const { summary } = replay;
  return facts([
    ["Replay", h("span.id", replay.replay_id)],
    ["Candidate", h("span.words", replay.candidate, replay.version && h("span.muted", ` ${replay.version}`))],
    ["New calls", replay.live ? "made" : "not made"],
    ["Created", time(replay.created_at)],
    ["Skipped", summary.skipped > 0 && count(summary.skipped, "input")],
    ["Waiting for a person", summary.waiting > 0 && count(summary.waiting, "case")],
    ["Judge", replay.judge],
    ["Scores", summary.judge && judgeScores(summary.judge)],
  ]);
}

export function progress({ finished, total, summary, updated_at: updatedAt }) {
  if (finished) return null;
  const done = summary.compared + summary.skipped;
  const range = { "aria-label": "Inputs replayed", "aria-valuenow": done, "aria-valuemax": total };
  return h("div.replay-progress",
    h("div", { role: "progressbar", ...range }, meter(done / Math.max(1, total))),
    h("p", h("strong", `${number(done)} of ${count(total, "input")}`),
      h("span.muted", " as of ", time(updatedAt), ". If it was interrupted, the same command with --resume goes on.")));
}

/** A button for all cases, and one for each finding. `chosen` is a finding, or empty for all. */
export function findingFilters(summary, chosen, choose) {
  const button = (finding, cases, { label, tone, meaning }) => {
    const attributes = {
      type: "button",
      title: meaning,
      "data-key": finding,
      "data-status": cases > 0 ? tone : "skipped",
      "aria-label": `${label}: ${number(cases)}`,
      "aria-pressed": String(finding === chosen),
      onclick: () => choose(finding === chosen ? "" : finding),
    };
    return h(cases > 0 ? "button" : "button.none", attributes, h("strong", number(cases)), h("span", label));
  };
  return h("div.replay-findings", { role: "group", "aria-label": "Findings" },
    button("", summary.compared, { label: "all cases", tone: "skipped" }),
    findingCounts(summary).map(([finding, cases]) => button(finding, cases, FINDINGS[finding])));
}

function changedFields({ fields, compared }, chosen, choose) {
  const button = ({ field, count: cases }) => {
    const attributes = { type: "button", "data-key": field, "aria-pressed": String(field === chosen), title: field };
    return h("button", { ...attributes, onclick: () => choose(field === chosen ? "" : field) },
      h("code", field), meter(cases / compared), h("span.number", count(cases, "case")));
  };
  return h("section.card", { "aria-label": "Fields that changed most" },
    h("h2", "Fields that changed most"),
    fields.length === 0 && h("p.muted", "No field has changed."),
    h("div.replay-fields", fields.map(button)));
}

function change(before, after, format) {
  if (before == null || after == null) return null;
  if (before === after) return h("span.muted", "none");
  if (before === 0) return `+${format(after)}`;
  return (after / before - 1).toLocaleString([], { style: "percent", signDisplay: "exceptZero" });
}

function figures({ before, after }) {
  const rows = [
    ["Failures", "failures", number],
    ["Latency, median", "p50_ms", duration],
    ["Latency, p95", "p95_ms", duration],
    (before.tokens > 0 || after.tokens > 0) && ["Tokens", "tokens", number],
    ["Cost", "cost", (amount) => cost({ cost: amount })],
  ].filter((row) => row && (before[row[1]] ?? after[row[1]]) != null);
  const cells = ([label, key, format]) => {
    const values = [before[key], after[key]];
    return [label, ...values.map((value) => (value == null ? "–" : format(value))), change(...values, format)];
  };
  const columns = ["Figure", ...["Recorded", "Replayed", "Change"].map((title) => ({ title, kind: "number" }))];
  return table(columns, rows.map(cells), { label: "Recorded and replayed" });
}

export function fieldsAndFigures(summary, chosenField, chooseField) {
  if (summary.compared === 0) return null;
  return h("div.pair.replay-details", changedFields(summary, chosenField, chooseField), figures(summary));
}
