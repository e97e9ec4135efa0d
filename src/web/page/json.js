// A payload as indented text, with the fields that break a contract marked.

import { JsonText, failure } from "./api.js";
import { fill, h } from "./dom.js";
import { fileIn, showFile } from "./files.js";

const SHOWN_LINES = 300;
const SHOWN_CHARACTERS = 20_000;

/** The path of a field, as a mismatch writes it. */
function fieldPath(parent, name) {
  return /^[\p{L}\p{N}_$@-]+$/u.test(name) ? `${parent}.${name}` : `${parent}[${JSON.stringify(name)}]`;
}

/** The name in `path`, if that is a field of `parent`. */
function fieldName(parent, path) {
  const match = path.startsWith(parent) && /^(?:\.([^.[]+)|\[("(?:[^"\\]|\\["\\])*")\])$/.exec(path.slice(parent.length));
  return match ? (match[1] ?? match[2].slice(1, -1).replace(/\\(.)/g, "$1")) : null;
}

function* lines(value, mismatches, path = "$", name = null, depth = 0, end = "") {
  const line = { depth, name, errors: mismatches.filter((mismatch) => mismatch.path === path) };
  if (value === null || typeof value !== "object" || JSON.isRawJSON?.(value)) {
    return yield { ...line, text: JSON.stringify(value), kind: typeof value === "string" ? "string" : "literal", end };
  }
  const file = fileIn(value);
  if (file) {
    const inFile = mismatches.filter((mismatch) => mismatch.path.startsWith(`${path}.$file`));
    return yield { ...line, errors: [...line.errors, ...inFile], file, end };
  }
  const isList = Array.isArray(value);
  const entries = Object.entries(value);
  const [open, close] = isList ? "[]" : "{}";
  const named = isList ? [] : mismatches.map((mismatch) => [fieldName(path, mismatch.path), mismatch]);
  const missing = named.filter(([field]) => field !== null && !Object.hasOwn(value, field));
  if (entries.length + missing.length === 0) return yield { ...line, end: open + close + end };
  yield { ...line, end: open };
  for (const [index, [key, inner]] of entries.entries()) {
    const innerPath = isList ? `${path}[${key}]` : fieldPath(path, key);
    const comma = index < entries.length - 1 ? "," : "";
    yield* lines(inner, mismatches, innerPath, isList ? null : key, depth + 1, comma);
  }
  for (const [field, error] of missing) yield { depth: depth + 1, name: field, errors: [error], text: "missing", kind: "missing" };
  yield { depth, name: null, errors: [], end: close + end };
}

function render({ depth, name, errors, text, kind, file, end }) {
  const shown = file && showFile(file);
  const content = [
    name !== null && [h("span.key", JSON.stringify(name)), ": "],
    text && h(`span.${kind}`, text),
    shown?.label,
    end,
    errors.map((error) => h("span.expected", `expected ${error.expected}`)),
    shown?.picture,
  ];
  return h(errors.length ? "mark.line" : "span.line", { style: { paddingLeft: `${depth * 2 + 1.5}ch` } }, content);
}

/** Renders a payload. A string is shown as plain text, and a large value is cut short until "Show all" is clicked. */
export function payload(value, mismatches = []) {
  const node = h("div.payload", { tabindex: 0 });
  const more = (whole) => h("button.more", { type: "button", onclick: () => fill(node, whole()).focus() }, "Show all");
  if (typeof value === "string" && value && mismatches.length === 0) {
    node.classList.add("prose");
    return fill(node, value.slice(0, SHOWN_CHARACTERS), value.length > SHOWN_CHARACTERS && more(() => value));
  }
  const shown = [];
  let room = SHOWN_CHARACTERS;
  for (const line of lines(value, mismatches)) {
    const text = line.text?.slice(0, room);
    shown.push(render({ ...line, text }));
    room -= text?.length ?? 0;
    if (shown.length > SHOWN_LINES || room <= 0) return fill(node, shown, more(() => [...lines(value, mismatches)].map(render)));
  }
  return fill(node, shown);
}

export const pretty = (value) => JSON.stringify(value, null, 2);

/** The JSON that was typed into an editor, to be sent unchanged. It throws if the text is not JSON. */
export function typed(editor) {
  try {
    return new JsonText(editor.value);
  } catch (error) {
    editor.focus();
    throw failure("That is not JSON.", error.message);
  }
}
