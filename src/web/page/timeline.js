// A run's results and decisions in order, each result with its handoff.

import { get, path } from "./api.js";
import { badge, facts, fill, folded, h, keyed, paint, problem, sentence } from "./dom.js";
import { between, chips, confidence, cost, duration, place, runLink, tokens } from "./format.js";
import { payload } from "./json.js";

const PAGE = 200;

/** A result's input and output. The input is fetched only here, when the user opens the entry. */
function handoff(run, result) {
  const { metadata, error } = result;
  const input = h("div", h("h3", "Input"));
  const violation = error?.violation;
  const mismatchesOf = (side) => (violation?.side === side ? violation.mismatches : []);
  const given = (task) => [
    h("h3", "Input", task.producer && ` from ${task.producer} `, chips([task.contract])),
    payload(task.input, mismatchesOf("input")),
    task.nested && h("p", runLink(task.task_id, `Open the run of ${task.agent}`)),
  ];
  if (result.attempt === 0) input.append(h("p.muted", "The result is reused from an earlier run."));
  else if (!result.agent) input.append(h("p.muted", "This step only waited."));
  else get(path`runs/${run}/tasks/${result.task_id}`).then((task) => fill(input, given(task)), (why) => input.append(problem(why)));
  return [
    error && problem({ message: error.message, remedy: error.code }),
    h("div.pair", input, h("div", h("h3", "Output ", chips([result.contract])), payload(result.output, mismatchesOf("output")))),
    result.changes && [h("h3", "Changes to the state"), payload(result.changes)],
    facts([
      ["Replica", metadata.replica],
      ["Attempt", result.attempt || null],
      ["Tokens", tokens(metadata.usage)],
      ["Cost", cost(metadata.usage)],
      ["Migrated by", metadata.received?.migrations?.join(", ")],
      ["Sources", result.sources.length > 0 && chips(result.sources)],
    ]),
  ];
}

function resultEntry(run, result) {
  const { duration_ms: ms, started_at: started = result.timestamp, usage } = result.metadata;
  const figures = [
    result.attempt > 1 && `attempt ${result.attempt}`,
    result.status === "failed" ? result.error?.code : result.agent && `confidence ${confidence(result.confidence)}`,
    cost(usage) && `cost ${cost(usage)}`,
    ms != null && duration(ms),
  ];
  const summary = [
    h("span.what", h("strong", place(result)), h("span.muted", result.agent), badge(result.status)),
    h("span.muted", figures.filter(Boolean).join(" · ")),
    h("span.track", h("span", { "data-status": result.status, "data-from": Date.parse(started), "data-to": Date.parse(result.timestamp) })),
  ];
  return folded(summary, () => handoff(run, result));
}

const decisionEntry = (decision) => h("p.decision", decision.step && [h("strong", place(decision)), " "], sentence(decision.text));

export function timeline(run) {
  const [list, foot] = [h("ol.timeline"), h("div.actions")];
  let limit = PAGE;

  /** With a `chosen` step, it shows only the steps in `family`. */
  function update(report, chosen, family) {
    const entries = [
      ...report.results.map((result, index) => ({ ...result, key: `result ${index}`, render: () => resultEntry(run, result) })),
      ...report.decisions.map((decision, index) => ({ ...decision, key: `decision ${index}`, render: () => decisionEntry(decision) })),
    ].sort((a, b) => Date.parse(a.timestamp) - Date.parse(b.timestamp));
    const kept = entries.filter(({ step }) => chosen === null || family.has(step));
    const offset = ({ timestamp }) => h("time", { datetime: timestamp, title: timestamp }, `+${between(report.created_at, timestamp)}`);
    keyed(list, kept.slice(0, limit), ({ key }) => key, (entry) => h("li", offset(entry), entry.render()));

    const start = Date.parse(report.created_at);
    const share = (ms) => `${Math.max(0, (100 * ms) / Math.max(1, Date.parse(entries.at(-1).timestamp) - start))}%`;
    for (const bar of list.querySelectorAll(".track > span")) {
      Object.assign(bar.style, { left: share(bar.dataset.from - start), width: share(bar.dataset.to - bar.dataset.from) });
    }

    const more = () => {
      limit += PAGE;
      update(report, chosen, family);
    };
    paint(foot, [kept.length, limit, chosen], () => [
      kept.length === 0 && h("p.muted", chosen === null ? "Nothing has happened yet." : `Nothing has happened in ${chosen} yet.`),
      kept.length > limit && h("button", { onclick: more }, `Show more (${kept.length - limit} left)`),
    ]);
  }
  return { nodes: [list, foot], update };
}
