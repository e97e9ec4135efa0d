// Files in payloads: how one is shown and saved, and how a person picks one.

import { failure } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { picture } from "./pictures.js";

const FIELDS = ["name", "media_type", "base64"];

const isBase64 = (text) => text.length % 4 === 0 && !/[^A-Za-z0-9+/]/.test(text.replace(/==?$/, ""));

/** The fields of a file. It is null unless the value has exactly the shape of one. */
export function fileIn(value) {
  const file = value?.$file;
  if (!file || Object.keys(value).length !== 1 || Object.keys(file).length !== FIELDS.length) return null;
  const hasFields = FIELDS.every((name) => typeof file[name] === "string");
  return hasFields && isBase64(file.base64) ? file : null;
}

function save({ name, base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  // With the sender's media type, a page that is opened from this URL could run scripts with our origin.
  const url = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

const nameOf = (file) => h("bdi", String(file.name).slice(0, 200) || "(no name)");

const about = (file, size) => h("span.muted", ` ${String(file.media_type).slice(0, 200)}, ${count(size, "byte")}`);

/** A file's `label`, whose name saves the file on a click, and its `picture` if it is an image. */
export function showFile(file) {
  const size = (file.base64.length / 4) * 3 - (file.base64.slice(-2).split("=").length - 1);
  const name = h("button.file", { type: "button", title: "Save this file", onclick: () => save(file) }, nameOf(file));
  return { label: [name, about(file, size)], picture: picture(file) };
}

/** A `$file` on its own. The server leaves out the content of one that is not kept, or is too large to send. */
export function attachment(value) {
  const file = fileIn(value);
  const outline = value.$file;
  if (!file) return h("div.attachment", nameOf(outline), about(outline, outline.size), h("span.muted", ", not shown"));
  const { label, picture } = showFile(file);
  return h("div.attachment", label, picture);
}

/** Whether a schema, whose references have been followed, asks for a file. */
export const isFileSchema = (schema) => Boolean(schema?.properties?.$file?.properties?.base64);

/** A control like those of form.js, whose `text()` is the picked file as JSON. */
export function filePicker() {
  let text;
  let error = null;
  const read = () => {
    const [file] = node.files;
    text = undefined;
    error = file && failure(`${file.name} is still being read.`, "Try again in a moment.");
    node.ariaBusy = String(Boolean(file));
    if (!file) return;
    const reader = new FileReader();
    reader.onloadend = () => {
      if (node.files[0] !== file) return;
      node.ariaBusy = "false";
      // A browser gives an empty result for a file that is too large for a string.
      error = reader.result ? null : failure(`${file.name} cannot be read.`, "Pick it again, or pick a smaller file.");
      const base64 = file.size ? reader.result?.slice(reader.result.lastIndexOf(",") + 1) : "";
      text = JSON.stringify({ $file: { name: file.name, media_type: file.type || "application/octet-stream", base64 } });
    };
    reader.readAsDataURL(file);
  };
  const node = h("input", { type: "file", onchange: read });
  return {
    node,
    text: () => {
      if (error) throw error;
      return text;
    },
  };
}
