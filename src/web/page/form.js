// The controls for a value, built from its JSON Schema. They check nothing that the server checks.
//
// A control has a `node`, and gives its value as JSON text, so that no number is rounded on the way. `text()` is
// undefined while nothing is filled in. `blank()`, if there is one, is what the control then sends if it is required.
// `show(value)` fills it in, as far as it can hold that value.

import { JsonText, failure, parse } from "./api.js";
import { attempt, field, fill, h, select } from "./dom.js";
import { fileIn, filePicker, isFileSchema } from "./files.js";
import { pretty, typed } from "./json.js";

const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;
/** A schema whose references fan out would otherwise give a form without end. */
const MAX_DEPTH = 5;

const isObject = (value) => value !== null && typeof value === "object";
const asLabel = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const sortedKeys = (_, value) =>
  value?.constructor === Object ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1))) : value;
const canonical = (value) => JSON.stringify(JSON.parse(JSON.stringify(value)), sortedKeys);
const isSame = (a, b) => canonical(a) === canonical(b);

function target(root, reference) {
  const names = reference.split("/").slice(1).map((name) => decodeURIComponent(name).replaceAll("~1", "/").replaceAll("~0", "~"));
  return reference === "#" || reference.startsWith("#/") ? names.reduce((node, name) => node?.[name], root) : undefined;
}

/** Follows references, and turns "this or null" into `isNullable`. A schema that contains itself becomes `{}`. */
function simplified(schema, root, references) {
  if (!isObject(schema)) return { references };
  const { $ref, allOf, anyOf, oneOf, ...own } = schema;
  const merged = (inner, more, seen = references) => ({ ...simplified(inner, root, seen), ...own, ...more });
  if (typeof $ref === "string") return merged(references.includes($ref) ? {} : target(root, $ref), {}, [...references, $ref]);
  if (allOf?.length === 1 && !own.properties) return merged(allOf[0]);
  const all = anyOf ?? oneOf;
  const cases = all?.filter((it) => it?.type !== "null");
  if (cases?.length === 1 && !own.properties) return merged(cases[0], { isNullable: all.length > 1 });
  if (cases?.length > 1 && cases.every((it) => it?.const !== undefined || it?.enum)) {
    return { ...own, references, enum: cases.flatMap((it) => it.enum ?? [it.const]), isNullable: all.length > cases.length };
  }
  if (all || allOf) return { title: own.title, description: own.description, references };
  if (!Array.isArray(own.type)) return { ...own, references };
  const types = own.type.filter((type) => type !== "null");
  return { ...own, references, type: types.length === 1 ? types[0] : "several", isNullable: types.length < own.type.length };
}

function choice(values, labels = values.map(asLabel)) {
  const node = select([["", ""], ...labels.map((label, index) => [String(index), label])], "", () => {});
  const show = (value) => (node.value = String(values.findIndex((it) => isSame(it, value))));
  return { node, show, text: () => (node.value ? JSON.stringify(values[node.value]) : undefined) };
}

function string(placeholder) {
  const node = h("textarea.plain", { rows: 1, placeholder });
  const show = (value) => (node.value = asLabel(value));
  return { node, show, text: () => (node.value ? JSON.stringify(node.value) : undefined), blank: () => '""' };
}

function number(placeholder, label) {
  const node = h("input", { inputmode: "decimal", placeholder });
  const text = () => {
    const written = node.value.trim();
    if (!written || JSON_NUMBER.test(written)) return written || undefined;
    node.focus();
    throw failure(`${label} is not a number.`, "Write it as 12 or 0.5, with no unit.");
  };
  return { node, text, show: (value) => (node.value = JSON.stringify(value)) };
}

function json() {
  const node = h("textarea", { rows: 3, spellcheck: "false", placeholder: "JSON" });
  return { node, show: (value) => (node.value = pretty(value)), text: () => (node.value.trim() ? typed(node).text : undefined) };
}

/** A file that is shown stays until another is picked. */
function file(label) {
  const [picker, hint] = [filePicker(), h("span")];
  let kept;
  const show = (value) => {
    kept = JSON.stringify(value);
    hint.textContent = `Pick none to keep ${fileIn(value).name.slice(0, 200)}.`;
  };
  return { node: field(label, picker.node, hint), show, text: () => picker.text() ?? kept };
}

