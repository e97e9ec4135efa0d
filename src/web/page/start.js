// The form that starts a run.

import { JsonText, failure, get, newKey, path, poll, post, query } from "./api.js";
import { attempt, empty, facts, field, fill, folded, h, heading, select } from "./dom.js";
import { filePicker, isFileSchema } from "./files.js";
import { chips } from "./format.js";
import { payload, pretty, typed } from "./json.js";

const isFileField = (schema) => [schema, ...(schema?.anyOf ?? [])].some(isFileSchema);

/** The keys of a target's input that get a file picker. */
function fileKeys(target) {
  if (target.accepts.length === 0) return ["file"];
  const fields = Object.entries(target.accepts.at(-1).schema?.properties ?? {});
  return fields.filter(([, schema]) => isFileField(schema)).map(([name]) => name);
}

/** Adds the picked files to an input, which is text or `JsonText`. The JSON is not rewritten, so no number is rounded. */
function withFiles(input, pickers) {
  const added = pickers.filter(({ text }) => text() !== undefined).map(({ name, text }) => `${JSON.stringify(name)}:${text()}`);
  if (added.length === 0) return input;
  const json = input instanceof JsonText ? input.text.trim() : JSON.stringify(input ? { text: input } : {});
  if (!json.startsWith("{")) throw failure("A file needs an input that has keys.", "Make the input a JSON object.");
  return new JsonText(`{${[json.slice(1, -1).trim(), ...added].filter(Boolean).join(",")}}`);
}

/** A value of the schema's shape with only its required fields, to be filled in. */
function exampleOf(schema, root = schema, depth = 0) {
  if (depth > 8 || typeof schema !== "object" || !schema) return null;
  const inner = (part) => exampleOf(part, root, depth + 1);
  const given = [schema.examples?.[0], schema.default, schema.const, schema.enum?.[0]].find((value) => value !== undefined);
  if (given !== undefined) return given;
  if (schema.$ref) return inner(schema.$ref.split("/").slice(1).reduce((node, name) => node?.[name], root));
  const type = [schema.type ?? (schema.properties && "object")].flat()[0];
  const required = (schema.required ?? []).filter((name) => depth > 0 || !isFileField(schema.properties?.[name]));
  if (type === "object") return Object.fromEntries(required.map((name) => [name, inner(schema.properties?.[name])]));
  const least = schema.minimum ?? 0;
  return { string: "", number: least, integer: least, boolean: false, array: [] }[type] ?? inner((schema.anyOf ?? schema.oneOf)?.[0]);
}

function form(targets, chosen) {
  const errors = h("div");
  const about = h("aside.card");
  const files = h("div.pair");
  const input = h("textarea", { rows: 10, spellcheck: "false" });
  const id = h("input", { maxlength: 128 });
  const session = h("input");
  const format = select([["json", "JSON"], ["text", "Plain text"]], "json", () => suggest());
  let target = null;
  let suggested = "";
  let key = newKey();
  let pickers = [];

  const suggest = () => {
    const isUntouched = input.value === suggested;
    suggested = format.value === "text" ? "" : pretty(exampleOf(target.accepts.at(-1)?.schema) ?? {});
    if (isUntouched) input.value = suggested;
  };
  const choose = (name) => {
    target = targets.find((target) => target.name === name) ?? targets[0];
    history.replaceState(null, "", `#/start${query({ target: target.name })}`);
    suggest();
    pickers = fileKeys(target).map((name) => ({ name, ...filePicker() }));
    fill(files, pickers.map(({ name, node }) => field(`File at “${name}”`, node)));
    const contracts = (ports) => (ports.length ? chips(ports.map(({ contract }) => contract)) : "anything");
    fill(about,
      h("h2", target.name),
      h("p.muted", target.description),
      facts([["Kind", target.kind], ["Accepts", contracts(target.accepts)], ["Produces", contracts([target.produces].filter(Boolean))]]),
      target.accepts.map(({ contract, schema }) => folded(`Schema of ${contract}`, () => payload(schema))));
  };
  choose(chosen);

  const start = async () => {
    const written = format.value === "text" ? input.value : typed(input);
    const body = { target: target.name, input: withFiles(written, pickers), session_id: session.value || null };
    // A header carries bytes, and the server reads them as UTF-8.
    const name = String.fromCharCode(...new TextEncoder().encode(id.value.trim() || key));
    const { report } = await post("runs", body, { "idempotency-key": name });
    location.hash = path`#/runs/${report.run_id}`;
  };
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(node, errors, start);
  };
  // The key lasts until something is edited, so sending again after a lost answer makes no second run.
  const node = h("form.card", { onsubmit, oninput: () => (key = newKey()) },
    h("div.pair",
      field("Target", select(targets.map(({ name, kind }) => [name, `${name} (${kind})`]), target.name, choose)),
      field("Format", format)),
    field("Input", input),
    files,
    h("div.pair",
      field("Run id", id, "Optional. The same id joins the same run."),
      field("Session", session, "Optional. Its runs share state and history.")),
    errors,
    h("div.actions", h("button.primary", "Start")));
  return h("div.columns", node, about);
}

export function startView({ target }, signal) {
  const errors = h("div");
  const content = h("div");
  poll(signal, errors, async () => {
    const { targets } = await get("targets", signal);
    fill(content, targets.length ? form(targets, target) : empty("There is nothing to run.", "Add an agent to muster.toml."));
    return true;
  });
  return [heading("Start a run"), errors, content];
}
