// A run as a waterfall of time: a row for each step, item and operation, with each start and why there was another.

import { h, keyed, paint, sentence } from "./dom.js";
import { count, duration } from "./format.js";
import { barLength, barName, barNode, legend, restartReasons } from "./run/bars.js";
import { choiceKey } from "./run/choice.js";
import { loader } from "./run/loader.js";
import { rowTree } from "./run/rows.js";

const TICK_MS = 250;
const SHOWN_REASONS = 3;
const HELP = "Up and Down move between rows, Right and Left unfold and fold one, and Enter chooses it.";

function rowName({ step, item }) {
  if (step === undefined) return "The run";
  return item === null ? step : `Item ${item}`;
}

/** What a row's name does not already say. */
function rowHint({ step, item, kind, agent, rows, bars }) {
  if (bars[0]?.kind === "items") return count(rows, "item");
  if (item !== null || step.startsWith(agent || kind)) return null;
  return agent || kind;
}

function reasonsOf(bars) {
  const reasons = restartReasons(bars);
  const unshown = reasons.length - SHOWN_REASONS;
  const shown = unshown > 1 ? [...reasons.slice(0, SHOWN_REASONS), `and ${unshown} more times`] : reasons;
  return shown.map((reason) => h("span.fall-reason", sentence(reason)));
}

function newRow({ turn, depth }) {
  return h(turn ? "div.fall-page" : "div.fall-row", { role: "treeitem", "aria-level": depth + 1 });
}

function rowContent({ row, depth, toggle }, origin) {
  const waits = row.bars.filter((bar) => bar.kind !== "work").map(barName);
  return [
    h("span.fall-name", { style: { paddingLeft: `${depth * 14}px` }, title: row.step },
      h(toggle ? "span.fall-toggle" : "span.fall-leaf"),
      h("span.fall-dot", { "data-status": row.status }),
      h("span.fall-label", rowName(row)),
      row.step !== undefined && [h("small", rowHint(row)), h("span.unseen", `, ${row.status}`)]),
    h("span.fall-track", row.bars.map((bar) => barNode(bar, row.status, origin))),
    h("span.fall-length"),
    h("span.unseen", [...new Set(waits)].join(", ")),
    reasonsOf(row.bars),
  ];
}

/** The first and the last time of some bars. The last is null while one of them is open. */
const extentOf = (bars) => ({ from: bars[0].from, to: bars.at(-1).to });

