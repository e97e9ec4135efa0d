// Each agent with its inbox and its replicas.

import { get, poll } from "./api.js";
import { badge, facts, h, heading, paint, table } from "./dom.js";
import { chips, count, meter, time } from "./format.js";

function replicaRow(replica) {
  return [
    h("span.id", { title: `${replica.host}, pid ${replica.pid}` }, replica.id),
    [badge(replica.state), !replica.alive && h("small", " since ", time(replica.last_seen))],
    replica.alive && [meter(replica.running / Math.max(1, replica.slots)), `${replica.running} of ${replica.slots}`],
    chips(replica.accepts),
    chips([replica.produces]),
    replica.version,
  ];
}

function agentCard(agent) {
  const lanes = Object.entries(agent.lanes).filter(([, depth]) => depth > 0);
  const columns = ["Replica", "State", "Load", "Accepts", "Produces", "Muster"];
  return h("section.card.agent", { "aria-label": agent.name },
    h("header",
      h("div", h("h2", agent.name, " ", badge(agent.alive ? "alive" : "down")), h("p.muted", agent.description)),
      facts([
        ["Lanes", lanes.length > 0 && chips(lanes.map(([lane, depth]) => `${lane}: ${depth}`))],
        ["In the inbox", agent.waiting],
        ["Running", agent.running],
      ])),
    agent.replicas.length
      ? table(columns, agent.replicas.map(replicaRow))
      : h("p.muted", "No replica is running. Its tasks wait in the inbox until one starts."));
}

export function fleetView(_, signal) {
  const [errors, total, list] = [h("div"), h("span.muted"), h("div.stack")];
  poll(signal, errors, async () => {
    const { agents } = await get("agents", signal);
    const live = agents.flatMap((agent) => agent.replicas).filter((replica) => replica.alive);
    // `last_seen` is shown only for dead replicas. For a live one, each heartbeat would change it and cause a repaint.
    for (const replica of live) replica.last_seen = null;
    total.textContent = `${count(live.length, "live replica")}, ${count(agents.reduce((sum, agent) => sum + agent.waiting, 0), "task")} queued`;
    paint(list, agents, () => agents.map(agentCard));
  });
  return [heading("Fleet", total), errors, list];
}
