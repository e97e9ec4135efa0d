// What agents have told each other, and what one of them has kept.

import { get, path, poll, query } from "./api.js";
import { badge, empty, field, fill, folded, h, heading, keyed, paint, select, table } from "./dom.js";
import { runLink, time } from "./format.js";

const NEWEST = 100;
const COLUMNS = ["Time", "Event", "By", "Run", "Detail"];

function messageCard(message) {
  const row = (event) => [
    time(event.timestamp),
    event.event,
    event.by,
    event.cause.run_id && runLink(event.cause.run_id),
    event.detail,
  ];
  return h("article.card.message",
    h("header",
      h("strong", `${message.sender} → ${message.recipient}`),
      h("span.muted", `${message.kind} · tick ${message.sent_tick} · `, time(message.events[0].timestamp)),
      badge(message.status)),
    h("p.words", message.content),
    folded("History", () => table(COLUMNS, message.events.map(row), { stacked: true })));
}

function memoryCards({ agent, memories }) {
  if (!agent) return empty("Choose an agent.", "Each has a memory of its own.");
  if (memories.length === 0) return empty(`${agent} remembers nothing.`, "What it keeps of its messages appears here.");
  const card = (memory) =>
    h("article.card.message",
      h("header", h("strong", `from ${memory.sender}`), h("span.muted", `tick ${memory.tick}`), badge(memory.status)),
      h("p.words", memory.content));
  const cut = memories.length > NEWEST && h("p.muted", `The newest ${NEWEST} of ${memories.length}.`);
  return [memories.slice(-NEWEST).reverse().map(card), cut];
}

export function messagesView({ agent = "" }, signal) {
  const errors = h("div");
  const filters = h("div.filters");
  const messageList = h("div.stack");
  const none = h("div");
  const memoryList = h("div.stack");
  const choose = (name) => {
    agent = name;
    history.replaceState(null, "", `#/messages${query({ agent })}`);
    wake();
  };
  const wake = poll(signal, errors, async () => {
    if (!filters.hasChildNodes()) {
      const agents = (await get("targets", signal)).targets.filter(({ kind }) => kind === "agent");
      fill(filters, field("Agent", select([["", "All"], ...agents.map(({ name }) => [name, name])], agent, choose)));
    }
    const [{ messages }, memory] = await Promise.all([
      get(`messages${query({ agent, limit: NEWEST })}`, signal),
      agent ? get(path`agents/${agent}/memories`, signal) : {},
    ]);
    keyed(messageList, messages.reverse(), (message) => `${message.id} ${message.events.length}`, messageCard);
    const hint = ["An agent may write to those in its ", h("code", "talks_to"), "."];
    paint(none, messages.length, (length) => length === 0 && empty("There are no messages.", hint));
    paint(memoryList, memory, memoryCards);
  });
  const section = (title, ...content) => h("section", { "aria-label": title }, h("h2", title), content);
  const columns = h("div.columns", section("Latest", messageList, none), section("Memories", memoryList));
  return [heading("Messages", filters), errors, columns];
}
