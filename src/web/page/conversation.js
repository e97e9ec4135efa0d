// What a task's or a team's model was sent, and what it said, as a chat.
//
// The stored turns are polled, from the first whose calls have not all ended. Text that is not stored yet comes from
// the run's events, and is shown as a draft after them.

import { get, path, poll, query } from "./api.js";
import { callCard, isUnsettled } from "./conversation/calls.js";
import { content, draft, message } from "./conversation/content.js";
import { StreamedText, isText } from "./conversation/stream.js";
import { turnView, usageFacts } from "./conversation/turns.js";
import { h, keyed, paint, problem } from "./dom.js";
import { count } from "./format.js";

const SUMMED = ["calls", "input_tokens", "output_tokens", "cached_tokens", "model_ms"];

function totalOf(turns) {
  const usages = turns.map((turn) => turn.usage);
  const sum = (key) => usages.reduce((total, usage) => total + (usage[key] ?? 0), 0);
  return {
    ...Object.fromEntries(SUMMED.map((key) => [key, sum(key)])),
    cost: usages.some((usage) => usage.cost != null) ? sum("cost") : null,
    estimated: usages.some((usage) => usage.estimated),
  };
}

/** How many turns come before the first with a call that has not ended. */
function countSettled(turns) {
  const unsettled = turns.findIndex((turn) => turn.calls.some(isUnsettled));
  return unsettled < 0 ? turns.length : unsettled;
}

/** What is not known of a conversation, and why. */
function limitation(page, turns) {
  if (page.kind === "handler") {
    const callsItsOwnModel = turns.length === 0 && page.usage;
    return callsItsOwnModel && "This agent calls its model from its own code, so what it sent there is not recorded.";
  }
  if (turns.length === 0) return "What the model is sent is recorded with its answer, so only the request is known.";
  const lacks = page.kind === "team" ? "model and the tools" : "system message, the history, the tools and any repairs";
  return turns[0].model === null && `An earlier release stored this conversation, without the ${lacks}.`;
}

/** The streamed text that no stored turn has. */
function unstoredText(stream, { kind }, turns) {
  if (kind === "team") return stream.from(0);
  if (kind === "model") return stream.from(turns.reduce((total, turn) => total + turn.streamed, 0));
  // A handler's own text may come between the answers of its model.
  return turns.reduce((text, turn) => text.replace(turn.streamed_as ?? turn.text, ""), stream.from(0)).trim();
}

/**
 * The conversation of a task or, without `taskId`, of the run's team. It is hidden while there is nothing to show. Pass
 * the run's events to `onEvent`. With `callsOnly`, it has only the tool calls.
 */
