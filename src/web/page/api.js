// Calls to /api/v1, and the loops that keep a view up to date.

import { fill, paint, problem } from "./dom.js";

const TOKEN_KEY = "muster-token";

export const useToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);
export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

export const failure = (message, remedy) => Object.assign(new Error(message), { remedy });

/** A template tag that escapes what is put into a path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** A query string such as `?a=1`, without the parameters that are empty. */
export function query(parameters) {
  const text = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

/** Keeps the digits of an integer that a double would round, so that a corrected payload keeps its ids. */
export function parse(text) {
  const exact = (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;
  return JSON.parse(text, exact);
}

/** A field of a request that is JSON already. To parse it here would round its numbers before the server sees them. */
export class JsonText {
  constructor(text) {
    JSON.parse(text);
    this.text = text;
  }
}

function stringify(body) {
  const fields = Object.entries(body).filter(([, value]) => value !== undefined);
  const field = ([key, value]) => `${JSON.stringify(key)}:${value instanceof JsonText ? value.text : JSON.stringify(value)}`;
  return `{${fields.map(field).join(",")}}`;
}

async function request(route, { headers = {}, ...options }) {
  if (hasToken()) headers.authorization = `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`;
  const response = await fetch(`api/v1/${route}`, { headers, ...options }).catch(() => {
    throw failure("The server cannot be reached.", "Check that `muster serve` or `muster dev` is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(failure(message, error?.remedy), { status: response.status });
}

export const get = async (route, signal) => parse(await (await request(route, { signal })).text());

export async function post(route, body, headers = {}) {
  const options = { method: "POST", body: stringify(body), headers: { "content-type": "application/json", ...headers } };
  const response = await request(route, options);
  return { isStored: response.status === 202, report: parse(await response.text()) };
}

/** A random idempotency key. `crypto.randomUUID` would be simpler, but it is missing over plain HTTP. */
export const newKey = () => `web-${[...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Calls `refresh` every two seconds until `signal` aborts or it returns true, and shows its failure in `errors`.
 * Returns a function that brings the next call forward.
 */
export function poll(signal, errors, refresh) {
  let wake = () => {};
  (async () => {
    for (let isFirst = true; !signal.aborted; isFirst = false) {
      const woken = new Promise((resolve) => (wake = resolve));
      try {
        const isFinal = (isFirst || !document.hidden) && (await refresh());
        paint(errors, null, () => []);
        if (isFinal === true) return;
      } catch (error) {
        if (!signal.aborted) paint(errors, error.message, () => problem(error));
      }
      await Promise.all([pause(200), Promise.race([woken, pause(2000)])]);
    }
    fill(errors);
  })();
  return () => wake();
}

/**
 * Calls `onEvent` with each event of a run, and reconnects. `stream` is `events`, or `changes` for the one without
 * results. It uses `fetch`, since `EventSource` cannot send a token.
 */
export async function follow(run, signal, onEvent, stream = "events") {
  let lastEventId = "";
  while (!signal.aborted && lastEventId !== "done") {
    // A browser opens only six connections to a server, so a hidden tab closes its connection.
    const untilHidden = new AbortController();
    document.addEventListener("visibilitychange", () => untilHidden.abort(), { signal: untilHidden.signal });
    try {
      if (document.hidden) continue;
      const options = { signal: AbortSignal.any([signal, untilHidden.signal]), headers: { "last-event-id": lastEventId } };
      const response = await request(path`runs/${run}/${stream}`, options);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        const lines = (rest + chunk.value).split("\n");
        rest = lines.pop();
        for (const line of lines) {
          if (line.startsWith("id:")) lastEventId = line.slice(3).trim();
          if (line.startsWith("data:")) onEvent(parse(line.slice(5)));
        }
      }
    } catch {
      // The error is ignored, because the view also polls, and shows what is wrong.
    } finally {
      untilHidden.abort();
      await pause(1000);
    }
  }
}
