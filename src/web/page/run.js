// One run, laid out like a debugger: a header, a graph, a waterfall, and a panel with the details of what is chosen.
//
// Only the outline is polled, and the run's stream of changes brings each poll forward. Every other part fetches the
// one page that it shows when the outline has changed, so no request grows with the number of results.

import { follow, get, path, poll, query } from "./api.js";
import { fill, h, tabs } from "./dom.js";
import { count, isFinished } from "./format.js";
import { createGraph } from "./graph.js";
import { choiceKey, choiceOf, defaultChoice, readChoice, writeChoice } from "./run/choice.js";
import { decisionPages } from "./run/decisions.js";
import { runHeader } from "./run/header.js";
import { itemGrid } from "./run/items.js";
import { loader } from "./run/loader.js";
import { detailPanel } from "./run/panel.js";
import { suspendedList } from "./suspended.js";
import { timeline } from "./timeline.js";
import { waitList } from "./waits.js";

/** Where run.css puts the panel below the other parts, and no longer beside them. */
const ONE_COLUMN = matchMedia("(max-width: 1000px)");
const NOTE_LENGTH = 30;

/** A place for one part at a time. The signal of a part aborts when another replaces it. */
function slot(node, signal) {
  let stop = null;
  let currentKey;
  const holder = {
    node,
    part: null,
    show(key, make) {
      if (key === currentKey) return;
      currentKey = key;
      stop?.abort();
      stop = new AbortController();
      holder.part = make(AbortSignal.any([signal, stop.signal]));
      fill(node, holder.part?.node);
    },
  };
  return holder;
}

/** What the run and its nested runs wait for, with the buttons that end each wait. */
function openWaits(runId, signal) {
  const errors = h("div");
  const waits = waitList((wait) => ({ linksRun: wait.run_id !== runId }));
  const suspended = suspendedList(runId);
  const unread = h("p.muted");
  const refresh = loader(signal, errors, async () => {
    const open = await get(path`runs/${runId}/waits`, signal);
    waits.update(open.waiting, open.waiting_count);
    suspended.update(open.suspended, open.suspended_count);
    const others = count(open.unread_runs, "more nested run");
    unread.textContent = open.unread_runs > 0 ? `There are waits in ${others}.` : "";
  });
  return { nodes: [errors, waits.nodes, suspended.nodes, unread], refresh };
}

/** The waterfall and the decisions. Only the one that is shown is kept up to date. */
function historyCard(context) {
  const parts = { timeline: timeline(context), decisions: decisionPages(context) };
  let shown = parts.timeline;
  let outline = null;
  const bar = tabs("History", [["timeline", "Timeline"], ["decisions", "Decisions"]], "timeline", (name) => {
    shown = parts[name];
    fill(bar.panel, shown.node);
    shown.update(outline);
  });
  fill(bar.panel, shown.node);
  const node = h("section.card.run-history", { "aria-label": "History" }, bar.list, bar.panel);
  return { node, mark: parts.timeline.mark, update: (next) => shown.update((outline = next)) };
}

/** Puts the operations that an outline has left out back in their places. */
function withEarlierSteps(next, earlier) {
  if (next.steps.length === next.step_count) return next;
  const changed = new Map(next.steps.map((step) => [step.id, step]));
  const known = new Set(earlier.steps.map((step) => step.id));
  const added = next.steps.filter((step) => !known.has(step.id));
  return { ...next, steps: [...earlier.steps.map((step) => changed.get(step.id) ?? step), ...added] };
}

