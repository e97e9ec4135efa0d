// The list of runs, filtered and paged.

import { get, poll, query } from "./api.js";
import { badge, empty, field, fill, h, heading, paint, select, table } from "./dom.js";
import { between, isFinished, runLink, time } from "./format.js";

const STATUSES = ["pending", "running", "waiting", "complete", "partial", "failed", "cancelled"];
const PAGE = 25;

export function runsView({ status = "", target = "", before = "" }, signal) {
  const [errors, filters, list] = [h("div"), h("div.filters"), h("div")];
  const link = (before) => `#/runs${query({ status, target, before })}`;
  const options = (names) => [["", "All"], ...names.map((name) => [name, name])];

  // A filter changes the URL without a new view, so that it keeps the focus while the arrow keys change it.
  const filter = (change) => (value) => {
    change(value);
    before = "";
    history.replaceState(null, "", link());
    wake();
  };

  const render = ({ runs, next }) => {
    const row = (run) => [
      runLink(run.run_id),
      run.target,
      badge(run.status),
      time(run.created_at),
      isFinished(run.status) && between(run.created_at, run.updated_at),
    ];
    const none = status || target || before
      ? empty("No run matches.", "Change the filters to see others.")
      : empty("There are no runs yet.", h("a", { href: "#/start" }, "Start one"), ", or use ", h("code", "muster run"), ".");
    return [
      runs.length ? table(["Run", "Target", "Status", "Created", "Took"], runs.map(row)) : none,
      h("div.actions", before && h("a.button", { href: link() }, "Newest"), next && h("a.button", { href: link(next) }, "Older")),
    ];
  };

  const wake = poll(signal, errors, async () => {
    if (!filters.hasChildNodes()) {
      const names = (await get("targets", signal)).targets.map(({ name }) => name);
      fill(filters,
        field("Status", select(options(STATUSES), status, filter((value) => (status = value)))),
        field("Target", select(options([...new Set([...names, target])].filter(Boolean)), target, filter((value) => (target = value)))));
    }
    const page = await get(`runs${query({ status, target, before, limit: PAGE })}`, signal);
    paint(list, { ...page, status, target, before }, render);
  });
  return [heading("Runs", filters), errors, list];
}
