//! What is running and what is queued, as `muster agents` and `muster inbox peek` show it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Client;
use crate::bus::ReplicaStatus;
use crate::error::{Error, Result};
use crate::protocol::{Body, LEADER, ReplicaState, Timestamp};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Agent")]
pub(crate) struct AgentView {
    pub name: String,
    pub description: String,
    pub alive: bool,
    /// Tasks in the inbox that no live replica holds.
    pub waiting: usize,
    pub running: usize,
    /// Messages in each lane of the inbox, held ones included.
    pub lanes: BTreeMap<String, usize>,
    pub replicas: Vec<ReplicaView>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Replica")]
pub(crate) struct ReplicaView {
    pub id: String,
    pub alive: bool,
    /// `serving`, `draining` or `dead`.
    #[schemars(extend("enum" = ["serving", "draining", "dead"]))]
    pub state: &'static str,
    pub running: u32,
    pub slots: u32,
    pub accepts: Vec<String>,
    pub produces: Option<String>,
    pub host: String,
    pub pid: u32,
    pub version: String,
    pub last_seen: Timestamp,
    /// Why it cannot do its work.
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct TaskView {
    pub sequence: u64,
    pub lane: String,
    pub queued_at: Timestamp,
    /// Whether a live replica is working on it.
    pub held: bool,
    pub method: Option<&'static str>,
    pub run_id: Option<String>,
    pub task_id: Option<String>,
    pub attempt: Option<u32>,
    pub step: Option<String>,
    pub contract: Option<String>,
    pub input: Value,
    /// Why a replica will refuse it.
    pub refusal: Option<String>,
}

impl Client {
    /// The replicas that have been heard from lately, less those that stopped in good order.
    pub(crate) async fn replica_statuses(&self) -> Result<Vec<ReplicaStatus>> {
        let mut seen =
            if self.bus.provisioning().is_done().await? { self.bus.presence().list("*").await? } else { Vec::new() };
        seen.retain(|seen| seen.heartbeat.state != ReplicaState::Stopped);
        seen.sort_by(|a, b| a.heartbeat.replica.cmp(&b.heartbeat.replica));
        Ok(seen)
    }

    /// The leader, the manifest's agents, and any others that have replicas or tasks.
    pub(crate) async fn agents(&self) -> Result<Vec<AgentView>> {
        let (system, replica_statuses) = (&self.project.system, self.replica_statuses().await?);
        let depths =
            if self.bus.provisioning().is_done().await? { self.bus.inboxes().depths().await? } else { BTreeMap::new() };
        let heard_of = replica_statuses
            .iter()
            .map(|seen| seen.name.as_str())
            .chain(depths.keys().map(|(agent, _)| agent.as_str()));
        let others: BTreeSet<&str> =
            heard_of.filter(|name| *name != LEADER && !system.agents.contains_key(*name)).collect();
        let view = |name: &str| {
            let replicas: Vec<_> =
                replica_statuses.iter().filter(|seen| seen.name == name).map(|seen| self.replica_view(seen)).collect();
            let lanes: BTreeMap<_, _> =
                depths.iter().filter(|(key, _)| key.0 == name).map(|(key, n)| (key.1.to_string(), *n)).collect();
            let queued = lanes.values().sum::<usize>();
            // A heartbeat may be a second old, and the inbox is as of now.
            let running = replicas
                .iter()
                .filter(|replica| replica.alive)
                .map(|replica| replica.running as usize)
                .sum::<usize>()
                .min(queued);
            AgentView {
                name: name.to_owned(),
                description: system.ports.get(name).map(|ports| ports.description.clone()).unwrap_or_default(),
                alive: replicas.iter().any(|replica| replica.alive),
                waiting: queued - running,
                running,
                lanes,
                replicas,
            }
        };
        Ok([LEADER].into_iter().chain(system.agents.keys().map(String::as_str)).chain(others).map(view).collect())
    }

    fn replica_view(&self, seen: &ReplicaStatus) -> ReplicaView {
        let (heartbeat, alive) = (&seen.heartbeat, seen.is_alive(&self.bus));
        ReplicaView {
            id: heartbeat.replica.clone(),
            alive,
            state: match heartbeat.state {
                _ if !alive => "dead",
                ReplicaState::Draining => "draining",
                _ => "serving",
            },
            running: heartbeat.running,
            slots: heartbeat.slots,
            accepts: heartbeat.accepts.iter().map(|offer| offer.contract.to_string()).collect(),
            produces: heartbeat.produces.as_ref().map(|offer| offer.contract.to_string()),
            host: heartbeat.host.clone(),
            pid: heartbeat.pid,
            version: heartbeat.version.clone(),
            last_seen: seen.signed_at,
            problem: heartbeat.problem.clone(),
        }
    }

    /// The oldest messages in an inbox. Nothing is taken.
    pub(crate) async fn peek(&self, agent: &str, limit: usize) -> Result<Vec<TaskView>> {
        let known: Vec<String> = self.agents().await?.into_iter().map(|agent| agent.name).collect();
        if !known.iter().any(|name| name == agent) {
            return Err(
                Error::not_found(format!("there is no agent `{agent}`")).help(crate::text::suggest(agent, known))
            );
        }
        let replica_statuses = self.replica_statuses().await?;
        let held: HashSet<&String> = replica_statuses
            .iter()
            .filter(|seen| seen.is_alive(&self.bus))
            .flat_map(|seen| &seen.heartbeat.held)
            .collect();
        let mut views = Vec::new();
        for queued in if self.bus.provisioning().is_done().await? {
            self.bus.inboxes().peek(agent, limit).await?
        } else {
            Vec::new()
        } {
            let frame = match queued.frame {
                Ok(frame) => self.bus.frames().check_limits(&frame).await?.map(|()| frame),
                refused => refused,
            };
            let address = frame.as_ref().ok().map(|frame| &frame.address).filter(|address| address.is_in_run());
            let task = frame
                .as_ref()
                .ok()
                .and_then(|frame| if let Body::Task(task) = &frame.body { Some(task) } else { None });
            if let Some((address, task)) = address.zip(task) {
                self.bus.blobs().load(&address.root, vec![&task.input]).await?;
            }
            views.push(TaskView {
                sequence: queued.raw.sequence,
                lane: queued.lane.to_string(),
                queued_at: queued.raw.time,
                held: address.is_some_and(|address| held.contains(&address.key())),
                method: frame.as_ref().ok().map(|frame| frame.body.method()),
                run_id: address.map(|address| address.run.clone()),
                task_id: address.map(|address| address.task.clone()),
                attempt: address.map(|address| address.attempt),
                step: task.and_then(|task| task.step.clone()),
                contract: task.and_then(|task| task.contract.as_ref()).map(ToString::to_string),
                input: match frame.as_ref().map(|frame| &frame.body) {
                    Ok(Body::Message(message)) => serde_json::json!(message),
                    _ => task.map_or(Value::Null, |task| task.input.to_value()),
                },
                refusal: frame.as_ref().err().map(ToString::to_string),
            });
        }
        Ok(views)
    }
}
