// The list of runs, filtered and paged.

import { get, poll, query } from "./api.js";
import { badge, empty, field, fill, h, heading, paint, select, table } from "./dom.js";
import { chips, cost, duration, runLink, time } from "./format.js";

const STATUSES = ["pending", "running", "waiting", "complete", "partial", "failed", "cancelled"];
const AGES = [["", "Any time"], ["1h", "Last hour"], ["1d", "Last day"], ["7d", "Last week"]];
const PAGE = 25;

export function runsView({ status = "", target = "", session_id = "", label = "", since = "", before = "" }, signal) {
  const [errors, filters, list] = [h("div"), h("div.filters"), h("div")];
  const chosen = () => ({ status, target, session_id, label, since });
  const link = (before) => `#/runs${query({ ...chosen(), before })}`;
  const options = (names) => [["", "All"], ...names.map((name) => [name, name])];

  // A filter changes the URL without a new view, so that it keeps the focus while the arrow keys change it.
  const filter = (change) => (value) => {
    change(value);
    before = "";
    history.replaceState(null, "", link());
    wake();
  };

  const text = (value, placeholder, change) =>
    h("input", { type: "search", value, placeholder, size: 14, onchange: (event) => filter(change)(event.target.value) });

  const render = ({ runs, next }) => {
    const row = (run) => [
      runLink(run.run_id),
      run.target,
      badge(run.status),
      time(run.created_at),
      run.duration_ms != null && duration(run.duration_ms),
      cost(run),
      run.session_id,
      chips(Object.entries(run.labels).map(([name, value]) => `${name}=${value}`)),
    ];
    const none = query({ ...chosen(), before })
      ? empty("No run matches.", "Change the filters to see others.")
      : empty("There are no runs yet.", h("a", { href: "#/start" }, "Start one"), ", or use ", h("code", "muster run"), ".");
    return [
      runs.length ? table(["Run", "Target", "Status", "Created", "Took", "Cost", "Session", "Labels"], runs.map(row)) : none,
      h("div.actions", before && h("a.button", { href: link() }, "Newest"), next && h("a.button", { href: link(next) }, "Older")),
    ];
  };

  const wake = poll(signal, errors, async () => {
    if (!filters.hasChildNodes()) {
      const names = (await get("targets", signal)).targets.map(({ name }) => name);
      fill(filters,
        field("Status", select(options(STATUSES), status, filter((value) => (status = value)))),
        field("Target", select(options([...new Set([...names, target])].filter(Boolean)), target, filter((value) => (target = value)))),
        field("Submitted", select(AGES.some(([age]) => age === since) ? AGES : [...AGES, [since, since]], since, filter((value) => (since = value)))),
        field("Session", text(session_id, "id", (value) => (session_id = value))),
        field("Label", text(label, "key=value", (value) => (label = value))));
    }
    const page = await get(`runs${query({ ...chosen(), before, limit: PAGE })}`, signal);
    paint(list, { ...page, ...chosen(), before }, render);
  });
  return [heading("Runs", filters), errors, list];
}
