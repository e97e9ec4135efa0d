// The items of a `for_each` as a grid, with failures first, a page at a time.

import { get, path, query } from "../api.js";
import { h, keyed } from "../dom.js";
import { duration } from "../format.js";
import { loader } from "./loader.js";
import { paintPager } from "./pages.js";

const PAGE = 200;
const STATUSES = "failed waiting partial running queued suspended pending complete skipped cancelled".split(" ");

function describe({ item, status, attempts, duration_ms: ms, error }) {
  const parts = [`Item ${item}`, status, attempts > 1 && `${attempts} attempts`, ms !== null && duration(ms), error];
  return parts.filter(Boolean).join(", ");
}

export function itemGrid({ runId, step, signal, choose }) {
  const errors = h("div");
  const filters = h("div.item-filters", { role: "group", "aria-label": "Status of the items" });
  const attributes = { role: "listbox", "aria-label": "Items", "aria-orientation": "horizontal" };
  const cells = h("div.item-cells", { ...attributes, onclick: onClick, onkeydown: onKey, onfocusin: onFocus });
  const nothing = h("p.muted");
  const pages = h("div");
  const number = h("input", { type: "number", min: 0, required: true, placeholder: "Number", "aria-label": "Item" });
  const jump = h("form.item-jump", { onsubmit: onJump }, number, h("button.small", "Open"));
  const node = h("section.card.run-items", { "aria-label": `Items of ${step}` },
    h("header", h("h2.words", `Items of ${step}`), jump), errors, filters, cells, nothing, pages);

  let status = null;
  let offset = 0;
  let chosen = null;
  /** The item that has the focus, or had it last. */
  let current = null;

  const refresh = loader(signal, errors, async () => {
    const asked = { status, offset };
    const page = await get(path`runs/${runId}/items` + query({ step, ...asked, limit: PAGE }), signal);
    // Items leave a filter as they move on, so its last page may be gone.
    if (page.items.length === 0 && asked.offset > 0) show(status, 0);
    else render(page, asked);
  });

  function show(nextStatus, nextOffset) {
    status = nextStatus;
    offset = nextOffset;
    refresh();
  }

  function filterButton(value) {
    const onclick = () => show(value === "all" ? null : value, 0);
    const attributes = { type: "button", "data-status": value !== "all" && value, onclick };
    return h("button.small", attributes, value, " ", h("span"));
  }

  /** The buttons stay while their counts change, so that a click on one is not lost. */
  function renderFilters(counts, active) {
    const all = Object.values(counts).reduce((sum, count) => sum + count, 0);
    const present = STATUSES.filter((value) => counts[value] > 0 || value === active);
    keyed(filters, ["all", ...present], (value) => value, filterButton);
    for (const button of filters.children) {
      const { key } = button.dataset;
      button.ariaPressed = String(key === (active ?? "all"));
      button.lastChild.textContent = (key === "all" ? all : (counts[key] ?? 0)).toLocaleString();
    }
    number.max = Math.max(0, all - 1);
  }

  function render({ items, total, counts }, asked) {
    const focused = [...cells.children].indexOf(document.activeElement);
    renderFilters(counts, asked.status);
    keyed(cells, items, ({ item }) => String(item), ({ item }) => h("div.item-cell", { role: "option" }, String(item)));
    for (const [index, item] of items.entries()) {
      const cell = cells.children[index];
      cell.dataset.status = item.status;
      cell.classList.toggle("is-repeated", item.attempts > 1);
      cell.ariaLabel = describe(item);
      cell.title = cell.ariaLabel;
    }
    nothing.textContent = items.length > 0 ? "" : `No item is ${asked.status ?? "in the list"}.`;
    const page = { offset: asked.offset, size: PAGE, total, label: "Pages of items" };
    paintPager(pages, page, (next) => show(status, next));
    markCells();
    // A cell loses the focus when a failure moves it to the front, or when it leaves the page.
    if (focused >= 0 && !cells.contains(document.activeElement)) {
      (cellOf(current) ?? cells.children[focused] ?? cells.lastChild)?.focus({ preventScroll: true });
    }
  }

  const cellOf = (item) => [...cells.children].find((cell) => cell.dataset.key === String(item));

  function markCells() {
    const stop = cellOf(current) ?? cellOf(chosen) ?? cells.firstChild;
    for (const cell of cells.children) {
      cell.tabIndex = cell === stop ? 0 : -1;
      cell.ariaSelected = String(cell.dataset.key === String(chosen));
    }
  }

  const open = (item) => choose({ runId, step, item: Number(item) }, { reveals: true });

  function onClick({ target }) {
    if (target.dataset.key) open(target.dataset.key);
  }

  function onJump(event) {
    event.preventDefault();
    open(number.value);
  }

  function onFocus({ target }) {
    current = target.dataset.key;
    markCells();
  }

  function onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const index = [...cells.children].indexOf(event.target);
    const columns = getComputedStyle(cells).gridTemplateColumns.split(" ").length;
    const focus = (place) => cells.children[place]?.focus();
    const turn = (place) => [...pages.querySelectorAll("button")].at(place)?.click();
    const actions = {
      ArrowRight: () => focus(index + 1),
      ArrowLeft: () => focus(index - 1),
      ArrowDown: () => focus(index + columns),
      ArrowUp: () => focus(index - columns),
      Home: () => focus(0),
      End: () => focus(cells.children.length - 1),
      PageUp: () => turn(0),
      PageDown: () => turn(-1),
      Enter: () => open(event.target.dataset.key),
      " ": () => open(event.target.dataset.key),
    };
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  }

  function mark(choice) {
    chosen = choice?.runId === runId && choice.step === step ? choice.item : null;
    markCells();
  }

  refresh();
  return { node, refresh, mark };
}
