// One turn of a model: what it was sent, what it said, and its calls.

import { attempt, fill, folded, h, keyed, sentence } from "../dom.js";
import { cost, count, duration, time, tokens } from "../format.js";
import { callCard } from "./calls.js";
import { content, message, words } from "./content.js";

const caveats = (texts) => texts.map((text) => h("p.caveat", sentence(text)));

/** The tokens, the cost and the time of calls to a model. */
export function usageFacts(usage) {
  const cached = usage.cached_tokens ? ` (${usage.cached_tokens.toLocaleString()} cached)` : "";
  const facts = [tokens(usage) + cached, usage.cost != null && `cost ${cost(usage)}`, duration(usage.model_ms)];
  return facts.filter(Boolean).map((text) => h("span", text));
}

function pastMessage({ role, content: said, calls }, { agent, runId }) {
  return message(role, h("strong", role === "user" ? "Request" : agent),
    content(said),
    calls.map((call) => callCard(call, runId)));
}

function history(turn, context) {
  const errors = h("div");
  const messages = h("div.chat", h("p.muted", "Loading…"));
  attempt(messages, errors, async () => {
    const setup = await context.setupWithHistory(turn.position);
    const lost = setup.caveats.filter((text) => !turn.setup.caveats.includes(text));
    fill(messages, caveats(lost), setup.history.map((past) => pastMessage(past, context)));
  });
  return [errors, messages];
}

function toolList(tools) {
  const entry = ({ name, description }) => h("div", h("dt", h("code", name)), h("dd.words", description));
  return h("dl.tools", tools.map(entry));
}

function setupParts(turn, context) {
  const { system, history_turns: earlier, tools, schema, request } = turn.setup;
  return [
    h("div.setup",
      system && folded("System message", () => words(system)),
      tools?.length > 0 && folded(`${count(tools.length, "tool")} offered`, () => toolList(tools)),
      schema && folded("Schema of the answer", () => content({ text: schema })),
      earlier > 0 && folded(`${count(earlier, "earlier turn")} of the session`, () => history(turn, context))),
    caveats(turn.setup.caveats),
    message("user", h("strong", "Request"), content(request)),
  ];
}

function sent(turn, context) {
  const changed = () => folded("From here on, the model was sent another prompt or other tools", () =>
    h("div.chat", setupParts(turn, context)));
  return [
    turn.setup && (turn.is_first ? setupParts(turn, context) : h("div.setup", changed())),
    turn.told.map((text) => message("muster", h("strong", "Muster to the model"), words(text))),
  ];
}

function answer(turn, context, calls) {
  const header = [
    h("strong", context.agent),
    turn.model && h("code", turn.model),
    usageFacts(turn.usage),
    turn.ended_at && time(turn.ended_at),
  ];
  return message("assistant", header,
    turn.reasoning && h("div.reasoning", folded("Reasoning", () => words(turn.reasoning))),
    content({ text: turn.text }),
    !turn.text && turn.calls.length === 0 && h("p.muted", "It said nothing."),
    caveats([...(turn.cut_off ? ["The answer was cut off at `max_tokens`."] : []), ...turn.caveats]),
    calls);
}

/**
 * Only the calls of a stored turn change, so `update` touches nothing else, and only the cards that differ. `context`
 * has `runId`, `agent`, `callsOnly` and `setupWithHistory(position)`.
 */
export function turnView(turn, context) {
  const calls = h("div.calls");
  const node = h("div.turn", context.callsOnly ? calls : [sent(turn, context), answer(turn, context, calls)]);
  const update = (latest) => {
    // A stored result never changes, and may be large.
    const keyOf = ([index, call]) => JSON.stringify([index, { ...call, arguments: null, result: !call.result }]);
    keyed(calls, [...latest.calls.entries()], keyOf, ([, call]) => callCard(call, context.runId));
  };
  update(turn);
  return { node, update };
}
