// A session as a chat across its runs, the oldest at the top.

import { get, poll, query } from "./api.js";
import { exchangeView } from "./conversation/exchange.js";
import { attempt, empty, h, heading, keyed, paint } from "./dom.js";
import { cost, count, isFinished } from "./format.js";

const PAGE = 20;
/** A browser opens only six connections to a server, and each run that is followed keeps one. */
const MAX_FOLLOWED = 2;

const isAtEnd = () => innerHeight + scrollY >= document.documentElement.scrollHeight - 40;
const scrollToEnd = () => scrollTo(0, document.documentElement.scrollHeight);

/** Keeps the end of the page in view while `node` grows, until the reader scrolls up. */
function stickToEnd(node, signal) {
  let sticks = true;
  let lastScroll = scrollY;
  const onScroll = () => {
    sticks = isAtEnd() || (sticks && scrollY >= lastScroll);
    lastScroll = scrollY;
  };
  addEventListener("scroll", onScroll, { signal });
  // What the reader opens or answers must stay where it is.
  node.addEventListener("click", () => (sticks = false));
  const observer = new ResizeObserver(() => (sticks ? scrollToEnd() : (sticks = isAtEnd())));
  observer.observe(node);
  signal.addEventListener("abort", () => observer.disconnect());
}

export function sessionView({ id }, signal) {
  const errors = h("div");
  const olderErrors = h("div");
  const totals = h("div.totals");
  const none = h("div");
  const list = h("div.exchanges");
  const older = h("button.small", { type: "button", hidden: true, onclick: showOlder }, "Show earlier runs");
  const chat = h("div.session-chat", older, olderErrors, list, none, errors);
  /** The views of the runs by their ids, oldest first. */
  let views = new Map();
  /** Where the earlier runs begin, if there are any. */
  let before = null;

  const listRuns = (before) => get(`runs${query({ session_id: id, limit: PAGE, before })}`, signal);

  /** Loads the views of runs that are listed newest first, and returns them oldest first. */
  async function loadViews(runs) {
    const added = runs.toReversed().map((run) => [run.run_id, exchangeView(run.run_id, signal, () => wake())]);
    await Promise.all(added.map(([, view]) => view.load()));
    return added;
  }

  function render() {
    keyed(list, [...views], ([runId]) => runId, ([, view]) => view.node);
    older.hidden = !before;
    const costs = [...views.values()].map((view) => view.cost()).filter((it) => it != null);
    const total = costs.length > 0 && cost({ cost: costs.reduce((sum, it) => sum + it) });
    const runs = `${before ? "The last " : ""}${count(views.size, "run")}`;
    paint(totals, { runs, total }, () => views.size > 0 && [h("span", runs), total && h("span", `cost ${total}`)]);
    paint(none, views.size, () => views.size === 0 &&
      empty("This session has no runs.", "They may have expired, or have been forgotten."));
    const running = [...views.values()].filter((view) => view.status() === "running").slice(-MAX_FOLLOWED);
    for (const view of views.values()) view.setFollowed(running.includes(view));
  }

  function showOlder() {
    attempt(chat, olderErrors, async () => {
      const page = await listRuns(before);
      const added = await loadViews(page.runs.filter((run) => !views.has(run.run_id)));
      const first = list.firstElementChild;
      const top = first.getBoundingClientRect().top;
      views = new Map([...added, ...views]);
      before = page.next;
      render();
      // The reader goes on upwards from the run that was first.
      first.tabIndex = -1;
      first.focus({ preventScroll: true });
      scrollBy(0, first.getBoundingClientRect().top - top);
    });
  }

  /** The newest runs, as far back as one that is shown already. */
  async function listLatest() {
    let page = await listRuns();
    const runs = page.runs;
    while (views.size > 0 && page.next && !page.runs.some((run) => views.has(run.run_id))) {
      page = await listRuns(page.next);
      runs.push(...page.runs);
    }
    return { runs, next: page.next };
  }

  const wake = poll(signal, errors, async () => {
    const { runs, next } = await listLatest();
    const pending = new Set(runs.filter((run) => run.status === "pending").map((run) => run.run_id));
    const mayHaveChanged = ([runId, view]) =>
      !isFinished(view.status()) && !(view.status() === "pending" && pending.has(runId));
    const lastKnown = runs.findLastIndex((run) => views.has(run.run_id));
    const fresh = runs.slice(0, lastKnown < 0 ? undefined : lastKnown).filter((run) => !views.has(run.run_id));
    const [added] = await Promise.all([
      loadViews(fresh),
      ...[...views].filter(mayHaveChanged).map(([, view]) => view.load()),
    ]);
    if (views.size === 0) before = next;
    views = new Map([...views, ...added]);
    render();
  });
  addEventListener("settled", wake, { signal });
  stickToEnd(chat, signal);

  const asList = h("a.button", { href: `#/runs${query({ session_id: id })}` }, "See as a list");
  return h("div.session-chat", heading(`Session ${id}`, totals, h("div.actions", asList)), chat);
}
