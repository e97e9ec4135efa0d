// One run, kept up to date by its events.

import { follow, get, path, poll, post } from "./api.js";
import { attempt, badge, facts, folded, h, heading, paint, problem, sentence } from "./dom.js";
import { between, confidence, cost, isFinished, place, runLink, time, tokens } from "./format.js";
import { graph } from "./graph.js";
import { payload } from "./json.js";
import { FIRST_SHOWN, family, isPlanned, pick, stepRows } from "./operations.js";
import { suspendedList } from "./suspended.js";
import { timeline } from "./timeline.js";
import { waitList } from "./waits.js";

function overview(report) {
  return facts([
    ["Run", h("span.id", report.run_id)],
    ["Part of", report.parent_run_id && runLink(report.parent_run_id)],
    ["Session", report.session_id],
    ["Created", time(report.created_at)],
    ["Took", report.finished_at && between(report.created_at, report.finished_at)],
    ["Confidence", confidence(report.confidence)],
    ["Tokens", tokens(report.usage)],
    ["Cost", cost(report.usage)],
    ["Trace", !report.trace_url && report.trace_id && h("span.id", report.trace_id)],
  ]);
}

function interruptions(interrupted) {
  const names = interrupted.slice(0, 20).map(place).join(", ") + (interrupted.length > 20 ? ` and ${interrupted.length - 20} more` : "");
  return interrupted.length > 0 && h("p.caveat", `Interrupted, with the outcome unknown: ${names}`);
}

function outcome({ status, output, caveats, errors, stalled, interrupted }) {
  const failures = errors.slice(0, 20).map((error) => problem({ message: [place(error), error.code].filter(Boolean).join(": "), remedy: error.message }));
  return [
    [...stalled, ...caveats].map((text) => h("p.caveat", sentence(text))),
    interruptions(interrupted),
    failures,
    errors.length > failures.length && h("p.muted", `${errors.length - failures.length} more errors are in the timeline.`),
    ["complete", "partial"].includes(status) && h("section", { "aria-label": "Output" }, h("h2", "Output"), payload(output)),
  ];
}

function request({ input, state }) {
  const hasState = Object.values(state ?? {}).some((value) => Object.keys(value ?? {}).length > 0);
  return [folded("Input of the run", () => payload(input)), hasState && folded("State", () => payload(state))];
}

export function runView({ id }, signal) {
  const [head, errors, cancelErrors, about, result, inputAndState] = [h("div", heading("Run")), h("div"), h("div"), h("div"), h("div.stack"), h("div.stack")];
  const [planned, added, history, suspended] = [h("div.graph"), h("div.stack"), timeline(id), suspendedList(id)];
  const steps = h("div.card.steps", { role: "group", "aria-label": "Steps" }, planned, added);
  const waits = waitList((wait) => ({ linksRun: wait.run_id !== id }));
  const body = h("div.stack", { hidden: true },
    about, steps, waits.nodes, suspended.nodes, result, h("section", { "aria-label": "Timeline" }, h("h2", "Timeline"), history.nodes), inputAndState);
  const progress = Object.create(null);
  let [report, chosen, limit] = [null, null, FIRST_SHOWN];

  const cancel = () => {
    if (confirm("Cancel this run? Its tasks are stopped, and its finished steps that have an undo are undone.")) attempt(head, cancelErrors, () => post(path`runs/${id}/cancel`, {}).then(wake));
  };
  const title = ({ target, status, trace_url: trace }) =>
    heading(target,
      h("span", { role: "status", "aria-label": "Status of the run" }, badge(status)),
      h("div.actions",
        /^https?:/.test(trace) && h("a.button", { href: trace, target: "_blank", rel: "noreferrer" }, "Open in Jaeger"),
        !isFinished(status) && h("button.danger", { onclick: cancel }, "Cancel the run")));
  const choose = (step) => {
    chosen = step;
    render();
  };
  const showMore = (more) => {
    limit += more;
    renderGraph();
  };
  const renderGraph = () => {
    paint(planned, { steps: report.steps.filter(isPlanned), progress, chosen }, (data) => graph(data, choose));
    const operations = pick(report.steps.filter((step) => !isPlanned(step) && step.kind !== "undo"), chosen, limit);
    const undo = pick(report.steps.filter((step) => step.kind === "undo"), chosen, limit);
    paint(added, { operations, undo, progress, chosen }, (data) =>
      [stepRows("Operations", operations, data, choose, showMore), stepRows("Undo", undo, data, choose, showMore)]);
  };
  const only = (...keys) => Object.fromEntries(keys.map((key) => [key, report[key]]));

  function render() {
    body.hidden = false;
    document.title = `${report.target}: ${report.status} · Muster`;
    paint(head, only("target", "status", "trace_url"), title);
    paint(about, only("status", "usage", "trace_id"), () => overview(report));
    renderGraph();
    waits.update(report.waiting);
    suspended.update(report.suspended);
    const stalled = report.steps.filter((step) => step.stalled).slice(0, 20).map((step) => `${step.id}: ${step.stalled}`);
    paint(result, { ...only("status", "output", "caveats", "errors", "interrupted"), stalled }, outcome);
    history.update(report, chosen, family(report.steps, chosen));
    paint(inputAndState, only("input", "state"), request);
  }

  function handleEvent(event) {
    if (event.type !== "progress" && event.type !== "reset") return wake();
    if (event.run_id !== id) return;
    if (event.type === "reset") delete progress[event.step];
    const note = event.note ?? ((progress[event.step]?.note ?? "") + (event.chunk ?? "")).slice(-30);
    progress[event.step] = { fraction: event.fraction, note };
    renderGraph();
  }

  const wake = poll(signal, errors, async () => {
    const isFirst = report === null;
    report = await get(path`runs/${id}`, signal);
    render();
    if (isFirst && !isFinished(report.status)) follow(id, signal, handleEvent);
    return isFinished(report.status);
  });
  addEventListener("settled", wake, { signal });
  return [head, errors, cancelErrors, body];
}
