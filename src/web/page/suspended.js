// The sleeps, signals, keys and start time that a run waits for, with the buttons that wake it and signal it.

import { newKey, path, post } from "./api.js";
import { attempt, badge, field, fill, h, keyed, paint } from "./dom.js";
import { place, runLink, time } from "./format.js";
import { typed } from "./json.js";

const SHOWN = 10;

function places(entries) {
  const line = (entry) => h("p.words",
    "Step ", h("strong", place(entry)),
    entry.since && [" since ", time(entry.since)],
    entry.until && [", until ", time(entry.until)]);
  const unshown = entries.length - SHOWN;
  return [entries.slice(0, SHOWN).map(line), unshown > 0 && h("p.muted", `and ${unshown} more`)];
}

/** `send` makes the request. */
function card({ label, title, controls, action, send }) {
  const errors = h("div");
  const outcome = h("p.muted", { role: "status" });
  const act = async () => {
    fill(outcome);
    const { isStored } = await send();
    fill(outcome, isStored ? "It is stored, and takes effect when a leader is back." : "Sent.");
    dispatchEvent(new Event("settled"));
  };
  const node = h("article.card.wait.suspended", { "aria-label": label },
    h("header", h("h2.words", title), badge("suspended")),
    h("div.places"),
    controls,
    errors,
    h("div.actions", h("button", { onclick: () => attempt(node, errors, act) }, action), outcome));
  return node;
}

function sleepCard(run) {
  const send = () => post(path`runs/${run}/wake`, {});
  return card({ label: "sleep", title: "It sleeps", action: "Wake now", send });
}

function signalCard(run, name) {
  // The key lasts until the signal is sent or edited, so sending again after a lost answer makes no second signal.
  let key = newKey();
  const editor = h("textarea", { rows: 2, spellcheck: "false", oninput: () => (key = newKey()) }, "{}");
  const send = async () => {
    const sent = await post(path`runs/${run}/signals/${name}`, { input: typed(editor) }, { "idempotency-key": key });
    key = newKey();
    return sent;
  };
  const title = ["It waits for the signal ", h("code", name)];
  return card({ label: `signal ${name}`, title, controls: field("Payload", editor), action: "Send the signal", send });
}

/** A wait that no button ends: for a key, or for the start time. */
function plainWait({ kind, name, until, held_by: holders = [] }) {
  if (kind === "start") return h("p.notice", "It starts at ", time(until), ".");
  const link = (id) => [" ", runLink(id)];
  const held = holders.length > 0 && [", held by", holders.slice(0, SHOWN).map(link)];
  return h("p.notice", "It waits for the key ", h("code", name), held, ".");
}

/** One card for all the sleeps, since they are woken together, and one for each name of a signal. */
export function suspendedList(run) {
  const cards = h("div.stack");
  const rest = h("p.muted");
  const plain = h("div.stack");
  const update = (suspended, total) => {
    const known = suspended.filter(({ kind }) => ["sleep", "signal"].includes(kind));
    const others = suspended.filter(({ kind }) => ["key", "start"].includes(kind));
    paint(plain, others.slice(0, SHOWN), (shown) => shown.map(plainWait));
    const groups = Map.groupBy(known, ({ kind, name }) => (kind === "sleep" ? kind : `${kind} ${name}`));
    const render = ([, [{ kind, name }]]) => (kind === "sleep" ? sleepCard(run) : signalCard(run, name));
    keyed(cards, [...groups].slice(0, SHOWN), ([key]) => key, render);
    for (const node of cards.children) paint(node.querySelector(".places"), groups.get(node.dataset.key), places);
    const unshown = [...groups.values()].slice(SHOWN).flat().length + total - suspended.length;
    rest.textContent = unshown > 0 ? `It waits for ${unshown.toLocaleString()} more.` : "";
  };
  return { nodes: [plain, cards, rest], update };
}