function object(schema, root, label, depth) {
  const fields = Object.entries(schema.properties).map(([name, inner]) => {
    const isRequired = schema.required?.includes(name) ?? false;
    return { name, isRequired, ...control(inner, root, schema.references, { name, isRequired, depth: depth + 1 }) };
  });
  const whole = () => {
    const texts = fields.map((it) => [JSON.stringify(it.name), it.text() ?? (it.isRequired ? it.blank?.() : undefined)]);
    return `{${texts.filter(([, text]) => text !== undefined).map((pair) => pair.join(":")).join(",")}}`;
  };
  const node = h("fieldset", depth > 0 && h("legend", label), fields.map((it) => it.node));
  const show = (value) => fields.forEach((it) => Object.hasOwn(value, it.name) && value[it.name] !== null && it.show?.(value[it.name]));
  return { node, show, text: () => (fields.some((it) => it.text() !== undefined) ? whole() : undefined), blank: whole };
}

function control(written, root, references, { name, isRequired, depth }) {
  const schema = simplified(written, root, references);
  const title = String((depth > 0 && written?.title) || name);
  const label = isRequired ? title : `${title} (optional)`;
  const orNull = schema.isNullable ? { blank: () => "null" } : {};
  if (schema.const !== undefined) return { text: () => undefined, blank: () => JSON.stringify(schema.const) };
  if (isFileSchema(schema)) return { ...file(label), ...orNull };
  if (isObject(schema.properties) && depth < MAX_DEPTH) return { ...object(schema, root, label, depth), ...orNull };
  const placeholder = schema.default == null ? null : asLabel(schema.default);
  const byType = new Map([
    ["boolean", () => choice([true, false], ["Yes", "No"])],
    ["string", () => string(placeholder)],
    ["number", () => number(placeholder, title)],
    ["integer", () => number(placeholder, title)],
  ]);
  const input = Array.isArray(schema.enum) ? choice(schema.enum) : (byType.get(schema.type) ?? json)();
  return { ...input, ...orNull, node: field(label, input.node, schema.description && String(schema.description)) };
}

/** Fills in a control, and returns whether it gives that very value back. It drops a field that its schema lacks. */
function canHold(control, value) {
  try {
    control.show?.(value);
    return isSame(JSON.parse(control.text() ?? control.blank()), value);
  } catch {
    return false;
  }
}

/** JSON text on several lines, unless writing it again would change a number in it. */
function indented(text) {
  return text && JSON.stringify(parse(text)) === text ? pretty(parse(text)) : text;
}

/**
 * A form for one value, which can be switched to plain JSON. Without a schema, it asks for text. It starts as JSON if
 * its fields would change the `initial` value.
 */
export function valueForm(schema, name, initial) {
  const newFields = () => control(schema ?? { type: "string" }, schema, [], { name, isRequired: true, depth: 0 });
  let fields = newFields();
  const editor = h("textarea", { rows: 6, spellcheck: "false" });
  const asFields = h("div", fields.node);
  const asJson = h("div", { hidden: true }, field(`${name} as JSON`, editor));
  const errors = h("div");
  const showJson = (isJson) => {
    asFields.hidden = isJson;
    asJson.hidden = !isJson;
    toggle.textContent = isJson ? "Use the form" : "Write JSON";
  };
  // Each way takes along what has been typed, or the person would send a value that they have corrected.
  const toJson = () => {
    editor.value = indented(fields.text() ?? "");
    showJson(true);
  };
  const toFields = () => {
    const next = newFields();
    if (editor.value.trim() && !canHold(next, parse(typed(editor).text))) {
      throw failure("The form cannot hold this value.", "Send it as JSON, or empty the box.");
    }
    fields = next;
    fill(asFields, fields.node);
    showJson(false);
  };
  const switchOver = () => attempt(errors, errors, asJson.hidden ? toJson : toFields);
  const toggle = h("button", { type: "button", onclick: switchOver }, "Write JSON");
  if (initial !== undefined && !canHold(fields, initial)) {
    editor.value = pretty(initial);
    showJson(true);
  }
  const value = () => {
    if (!asJson.hidden) return typed(editor);
    const text = fields.text() ?? fields.blank?.();
    if (text === undefined) throw failure(`${name} is empty.`, "Fill it in.");
    return new JsonText(text);
  };
  return { nodes: [asFields, asJson, errors], toggle, value };
}
