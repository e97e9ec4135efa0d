// What a replay can find in a case, worst first. `tone` is the status whose colour it has.

import { h } from "../dom.js";

export const FINDINGS = {
  failed: { label: "fails", tone: "failed", meaning: "It succeeded when it was recorded, and fails now." },
  breaks: { label: "breaks a contract", tone: "failed", meaning: "A consumer would refuse the new output." },
  unrecorded: { label: "unrecorded call", tone: "partial", meaning: "It was stopped at a call that has no recording." },
  flips: { label: "flips a condition", tone: "partial", meaning: "A gate or a condition would go the other way." },
  calls: { label: "other calls", tone: "partial", meaning: "It makes other calls than it did." },
  fixed: { label: "fixed", tone: "complete", meaning: "It failed when it was recorded, and succeeds now." },
  changed: { label: "changed", tone: "running", meaning: "A field of its result differs." },
  same: { label: "same", tone: "skipped", meaning: "Nothing differs." },
};

/** Pairs of each finding and the number of cases that have it. */
export const findingCounts = ({ findings, same }) => {
  return Object.keys(FINDINGS).map((finding) => [finding, finding === "same" ? same : findings[finding]]);
};

export function findingBadge(finding, number) {
  const { label = finding, tone = "skipped", meaning } = FINDINGS[finding] ?? {};
  const text = number === undefined ? label : `${label}: ${number.toLocaleString()}`;
  return h("span.badge", { "data-status": tone, title: meaning }, text);
}

export const caseBadges = ({ findings }) => (findings.length > 0 ? findings : ["same"]).map((it) => findingBadge(it));
