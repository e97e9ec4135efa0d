// What the user has chosen in a run, and how the URL keeps it.
//
// A choice is `{runId, step, item}`, where `runId` may be that of a nested run, or null for the run as a whole.

import { path, query } from "../api.js";
import { unitParameters } from "./loader.js";

export const choiceOf = (runId, { step, item }) => ({ runId, step, item: item ?? null });

export const choiceKey = (choice) => JSON.stringify(choice && [choice.runId, choice.step, choice.item]);

/** The choice in a URL. It is undefined if the URL has none, and then the run decides what is shown. */
export function readChoice({ id, nested, step, item, tab }) {
  if (!step) return tab ? null : undefined;
  return choiceOf(nested || id, { step, item: /^\d+$/.test(item) ? Number(item) : null });
}

/** Replaces the URL, so that Back leaves the run and does not go through every click. */
export function writeChoice(id, choice, tab) {
  const unit = choice && { nested: choice.runId !== id && choice.runId, ...unitParameters(choice) };
  history.replaceState(null, "", path`#/runs/${id}` + query({ ...unit, tab }));
}

/** A failed run opens on its failure, and the run of one agent on that agent's task. */
export function defaultChoice({ run_id: runId, status, failure, target_kind: kind, steps }) {
  if (status !== "cancelled" && failure?.step) return choiceOf(runId, failure);
  return kind === "agent" ? choiceOf(runId, { step: steps[0].id }) : null;
}
