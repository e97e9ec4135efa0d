// Every choice that the run or a person made, a page at a time.

import { get, path, query } from "../api.js";
import { h, paint, sentence } from "../dom.js";
import { between, place } from "../format.js";
import { choiceOf } from "./choice.js";
import { loader } from "./loader.js";
import { paintPager } from "./pages.js";

const PAGE = 50;

/** `origin` is when the run was created. Without `label`, a decision does not name its step. */
export function decisionList(decisions, origin, label = () => null) {
  const entry = (decision) => h("li",
    h("time", { datetime: decision.timestamp, title: decision.timestamp }, `+${between(origin, decision.timestamp)}`),
    h("p.words", label(decision), sentence(decision.text)));
  return h("ol.run-log", decisions.map(entry));
}

export function decisionPages({ runId, signal, choose }) {
  const errors = h("div");
  const content = h("div.stack");
  const pages = h("div");
  let outline = null;
  let offset = 0;

  function stepButton(decision) {
    const onclick = () => choose(choiceOf(runId, decision), { reveals: true });
    return decision.step && [h("button.as-link", { type: "button", onclick }, place(decision)), " "];
  }

  function turnTo(next) {
    offset = next;
    refresh();
  }

  const refresh = loader(signal, errors, async () => {
    const shown = offset;
    const { decisions, total } = await get(path`runs/${runId}/decisions` + query({ offset, limit: PAGE }), signal);
    paint(content, [shown, decisions.length], () => [
      total === 0 && h("p.muted", "The run has had nothing to decide."),
      decisionList(decisions, outline.created_at, stepButton),
    ]);
    paintPager(pages, { offset: shown, size: PAGE, total, label: "Pages of decisions" }, turnTo);
  });

  function update(next) {
    const isChanged = next.decision_count !== outline?.decision_count;
    outline = next;
    return isChanged && refresh();
  }

  return { node: h("div.stack", errors, content, pages), update };
}
