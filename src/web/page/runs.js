// The list of runs, filtered and paged.

import { get, path, poll } from "./api.js";
import { cancelMatching, retryMatching } from "./bulk.js";
import { attempt, badge, empty, fill, h, heading, paint, table } from "./dom.js";
import { filterControls, filterQuery, readFilter } from "./filters.js";
import { cost, duration, labelLinks, runLink, sessionLink, time } from "./format.js";

const PAGE = 25;
const COLUMNS = [
  { title: "Run", kind: "run" },
  "Status",
  { title: "Target", kind: "target" },
  { title: "Input", kind: "preview" },
  "Submitted",
  { title: "Took", kind: "number" },
  { title: "Cost", kind: "number" },
  { title: "Session", kind: "session" },
  { title: "Labels", kind: "labels" },
];

function preview({ input_preview: text, input_size: size }) {
  if (text != null) return text && h("span", { title: text }, text);
  return size != null && h("span", `${Math.round(size / 1024).toLocaleString()} KiB of input`);
}

function row(run) {
  return [
    runLink(run.run_id),
    badge(run.status),
    run.target,
    preview(run),
    time(run.created_at),
    run.duration_ms != null && duration(run.duration_ms),
    cost(run),
    sessionLink(run.session_id),
    labelLinks(run.labels),
  ];
}

function runTable({ runs, next, filter, before }) {
  const link = (before) => `#/runs${filterQuery(filter, { before })}`;
  const isInOrderOfSubmits = filter.session_id || filter.labels.length > 0;
  const hint = [h("a", { href: "#/start" }, "Start one"), ", or use ", h("code", "muster run"), "."];
  const none = filterQuery(filter, { before })
    ? empty("No run matches.", "Change the filters to see others.")
    : empty("There are no runs yet.", hint);
  return [
    runs.length ? table(COLUMNS, runs.map(row), { stacked: true, label: "Runs" }) : none,
    runs.length > 1 && !isInOrderOfSubmits && h("small", "The run that changed last comes first."),
    (before || next) && h("div.pager",
      before && h("a.button", { href: link() }, "Newest"),
      next && h("a.button", { href: link(next) }, "Older")),
  ];
}

function jumpForm() {
  const id = h("input", { "aria-label": "Run id", placeholder: "Run id", required: true, spellcheck: "false" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = path`#/runs/${id.value.trim()}`;
  };
  return h("form.jump", { onsubmit }, id, h("button", "Open"));
}

export function runsView({ before = "" }, signal, search) {
  let filter = readFilter(search);
  let hasTargets = false;
  const errors = h("div");
  const notice = h("div", { role: "status" });
  const list = h("div.stack.run-list");

  const bulkButton = (selector, text, act) => {
    const work = async () => {
      fill(notice, await act(filter, signal));
      wake();
    };
    return h(selector, { onclick: () => attempt(actions, notice, work) }, text);
  };
  const actions = h("div.actions", { hidden: filterQuery(filter) === "" },
    h("a", { href: "#/runs" }, "Clear the filter"),
    bulkButton("button", "Retry matching…", retryMatching),
    bulkButton("button.danger", "Cancel matching…", cancelMatching));

  // Unlike a link, this makes no new view, so the control keeps the focus.
  const controls = filterControls(filter, (changed) => {
    filter = changed;
    before = "";
    const url = `#/runs${filterQuery(filter)}`;
    if (url !== location.hash) history.pushState(null, "", url);
    actions.hidden = filterQuery(filter) === "";
    list.ariaBusy = "true";
    fill(notice);
    wake();
  });

  const wake = poll(signal, errors, async () => {
    if (!hasTargets) controls.offerTargets((await get("targets", signal)).targets.map(({ name }) => name));
    hasTargets = true;
    const asked = filter;
    const page = await get(`runs${filterQuery(asked, { before, limit: PAGE })}`, signal).catch((error) => {
      // The runs of the earlier filter must not pass for those of this one.
      if (list.ariaBusy === "true") paint(list, null, () => []);
      throw error;
    });
    if (asked !== filter) return;
    list.ariaBusy = "false";
    paint(list, { ...page, filter, before }, runTable);
  });
  return [heading("Runs", jumpForm()), h("div.toolbar", controls.nodes, actions), errors, notice, list];
}
