// Loads one part of the run's view, whenever the run has changed or the user asks for another page of it.

import { paint, problem } from "../dom.js";

const RETRY_MS = 2000;

/**
 * Returns a function that calls `load`, but never twice at once: calls that come meanwhile lead to one more. A failure
 * is shown in `errors`, and tried again unless the server has refused the request. The function never throws.
 */
export function loader(signal, errors, load) {
  let running = null;
  let isWanted = false;

  async function loadWhileWanted() {
    while (isWanted && !signal.aborted) {
      isWanted = false;
      try {
        await load();
        paint(errors, null, () => []);
      } catch (error) {
        if (signal.aborted) return;
        paint(errors, error.message, () => problem(error));
        if (!(error.status < 500)) setTimeout(refresh, RETRY_MS);
      }
    }
  }

  function refresh() {
    isWanted = true;
    running ??= loadWhileWanted().finally(() => (running = null));
    return running;
  }

  return refresh;
}

/** The parameters that name a step or an item. `query` leaves out what is falsy, so item 0 must be text. */
export const unitParameters = ({ step, item }) => ({ step, item: item?.toString() });
