// Cancelling and retrying a run. Each asks first, in a dialog that also shows a refusal.

import { newKey, path, post } from "../api.js";
import { confirmDialog, field, h } from "../dom.js";
import { isFinished } from "../format.js";

/** A nested run is retried through its root, and a refused request has kept no input. */
export function canRetry({ status, target_kind: kind, parent_run_id: parent, replay_id: replay }) {
  return isFinished(status) && kind !== null && parent === null && replay === null;
}

/** Only the steps of the manifest can be named, so a team's turns and a handler's operations cannot. */
export function canRetryFrom(outline, stepId) {
  const step = outline.steps.find(({ id }) => id === stepId);
  return canRetry(outline) && outline.target_kind !== "team" && step?.parent === null && step.kind !== "undo";
}

export function retry(runId, from) {
  // One key for the dialog, so that confirming again after a lost answer starts no second run.
  const key = newKey();
  const reused = from
    ? ["The step ", h("code", from), " runs again, with all that follow from it. The other finished steps are reused."]
    : "The finished steps are reused, and the others run again.";
  const work = async () => {
    const { report } = await post(path`runs/${runId}/retry`, { from }, { "idempotency-key": key });
    location.hash = path`#/runs/${report.run_id}`;
  };
  const content = h("p.words", "This starts a new run with the same input. ", reused);
  const title = from ? `Retry from ${from}?` : "Retry this run?";
  return confirmDialog({ title, content, action: "Start the retry", work });
}

export function cancel(runId) {
  const reason = h("input", { placeholder: "Optional" });
  const work = async () => {
    await post(path`runs/${runId}/cancel`, { reason: reason.value.trim() || undefined });
    dispatchEvent(new Event("settled"));
  };
  const content = [
    h("p", "Its tasks are stopped, and its finished steps that have an undo are undone."),
    field("Why", reason),
  ];
  return confirmDialog({ title: "Cancel this run?", content, action: "Cancel it", isDangerous: true, work });
}
