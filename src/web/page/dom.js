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
  [...node.querySelectorAll("a, button, summary")].find((it) => label(it) === focused)?.focus({ preventScroll: true });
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

export function table(columns, rows) {
  const head = h("thead", h("tr", columns.map((column) => h("th", { scope: "col" }, column))));
  return h("div.table", h("table", head, h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", [cell])))))));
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
