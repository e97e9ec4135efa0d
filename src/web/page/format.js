// Times, amounts and names, as the page writes them.

import { path, query } from "./api.js";
import { h } from "./dom.js";

export const isFinished = (status) => !["pending", "running", "waiting"].includes(status);

export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

export const between = (from, to) => duration(Date.parse(to) - Date.parse(from));

/** In the reader's zone, with the day unless it is today. */
export function time(timestamp) {
  const date = new Date(timestamp);
  const dateStyle = date.toDateString() === new Date().toDateString() ? undefined : "medium";
  return h("time", { datetime: timestamp, title: timestamp }, date.toLocaleString([], { dateStyle, timeStyle: "medium" }));
}

export const count = (number, what) => `${number.toLocaleString()} ${what}${number === 1 ? "" : "s"}`;

export const confidence = (value) => value?.toFixed(2);

export function tokens(usage) {
  if (!usage) return null;
  const [sent, received] = [usage.input_tokens, usage.output_tokens].map((number) => number.toLocaleString());
  return `${usage.estimated ? "about " : ""}${sent} in, ${received} out`;
}

export const cost = (usage) => usage?.cost?.toFixed(4);

export const place = ({ step, item }) => step && (item == null ? step : `${step}[${item}]`);

export const runLink = (run, text = run) => h("a.id", { href: path`#/runs/${run}` }, text);

export const sessionLink = (session) => session && h("a.id", { href: path`#/sessions/${session}` }, session);

/** A run's labels, each as a link to the runs that have it. */
export function labelLinks(labels) {
  const texts = Object.entries(labels ?? {}).map(([name, value]) => `${name}=${value}`);
  const link = (label) => h("a", { href: `#/runs${query({ label })}` }, h("code", label));
  return texts.length > 0 && h("span.chips", texts.map(link));
}

export const chips = (texts) => h("span.chips", [...new Set(texts)].filter(Boolean).map((text) => h("code", text)));

export function meter(fraction) {
  return h("span.meter", { "aria-hidden": "true" }, h("span", { style: { width: `${Math.min(1, fraction) * 100}%` } }));
}
