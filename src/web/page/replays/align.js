// Aligns two JSON values line by line, and two texts word by word. It knows nothing of the DOM.
//
// A row is `{depth, isChanged, before, after}`. A side that is present is `{name, text, kind}` or `{name, file}`.

import { fileIn } from "../files.js";

/** Two lists that differ in more elements than this are compared by position, and two such texts as wholes. */
const MAX_EDITS = 2000;

const isContainer = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);

/** JSON that is the same for equal values, whatever the order of their keys. */
function canonical(value) {
  const sorted = (_, inner) => {
    if (!isContainer(inner) || Array.isArray(inner)) return inner;
    return Object.fromEntries(Object.entries(inner).sort(([a], [b]) => (a < b ? -1 : 1)));
  };
  return JSON.stringify(value, sorted);
}

/**
 * The pairs of indexes of a longest common subsequence of two lists of strings, by Myers' algorithm. On diagonal `k`,
 * the index in `left` is `k` more than that in `right`.
 */
function common(left, right) {
  /** For each number of edits, how far into `left` each diagonal has come. */
  const rounds = [];
  const reach = (edits, k) => rounds[edits]?.[k + edits] ?? -1;
  const cameFrom = (edits, k) => (reach(edits - 1, k - 1) < reach(edits - 1, k + 1) ? k + 1 : k - 1);
  const start = (edits, k) => Math.max(reach(edits - 1, k - 1) + 1, reach(edits - 1, k + 1));
  const lastDiagonal = left.length - right.length;
  while (reach(rounds.length - 1, lastDiagonal) < left.length) {
    const edits = rounds.length;
    if (edits > MAX_EDITS) return [];
    const round = new Int32Array(2 * edits + 1).fill(-1);
    for (let k = -edits; k <= edits; k += 2) {
      let at = start(edits, k);
      while (at < left.length && left[at] === right[at - k]) at += 1;
      round[k + edits] = at;
    }
    rounds.push(round);
  }
  const pairs = [];
  for (let edits = rounds.length - 1, k = lastDiagonal; edits >= 0; k = cameFrom(edits, k), edits -= 1) {
    for (let at = reach(edits, k) - 1; at >= start(edits, k); at -= 1) pairs.push([at, at - k]);
  }
  return pairs.reverse();
}

/** Pairs equal elements, and those between them by position. An element with no partner is paired with undefined. */
function* paired(left, right) {
  let leftAt = 0;
  let rightAt = 0;
  const matches = common(left.map(canonical), right.map(canonical));
  for (const [leftEnd, rightEnd] of [...matches, [left.length, right.length]]) {
    while (leftAt < leftEnd || rightAt < rightEnd) {
      yield [leftAt < leftEnd ? left[leftAt++] : undefined, rightAt < rightEnd ? right[rightAt++] : undefined];
    }
    if (leftAt < left.length) yield [left[leftAt++], right[rightAt++]];
  }
}

/** Splits both texts into pieces of `{text, isChanged}`. */
export function changedWords(before, after) {
  // Scripts that have no spaces between words are compared by character.
  const words = (text) => text.match(/\p{Ideographic}|(?:(?!\p{Ideographic})[\p{L}\p{M}\p{N}_])+|\s+|./gsu) ?? [];
  const sides = [words(before), words(after)];
  const matches = common(...sides);
  return sides.map((side, which) => {
    const kept = new Set(matches.map((pair) => pair[which]));
    const pieces = [];
    for (const [index, text] of side.entries()) {
      const isBetweenChanges = !text.trim() && index > 0 && index < side.length - 1
        && !kept.has(index - 1) && !kept.has(index + 1);
      const isChanged = !kept.has(index) || isBetweenChanges;
      if (pieces.at(-1)?.isChanged === isChanged) pieces.at(-1).text += text;
      else pieces.push({ text, isChanged });
    }
    return pieces;
  });
}

function shapeOf(value) {
  if (!isContainer(value)) return "scalar";
  if (Array.isArray(value)) return "list";
  return fileIn(value) ? "scalar" : "object";
}

function scalarLine(name, value) {
  if (value === undefined) return undefined;
  if (isContainer(value)) return { name, file: value };
  // Text keeps its line breaks, which are easier to read than escapes.
  if (typeof value === "string") return { name, text: `"${value}"`, kind: "string" };
  return { name, text: JSON.stringify(value), kind: "literal" };
}

function* valueRows(before, after, name, depth) {
  const present = [before, after].filter((value) => value !== undefined);
  const shape = shapeOf(present[0]);
  if (shape !== shapeOf(present.at(-1))) {
    yield* valueRows(before, undefined, name, depth);
    yield* valueRows(undefined, after, name, depth);
    return;
  }
  if (shape === "scalar") {
    const isChanged = canonical(before) !== canonical(after);
    yield { depth, isChanged, before: scalarLine(name, before), after: scalarLine(name, after) };
    return;
  }
  const bracket = (line) => ({ depth, isChanged: present.length === 1, before: before && line, after: after && line });
  const [open, close] = shape === "list" ? "[]" : "{}";
  if (present.every((value) => Object.keys(value).length === 0)) return yield bracket({ name, text: open + close });
  yield bracket({ name, text: open });
  if (shape === "list") {
    for (const [left, right] of paired(before ?? [], after ?? [])) yield* valueRows(left, right, null, depth + 1);
  } else {
    const field = (value, key) => (value && Object.hasOwn(value, key) ? value[key] : undefined);
    for (const key of new Set(present.flatMap(Object.keys))) {
      yield* valueRows(field(before, key), field(after, key), key, depth + 1);
    }
  }
  yield bracket({ name: null, text: close });
}

/** The rows of two values, of which one may be undefined. A value that is only text is aligned by its lines. */
export function alignedRows(before, after) {
  const present = [before, after].filter((value) => value !== undefined);
  if (!present.every((value) => typeof value === "string")) return [...valueRows(before, after, null, 0)];
  const line = (text) => (text === undefined ? undefined : { name: null, text, kind: "prose" });
  return [...paired(before?.split("\n") ?? [], after?.split("\n") ?? [])].map(([left, right]) => {
    return { depth: 0, isChanged: left !== right, before: line(left), after: line(right) };
  });
}
