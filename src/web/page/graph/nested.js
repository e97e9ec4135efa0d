// Follows the nested runs that are open in a graph.

import { get, path, poll } from "../api.js";
import { h } from "../dom.js";
import { isFinished } from "../format.js";
import { stepTree } from "./tree.js";

/** The run `runId` and the runs around it, short of `outermost`. It ends early at a run that cannot be read. */
export async function runsAround(runId, outermost, signal) {
  const runs = [];
  for (let next = runId; next && next !== outermost; ) {
    runs.push(next);
    next = (await get(path`runs/${next}/outline`, signal).catch(() => null))?.parent_run_id;
  }
  return runs;
}

/** Calls `onChange` whenever there is news of a run that has been asked for with `use`. */
export function nestedRuns(signal, onChange) {
  const runs = new Map();

  function watch(runId) {
    const run = { tree: null, error: null, stop: new AbortController() };
    const until = AbortSignal.any([signal, run.stop.signal]);
    run.wake = poll(until, h("div"), async () => {
      const { outline, error } = await get(path`runs/${runId}/outline`, until).then(
        (outline) => ({ outline }),
        (error) => ({ error }),
      );
      if (until.aborted) return true;
      run.error = error?.message ?? null;
      if (outline) run.tree = stepTree(runId, outline.steps);
      onChange();
      return Boolean(outline) && isFinished(outline.status);
    });
    return run;
  }

  return {
    use(runId) {
      if (!runs.has(runId)) runs.set(runId, watch(runId));
      return runs.get(runId);
    },
    trees: () => [...runs.values()].map((run) => run.tree).filter(Boolean),
    refresh() {
      for (const run of runs.values()) run.wake();
    },
    keepOnly(runIds) {
      for (const [runId, run] of runs) {
        if (runIds.has(runId)) continue;
        run.stop.abort();
        runs.delete(runId);
      }
    },
  };
}
