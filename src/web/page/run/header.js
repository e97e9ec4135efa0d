// The top of a run's view: its status and actions, its facts, and what a reader must know first.

import { path, query } from "../api.js";
import { badge, facts, h, heading, paint, sentence } from "../dom.js";
import { between, confidence, cost, isFinished, labelLinks, place } from "../format.js";
import { runLink, sessionLink, time, tokens } from "../format.js";
import { canRetry, cancel, retry } from "./actions.js";
import { choiceOf } from "./choice.js";

const SHOWN_NOTES = 5;

function title(outline) {
  const { run_id: id, target, status, trace_url: trace } = outline;
  // A retry of a complete run would reuse every step.
  const isRetryUseful = canRetry(outline) && status !== "complete";
  return heading(target,
    h("span", { role: "status", "aria-label": "Status of the run" }, badge(status)),
    h("div.actions",
      /^https?:/.test(trace) && h("a.button", { href: trace, target: "_blank", rel: "noreferrer" }, "Open in Jaeger"),
      isRetryUseful && h("button.primary", { onclick: () => retry(id) }, "Retry"),
      !isFinished(status) && h("button.danger", { onclick: () => cancel(id) }, "Cancel the run")));
}

function overview(outline) {
  const { target, target_kind: kind } = outline;
  return facts([
    ["Run", h("span.id", outline.run_id)],
    ["Target", h("a", { href: `#/runs${query({ target })}` }, kind ? `${kind} ${target}` : target)],
    ["Part of", outline.parent_run_id && runLink(outline.parent_run_id)],
    ["Retry of", outline.retry_of && runLink(outline.retry_of)],
    ["Session", sessionLink(outline.session_id)],
    ["Key", outline.key && h("span.id", outline.key)],
    ["Priority", outline.priority !== "normal" && outline.priority],
    ["Created", time(outline.created_at)],
    ["Took", outline.finished_at && between(outline.created_at, outline.finished_at)],
    ["Confidence", confidence(outline.confidence)],
    ["Tokens", tokens(outline.usage)],
    ["Cost", cost(outline.usage)],
    ["Labels", labelLinks(outline.labels)],
    ["Trace", !outline.trace_url && outline.trace_id && h("span.id", outline.trace_id)],
  ]);
}

function replayNotice(replay) {
  const link = h("a.id", { href: path`#/replays/${replay}` }, replay);
  return h("p.notice", "This run is a part of the replay ", link, ". It changes no session and no memory.");
}

function failureNotice(runId, failure, choose) {
  const show = () => choose(choiceOf(runId, failure), { reveals: true });
  return h("div.problem.run-failure", { role: "alert" },
    h("strong", [place(failure), failure.code].filter(Boolean).join(": ")),
    failure.message !== failure.code && h("p", sentence(failure.message)),
    failure.step && h("button.small", { onclick: show }, "Show it"));
}

function interruptionNotice({ interrupted, interrupted_count: total }) {
  const more = total > interrupted.length ? ` and ${(total - interrupted.length).toLocaleString()} more` : "";
  return h("p.caveat", `Interrupted, with the outcome unknown: ${interrupted.map(place).join(", ")}${more}`);
}

function notices(outline, stalls, choose) {
  const unshown = outline.caveat_count - SHOWN_NOTES;
  return [
    outline.replay_id && replayNotice(outline.replay_id),
    outline.target_kind === null && !outline.failure && h("p.notice", outline.summary),
    outline.failure && failureNotice(outline.run_id, outline.failure, choose),
    outline.interrupted.length > 0 && interruptionNotice(outline),
    [...stalls, ...outline.caveats.slice(0, SHOWN_NOTES)].map((text) => h("p.caveat", sentence(text))),
    unshown > 0 && h("p.muted", `The run's details have ${unshown.toLocaleString()} more caveats.`),
  ];
}

export function runHeader(choose) {
  const top = h("div", heading("Run"));
  const about = h("div.run-facts");
  const notes = h("div.stack.run-notes");

  function update(outline) {
    const only = (...keys) => keys.map((key) => outline[key]);
    const stalled = outline.steps.filter((step) => step.stalled).slice(0, SHOWN_NOTES);
    const stalls = stalled.map((step) => `${step.id}: ${step.stalled}`);
    const pending = outline.target_kind === null && outline.summary;
    paint(top, only("target", "status", "trace_url"), () => title(outline));
    paint(about, only("status", "target_kind", "usage", "key"), () => overview(outline));
    paint(notes, [only("replay_id", "failure", "interrupted", "caveats"), stalls, pending], () =>
      notices(outline, stalls, choose));
  }

  return { nodes: [top, about, notes], update };
}
