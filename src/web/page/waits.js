// Approvals, questions and escalations, with the buttons that settle them, and the dead letters.

import { failure, get, path, poll, post } from "./api.js";
import { attempt, empty, facts, field, fill, h, heading, keyed, paint, sentence, table } from "./dom.js";
import { valueForm } from "./form.js";
import { chips, place, runLink, sessionLink, time } from "./format.js";
import { payload, pretty, typed } from "./json.js";

const NAME_KEY = "muster-name";
const PAGE = 50;
/** No id of a wait has a line feed. */
const SETTLED = "settled\n";
const TITLES = {
  approve_input: "Approve the input",
  approve_output: "Approve the output",
  approve_call: "Approve the call",
  bad_input: "The input breaks its contract",
  bad_output: "The output breaks its contract",
  low_confidence: "The confidence is too low",
  revisions_exhausted: "The revisions are used up",
  changed_operation: "The handler now asks for something else",
  unreadable_result: "The handler cannot read a result",
  undo_failed: "An undo has failed",
};
/** The labels of accept, retry and fail, for the escalations that take no payload. */
const CHOICES = {
  changed_operation: ["Keep the recorded operation", "Replay the handler", "Fail the run"],
  unreadable_result: [null, "Replay the handler", "Fail the run"],
  undo_failed: ["It was done by hand", "Retry", "Give this undo up"],
};

function waitCard(wait, { linksRun }) {
  const isApproval = wait.kind === "approval";
  const isQuestion = wait.kind === "question";
  const isCall = wait.cause === "approve_call";
  const form = isQuestion && valueForm(wait.schema, "Answer");
  const errors = h("div");
  const actions = h("div.actions");
  const edited = h("div");
  const reason = h("input", { placeholder: isApproval ? "Needed to reject" : "Optional" });
  const by = h("input", { value: localStorage.getItem(NAME_KEY), placeholder: "operator", autocomplete: "name" });
  const editor = h("textarea", { rows: 8, spellcheck: "false" });
  const correction = h("div", { hidden: true }, field("Corrected payload", editor));

  const button = (selector, label, verb, more = () => ({})) => {
    const settle = async () => {
      const body = { ...more(), reason: isQuestion ? undefined : reason.value.trim() || null, by: by.value.trim() || null };
      localStorage.setItem(NAME_KEY, by.value.trim());
      const { isStored } = await post(path`waits/${wait.id}/${verb}`, body);
      const outcome = isStored ? "Your answer is stored, and takes effect when a leader is back." : "Settled.";
      fill(actions, h("p.muted", { role: "status" }, outcome));
      document.querySelector("main").focus({ preventScroll: true });
      dispatchEvent(new Event("settled"));
    };
    return h(selector, { onclick: () => attempt(card, errors, settle) }, label);
  };
  const resolve = (selector, label, action) => button(selector, label, "resolve", () => ({ action }));
  const withReason = () => {
    if (reason.value.trim()) return {};
    reason.focus();
    throw failure("A rejection needs a reason.", isCall ? "The model reads it." : "It goes back to the step as feedback.");
  };
  const correct = (event) => {
    event.target.replaceWith(button("button.primary", "Send the correction", "resolve", () => ({ action: "supply", payload: typed(editor) })));
    editor.value = pretty(wait.payload);
    correction.hidden = false;
    editor.focus();
  };
  const reject = button("button.danger", "Reject", "reject", withReason);
  const edit = () => {
    const changes = valueForm(wait.schema, "Arguments", wait.payload);
    const discard = () => {
      fill(edited);
      fill(actions, buttons()).firstChild.focus();
    };
    fill(edited, changes.nodes).querySelector(":scope > :not([hidden]) :is(input, select, textarea)")?.focus();
    fill(actions,
      button("button.primary", "Approve as edited", "approve", () => ({ input: changes.value() })),
      changes.toggle,
      h("button", { onclick: discard }, "Discard the edit"),
      reject);
  };
  const buttons = () => {
    if (isQuestion) return [button("button.primary", "Send the answer", "answer", () => ({ input: form.value() })), form.toggle];
    if (isApproval) return [button("button.primary", "Approve", "approve"), isCall && h("button", { onclick: edit }, "Edit"), reject];
    const [accept, retry, fail] = CHOICES[wait.cause] ?? ["Accept as it is", "Retry", "Fail the run"];
    return [
      !CHOICES[wait.cause] && h("button.primary", { onclick: correct }, "Correct the payload"),
      accept !== null && !wait.cause.startsWith("bad_") && resolve("button", accept, "accept"),
      resolve("button", retry, "retry"),
      resolve("button.danger", fail, "fail"),
    ];
  };
  fill(actions, buttons());

  const mismatchRows = wait.mismatches.map(({ path, expected, actual }) => [h("code", path), expected, actual]);
  const card = h(`article.card.wait.${wait.kind}`, { "aria-label": `${wait.kind} ${wait.id}` },
    h("header",
      h("h2.words", isQuestion ? wait.reason : TITLES[wait.cause] ?? wait.cause),
      h("span.badge", { "data-status": wait.kind === "escalation" ? "failed" : "waiting" }, wait.kind)),
    facts([
      ["Run", linksRun && runLink(wait.run_id)],
      ["Part of", linksRun && wait.root_run_id !== wait.run_id && runLink(wait.root_run_id)],
      ["Session", sessionLink(wait.session_id)],
      ["Step", place(wait)],
      ["From", wait.producer],
      [isCall ? "Tool" : "To", wait.consumer],
      ["Contract", wait.contract && chips([wait.contract])],
      ["Since", time(wait.since)],
      ["Until", wait.until && time(wait.until)],
    ]),
    mismatchRows.length ? table(["Field", "Expected", "Found"], mismatchRows) : !isQuestion && h("p.words", sentence(wait.reason)),
    !(isQuestion && wait.payload === null) && payload(wait.payload, wait.mismatches),
    isQuestion ? form.nodes : isApproval ? edited : correction,
    errors,
    h("div.answer", !isQuestion && field("Reason", reason), field("Your name", by), actions));
  return card;
}