export function conversation({ runId, taskId, signal, callsOnly = false }) {
  const route = taskId ? path`runs/${runId}/tasks/${taskId}/conversation` : path`runs/${runId}/conversation`;
  const totals = h("div.totals");
  const opening = h("div.chat");
  const stored = h("div.chat");
  const operations = h("div.calls");
  const writer = h("strong");
  const writing = draft();
  const unstored = message("assistant", writer, writing);
  const ending = h("div.chat");
  const errors = h("div");
  const more = h("button.small", { type: "button", hidden: true, onclick: showMore }, "Show more turns");
  const nodes = h("section.conversation", { "aria-label": callsOnly ? "Tool calls" : "Conversation", hidden: true },
    !callsOnly && h("header", h("h2", "Conversation"), totals),
    opening, stored, operations, !callsOnly && unstored, more, ending, errors);

  /** By task. A team's members stream too. */
  const streams = new Map();
  const views = new Map();
  let turns = [];
  /** How many of `turns` need not be fetched again. */
  let finalTurns = 0;
  let page = null;
  let request = null;
  let wantsMore = false;
  /** Brings the next poll forward. It is null while nothing is polled. */
  let wake = null;

  function streamOf(task) {
    if (!streams.has(task)) streams.set(task, new StreamedText());
    return streams.get(task);
  }

  async function setupWithHistory(position) {
    return (await get(route + query({ from: position, limit: 1, history: true }), signal)).turns[0].setup;
  }

  function renderText() {
    if (!page) return;
    const stream = page.streaming_task_id && page.next === null && streamOf(page.streaming_task_id);
    const text = stream ? unstoredText(stream, page, turns) : "";
    const awaitsAnswer = page.is_open && page.kind !== "handler" && page.next === null && !page.error &&
      !turns.at(-1)?.calls.some(isUnsettled) && (taskId || page.streaming_task_id);
    if (writing.textContent !== text) writing.textContent = text;
    writing.ariaBusy = String(page.is_open);
    unstored.hidden = !text && !awaitsAnswer;
    for (const row of stored.querySelectorAll("[data-task]")) {
      const ofMember = streams.get(row.dataset.task)?.from(0) ?? "";
      row.querySelector(".streaming").textContent = ofMember;
      row.hidden = !ofMember;
    }
    nodes.hidden = page.kind === "handler" && turns.length === 0 && !text && !page.usage;
  }

  function renderTurns() {
    const context = { runId, agent: page.agent, callsOnly, setupWithHistory };
    for (const turn of page.turns) {
      if (views.has(turn.position)) {
        views.get(turn.position).update(turn);
      } else {
        views.set(turn.position, turnView(turn, context));
        stored.append(views.get(turn.position).node);
      }
    }
  }

  function render() {
    const usage = turns.length > 0 && page.next === null ? totalOf(turns) : page.usage;
    paint(totals, usage, () => usage && [h("span", count(usage.calls, "model call")), usageFacts(usage)]);
    const note = !callsOnly && limitation(page, turns);
    const showsRequest = Boolean(!callsOnly && request && !turns[0]?.setup);
    paint(opening, { note, showsRequest }, () => [
      note && h("p.muted", note),
      showsRequest && message("user", h("strong", "Request"), content(request)),
    ]);
    renderTurns();
    const keyOf = (call) => JSON.stringify([call.step, call.status, call.approval?.status]);
    keyed(operations, page.operations, keyOf, (call) => callCard(call, runId));
    writer.textContent = page.agent;
    more.hidden = page.next === null;
    const hasNoCalls = callsOnly && page.next === null && !nodes.querySelector(".call");
    const unlisted = page.operations_total - page.operations.length;
    // A handler's failure is not its model's, and the run's view has it.
    const error = page.kind !== "handler" && page.error;
    paint(ending, { hasNoCalls, unlisted, error }, () => [
      hasNoCalls && h("p.muted", "No tool was called."),
      unlisted > 0 && h("p.muted", `${count(unlisted, "more operation")} followed.`),
      error && problem({ message: "The conversation broke off.", remedy: error }),
    ]);
    renderText();
  }

  /** Returns whether there is nothing more to poll for. */
  async function load() {
    const kept = turns.slice(0, finalTurns);
    const from = turns[finalTurns]?.position ?? page?.next ?? (turns.at(-1)?.position ?? -1) + 1;
    // The events may have begun before this view did, and a run that has ended sends none.
    const streaming = taskId ?? page?.streaming_task_id;
    const text = !callsOnly && (page === null || wantsMore || streams.get(streaming)?.hasGap);
    const takeCopy = streaming && streamOf(streaming).expectCopy();
    page = await get(route + query({ from, text }), signal);
    const settledBefore = countSettled(turns);
    turns = [...kept, ...page.turns];
    // The server reads the run's log before the results of calls, so a new result may still lack its step or approval.
    const mayLag = page.is_open && page.next === null;
    finalTurns = Math.min(countSettled(turns), mayLag ? settledBefore : Infinity);
    request ??= page.request;
    if (page.streamed_text) {
      const take = page.streaming_task_id === streaming ? takeCopy : streamOf(page.streaming_task_id).expectCopy();
      take(page.streamed_text);
    }
    // A page of a handler's checkpoints may have no turn in it.
    wantsMore = page.next !== null && page.turns.length === 0;
    render();
    return page.next === null ? !page.is_open : !wantsMore;
  }

  function startPolling() {
    wake = poll(signal, errors, async () => {
      const isFinal = await load().catch((error) => {
        if (!signal.aborted) nodes.hidden = false;
        throw error;
      });
      if (isFinal) wake = null;
      return isFinal;
    });
  }

  function showMore() {
    if (wake) return;
    wantsMore = true;
    startPolling();
  }

  function refresh() {
    if (wake) return wake();
    // A failed task may be given another attempt, and a run that has not begun has no agent yet.
    if (page.next === null && (page.error || !page.agent)) startPolling();
  }

  function onEvent(event) {
    if (!isText(event)) return refresh();
    if (event.run_id !== runId || (taskId && event.task_id !== taskId)) return;
    // A team's text from a new task means that the run has moved on.
    const isNew = !streams.has(event.task_id);
    const stream = streamOf(event.task_id);
    const hadGap = stream.hasGap;
    stream.take(event);
    if (isNew || (stream.hasGap && !hadGap)) refresh();
    renderText();
  }

  startPolling();
  return { nodes, onEvent, refresh };
}
