// Which node an arrow key leads to. Along the flow it follows the edges, and across it stays in one layer.

const ACROSS = { ArrowRight: "next", ArrowLeft: "previous", ArrowDown: "nextBeside", ArrowUp: "previousBeside" };
const DOWNWARDS = { ArrowDown: "next", ArrowUp: "previous", ArrowRight: "nextBeside", ArrowLeft: "previousBeside" };

/** The node that `key` leads to from `node`, which is `node` itself at an end. It is null for any other key. */
export function neighbour(scene, node, key) {
  const side = (it) => (scene.isVertical ? it.x + it.width / 2 : it.y + it.height / 2);
  const nearest = (from, nodes) => {
    const cost = (it) => Math.abs(it.rank - from.rank) * 1e6 + Math.abs(side(it) - side(from));
    return nodes.toSorted((a, b) => cost(a) - cost(b))[0];
  };
  const beside = (from, sign) => {
    return nearest(from, from.siblings.filter((it) => it.rank === from.rank && (side(it) - side(from)) * sign > 0));
  };
  /** Tries the node, and then each group around it. */
  const outwards = (find) => {
    for (let from = node; from; from = from.parent) if (find(from)) return find(from);
  };
  const moves = {
    next: () => node.inner?.nodes.find((it) => it.rank === 0) ?? outwards((from) => nearest(from, from.after)),
    previous: () => nearest(node, node.before) ?? node.parent,
    nextBeside: () => outwards((from) => beside(from, 1)),
    previousBeside: () => outwards((from) => beside(from, -1)),
    first: () => [...scene.nodes.values()][0],
    last: () => [...scene.nodes.values()].at(-1),
  };
  const move = { ...(scene.isVertical ? DOWNWARDS : ACROSS), Home: "first", End: "last" }[key];
  return move ? (moves[move]() ?? node) : null;
}