export function runView(parameters, signal) {
  const { id } = parameters;
  const errors = h("div");
  const header = runHeader(choose);
  const graph = createGraph({ runId: id, signal, onChoose: (node) => choose(node && choiceOf(node.runId, node)) });
  const graphBox = h("div", graph.nodes);
  const waits = openWaits(id, signal);
  const history = historyCard({ runId: id, signal, choose });
  const items = slot(h("div.run-items-slot"), signal);
  const panel = slot(h("div.run-panel-slot"), signal);
  const panes = h("div.run-panes", items.node, history.node, panel.node);
  const body = h("div.stack", { hidden: true }, graphBox, waits.nodes, panes);

  const progress = Object.create(null);
  let outline = null;
  /** Undefined until the user or the URL has chosen, and null for the run as a whole. */
  let picked = readChoice(parameters);
  let tab = parameters.tab;
  /** The list of a nested run that has been chosen, which the outline does not have. */
  let nestedList = null;

  const chosen = () => (picked === undefined ? defaultChoice(outline) : picked);

  function choose(choice, { reveals = false, focuses = false } = {}) {
    if (choiceKey(choice) !== choiceKey(chosen())) tab = undefined;
    picked = choice;
    // A tab without a step says that the whole run is chosen, where it would otherwise open on a step.
    const marksRun = choice === null && defaultChoice(outline) !== null;
    writeChoice(id, choice, tab ?? (marksRun ? "run" : undefined));
    renderChoice();
    if (focuses) panel.part.node.focus({ preventScroll: true });
    if (reveals || focuses) panel.node.scrollIntoView({ block: ONE_COLUMN.matches ? "start" : "nearest" });
  }

  function onTab(next) {
    picked = chosen();
    tab = next;
    writeChoice(id, picked, tab);
  }

  function onDetail(detail) {
    const choice = chosen();
    if (!choice || choice.runId === id || (choice.item === null && detail.items === null)) return;
    nestedList = choiceOf(choice.runId, { step: choice.step });
    renderItems();
  }

  /** The grid has the chosen list, or else the first with a failure, or else the first. */
  function renderItems() {
    const choice = chosen();
    const lists = outline.steps.filter((step) => step.items !== null);
    const own = lists.find((step) => choice?.runId === id && step.id === choice.step) ??
      lists.find((step) => step.items_failed > 0) ?? lists[0];
    const list = nestedList && nestedList.runId === choice?.runId ? nestedList : own && choiceOf(id, { step: own.id });
    items.show(choiceKey(list ?? null), (until) => list && itemGrid({ ...list, signal: until, choose }));
    items.part?.mark(choice);
  }

  function renderGraph() {
    const choice = chosen();
    graphBox.hidden = outline.target_kind === null || (outline.target_kind === "agent" && outline.step_count === 1);
    graph.update({ steps: outline.steps, progress, chosen: choice && { runId: choice.runId, step: choice.step } });
  }

  function renderChoice() {
    const choice = chosen();
    renderGraph();
    renderItems();
    history.mark(choice);
    const callbacks = { choose, onTab, onDetail };
    panel.show(choiceKey(choice), (until) => detailPanel({ outline, choice, tab, signal: until, ...callbacks }));
  }

  async function fetchOutline() {
    const route = path`runs/${id}/outline`;
    const next = await get(route + query({ from: outline?.settled }), signal);
    if (next.revision === outline?.revision) return { ...next, steps: outline.steps };
    const merged = withEarlierSteps(next, outline);
    // A broker that was restored has an older log, of which the steps here say too much.
    const isOlder = next.revision < outline?.revision || merged.steps.length !== merged.step_count;
    return isOlder ? get(route, signal) : merged;
  }

  function onEvent(event) {
    panel.part?.onEvent(event);
    if (event.type !== "progress" && event.type !== "reset") return wake();
    if (event.run_id !== id) return;
    if (event.type === "reset") delete progress[event.step];
    const note = event.note ?? ((progress[event.step]?.note ?? "") + (event.chunk ?? "")).slice(-NOTE_LENGTH);
    progress[event.step] = { fraction: event.fraction, note };
    renderGraph();
  }

  const wake = poll(signal, errors, async () => {
    const earlier = outline;
    const grid = items.part;
    outline = await fetchOutline().catch((error) => {
      // A run that has been forgotten must not stay on the screen.
      if (error.status === 404) body.hidden = true;
      throw error;
    });
    body.hidden = false;
    document.title = `${outline.target}: ${outline.status} · Muster`;
    header.update(outline);
    renderChoice();
    const hasEnded = isFinished(outline.status);
    if (!earlier && !hasEnded) follow(id, signal, onEvent, "changes");
    // The next poll waits for the parts, so a slow server gets fewer requests and not more.
    await Promise.all([
      (earlier || !hasEnded) && waits.refresh(),
      history.update(outline),
      panel.part.update(outline),
      grid === items.part && (nestedList || outline.revision !== earlier?.revision) && grid?.refresh(),
    ]);
    return hasEnded;
  });
  addEventListener("settled", wake, { signal });
  return [header.nodes, errors, body];
}