const settledPlace = ({ height }) => h("div.empty.settled", { style: { height: `${height}px` } }, h("p", "Settled."));

/** Shows the oldest waits, and says how many follow. */
export function waitList(options) {
  const rest = h("p.muted");
  // While the pointer is here, a wait that is settled keeps its room. Otherwise the next one's buttons would move
  // under a click that was meant for it.
  const cards = h("div.stack", {
    onpointerenter: (event) => (isPointedAt = event.pointerType === "mouse"),
    onpointerleave: () => {
      isPointedAt = false;
      draw();
    },
  });
  let isPointedAt = false;
  let shown = [];
  const draw = () => {
    const open = new Map(shown.map((wait) => [wait.id, wait]));
    // Room is kept only for the sake of cards that were there before, and are still open.
    const hasNeighbours = [...cards.children].some((card) => open.has(card.dataset.key));
    const earlier = isPointedAt && hasNeighbours ? [...cards.children] : [];
    const places = earlier.map(({ dataset: { key }, offsetHeight: height }) =>
      open.get(key) ?? { id: key.startsWith(SETTLED) ? key : SETTLED + key, height });
    const entries = [...new Set([...places, ...shown])];
    const render = (entry) => (entry.kind ? waitCard(entry, options(entry)) : settledPlace(entry));
    keyed(cards, entries, ({ id }) => id, render);
  };
  const update = (waits, total = waits.length) => {
    shown = waits.slice(0, PAGE);
    draw();
    const more = total - Math.min(waits.length, PAGE);
    rest.textContent = more > 0 ? `${more} more appear as these are settled.` : "";
  };
  return { nodes: [cards, rest], update };
}

function deadLetters({ dead_letters: letters, total }) {
  const row = (letter) => [time(letter.timestamp), letter.by, h("code", letter.cause), letter.detail];
  return total > 0 && [
    h("h2", "Dead letters"),
    h("p.muted", `Messages that were refused: the newest ${letters.length} of ${total}.`),
    table(["Time", "Refused by", "Cause", "Detail"], letters.toReversed().map(row)),
  ];
}

export function waitsView(_, signal) {
  const errors = h("div");
  const none = h("div");
  const dead = h("section");
  const list = waitList(() => ({ linksRun: true }));
  const wake = poll(signal, errors, async () => {
    const [{ waiting, total }, letters] = await Promise.all([get(`waits?limit=${PAGE}`, signal), get("dead-letters?limit=20", signal)]);
    list.update(waiting, total);
    paint(none, waiting.length, (length) => length === 0 && empty("Nothing waits for a person.", "Approvals, questions and escalations appear here."));
    paint(dead, letters, deadLetters);
  });
  addEventListener("settled", wake, { signal });
  return [heading("Waiting"), errors, list.nodes, none, dead];
}
