// The schedules of the manifest, with the buttons that pause, resume and run them.

import { get, path, poll, post, query } from "./api.js";
import { attempt, badge, empty, facts, fill, h, heading, keyed, paint, sentence, table } from "./dom.js";
import { count, runLink, time } from "./format.js";

const SKIP_REASONS = {
  overlap: "The previous run was unfinished",
  late: "It was too late to catch up",
  paused: "The schedule was paused",
  bad_input: "The input was refused",
};

function details(schedule) {
  const { last, queued } = schedule;
  return [
    schedule.problem && h("p.caveat", "It does not run as the manifest says: ", sentence(schedule.problem)),
    facts([
      ["Target", schedule.target],
      ["Runs", schedule.cron ? [h("code", schedule.cron), ` in ${schedule.timezone}`] : `every ${schedule.every}`],
      ["Next time", schedule.next ? time(schedule.next) : "none"],
      ["Last time", last ? time(last.scheduled_at) : "none yet"],
      ["Last run", last && (last.status ? [runLink(last.run_id), " ", badge(last.status)] : "no longer kept")],
      ["Queued", queued.length > 0 && [`${count(queued.length, "time")}, from `, time(queued[0])]],
      ["On overlap", schedule.overlap],
      ["Catches up within", schedule.catch_up],
    ]),
  ];
}

function skippedTable(skipped) {
  const row = (times) => [
    [SKIP_REASONS[times.reason] ?? times.reason, times.detail && h("p.words.muted", sentence(times.detail))],
    time(times.first),
    time(times.last),
    times.count?.toLocaleString() ?? "very many",
  ];
  const columns = ["Why", "First", "Last", { title: "Times", kind: "number" }];
  return table(columns, skipped.toReversed().map(row), { stacked: true, label: "Skipped times" });
}

/** Its buttons and its fold stay in place, so that they keep their focus and state while the times move on. */
function scheduleCard(name, refresh) {
  let isPaused = false;
  const state = h("span");
  const body = h("div.stack");
  const notice = h("div", { role: "status" });
  const summary = h("summary");
  const skippedTimes = h("div.unfolded");
  const skipped = h("details", summary, skippedTimes);

  const update = (schedule) => {
    isPaused = schedule.paused;
    toggle.textContent = isPaused ? "Resume" : "Pause";
    paint(state, isPaused, () => badge(isPaused ? "paused" : "active"));
    paint(body, schedule, details);
    const total = schedule.skipped.reduce((sum, times) => sum + (times.count ?? Infinity), 0);
    skipped.hidden = total === 0;
    summary.textContent = `Skipped lately: ${total === Infinity ? "very many times" : count(total, "time")}`;
    paint(skippedTimes, schedule.skipped, skippedTable);
  };
  const pauseOrResume = async () => {
    update((await post(path`schedules/${name}/${isPaused ? "resume" : "pause"}`, {})).report);
    refresh();
  };
  const runNow = async () => {
    const { report } = await post(path`schedules/${name}/run`, {});
    fill(notice, h("p.notice", "Started ", runLink(report.run_id), "."));
  };
  const toggle = h("button", { onclick: () => attempt(node, notice, pauseOrResume) });
  const node = h("section.card.schedule", { "aria-label": name },
    h("header",
      h("h2", name),
      state,
      h("div.actions",
        h("a", { href: `#/runs${query({ label: `schedule=${name}` })}` }, "Its runs"),
        toggle,
        h("button", { onclick: () => attempt(node, notice, runNow) }, "Run now"))),
    notice,
    body,
    skipped);
  return { node, update };
}

export function schedulesView(_, signal) {
  const errors = h("div");
  const none = h("div");
  const list = h("div.stack");
  const cards = new Map();
  const wake = poll(signal, errors, async () => {
    const { schedules } = await get("schedules", signal);
    for (const schedule of schedules) {
      if (!cards.has(schedule.name)) cards.set(schedule.name, scheduleCard(schedule.name, wake));
      cards.get(schedule.name).update(schedule);
    }
    keyed(list, schedules, ({ name }) => name, ({ name }) => cards.get(name).node);
    const hint = ["Add a table ", h("code", "[schedules.NAME]"), " to muster.toml."];
    paint(none, schedules.length, (length) => length === 0 && empty("There are no schedules.", hint));
  });
  const zone = h("span.muted", `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}`);
  return [heading("Schedules", zone), errors, list, none];
}
