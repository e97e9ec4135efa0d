// The filter of the list of runs: its form in a URL, and the controls that change it.

import { field, fill, h, paint, select } from "./dom.js";

const STATUSES = ["pending", "running", "waiting", "complete", "partial", "failed", "cancelled"];
const AGES = [["", "Any time"], ["15m", "Last 15 min"], ["1h", "Last hour"], ["1d", "Last day"], ["7d", "Last week"]];
const RANGE = "range";
const SINGLE_PARTS = ["status", "target", "session_id", "since", "until"];

/** A filter has a text for each of `SINGLE_PARTS`, which may be empty, and `labels`, each as `key=value`. */
export function readFilter(search) {
  const parts = SINGLE_PARTS.map((name) => [name, search.get(name) ?? ""]);
  return { ...Object.fromEntries(parts), labels: [...new Set(search.getAll("label"))].filter(Boolean) };
}

/** The query string of a filter, which is the same for the page and for the API. It is empty if all runs match. */
export function filterQuery({ labels, ...parts }, more = {}) {
  const pairs = [...Object.entries(parts), ...labels.map((label) => ["label", label]), ...Object.entries(more)];
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

/** A time, as opposed to a duration that counts back from now. */
const isTime = (text) => /^\d{4}-/.test(text) && !Number.isNaN(Date.parse(text));

/** What a `datetime-local` input holds for a time: the reader's own clock, with no zone. */
function localTime(text) {
  if (!isTime(text)) return "";
  const date = new Date(text);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

/** The options of a select. A value from the URL is among them even if it is unknown, so that it shows. */
function choices(names, chosen) {
  return [...new Set(["", ...names, chosen])].map((name) => [name, name || "All"]);
}

/** Calls `onchange` with each new filter. The controls are not rebuilt for it, so they keep the focus. */
export function filterControls(initial, onchange) {
  let filter = initial;
  const change = (parts) => {
    filter = { ...filter, ...parts };
    paintChips();
    onchange(filter);
  };

  const targets = select(choices([], filter.target), filter.target, (target) => change({ target }));
  const offerTargets = (names) => {
    const option = ([value, text]) => h("option", { value, selected: value === filter.target }, text);
    fill(targets, choices(names, filter.target).map(option));
  };

  const timeInput = (name) => {
    const onchange = ({ target }) => change({ [name]: target.value && new Date(target.value).toISOString() });
    const value = localTime(filter[name]);
    return h("input", { type: "datetime-local", step: 1, max: "9999-12-31T23:59", value, onchange });
  };
  const range = h("div.range");
  const showRange = () => fill(range, field("From", timeInput("since")), field("Until", timeInput("until")));
  const isRange = filter.until !== "" || !AGES.some(([age]) => age === filter.since);
  const ages = select([...AGES, [RANGE, "Between…"]], isRange ? RANGE : filter.since, (age) => {
    change({ since: age === RANGE ? "" : age, until: "" });
    if (age === RANGE) showRange();
    else fill(range);
  });
  if (isRange) showRange();

  const session = h("input", {
    type: "search",
    value: filter.session_id,
    placeholder: "id",
    onchange: () => change({ session_id: session.value }),
  });
  const label = h("input", {
    placeholder: "key=value",
    oninput: () => label.setCustomValidity(""),
    onchange: addLabel,
  });
  function addLabel() {
    const added = label.value;
    if (added === "") return;
    const key = /^[^=]+=(?=.)/.exec(added)?.[0];
    if (!key) {
      label.setCustomValidity("Write a label as key=value.");
      label.reportValidity();
      return;
    }
    label.value = "";
    // A run has one value for each key.
    change({ labels: [...filter.labels.filter((other) => !other.startsWith(key)), added] });
  }

  // The parts of the filter that no other control shows.
  const chips = h("div.filter-chips");
  function paintChips() {
    const chip = (text, without) => {
      const onclick = () => {
        change(without);
        label.focus();
      };
      return h("button", { "aria-label": `Remove ${text}`, onclick }, h("code", text), h("span.muted", "×"));
    };
    const isHidden = (name) => ages.value === RANGE && filter[name] !== "" && !isTime(filter[name]);
    paint(chips, filter, () => [
      filter.labels.map((text) => chip(text, { labels: filter.labels.filter((other) => other !== text) })),
      ["since", "until"].filter(isHidden).map((name) => chip(`${name} ${filter[name]} ago`, { [name]: "" })),
    ]);
  }
  paintChips();

  const node = h("div.run-filter", { role: "search", "aria-label": "Filter" },
    field("Status", select(choices(STATUSES, filter.status), filter.status, (status) => change({ status }))),
    field("Target", targets),
    field("Submitted", ages),
    range,
    field("Session", session),
    field("Label", label));
  return { nodes: [node, chips], offerTargets };
}
