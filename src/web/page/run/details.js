// The details of a step, an item or a whole run: its error, what people said, its payloads and its decisions.

import { attempt, facts, fill, h, problem, sentence } from "../dom.js";
import { chips, confidence, cost, duration, place, tokens } from "../format.js";
import { payload } from "../json.js";
import { choiceOf } from "./choice.js";
import { decisionList } from "./decisions.js";

const RULINGS = {
  approve: "approved it",
  reject: "rejected it",
  retry: "asked for another try",
  supply: "corrected the payload",
  fail: "failed the run",
  answer: "answered",
};
const SHOWN_SOURCES = 50;

const section = (title, ...content) => h("section", { "aria-label": title }, h("h3", title), content);

function size(bytes) {
  return bytes < 2 ** 20 ? `${Math.round(bytes / 1024)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

/** A payload with its contract. A large one is fetched with `loadWhole`, when the user asks for it. */
export function payloadSection(title, shown, { mismatches = [], loadWhole }) {
  if (!shown) return null;
  const errors = h("div");
  const load = () => attempt(body, errors, async () => {
    fill(body, payload((await loadWhole()).value, mismatches)).firstChild.focus();
  });
  const button = h("button", { type: "button", onclick: load }, `Load it (${size(shown.bytes)})`);
  const content = shown.is_left_out ? [errors, h("div.actions", button)] : payload(shown.value, mismatches);
  const body = h("div.stack", content);
  const producer = shown.producer && h("span.run-producer", ` from ${shown.producer} `);
  return h("section", { "aria-label": title }, h("h3", title, producer || " ", chips([shown.contract])), body);
}

export const errorNotice = (error) => error && problem({ message: error.code, remedy: error.message });

export function waitEntries(waits) {
  const outcome = ({ is_open: isOpen, ruling, by, remark }) => {
    if (!ruling) return isOpen ? "It is still open." : "It was closed without an answer.";
    return `${by || "Somebody"} ${RULINGS[ruling] ?? ruling}${remark ? `: ${remark}` : "."}`;
  };
  const entry = (wait) => h("li",
    h("p.words", wait.kind === "question" ? h("strong", wait.reason) : sentence(wait.reason)),
    h("p.words.muted", outcome(wait)));
  const title = waits.every((wait) => wait.kind === "question") ? "Question" : "Put to a person";
  return waits.length > 0 && section(title, h("ol.attempt-list", waits.map(entry)));
}

export function resultFacts(detail) {
  const result = detail.attempts.find((candidate) => candidate.index === detail.shown);
  const worked = detail.task_id && result;
  return facts([
    [detail.nested_run_id ? "Target" : "Agent", detail.is_model_turn ? "the team's model" : detail.agent],
    ["Items", detail.items?.toLocaleString()],
    ["Attempt", worked && result.attempt > 1 && result.attempt],
    ["Took", result && (result.attempt === 0 ? "reused from an earlier run" : duration(result.duration_ms))],
    ["Confidence", detail.kind && confidence(detail.confidence)],
    ["Tokens", tokens(result?.usage)],
    ["Cost", cost(result?.usage)],
    ["Replica", worked && result.replica && h("span.id", result.replica)],
    ["Migrated by", detail.migrations.join(", ")],
  ]);
}

/** The errors of a whole run, each with a way to its step. */
export function errorList({ run_id: runId, errors, error_count: total }, choose) {
  const link = (error) => {
    const onclick = () => choose(choiceOf(runId, error), { focuses: true });
    return error.step && [h("button.as-link", { type: "button", onclick }, place(error)), " "];
  };
  const entry = (error) => h("li", h("p.words", link(error), h("code", error.code), " ", sentence(error.message)));
  const more = total > errors.length && h("p.muted", `and ${(total - errors.length).toLocaleString()} more`);
  return total > 0 && section("Errors", h("ol.attempt-list", errors.map(entry)), more);
}

export function notes({ sources, caveats, decisions }, origin) {
  const unshown = sources.length - SHOWN_SOURCES;
  return [
    caveats.length > 0 && section("Caveats", caveats.map((text) => h("p.words", sentence(text)))),
    sources.length > 0 && section("Sources",
      chips(sources.slice(0, SHOWN_SOURCES)),
      unshown > 0 && h("p.muted", `and ${unshown.toLocaleString()} more`)),
    decisions.length > 0 && section("Decisions", decisionList(decisions, origin)),
  ];
}
