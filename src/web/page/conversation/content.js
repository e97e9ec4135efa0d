// The messages of a chat, and what they hold.

import { fill, h } from "../dom.js";
import { attachment } from "../files.js";
import { payload } from "../json.js";

const SHOWN_CHARACTERS = 4000;
/** JSON up to this length reads better on one line. */
const SHORT_JSON = 100;

/** The object or list that a text spells, unless writing it out again would change a character, such as a digit. */
function exactJson(text) {
  if (!/^[[{]/.test(text)) return undefined;
  try {
    const value = JSON.parse(text);
    return JSON.stringify(value) === text ? value : undefined;
  } catch {
    return undefined;
  }
}

/** A text, cut short until "Show all" is clicked. */
export function words(text) {
  const isLong = text.length > SHOWN_CHARACTERS;
  const node = h("div.words", { tabindex: isLong && -1 });
  const showAll = () => fill(node, text).focus({ preventScroll: true });
  const more = isLong && h("button.more.small", { type: "button", onclick: showAll }, "Show all");
  return fill(node, text.slice(0, SHOWN_CHARACTERS), more);
}

/** Any JSON value: a string as words, a short value on one line, and anything else indented. */
export function value(given) {
  if (typeof given === "string") return words(given);
  const text = JSON.stringify(given);
  return text.length <= SHORT_JSON && !text.includes('"$file"') ? h("code.words", text) : payload(given);
}

/** Puts each file where the model was shown its outline, and takes it out of `files`, which are in the same order. */
function withFiles(given, files) {
  if (given === null || typeof given !== "object") return given;
  const outline = given.$file;
  const file = files[0]?.$file;
  if (outline?.size !== undefined && file?.base64 !== undefined && outline.name === file.name) return files.shift();
  if (Array.isArray(given)) return given.map((item) => withFiles(item, files));
  return Object.fromEntries(Object.entries(given).map(([key, field]) => [key, withFiles(field, files)]));
}

/** A text with its files. A text that is JSON is shown as such. */
export function content({ text, files = [] }) {
  const rest = [...files];
  return [text && value(withFiles(exactJson(text) ?? text, rest)), rest.map(attachment)];
}

/** One message. `role` is `user`, `assistant`, or `muster` for what the runtime itself has said to a model. */
export function message(role, header, ...body) {
  return h(`div.utterance.from-${role}`, h("div.speaker", header), h("div.said", body));
}

/** Text that is still being written. */
export function draft() {
  return h("div.words.streaming", { "aria-busy": "true" });
}
