// A layered layout of boxes and the links between them. It knows nothing of steps or of the DOM.
//
// Links run along the main axis, and the boxes of one layer lie side by side on the cross axis. A link bends only in
// the gaps between layers, and has a lane of its own in each layer that it passes. So no link runs behind a box.

const BOX_GAP = 14;
const LANE_GAP = 12;
const MIN_LAYER_GAP = 36;
const MAX_LAYER_GAP = 84;
const ORDER_SWEEPS = 8;
const PLACE_SWEEPS = 5;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, number), 0);

/**
 * The layer of each of `nodes`, which is one more than the last layer of those that `before` gives for it. It uses no
 * recursion, since a chain may have thousands of nodes. A link that closes a cycle is ignored.
 */
export function ranks(nodes, before) {
  const rankOf = new Map();
  const entered = new Set();
  const stack = nodes.toReversed();
  while (stack.length > 0) {
    const node = stack.at(-1);
    if (!entered.has(node)) {
      entered.add(node);
      for (const earlier of before(node)) if (!entered.has(earlier)) stack.push(earlier);
      continue;
    }
    stack.pop();
    if (!rankOf.has(node)) rankOf.set(node, largest([...before(node)].map((it) => (rankOf.get(it) ?? -1) + 1)));
  }
  return rankOf;
}

/** Gives each box a slot in its layer, and each link a chain of slots. The links from one box share their lanes. */
function makeSlots(boxes, links) {
  const incoming = Map.groupBy(links, (link) => link.to);
  const rankOf = ranks(boxes, (box) => (incoming.get(box) ?? []).map((link) => link.from));
  const layers = [];
  const addSlot = (rank, box) => {
    const slot = { rank, box, size: box?.cross ?? 0, before: new Set(), after: new Set(), lane: null, centre: 0 };
    (layers[rank] ??= []).push(slot);
    return slot;
  };
  const slotOf = new Map(boxes.map((box) => [box, addSlot(rankOf.get(box), box)]));
  const chains = new Map();
  for (const link of links) {
    const chain = [slotOf.get(link.from)];
    const end = slotOf.get(link.to);
    if (end.rank <= chain[0].rank) continue;
    while (chain.at(-1) !== end) {
      const slot = chain.at(-1);
      const next = slot.rank + 1 === end.rank ? end : (slot.lane ??= addSlot(slot.rank + 1, null));
      slot.after.add(next);
      next.before.add(slot);
      chain.push(next);
    }
    chains.set(link, chain);
  }
  return { layers, chains };
}

function number(layer) {
  for (const [index, slot] of layer.entries()) slot.index = index;
}

/** How often the links of `first` cross those of `second` on one side, if `first` comes first in their layer. */
function crossings(first, second, side) {
  let count = 0;
  for (const one of first[side]) for (const other of second[side]) if (one.index > other.index) count += 1;
  return count;
}

function allCrossings(layers) {
  const within = (layer) => layer.map((slot, index) => {
    return sum(layer.slice(index + 1).map((later) => crossings(slot, later, "after")));
  });
  return sum(layers.flatMap(within));
}

function sortByNeighbours(layer, side) {
  const mean = (slot) => sum([...slot[side]].map((other) => other.index)) / slot[side].size;
  const sorted = layer.filter((slot) => slot[side].size > 0).sort((a, b) => mean(a) - mean(b));
  // A slot with no neighbour on that side keeps its place.
  for (const [index, slot] of layer.entries()) if (slot[side].size > 0) layer[index] = sorted.shift();
  number(layer);
}

function swapNeighbours(layer) {
  const cost = (first, second) => crossings(first, second, "before") + crossings(first, second, "after");
  for (let index = 1; index < layer.length; index += 1) {
    const first = layer[index - 1];
    const second = layer[index];
    if (cost(second, first) < cost(first, second)) layer.splice(index - 1, 2, second, first);
  }
  number(layer);
}

/** Goes through the layers forwards in an even sweep, and backwards in an odd one. */
function sweep(layers, count, visit) {
  if (count % 2 === 0) for (const layer of layers) visit(layer, "before");
  else for (const layer of layers.toReversed()) visit(layer, "after");
}

