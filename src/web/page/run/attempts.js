// The attempts of a step or an item, and each of its starts and waits.

import { badge, h, sentence } from "../dom.js";
import { between, confidence, cost, duration, tokens } from "../format.js";
import { barLength, barName, barTone, restartReason } from "./bars.js";

function attemptEntry(attempt, place, { shown, agent }, show) {
  const figures = [
    attempt.agent !== agent && attempt.agent,
    attempt.attempt === 0 ? "reused" : duration(attempt.duration_ms),
    attempt.confidence !== null && `confidence ${confidence(attempt.confidence)}`,
    attempt.usage && `${tokens(attempt.usage)} tokens`,
    cost(attempt.usage) && `cost ${cost(attempt.usage)}`,
    attempt.agent_version && `version ${attempt.agent_version}`,
  ];
  const attributes = { type: "button", "aria-current": attempt.index === shown && "true" };
  return h("li",
    h("div.attempt-head",
      h("button.as-link", { ...attributes, onclick: () => show(attempt.index) }, `Result ${place + 1}`),
      badge(attempt.status),
      h("small", figures.filter(Boolean).join(" · "))),
    attempt.error && h("p.words", sentence(attempt.error)));
}

function barEntry(bars, index, status, origin) {
  const bar = bars[index];
  const length = bar.to ? duration(barLength(bar)) : "until now";
  return h("li",
    h("time", { datetime: bar.from, title: bar.from }, `+${between(origin, bar.from)}`),
    h("div",
      bar.cause && h("p.fall-reason", sentence(restartReason(bars, index))),
      h("p.words",
        h("span.fall-dot", { "data-status": barTone(bar, status) }),
        h("strong", barName(bar)),
        h("small", ` ${[length, bar.replica].filter(Boolean).join(" · ")}`)),
      bar.text && h("p.words.muted", sentence(bar.text))));
}

/** `show` is called with the index of the attempt whose input and output the user wants. */
export function attemptsTab(detail, origin, show) {
  const { attempts, bars, status } = detail;
  return [
    attempts.length > 0 && h("section", { "aria-label": "Results" },
      h("h3", "Results"),
      h("ol.attempt-list", attempts.map((attempt, place) => attemptEntry(attempt, place, detail, show)))),
    h("section", { "aria-label": "Starts and waits" },
      h("h3", "Starts and waits"),
      h("ol.run-log", bars.map((_, index) => barEntry(bars, index, status, origin)))),
  ];
}
