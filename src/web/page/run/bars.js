// The bars of a waterfall, and what they say in words.

import { h } from "../dom.js";
import { between, count, duration } from "../format.js";

const KINDS = {
  queued: "Queued",
  work: "Working",
  backoff: "Backoff",
  suspended: "Suspended",
  sleep: "Sleeping",
  signal: "Waiting for a signal",
  person: "Waiting for a person",
  key: "Waiting for a key",
  delay: "Waiting for its start time",
  items: "Working on the items",
  reused: "Reused from an earlier run",
  omitted: "Many more starts",
};
const ENDINGS = {
  failed: "Failed",
  cancelled: "Cancelled",
  handed_back: "Handed back",
  worker_died: "Its worker died",
  replica_lost: "Its replica was lost",
  interrupted: "Interrupted",
};
const CAUSES = {
  crash: "after a crash",
  deploy: "after its replica handed it back, as in a deploy",
  interruption: "after its replica stopped or died",
  retry: "after a failure",
  old_replica: "because a replica was too old for its input",
  resume: "after a suspension",
  gate: "because the gate refused its result",
  revision: "for a revision",
  person: "because a person asked for it",
};

export const barName = (bar) => ENDINGS[bar.ended] ?? KINDS[bar.kind] ?? bar.kind;

/** How long a bar has lasted. `now` is the server's time, in milliseconds. */
export const barLength = (bar, now) => (bar.to ? Date.parse(bar.to) : now) - Date.parse(bar.from);

/** Why the start that begins with the bar at `index` took place. */
export function restartReason(bars, index) {
  const { cause } = bars[index];
  const reason = `Started again ${CAUSES[cause] ?? `(${cause})`}`;
  const backoff = bars[index - 1];
  if (cause !== "retry" || backoff?.kind !== "backoff") return reason;
  const error = bars[index - 2]?.text;
  return `${reason} and a backoff of ${between(backoff.from, backoff.to)}${error ? `: ${error}` : ""}`;
}

/** One line for each new start. Resumptions are routine, so they are only counted. */
export function restartReasons(bars) {
  const indexes = [...bars.keys()].filter((index) => bars[index].cause && bars[index].cause !== "resume");
  const resumptions = bars.filter((bar) => bar.cause === "resume").length;
  const atLeast = bars.some((bar) => bar.kind === "omitted") ? "more than " : "";
  const resumed = resumptions > 0 ? [`Resumed after ${atLeast}${count(resumptions, "suspension")}`] : [];
  return [...indexes.map((index) => restartReason(bars, index)), ...resumed];
}

/** The colour of a bar. That of a whole list is the status of its step. */
export function barTone(bar, status) {
  if (bar.kind === "items") return status;
  if (bar.kind === "person") return "waiting";
  if (bar.kind === "backoff") return "failed";
  if (bar.kind !== "work") return bar.kind === "queued" || bar.kind === "reused" ? "pending" : "suspended";
  if (bar.to === null || bar.ended === "suspended") return "running";
  return ["complete", "partial", "cancelled"].includes(bar.ended) ? bar.ended : "failed";
}

/**
 * A bar, placed by the variables of the waterfall: `--start`, `--span` and `--now`, in milliseconds from `origin`. So
 * open bars grow, and all change their scale, without being rendered again.
 */
export function barNode(bar, status, origin) {
  const from = Date.parse(bar.from) - origin;
  const to = bar.to ? Date.parse(bar.to) - origin : "var(--now)";
  const style = {
    left: `calc((${from} - var(--start)) / var(--span) * 100%)`,
    width: `calc((${to} - ${from}) / var(--span) * 100%)`,
  };
  const length = bar.to && duration(barLength(bar));
  const title = [barName(bar), length, bar.text, bar.replica].filter(Boolean).join(" · ");
  return h("span.fall-bar", { style, title, "data-kind": bar.kind, "data-status": barTone(bar, status) });
}

export function legend() {
  const entries = [
    ["queued", "pending", "Queued"],
    ["work", "complete", "Work"],
    ["work", "failed", "Failed or lost"],
    ["backoff", "failed", "Backoff"],
    ["sleep", "suspended", "Time, signal or key"],
    ["person", "waiting", "Person"],
  ];
  const entry = ([kind, status, text]) =>
    h("span", h("span.fall-bar", { "data-kind": kind, "data-status": status }), text);
  return h("div.fall-legend", { "aria-hidden": "true" }, entries.map(entry));
}
