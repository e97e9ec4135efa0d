// Each agent with its inbox, what it has done in the last day, and its replicas.

import { activityCharts, coverage } from "./activity.js";
import { get, poll } from "./api.js";
import { badge, facts, h, heading, keyed, paint, sentence, table } from "./dom.js";
import { chips, count, meter, time } from "./format.js";

const COLUMNS = ["Replica", "State", "Load", "Accepts", "Produces", "Muster"];

function replicaRow(replica) {
  return [
    h("span.id", { title: `${replica.host}, pid ${replica.pid}` }, replica.id),
    [
      badge(replica.state),
      !replica.alive && h("small", " since ", time(replica.last_seen)),
      replica.problem && h("p.words.muted", sentence(replica.problem)),
    ],
    replica.alive && [meter(replica.running / Math.max(1, replica.slots)), `${replica.running} of ${replica.slots}`],
    replica.accepts.length > 0 && chips(replica.accepts),
    replica.produces && chips([replica.produces]),
    replica.version,
  ];
}

function replicaTable(replicas) {
  if (replicas.length > 0) return table(COLUMNS, replicas.map(replicaRow), { stacked: true, label: "Replicas" });
  return h("p.muted", "No replica is running. Its tasks wait in the inbox until one starts.");
}

function agentHeader(agent) {
  const lanes = Object.entries(agent.lanes).filter(([, depth]) => depth > 0);
  return [
    h("div", h("h2", agent.name, " ", badge(agent.alive ? "alive" : "down")), h("p.words.muted", agent.description)),
    facts([
      ["Lanes", lanes.length > 0 && chips(lanes.map(([lane, depth]) => `${lane}: ${depth}`))],
      ["In the inbox", agent.waiting],
      ["Running", agent.running],
    ]),
  ];
}

/** Its parts are painted one by one, so that a change of load does not disturb whoever reads the charts. */
function agentCard(name) {
  const header = h("header");
  const replicas = h("div.replicas");
  const charts = activityCharts(name);
  const update = (agent) => {
    paint(header, agent, agentHeader);
    paint(replicas, agent.replicas, replicaTable);
  };
  return { node: h("section.card.agent", { "aria-label": name }, header, charts.nodes, replicas), update, charts };
}

export function fleetView(_, signal) {
  const errors = h("div");
  const chartErrors = h("div");
  const total = h("span.muted");
  const covered = h("div");
  const list = h("div.stack");
  const cards = new Map();
  const cardOf = (name) => cards.get(name) ?? cards.set(name, agentCard(name)).get(name);
  let day = null;

  poll(signal, errors, async () => {
    const { agents } = await get("agents", signal);
    const live = agents.flatMap((agent) => agent.replicas).filter((replica) => replica.alive);
    // `last_seen` is shown only for dead replicas. For a live one, each heartbeat would change it and cause a repaint.
    for (const replica of live) replica.last_seen = null;
    const queued = agents.reduce((sum, agent) => sum + agent.waiting, 0);
    total.textContent = `${count(live.length, "live replica")}, ${count(queued, "task")} queued`;
    for (const agent of agents) {
      const isNew = !cards.has(agent.name);
      cardOf(agent.name).update(agent);
      if (isNew && day) cardOf(agent.name).charts.update(day);
    }
    keyed(list, agents, ({ name }) => name, ({ name }) => cardOf(name).node);
  });
  const readMore = poll(signal, chartErrors, async () => {
    // If the server is away, one message is enough.
    if (errors.hasChildNodes()) return;
    day = await get("activity", signal);
    for (const card of cards.values()) card.charts.update(day);
    paint(covered, day.complete || day, () => coverage(day));
    if (!day.complete) readMore();
  });
  return [heading("Fleet", total), errors, chartErrors, covered, list];
}
