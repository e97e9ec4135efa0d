// The replays that `muster replay` has made, and one of them with its cases.

import { get, path, poll } from "./api.js";
import { empty, h, heading, paint, table } from "./dom.js";
import { time } from "./format.js";
import { caseBrowser } from "./replays/cases.js";
import { findingBadge, findingCounts } from "./replays/findings.js";
import { about, fieldsAndFigures, findingFilters, progress, stateBadge } from "./replays/summary.js";

const COLUMNS = ["Replay", "Agent", "State", { title: "Cases", kind: "number" }, "Findings", "Created"];

function row(replay) {
  const { replay_id: id, agent, candidate, summary, total } = replay;
  const found = findingCounts(summary).filter(([, number]) => number > 0);
  const compared = summary.compared.toLocaleString();
  return [
    h("a.id", { href: path`#/replays/${id}` }, id),
    h("span.words", agent, candidate !== agent && [h("span.muted", " with "), candidate]),
    stateBadge(replay),
    summary.compared === total ? compared : `${compared} of ${total.toLocaleString()}`,
    found.length > 0 && h("span.chips", found.map(([finding, number]) => findingBadge(finding, number))),
    time(replay.created_at),
  ];
}

function noReplays() {
  return empty("There are no replays yet.",
    "A replay gives an agent's recorded inputs to a new version, and compares the results. Make one with ",
    h("code", "muster replay AGENT"), ", or with ", h("code", "muster replay AGENT --with CANDIDATE"), ".");
}

export function replaysView(_, signal) {
  const errors = h("div");
  const list = h("div");
  const render = (replays) => {
    return replays.length === 0 ? noReplays() : table(COLUMNS, replays.map(row), { stacked: true, label: "Replays" });
  };
  poll(signal, errors, async () => paint(list, (await get("replays", signal)).replays, render));
  return [heading("Replays"), errors, list];
}

export function replayView({ id, ...parameters }, signal) {
  const head = h("div.stack", heading("Replay"));
  const errors = h("div");
  const filters = h("div");
  const details = h("div");
  const cases = caseBrowser(id, parameters, signal, render);
  const body = h("div.stack", { hidden: true }, filters, details, cases.nodes);
  let replay = null;

  function render() {
    const { summary } = replay;
    const { finding, field } = cases.filter();
    const title = `Replay of ${replay.agent}`;
    body.hidden = false;
    document.title = `${title} · Muster`;
    paint(head, replay, () => [heading(title, stateBadge(replay)), about(replay), progress(replay)]);
    paint(filters, [summary, finding], () => findingFilters(summary, finding, (finding) => cases.narrow({ finding })));
    paint(details, [summary, field], () => fieldsAndFigures(summary, field, (field) => cases.narrow({ field })));
  }

  poll(signal, errors, async () => {
    replay = await get(path`replays/${id}`, signal);
    render();
    await cases.update(replay);
    return replay.finished;
  });
  return [head, errors, body];
}