/** The layers in the order with the fewest crossings that was found. The given order wins a tie. */
function untangle(layers) {
  layers.forEach(number);
  let best = layers.map((layer) => [...layer]);
  let fewest = allCrossings(layers);
  for (let count = 0; count < ORDER_SWEEPS && fewest > 0; count += 1) {
    sweep(layers, count, sortByNeighbours);
    layers.forEach(swapNeighbours);
    const found = allCrossings(layers);
    if (found >= fewest) continue;
    best = layers.map((layer) => [...layer]);
    fewest = found;
  }
  return best;
}

/** Where a slot would like to be, and how much. Lanes give way, so that a chain of boxes stays straight. */
function wish(slot, side) {
  const neighbours = [...slot[side]];
  if (neighbours.length === 0) return { centre: slot.centre, weight: 1e-6 };
  // A box at which many links meet is centred on all of them.
  const pull = (other) => (slot.box && (other.box || neighbours.length > 2) ? 1 : 1e-3);
  const weight = sum(neighbours.map(pull));
  return { centre: sum(neighbours.map((other) => other.centre * pull(other))) / weight, weight };
}

/** Moves each slot as near to its wish as their order allows. Slots that would overlap move on as one block. */
function placeLayer(layer, side) {
  const blocks = [];
  let offset = 0;
  for (const [index, slot] of layer.entries()) {
    const previous = layer[index - 1];
    if (previous) offset += (previous.size + slot.size) / 2 + (previous.box && slot.box ? BOX_GAP : LANE_GAP);
    const { centre, weight } = wish(slot, side);
    const block = { members: [{ slot, offset }], origin: centre - offset, weight };
    while (blocks.length > 0 && blocks.at(-1).origin > block.origin) {
      const other = blocks.pop();
      block.origin = (block.origin * block.weight + other.origin * other.weight) / (block.weight + other.weight);
      block.weight += other.weight;
      block.members.push(...other.members);
    }
    blocks.push(block);
  }
  for (const { members, origin } of blocks) for (const member of members) member.slot.centre = origin + member.offset;
}

/** Where each layer starts and ends on the main axis. A gap is wider where its links have far to bend. */
function bands(layers) {
  let start = 0;
  return layers.map((layer) => {
    const band = { start, end: start + largest(layer.map((slot) => slot.box?.main ?? 0)) };
    const bend = largest(layer.flatMap((slot) => [...slot.after].map((next) => Math.abs(next.centre - slot.centre))));
    start = band.end + Math.round(Math.min(MAX_LAYER_GAP, MIN_LAYER_GAP + bend / 6));
    return band;
  });
}

/**
 * Lays out `boxes`, which have the sizes `main` and `cross`, and `links`, which have the boxes `from` and `to`.
 * Returns the whole size, the `places` of the boxes, and the `routes` of the links. A route is a list of straight
 * stretches, one in each layer, which are to be joined by curves.
 */
export function layered(boxes, links) {
  const { layers: unordered, chains } = makeSlots(boxes, links);
  const layers = untangle(unordered);
  for (let count = 0; count < PLACE_SWEEPS; count += 1) sweep(layers, count, placeLayer);
  const slots = layers.flat();
  const least = slots.reduce((edge, slot) => Math.min(edge, slot.centre - slot.size / 2), Infinity);
  for (const slot of slots) slot.centre = Math.round(slot.centre - least);

  const bandOf = bands(layers);
  const place = ({ rank, centre, size }) => ({ rank, main: bandOf[rank].start, cross: centre - size / 2 });
  const stretch = ({ rank, centre, box }, index) => {
    const { start, end } = bandOf[rank];
    if (!box) return { cross: centre, start, end };
    return index === 0 ? { cross: centre, start: start + box.main, end } : { cross: centre, start, end: start };
  };
  return {
    main: bandOf.at(-1)?.end ?? 0,
    cross: largest(slots.map((slot) => slot.centre + slot.size / 2)),
    places: new Map(slots.filter((slot) => slot.box).map((slot) => [slot.box, place(slot)])),
    routes: new Map([...chains].map(([link, chain]) => [link, chain.map(stretch)])),
  };
}
