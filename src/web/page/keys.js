// The queues of keys: who has each key, and who waits for it.

import { get, path, poll, query } from "./api.js";
import { empty, h, heading, pager, paint, table } from "./dom.js";
import { count, runLink, time } from "./format.js";

const QUEUES_ON_A_PAGE = 20;
const TICKETS_ON_A_PAGE = 50;
const COLUMNS = [{ title: "Run", kind: "run" }, "State", { title: "Place", kind: "number" }, "Queued"];

/** `ahead` is how many tickets come before those of `queue`. */
function queueCard(queue, ahead, footer) {
  const row = (ticket, index) => [
    [
      runLink(ticket.run_id),
      ticket.root_run_id !== ticket.run_id && h("p.muted", "part of ", runLink(ticket.root_run_id)),
    ],
    h("span.badge", { "data-status": ticket.holds ? "running" : "pending" }, ticket.holds ? "has the key" : "waits"),
    (ahead + index + 1).toLocaleString(),
    time(ticket.since),
  ];
  const holding = Math.min(queue.length, queue.max);
  const key = queue.key ?? queue.id;
  return h("section.card.queue", { "aria-label": `${queue.target} ${key}` },
    h("header",
      h("h2", h("span.muted", `${queue.target} / `), h("span.words", key)),
      queue.key === null && h("small", "This is a digest. The key shows once a leader has taken the first run."),
      h("span.muted", `${holding} of ${queue.max} in use, ${(queue.length - holding).toLocaleString()} waiting`)),
    table(COLUMNS, queue.tickets.map(row), { stacked: true }),
    footer);
}

export function keysView({ offset: given }, signal) {
  let offset = Math.max(0, Number.parseInt(given) || 0);
  const errors = h("div");
  const summary = h("span.muted");
  const list = h("div.stack");
  const turnTo = (to) => {
    offset = to;
    history.pushState(null, "", `#/keys${query({ offset })}`);
    wake();
  };
  const render = ({ queues, total, uncounted, from }) => {
    if (total === 0) {
      return empty("No run has a key.", "The runs of a target with ", h("code", "per_key"), " take turns here.");
    }
    const whole = (queue) => h("a", { href: path`#/keys/${queue.id}` }, `See all ${queue.length.toLocaleString()}`);
    return [
      uncounted > 0 && h("p.caveat", `${count(uncounted, "place")} are not counted in these queues.`),
      h("div.queues", queues.map((queue) => queueCard(queue, 0, queue.next !== null && h("p", whole(queue))))),
      pager({ offset: from, size: QUEUES_ON_A_PAGE, total }, turnTo),
    ];
  };
  const wake = poll(signal, errors, async () => {
    const from = offset;
    const page = await get(`keys${query({ offset: from, limit: QUEUES_ON_A_PAGE })}`, signal);
    // The queues of this page have emptied.
    if (from > 0 && from >= page.total) {
      offset = Math.max(0, Math.ceil(page.total / QUEUES_ON_A_PAGE) - 1) * QUEUES_ON_A_PAGE;
      history.replaceState(null, "", `#/keys${query({ offset })}`);
      wake();
      return;
    }
    summary.textContent = page.total > 0 ? `${count(page.total, "key")}, ${count(page.tickets, "place")}` : "";
    paint(list, { ...page, from }, render);
  });
  return [heading("Keys", summary), errors, list];
}

/** One queue. `ahead` numbers the tickets of a later page, as they stood when its link was made. */
export function keyView({ id, after = "", ahead: given }, signal) {
  const ahead = Number.parseInt(given) || 0;
  const errors = h("div");
  const content = h("div.stack");
  const link = (parameters) => path`#/keys/${id}` + query(parameters);
  const render = (queue) => {
    if (queue === null) return empty("No run has this key or waits for it.", "Its queue has emptied.");
    const later = link({ after: queue.next, ahead: ahead + queue.tickets.length });
    return queueCard(queue, ahead, (after || queue.next) && h("div.pager",
      after && h("a.button", { href: link({}) }, "Front"),
      queue.next && h("a.button", { href: later }, "Later")));
  };
  poll(signal, errors, async () => {
    const route = path`keys/${id}` + query({ after, limit: TICKETS_ON_A_PAGE });
    const queue = await get(route, signal).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    paint(content, queue, render);
  });
  return [heading("The queue of a key", h("a", { href: "#/keys" }, "All keys")), errors, content];
}
