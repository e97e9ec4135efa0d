// The tree of rows behind a waterfall. Each unfolded row has a branch, which holds one page of the rows below it.

import { get, path, query } from "../api.js";
import { choiceKey, choiceOf } from "./choice.js";
import { unitParameters } from "./loader.js";

const PAGE = 50;
/** This many rows unfold by themselves, if they have operations or just a few items. Each costs a request. */
const UNFOLDED_AT_FIRST = 3;
const FEW_ITEMS = 8;

const newBranch = (runId, unit) => ({ runId, unit, offset: 0, page: null });

export function rowTree(runId, signal) {
  const root = newBranch(runId, {});
  /** The branch of each unfolded row, or null for a row that the user has folded. */
  const branches = new Map();

  const keyOf = (branch, row) => choiceKey(choiceOf(branch.runId, row));

  function unfold(branch, row) {
    const below = row.nested_run_id ? newBranch(row.nested_run_id, {}) : newBranch(branch.runId, row);
    branches.set(keyOf(branch, row), below);
  }

  function unfoldSmallRows() {
    for (const row of root.page.rows) {
      const isLongList = row.bars[0]?.kind === "items" && row.rows > FEW_ITEMS;
      const isNew = row.rows > 0 && !branches.has(keyOf(root, row));
      if (isNew && !isLongList && branches.size < UNFOLDED_AT_FIRST) unfold(root, row);
    }
  }

  async function loadBranch(branch) {
    const parameters = query({ ...unitParameters(branch.unit), offset: branch.offset, limit: PAGE });
    branch.page = await get(path`runs/${branch.runId}/timeline` + parameters, signal);
    if (branch === root) unfoldSmallRows();
    await Promise.all(branch.page.rows.map((row) => loadBelow(branch, row)));
  }

  async function loadBelow(branch, row) {
    const below = branches.get(keyOf(branch, row));
    if (!below) return;
    // A revision gives a step a new nested run.
    if (row.nested_run_id && row.nested_run_id !== below.runId) unfold(branch, row);
    await loadBranch(branches.get(keyOf(branch, row))).catch((error) => {
      // A nested run does not exist until a leader has taken its task.
      if (error.status !== 404) throw error;
    });
  }

  /** A line that moves its branch to another page. */
  function pageLine(branch, depth, direction) {
    const { offset, page } = branch;
    const left = direction === "Earlier" ? offset : page.total - offset - page.rows.length;
    const turn = () => (branch.offset = direction === "Earlier" ? Math.max(0, offset - PAGE) : offset + PAGE);
    const key = JSON.stringify([branch.runId, branch.unit.step, branch.unit.item, direction]);
    return left > 0 ? [{ key, depth, turn, text: `${direction} rows (${left.toLocaleString()})` }] : [];
  }

  function linesOf(branch, depth) {
    if (!branch?.page) return [];
    const ofRow = (row) => {
      const key = keyOf(branch, row);
      const isUnfolded = Boolean(branches.get(key));
      const canUnfold = row.rows > 0 || row.nested_run_id !== null;
      const toggle = () => (isUnfolded ? branches.set(key, null) : unfold(branch, row));
      const line = { key, depth, row, choice: choiceOf(branch.runId, row), isUnfolded, toggle: canUnfold && toggle };
      return [line, ...linesOf(branches.get(key), depth + 1)];
    };
    const { bars, rows } = branch.page;
    const ofRun = { key: JSON.stringify([branch.runId]), depth, row: { bars, status: "pending" }, choice: null };
    return [
      ...(bars.length > 0 ? [ofRun] : []),
      ...pageLine(branch, depth, "Earlier"),
      ...rows.flatMap(ofRow),
      ...pageLine(branch, depth, "Later"),
    ];
  }

  return {
    load: () => loadBranch(root),
    /** The visible rows from top to bottom, with a line wherever there is another page. */
    lines: () => linesOf(root, 0),
    hasNestedRuns: () => [...branches.values()].some((branch) => branch && branch.runId !== runId),
  };
}
