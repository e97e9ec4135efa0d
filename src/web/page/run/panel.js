// The panel that shows the chosen step or item, or the run as a whole. Each choice gets a new one.

import { get, path, query } from "../api.js";
import { conversation } from "../conversation.js";
import { badge, fill, h, paint, sentence, tabs } from "../dom.js";
import { place } from "../format.js";
import { taskLogs } from "../logs.js";
import { canRetryFrom, retry } from "./actions.js";
import { attemptsTab } from "./attempts.js";
import { errorList, errorNotice, notes, payloadSection, resultFacts, waitEntries } from "./details.js";
import { loader, unitParameters } from "./loader.js";

const ENDED = ["complete", "partial", "failed", "skipped", "cancelled"];
const OUTPUT_TITLES = { ask: "Answer", wait_for: "Signal" };
const SLOTS = ["facts", "error", "failureLogs", "waits", "chat", "input", "output", "state", "errors", "notes", "logs"];

/**
 * `choice` is null for the run as a whole. `tab` is the one that the URL names, if any. `onDetail` is called with each
 * detail that is loaded.
 */
export function detailPanel({ outline, choice, tab, signal, choose, onTab, onDetail }) {
  const runId = choice?.runId ?? outline.run_id;
  const head = h("header");
  const errors = h("div");
  const progress = h("p.words.muted", { role: "status" });
  const body = h("div.stack");
  const node = h("section.card.run-panel", { "aria-label": "Details", tabindex: -1 }, head, errors, progress, body);
  const slots = Object.fromEntries(SLOTS.map((name) => [name, h("div.stack")]));
  const panes = { details: Object.values(slots), attempts: h("div.stack"), conversation: h("div.stack.run-chat") };

  let detail = null;
  /** The index of an earlier result that the user has asked for. */
  let attempt = null;
  let chat = null;
  let tabBar = null;
  let activeTab = tab;
  let isLoadedForGood = false;

  function fetchDetail(more) {
    const parameters = query({ ...unitParameters(choice ?? {}), attempt: attempt?.toString(), ...more });
    return get(path`runs/${runId}/detail` + parameters, signal);
  }

  const refresh = loader(signal, errors, async () => {
    detail = await fetchDetail();
    isLoadedForGood = ENDED.includes(detail.status);
    render();
    onDetail(detail);
  });

  const isOfTeam = () => (choice ? detail.is_model_turn : outline.target_kind === "team");
  const readsAsConversation = () => isOfTeam() || (detail.is_model_agent && detail.task_id !== null);

  function renderHead() {
    // A retry from a list runs all of its items again, so one item does not offer it.
    const canRetry = choice?.runId === outline.run_id && choice.item === null && canRetryFrom(outline, choice.step);
    const nested = detail?.nested_run_id;
    const button = (text, onclick) => h("button.small", { type: "button", onclick }, text);
    paint(head, [detail?.status, nested, canRetry], () => [
      h("h2.words", choice ? place(choice) : "The run"),
      choice && detail && badge(detail.status),
      h("div.actions",
        nested && h("a.button.small", { href: path`#/runs/${nested}` }, `Open the run of ${detail.agent}`),
        canRetry && button("Retry from this step", () => retry(runId, choice.step)),
        choice && button("Show the run", () => choose(null, { focuses: true }))),
    ]);
  }

  /** A model's conversation has a tab. That of a handler, which may have none, is among the details. */
  function renderChat() {
    const taskId = isOfTeam() || detail.nested_run_id ? null : detail.task_id;
    const key = isOfTeam() ? "team" : taskId;
    if (key === (chat?.key ?? null)) return chat?.refresh();
    chat?.stop.abort();
    const stop = new AbortController();
    chat = key && { key, stop, ...conversation({ runId, taskId, signal: AbortSignal.any([signal, stop.signal]) }) };
    fill(readsAsConversation() ? panes.conversation : slots.chat, chat?.nodes);
  }

  /** A traceback belongs beside its error. The logs of a nested run are those of its own tasks. */
  function renderLogs() {
    const hasLogs = detail.task_id !== null && !detail.is_model_turn && (!detail.nested_run_id || detail.error);
    const source = detail.nested_run_id ? { runId: detail.nested_run_id } : { runId, taskId: detail.task_id };
    const starts = detail.bars.filter((bar) => bar.ended).length;
    const renderIf = (slot, isHere) =>
      paint(slot, isHere && [source, starts], () => isHere && taskLogs({ ...source, signal }));
    renderIf(slots.failureLogs, Boolean(hasLogs && detail.error));
    renderIf(slots.logs, Boolean(hasLogs && !detail.error));
  }

  function renderPayload(key, title) {
    const violation = detail.error?.violation;
    const mismatches = violation?.side === key ? violation.mismatches : [];
    const loadWhole = async () => (await fetchDetail({ whole: true }))[key];
    // A question that shows nothing has null in place of an input.
    const shown = key === "input" && choice && !detail.task_id && detail.input?.bytes <= 4 ? null : detail[key];
    const identity = [shown, mismatches, shown?.is_left_out && detail.shown];
    paint(slots[key], identity, () => payloadSection(title, shown, { mismatches, loadWhole }));
  }

  function showAttempt(index) {
    attempt = index;
    showTab("details");
    node.focus();
    refresh();
  }

  function earlierNotice() {
    const place = detail.attempts.findIndex(({ index }) => index === attempt) + 1;
    const back = h("button.as-link", { type: "button", onclick: () => showAttempt(null) }, "Show the latest");
    return attempt !== null && h("p.notice", `This is result ${place} of ${detail.attempts.length}. `, back);
  }

  function renderDetails() {
    const origin = outline.created_at;
    const { attempts, shown, error, stalled, waits, sources, caveats, decisions } = detail;
    paint(slots.facts, [attempt, attempts.length, shown, detail.agent, detail.items, detail.status], () =>
      choice && [earlierNotice(), resultFacts(detail)]);
    // The error of a whole run is at the top of the page.
    paint(slots.error, [error, stalled], () =>
      choice && [errorNotice(error), stalled && h("p.caveat", sentence(stalled))]);
    paint(slots.waits, waits, waitEntries);
    renderPayload("input", detail.items === null ? "Input" : "List");
    renderPayload("output", OUTPUT_TITLES[detail.kind] ?? "Output");
    renderPayload("state", choice ? "Changes to the state" : "State");
    paint(slots.errors, outline.error_count, () => !choice && errorList(outline, choose));
    paint(slots.notes, [sources, caveats, decisions], () => notes(detail, origin));
    paint(panes.attempts, [attempts, shown, detail.bars], () => attemptsTab(detail, origin, showAttempt));
  }

  function tabOptions() {
    return [
      readsAsConversation() && ["conversation", "Conversation"],
      ["details", "Details"],
      detail.task_id !== null && ["attempts", "Attempts"],
    ].filter(Boolean);
  }

  function renderTabs() {
    const options = tabOptions();
    const isKnown = options.some(([value]) => value === activeTab);
    const shown = isKnown ? activeTab : choice && detail.error ? "details" : options[0][0];
    paint(body, options, () => {
      tabBar = tabs("Parts of the details", options, shown, showTab);
      if (options.length > 1) return [tabBar.list, tabBar.panel];
      tabBar.panel.removeAttribute("role");
      tabBar.panel.removeAttribute("aria-labelledby");
      return tabBar.panel;
    });
    tabBar.choose(shown);
    paint(tabBar.panel, shown, () => panes[shown]);
  }

  function showTab(value) {
    activeTab = value;
    renderTabs();
    onTab(value);
  }

  function render() {
    if (detail.status !== "running") progress.textContent = "";
    renderHead();
    renderChat();
    renderLogs();
    renderDetails();
    renderTabs();
  }

  /** What has ended changes only if a revision reopens its step, which then has a new status or a new duration. */
  function isStale(next) {
    const stepOf = ({ steps }) => steps.find((step) => step.id === choice?.step);
    const state = (it) => JSON.stringify([it.status, stepOf(it)?.status, stepOf(it)?.duration_ms]);
    if (isLoadedForGood) return state(next) !== state(outline);
    return next.revision !== outline.revision || runId !== next.run_id;
  }

  function update(next) {
    const isWanted = isStale(next);
    outline = next;
    renderHead();
    return isWanted && refresh();
  }

  function onEvent(event) {
    chat?.onEvent(event);
    const isOwn = event.run_id === runId && event.step === choice?.step && choice?.item === null;
    if (isOwn && event.note) progress.textContent = event.note;
  }

  renderHead();
  refresh();
  return { node, update, onEvent };
}
