// A recorded and a replayed value side by side, with what has changed marked.

import { h } from "../dom.js";
import { count } from "../format.js";
import { payload } from "../json.js";
import { alignedRows, changedWords } from "./align.js";

/** This many unchanged rows stay on each side of a change, unless that would fold away only a few. */
const CONTEXT = 3;
const LEAST_FOLDED = 8;
const ROWS_AT_ONCE = 300;

/** The spaces around changed words stay unmarked. */
function marked(mark, text) {
  const words = text.trim() || text;
  const start = text.indexOf(words);
  return [text.slice(0, start), h(mark, words), text.slice(start + words.length)];
}

function cell(row, side, pieces) {
  const line = row[side];
  if (!line) return h("div.diff-cell.absent", { role: "cell" });
  const mark = side === "before" ? "del" : "ins";
  const text = pieces?.map((piece) => (piece.isChanged ? marked(mark, piece.text) : piece.text)) ?? line.text;
  return h(`div.diff-cell.${side}`, { role: "cell" },
    h("span.diff-sign", row.isChanged && (side === "before" ? "−" : "+")),
    h("div.diff-line", { style: { paddingLeft: `${Math.min(row.depth, 12) * 2}ch` } },
      line.name !== null && h("span.diff-key", `${JSON.stringify(line.name)}: `),
      line.file ? payload(line.file) : h("span", { "data-kind": line.kind }, text)));
}

function rowNode(row) {
  const { before, after } = row;
  let pieces = [];
  if (row.isChanged && before?.kind && after?.kind) {
    const isText = before.kind !== "literal" && after.kind !== "literal";
    const whole = (line) => [{ text: line.text, isChanged: true }];
    pieces = isText ? changedWords(before.text, after.text) : [whole(before), whole(after)];
  }
  const cells = [cell(row, "before", pieces[0]), cell(row, "after", pieces[1])];
  return h(row.isChanged ? "div.diff-row.changed" : "div.diff-row", { role: "row" }, cells);
}

/** A row with a button, which is replaced by the rows that `render` gives. */
function foldedRows(label, render) {
  const onclick = () => {
    const rows = render();
    node.replaceWith(...rows);
    rows[0].tabIndex = -1;
    rows[0].focus({ preventScroll: true });
  };
  const button = h("button", { type: "button", onclick }, label);
  const node = h("div.diff-fold", { role: "row" }, h("div", { role: "cell", "aria-colspan": 2 }, button));
  return node;
}

/** Renders the first of `entries`, each a row or a list of rows to fold, and leaves the rest to a button. */
function entryNodes(entries) {
  const nodes = entries.slice(0, ROWS_AT_ONCE).map((entry) => {
    if (!Array.isArray(entry)) return rowNode(entry);
    return foldedRows(`Show ${count(entry.length, "unchanged line")}`, () => entryNodes(entry));
  });
  const rest = entries.slice(ROWS_AT_ONCE);
  if (rest.length === 0) return nodes;
  return [...nodes, foldedRows(`Show more (${count(rest.flat().length, "line")} left)`, () => entryNodes(rest))];
}

function foldUnchanged(rows) {
  const stretches = [];
  for (const row of rows) {
    if (stretches.at(-1)?.[0].isChanged === row.isChanged) stretches.at(-1).push(row);
    else stretches.push([row]);
  }
  return stretches.flatMap((stretch) => {
    if (stretch[0].isChanged || stretches.length === 1 || stretch.length < 2 * CONTEXT + LEAST_FOLDED) return stretch;
    return [...stretch.slice(0, CONTEXT), stretch.slice(CONTEXT, -CONTEXT), ...stretch.slice(-CONTEXT)];
  });
}

/** `titles` head the two columns. One of `before` and `after` is undefined if that side has no value. */
export function diff({ label, titles, before, after }) {
  const header = (title, index) => {
    const sign = h("span.diff-sign", { "aria-hidden": "true" }, "−+"[index]);
    return h("div.diff-cell", { role: "columnheader" }, sign, title);
  };
  return h("div.diff", { role: "table", "aria-label": label },
    h("div.diff-row.diff-head", { role: "row" }, titles.map(header)),
    entryNodes(foldUnchanged(alignedRows(before, after))));
}
