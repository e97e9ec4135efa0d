// Builds the DOM. A string always becomes a text node, so nothing that an agent says is ever parsed as HTML.

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    // The Content Security Policy forbids a style attribute, but allows setting `node.style`.
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

/** Makes an element, as in `h("a.button", {href}, "text")`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return build(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, rest);
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function fill(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of present(children)) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

const painted = new WeakMap();

/** Renders again only if `data` has changed, and gives the focus back to the control with the same label. */
export function paint(node, data, render) {
  const state = JSON.stringify(data);
  if (painted.get(node) === state) return;
  painted.set(node, state);
  const label = (control) => control.dataset.key ?? control.getAttribute("href") ?? control.textContent;
  const focused = node.contains(document.activeElement) ? label(document.activeElement) : null;
  fill(node, render(data));
  if (focused === null) return;
  const controls = [...node.querySelectorAll("a, button, summary, [tabindex]")];
  controls.find((control) => label(control) === focused)?.focus({ preventScroll: true });
}

/** Keeps one child for each item. A child that stays is not touched, so it keeps what was typed or opened in it. */
export function keyed(node, items, keyOf, render) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  for (const child of [...node.children]) if (!wanted.has(child.dataset.key)) child.remove();
  const kept = new Map([...node.children].map((child) => [child.dataset.key, child]));
  let next = node.firstElementChild;
  for (const [key, item] of wanted) {
    const child = kept.get(key) ?? render(item);
    child.dataset.key = key;
    if (child === next) next = next.nextElementSibling;
    else node.insertBefore(child, next);
  }
}

export const badge = (status) => h("span.badge", { "data-status": status }, status);

export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));

/** Renders one of Muster's messages, in which a name between backticks is shown as code. */
export const sentence = (text) => text?.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

export function problem({ message, remedy }) {
  return h("div.problem", { role: "alert" }, h("strong", sentence(message)), h("p", sentence(remedy)));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const heading = (title, ...beside) => h("div.heading", h("h1", title), beside);

/** Renders pairs of a name and a value as a list, and skips those without a value. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h("dl.facts", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/**
 * A column is its title, or `{title, kind}`, where `kind` is a class for its cells, such as `number`. On a phone, a
 * `stacked` table shows each row as a card, and any other scrolls sideways.
 */
export function table(columns, rows, { stacked = false, label = null } = {}) {
  const described = columns.map((column) => (column?.constructor === Object ? column : { title: column }));
  const header = ({ title, kind }) => h("th", { scope: "col", class: kind }, title);
  const cell = (content, index) => {
    const { title, kind } = described[index] ?? {};
    return h("td", { class: kind, "data-title": stacked && title }, [content]);
  };
  return h(stacked ? "div.table.stacked" : "div.table",
    h("table", { "aria-label": label },
      h("thead", h("tr", described.map(header))),
      h("tbody", rows.map((row) => h("tr", row.map(cell))))));
}

/** `options` are pairs of a value and its label. */
export function select(options, chosen, onchange) {
  const option = ([value, label]) => h("option", { value, selected: value === chosen }, label);
  return h("select", { onchange: (event) => onchange(event.target.value) }, options.map(option));
}

/** Content that is built when it is first opened. */
export function folded(summary, render) {
  const body = h("div.unfolded");
  const details = h("details", h("summary", summary), body);
  details.addEventListener("toggle", () => fill(body, render()), { once: true });
  return details;
}

/** Runs `work` unless the form is still busy with an earlier call, and shows any failure in `errors`. */
export async function attempt(form, errors, work) {
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  fill(errors);
  try {
    await work();
  } catch (error) {
    fill(errors, problem(error));
  } finally {
    form.ariaBusy = "false";
  }
}

let lastId = 0;

/** An id for an element that another names, as in `aria-labelledby`. */
export const uniqueId = () => `element-${++lastId}`;

/** The index to which an arrow key, Home or End moves among `length` things in a row, or undefined for another key. */
export function movedIndex(key, index, length) {
  const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: length - 1 };
  return key in moves ? (moves[key] + length) % length : undefined;
}

/**
 * A row of tabs above a panel, which the caller fills. `options` are pairs of a value and its label. `onchange` gets
 * the value that the user chooses, and `choose` marks one without calling it.
 */
export function tabs(label, options, chosen, onchange) {
  const panel = h("div.stack", { role: "tabpanel", id: uniqueId() });
  const choose = (value) => {
    const wanted = Math.max(0, options.findIndex(([candidate]) => candidate === value));
    for (const [index, button] of buttons.entries()) {
      button.ariaSelected = String(index === wanted);
      button.tabIndex = index === wanted ? 0 : -1;
    }
    panel.setAttribute("aria-labelledby", buttons[wanted].id);
  };
  const buttons = options.map(([value, text], index) => {
    const onclick = () => {
      choose(value);
      onchange(value);
    };
    const onkeydown = (event) => {
      const next = buttons[movedIndex(event.key, index, buttons.length)];
      if (!next || event.altKey || event.metaKey) return;
      event.preventDefault();
      next.focus();
      next.click();
    };
    const attributes = { type: "button", role: "tab", id: uniqueId(), "aria-controls": panel.id, onclick, onkeydown };
    return h("button", attributes, text);
  });
  choose(chosen);
  return { list: h("div.tabs", { role: "tablist", "aria-label": label }, buttons), panel, choose };
}

/** Pages through `total` things, `size` at a time. It is nothing if they fit on one page. Render it within `paint`. */
export function pager({ offset, size, total, label = "Pages" }, onchange) {
  if (total <= size && offset === 0) return null;
  // A `disabled` button would lose the focus on the last page.
  const button = (text, to, isPossible) => {
    const onclick = () => isPossible && onchange(to);
    return h("button", { type: "button", "aria-disabled": String(!isPossible), onclick }, text);
  };
  const first = (offset + 1).toLocaleString();
  const last = Math.min(offset + size, total).toLocaleString();
  return h("div.pager", { role: "group", "aria-label": label },
    h("span.muted", `${first}–${last} of ${total.toLocaleString()}`),
    button("Previous", Math.max(0, offset - size), offset > 0),
    button("Next", offset + size, offset + size < total));
}

/**
 * Asks in a modal dialog before `work` is done. The dialog stays open while `work` runs, and shows its failure. The
 * promise says whether the work was done. `action` labels the button that confirms, and `content` may hold fields.
 */
export function confirmDialog({ title, content, action, isDangerous = false, work = () => {} }) {
  const errors = h("div");
  const titleId = uniqueId();
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(form, errors, async () => {
      await work();
      dialog.close("done");
    });
  };
  const isBusy = () => form.ariaBusy === "true";
  const form = h("form.stack", { onsubmit },
    h("h2.words", { id: titleId }, title),
    content,
    errors,
    h("div.actions",
      h("button", { type: "button", onclick: () => isBusy() || dialog.close() }, "Go back"),
      h(isDangerous ? "button.primary.danger" : "button.primary", action)));
  const oncancel = (event) => isBusy() && event.preventDefault();
  const dialog = h("dialog", { "aria-labelledby": titleId, oncancel }, form);
  const closed = new AbortController();
  addEventListener("hashchange", () => dialog.close(), { signal: closed.signal });
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      closed.abort();
      dialog.remove();
      resolve(dialog.returnValue === "done");
    });
  });
}
