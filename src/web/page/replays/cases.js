// A page of a replay's cases, beside the one that is chosen. The filter, the page and the case are kept in the URL.

import { get, path, query } from "../api.js";
import { empty, fill, h, pager, paint, problem } from "../dom.js";
import { count, place } from "../format.js";
import { caseView } from "./case.js";
import { FINDINGS, caseBadges } from "./findings.js";
import { score } from "./summary.js";

const PAGE_SIZE = 25;

function entry(item, isChosen, isTabStop, choose) {
  const attributes = {
    type: "button",
    "data-key": item.run_id,
    "aria-current": isChosen && "true",
    tabindex: isTabStop ? 0 : -1,
    onclick: () => choose(item.run_id),
  };
  const judged = item.judgement?.score != null && `score ${score(item.judgement.score)}`;
  return h("li", h("button", attributes,
    h("span.replay-preview", item.preview || place(item)),
    h("span.chips", caseBadges(item)),
    h("small", [judged, item.fields.join(", ")].filter(Boolean).join(" · "))));
}

/** `onFilter` is called when the filter has changed. `update` takes the replay, and fetches what that has changed. */
export function caseBrowser(id, parameters, signal, onFilter) {
  const errors = h("div");
  const title = h("header.heading");
  const list = h("ol.replay-list", { "aria-label": "Cases", onkeydown: onListKey });
  const pages = h("div");
  const none = h("div");
  const steps = h("div.actions");
  const shown = h("div.stack");
  const detail = h("section.replay-case", { "aria-label": "Case", tabindex: -1 }, steps, shown);
  const split = h("div.replay-split", h("div.replay-side", list, pages), detail);

  let finding = Object.hasOwn(FINDINGS, parameters.finding ?? "") ? parameters.finding : "";
  let field = parameters.field ?? "";
  let offset = Math.max(0, Number.parseInt(parameters.offset, 10) || 0);
  let chosen = parameters.case ?? null;
  let page = { cases: [], total: 0, offset };
  let replay = null;
  let loadedAt = null;
  let pageRequest = new AbortController();
  let caseRequest = new AbortController();
  let shownCase = null;

  const position = () => page.cases.findIndex((item) => item.run_id === chosen);
  const remember = () => {
    history.replaceState(null, "", path`#/replays/${id}` + query({ finding, field, offset, case: chosen }));
  };

  function showCase() {
    if (chosen === shownCase) return;
    shownCase = chosen;
    caseRequest.abort();
    caseRequest = new AbortController();
    if (chosen === null) return;
    const until = AbortSignal.any([signal, caseRequest.signal]);
    // The last case stays until the next has come, so that the page does not jump.
    shown.ariaBusy = "true";
    get(path`replays/${id}/cases/${chosen}`, until)
      .then((item) => caseView(item, until))
      .catch(problem)
      .then((nodes) => {
        if (until.aborted) return;
        shown.ariaBusy = "false";
        fill(shown, nodes);
      });
  }

  function stepButtons({ index, offset, total }) {
    const button = (text, key, by, isPossible) => {
      const attributes = { type: "button", title: `${text} (${key})`, "aria-keyshortcuts": key };
      return h("button.small", { ...attributes, "aria-disabled": String(!isPossible), onclick: () => move(by) }, text);
    };
    const at = offset + index;
    return [
      h("h2", { "aria-live": "polite" },
        index < 0 ? "Case" : `Case ${(at + 1).toLocaleString()} of ${total.toLocaleString()}`),
      button("Previous case", "k", -1, at > 0),
      button("Next case", "j", 1, at + 1 < total),
    ];
  }

  function render() {
    const index = position();
    const hadFocus = list.contains(document.activeElement);
    const narrowedTo = [finding && FINDINGS[finding].label, field].filter(Boolean).join(", ");
    const showAll = () => narrow({ finding: "", field: "" });
    paint(title, [page.total, narrowedTo], () => [
      h("h2", count(page.total, "case")),
      h("span.muted.words", narrowedTo || "worst first"),
      narrowedTo && h("button.small", { type: "button", onclick: showAll }, "Show all"),
    ]);
    paint(list, [page.cases, index], () => {
      return page.cases.map((item, at) => entry(item, at === index, at === Math.max(0, index), pick));
    });
    const current = list.querySelector("[aria-current]");
    if (hadFocus) current?.focus({ preventScroll: true });
    // Only the list scrolls. `scrollIntoView` would move the page too.
    if (current) {
      const end = current.offsetTop + current.offsetHeight - list.clientHeight;
      list.scrollTop = Math.min(current.offsetTop, Math.max(list.scrollTop, end));
    }
    const paging = { offset: page.offset, size: PAGE_SIZE, total: page.total, label: "Pages of cases" };
    paint(pages, paging, () => pager(paging, (to) => turnTo(to, 0)));
    paint(steps, { index, offset: page.offset, total: page.total }, stepButtons);
    split.hidden = chosen === null;
    const why = narrowedTo ? "No case matches." : `No case has been compared${replay.finished ? "" : " yet"}.`;
    paint(none, [split.hidden, why], () => split.hidden && empty(why));
    showCase();
  }

  /** Fetches the page at `offset`. With an `index`, it chooses the case at that place on it. */
  async function load(index) {
    pageRequest.abort();
    pageRequest = new AbortController();
    const until = AbortSignal.any([signal, pageRequest.signal]);
    const route = path`replays/${id}/cases` + query({ finding, field, offset, limit: PAGE_SIZE });
    const answer = await get(route, until).catch((error) => {
      if (!until.aborted) throw error;
    });
    if (until.aborted) return;
    if (answer.cases.length === 0 && offset > 0) {
      offset = 0;
      return load(index);
    }
    page = { ...answer, offset };
    if (index !== undefined || chosen === null) chosen = page.cases.at(index ?? 0)?.run_id ?? null;
    fill(errors);
    render();
  }

  async function turnTo(nextOffset, index) {
    offset = nextOffset;
    await load(index).then(() => signal.aborted || remember(), (error) => fill(errors, problem(error)));
  }

  function narrow(change) {
    finding = change.finding ?? finding;
    field = change.field ?? field;
    onFilter();
    turnTo(0, 0);
  }

  function choose(runId) {
    chosen = runId;
    remember();
    render();
  }

  function pick(runId) {
    choose(runId);
    // On a phone the case is below the list.
    const { top } = detail.getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) detail.scrollIntoView();
  }

  function move(by) {
    const index = position() + by;
    if (page.cases[index]) choose(page.cases[index].run_id);
    else if (index < 0 && page.offset > 0) turnTo(Math.max(0, page.offset - PAGE_SIZE), -1);
    else if (index >= 0 && page.offset + index < page.total) turnTo(page.offset + index, 0);
  }

  function onListKey(event) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(by);
  }

  addEventListener("keydown", (event) => {
    const by = { j: 1, k: -1 }[event.key];
    const isTyping = event.target.closest("input, textarea, select, dialog");
    if (by && replay && !isTyping && !event.ctrlKey && !event.metaKey && !event.altKey) move(by);
  }, { signal });

  async function update(next) {
    replay = next;
    const state = JSON.stringify([replay.summary.compared, replay.finished]);
    if (state === loadedAt) return;
    const isLinkedTo = loadedAt === null && chosen !== null;
    // A page that the user is turning to brings the news with it.
    if (page.offset === offset) await load();
    loadedAt = state;
    if (isLinkedTo) title.scrollIntoView();
  }

  return { nodes: h("div.stack", title, errors, none, split), update, narrow, filter: () => ({ finding, field }) };
}
