// The graph's icons, each one stroked path on a grid of 16.

import { svg } from "../dom.js";

const CIRCLE = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2";

const PATHS = {
  agent: "M8 1.8l5.5 3.1v6.2L8 14.2l-5.5-3.1V4.9zM2.7 5L8 8l5.3-3M8 8v6",
  code: "M5 4.5L1.5 8 5 11.5M11 4.5L14.5 8 11 11.5M9.2 3L6.8 13",
  model: "M8 1.5Q8.8 7.2 14.5 8 8.8 8.8 8 14.5 7.2 8.8 1.5 8 7.2 7.2 8 1.5",
  nested: "M1.5 6h4v4h-4zM10.5 2h4v4h-4zM10.5 10h4v4h-4zM5.5 8H8m2.5-4H8v8h2.5",
  items: "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
  sleep: `${CIRCLE}M8 4.8V8l2.2 1.4`,
  wait_for: "M9 1.5L3 9h4.5L7 14.5 13 7H8.5z",
  ask: "M2 2.5h12v9H7L4 14v-2.5H2zM6.5 5.8a1.5 1.2 0 1 1 1.5 1.4M8 9.4v.1",
  approve: "M8 1.5l5.5 2v4c0 3.5-2.5 5.8-5.5 7-3-1.2-5.5-3.5-5.5-7v-4zM5.7 7.8l1.7 1.7 3-3.3",
  first: "M3.5 14.5v-12h9.5l-2.3 3.3L13 9H3.5",
  undo: "M5.5 2.5L2.5 5.5l3 3M2.5 5.5h7a4 4 0 0 1 0 8H6",
  bundle: "M3 8h.5M7.75 8h.5M12.5 8h.5",

  pending: "M8 3.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9",
  queued: "M3.5 4.5h9M3.5 8h9M3.5 11.5h5",
  running: "M8 3a5 5 0 1 1-5 5",
  waiting: "M8 3a2.2 2.2 0 1 0 0 4.4A2.2 2.2 0 0 0 8 3M3.5 13a4.5 3.5 0 0 1 9 0",
  suspended: "M5.8 4v8M10.2 4v8",
  complete: "M3.5 8.5l3 3 6-7",
  partial: "M8 3.5V9M8 12.3v.2",
  failed: "M4 4l8 8M12 4l-8 8",
  skipped: "M3.5 4.5L7 8l-3.5 3.5M9 4.5L12.5 8 9 11.5",
  cancelled: "M8 3a5 5 0 1 0 0 10A5 5 0 0 0 8 3M4.5 11.5l7-7",

  chevron: "M6 4l4 4-4 4",
  zoomIn: "M3.5 8h9M8 3.5v9",
  zoomOut: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
};

export function icon(name) {
  const path = svg("path", { d: PATHS[name] ?? PATHS.agent });
  return svg("svg", { class: "graph-icon", viewBox: "0 0 16 16", "aria-hidden": "true", "data-icon": name }, path);
}
