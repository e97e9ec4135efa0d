// A pager for a list that grows while it is shown.

import { pager, paint } from "../dom.js";

/** A button that is replaced between press and release gets no click, so a new total changes only the text. */
export function paintPager(node, page, onchange) {
  const next = pager(page, onchange);
  paint(node, [page.offset, page.offset + page.size < page.total], () => next);
  if (next) node.querySelector("span").textContent = next.querySelector("span").textContent;
}