export function timeline({ runId, signal, choose }) {
  const errors = h("div");
  const axis = h("span.fall-axis");
  const zoom = h("button.small", { type: "button", "aria-pressed": "false", onclick: toggleZoom }, "Zoom to row");
  const attributes = { role: "tree", "aria-label": "Waterfall", "aria-description": HELP };
  const list = h("div.fall-rows", { ...attributes, onclick: onClick, onkeydown: onKey, onfocusin: onFocus });
  const nothing = h("p.muted");
  const root = h("div.fall", errors, h("div.fall-head", zoom, axis), list, nothing, legend());

  const tree = rowTree(runId, signal);
  const refresh = loader(signal, errors, () => tree.load().then(render));
  let lines = [];
  let outline = null;
  let chosenKey = null;
  /** The key of the row that has the focus, or had it last. */
  let current = null;
  let isZoomed = false;
  /** How far the server's clock is ahead of this one. */
  let skew = 0;

  const origin = () => Date.parse(outline.created_at);
  const indexOf = (target) => [...list.children].indexOf(target.closest("[role=treeitem]"));

  /** Moves the scale and the lengths on to the present. */
  function tick() {
    if (!outline) return;
    const now = outline.finished_at ? Date.parse(outline.finished_at) : Date.now() + skew;
    const chosenBars = lines.find((line) => line.key === chosenKey)?.row.bars ?? [];
    const shown = isZoomed && chosenBars.length > 0 ? extentOf(chosenBars) : { from: outline.created_at, to: null };
    const start = Date.parse(shown.from) - origin();
    const span = Math.max(1, barLength(shown, now));
    for (const [name, value] of Object.entries({ start, span, now: now - origin() })) {
      list.style.setProperty(`--${name}`, value);
    }
    zoom.hidden = chosenBars.length === 0;
    const marks = [0, 0.5, 1].map((share) => duration(start + share * span));
    paint(axis, marks, () => marks.map((mark) => h("span", mark)));
    for (const [index, { row }] of lines.entries()) {
      if (!row?.bars.length) continue;
      const text = row.bars[0].kind === "reused" ? "reused" : duration(barLength(extentOf(row.bars), now));
      const length = list.children[index].querySelector(".fall-length");
      if (length.textContent !== text) length.textContent = text;
    }
  }

  function markRows() {
    const stop = [current, chosenKey].find((key) => lines.some((line) => line.key === key)) ?? lines[0]?.key;
    for (const [index, line] of lines.entries()) {
      const node = list.children[index];
      node.tabIndex = line.key === stop ? 0 : -1;
      node.ariaSelected = line.choice ? String(line.key === chosenKey) : null;
      node.ariaExpanded = line.toggle ? String(line.isUnfolded) : null;
    }
  }

  function render() {
    const focused = list.contains(document.activeElement) ? indexOf(document.activeElement) : null;
    lines = tree.lines();
    keyed(list, lines, (line) => line.key, newRow);
    for (const [index, line] of lines.entries()) {
      const indent = { style: { paddingLeft: `${line.depth * 14 + 18}px` } };
      const content = () => (line.turn ? h("span", indent, line.text) : rowContent(line, origin()));
      paint(list.children[index], line.row ?? line.text, content);
    }
    nothing.textContent = lines.length === 0 ? "Nothing has happened yet." : "";
    markRows();
    tick();
    // The line that turned to the last page is gone.
    if (focused !== null && !list.contains(document.activeElement)) (list.children[focused] ?? list.lastChild)?.focus();
  }

  function toggleZoom() {
    isZoomed = !isZoomed;
    zoom.ariaPressed = String(isZoomed);
    tick();
  }

  function toggle(line) {
    line.toggle();
    render();
    refresh();
  }

  function activate(line) {
    if (!line.turn) return choose(line.choice, { reveals: true });
    line.turn();
    refresh();
  }

  function onClick({ target }) {
    const line = lines[indexOf(target)];
    if (!line) return;
    if (target.closest(".fall-toggle")) toggle(line);
    else activate(line);
  }

  function onFocus({ target }) {
    current = lines[indexOf(target)]?.key;
    markRows();
  }

  function onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const index = indexOf(event.target);
    const line = lines[index];
    const parent = lines.findLastIndex((other, place) => place < index && other.depth < line.depth);
    const focus = (place) => list.children[place]?.focus();
    const actions = {
      ArrowDown: () => focus(index + 1),
      ArrowUp: () => focus(index - 1),
      Home: () => focus(0),
      End: () => focus(lines.length - 1),
      ArrowRight: () => line.toggle && (line.isUnfolded ? focus(index + 1) : toggle(line)),
      ArrowLeft: () => (line.isUnfolded ? toggle(line) : focus(parent)),
      Enter: () => activate(line),
      " ": () => activate(line),
    };
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  const ticker = setInterval(() => outline?.finished_at || document.hidden || tick(), TICK_MS);
  signal.addEventListener("abort", () => clearInterval(ticker));

  return {
    node: root,
    /** A nested run changes while the log of its parent does not. */
    update(next) {
      const isChanged = next.revision !== outline?.revision || tree.hasNestedRuns();
      skew = Date.parse(next.now) - Date.now();
      outline = next;
      return isChanged && refresh();
    },
    mark(choice) {
      chosenKey = choice && choiceKey(choice);
      markRows();
      tick();
    },
  };
}
