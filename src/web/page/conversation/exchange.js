// One run of a session: its request, what people were asked, and its answer.

import { follow, get, path } from "../api.js";
import { conversation } from "../conversation.js";
import { badge, fill, folded, h, keyed, paint, problem, sentence } from "../dom.js";
import { between, cost, isFinished, runLink, time, tokens } from "../format.js";
import { waitList } from "../waits.js";
import { draft, message, value, words } from "./content.js";
import { StreamedText, isText } from "./stream.js";

const MAX_DRAFTS = 3;
const RULINGS = {
  approve: "Approved",
  reject: "Rejected",
  retry: "Sent back for another try",
  supply: "Corrected",
  fail: "Failed",
  timeout: "Not answered in time",
};

function settledQuestion(wait, target) {
  return [
    message("assistant", [h("strong", `${target} asks`), time(wait.since)],
      words(wait.reason),
      wait.payload !== null && value(wait.payload)),
    wait.ruling === "answer"
      ? message("user", h("strong", `${wait.by} answers`), value(wait.answer))
      : h("p.muted", `${RULINGS[wait.ruling]}.`),
  ];
}

function settledDecision({ ruling, by, comment, reason, payload, answer }) {
  const summary = `${RULINGS[ruling] ?? ruling}${by ? ` by ${by}` : ""}${comment ? `: ${comment}` : ""}`;
  return h("div.setup", folded(summary, () => [
    h("p.words", sentence(reason)),
    value(payload),
    answer !== null && [h("h3", "In its place"), value(answer)],
  ]));
}

function outcome({ target, status, output, error, caveats, finished_at: finishedAt }) {
  const header = [h("strong", target), finishedAt && time(finishedAt)];
  return [
    ["complete", "partial"].includes(status) && message("assistant", header, value(output)),
    caveats.map((text) => h("p.caveat", sentence(text))),
    error && problem({ message: status === "cancelled" ? "The run was cancelled." : "The run failed.", remedy: error }),
  ];
}

function summary({ run_id: runId, status, usage, created_at: createdAt, finished_at: finishedAt }) {
  return [
    badge(status),
    finishedAt && h("span", between(createdAt, finishedAt)),
    usage && h("span", tokens(usage)),
    usage?.cost != null && h("span", `cost ${cost(usage)}`),
    runLink(runId, "Open the run"),
  ];
}

/** The tool calls of a run's conversations, which are fetched once the fold is opened. */
function toolCalls(signal) {
  const list = h("div.chat");
  const note = h("p.muted");
  const node = h("div.setup", { hidden: true }, folded("Tool calls", () => {
    isOpened = true;
    render();
    return [list, note];
  }));
  let isOpened = false;
  let exchange = null;

  function render() {
    const { conversations, is_abridged: isAbridged } = exchange;
    node.hidden = conversations.length === 0 && !isOpened;
    if (!isOpened) return;
    keyed(list, conversations, (it) => JSON.stringify(it), ({ run_id: runId, task_id: taskId, agent }) =>
      h("div.caller", h("h3", agent), conversation({ runId, taskId, signal, callsOnly: true }).nodes));
    note.textContent = isAbridged ? "This run is too large to show all of it here." : "";
  }

  const update = (latest) => {
    exchange = latest;
    render();
  };
  return { node, update };
}

/** Call `load` to fill it, and again while it is not finished. `onChange` is called when the run has moved on. */
export function exchangeView(runId, signal, onChange) {
  const request = h("div");
  const settled = h("div.chat");
  const waits = waitList(() => ({ linksRun: false }));
  const drafts = h("div.chat");
  const answer = h("div.chat");
  const calls = toolCalls(signal);
  const footer = h("div.totals");
  const node = h("article.exchange", { "aria-label": `Run ${runId}` },
    request, settled, drafts, waits.nodes, answer, calls.node, footer);
  /** By task: its text, and the node that shows it. */
  const streams = new Map();
  let exchange = null;
  let following = null;

  function onEvent(event) {
    if (event.type !== "progress" && event.type !== "reset") onChange();
    if (!isText(event) || isFinished(exchange.status)) return;
    if (!streams.has(event.task_id)) {
      const text = draft();
      const shown = message("assistant", h("strong", event.agent === "leader" ? exchange.target : event.agent), text);
      streams.set(event.task_id, { stream: new StreamedText(), text, shown });
      drafts.append(shown);
      // A list of many items must not fill the chat.
      if (drafts.childElementCount > MAX_DRAFTS) drafts.firstElementChild.remove();
    }
    const { stream, text, shown } = streams.get(event.task_id);
    stream.take(event);
    if (!shown.isConnected) return;
    text.textContent = stream.from(0);
    shown.hidden = !text.textContent;
  }

  /** Opens or closes the run's stream of events, which brings its text. */
  function setFollowed(isFollowed) {
    if (isFollowed === (following !== null)) return;
    following?.abort();
    following = isFollowed ? new AbortController() : null;
    if (following) follow(runId, AbortSignal.any([signal, following.signal]), onEvent, "changes");
  }

  async function load() {
    const isFirst = exchange === null;
    exchange = await get(path`runs/${runId}/exchange`, signal);
    const { target, status, input } = exchange;
    if (isFirst) fill(request, message("user", [h("strong", `To ${target}`), time(exchange.created_at)], value(input)));
    keyed(settled, exchange.settled, (wait) => wait.id, (wait) =>
      h("div.chat", wait.kind === "question" ? settledQuestion(wait, target) : settledDecision(wait)));
    waits.update(exchange.waiting, exchange.waiting_total);
    if (isFinished(status)) fill(drafts);
    drafts.classList.toggle("paused", status !== "running");
    paint(answer, status, () => outcome(exchange));
    calls.update(exchange);
    paint(footer, [status, exchange.usage], () => summary(exchange));
  }

  return { node, load, setFollowed, status: () => exchange?.status, cost: () => exchange?.usage?.cost };
}
