// A small bar chart, which stretches to the width that it is given.

import { svg } from "./dom.js";

const HEIGHT = 48;
const SLOT = 10;
/** A value that is not zero stays visible beside a far larger one. */
const LEAST_HEIGHT = 1.5;

/**
 * `series` are lists of values of one length, each drawn over the one before. `unknown` says for each index whether
 * its values may be incomplete. Returns the chart, and a function that marks one index, or none with null.
 */
export function barChart({ series, unknown, label }) {
  const largest = Math.max(...series.flat().map((value) => value ?? 0));
  const bar = (value, index) => {
    if (!value) return null;
    const height = Math.max(LEAST_HEIGHT, (value / largest) * (HEIGHT - 2));
    return svg("rect", { x: index * SLOT + 1, y: HEIGHT - height, width: SLOT - 2, height });
  };
  const shade = (index) => svg("rect", { class: "unknown", x: index * SLOT, width: SLOT, height: HEIGHT });
  const layer = (values, index) => svg("g", { class: index < series.length - 1 ? "behind" : "bars" }, values.map(bar));
  const cursor = svg("path", { class: "cursor" });
  const viewBox = `0 0 ${unknown.length * SLOT} ${HEIGHT}`;
  const node = svg("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label },
    unknown.map((isUnknown, index) => isUnknown && shade(index)),
    series.map(layer),
    cursor);
  const mark = (index) => cursor.setAttribute("d", index === null ? "" : `M${(index + 0.5) * SLOT} 0v${HEIGHT}`);
  return { node, mark };
}
