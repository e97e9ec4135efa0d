//! What is running and what is queued, as `muster agents` and `muster inbox peek` show it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Client;
use crate::bus::{Queued, ReplicaStatus};
use crate::error::{Error, Result};
use crate::protocol::{Body, LEADER, ReplicaState, Timestamp};
use crate::text::suggest;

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
    /// The replicas with a recent heartbeat, except those that have stopped in an orderly way.
    pub(crate) async fn replica_statuses(&self) -> Result<Vec<ReplicaStatus>> {
        let mut statuses =
            if self.bus.provisioning().is_done().await? { self.bus.presence().list("*").await? } else { Vec::new() };
        statuses.retain(|status| status.heartbeat.state != ReplicaState::Stopped);
        statuses.sort_by(|a, b| a.heartbeat.replica.cmp(&b.heartbeat.replica));
        Ok(statuses)
    }

    /// What keeps a live leader from working, such as a consumer that the broker refuses.
    pub(crate) async fn problem_of_leaders(&self) -> Option<String> {
        let leaders = self.bus.presence().list(LEADER).await.ok()?;
        leaders.into_iter().filter(|leader| leader.is_alive(&self.bus)).find_map(|leader| leader.heartbeat.problem)
    }

    /// The leader, the manifest's agents, and any others that have replicas or tasks.
    pub(crate) async fn agents(&self) -> Result<Vec<AgentView>> {
        let system = &self.project.system;
        let statuses = self.replica_statuses().await?;
        let depths =
            if self.bus.provisioning().is_done().await? { self.bus.inboxes().depths().await? } else { BTreeMap::new() };
        let descriptions = self.bus.presence().descriptions(system).await?;
        let with_replicas = statuses.iter().map(|status| status.name.as_str());
        let with_tasks = depths.keys().map(|(agent, _)| agent.as_str());
        let others: BTreeSet<&str> = with_replicas
            .chain(with_tasks)
            .filter(|name| *name != LEADER && !system.agents.contains_key(*name))
            .collect();
        let view = |name: &str| {
            let replicas: Vec<_> =
                statuses.iter().filter(|status| status.name == name).map(|status| self.replica_view(status)).collect();
            let lanes: BTreeMap<_, _> = depths
                .iter()
                .filter(|((agent, _), _)| agent == name)
                .map(|((_, lane), count)| (lane.to_string(), *count))
                .collect();
            let queued = lanes.values().sum::<usize>();
            // A heartbeat may be a second old, and so may count tasks that have left the inbox since.
            let running = replicas
                .iter()
                .filter(|replica| replica.alive)
                .map(|replica| replica.running as usize)
                .sum::<usize>()
                .min(queued);
            AgentView {
                name: name.to_owned(),
                description: descriptions.get(name).cloned().unwrap_or_default(),
                alive: replicas.iter().any(|replica| replica.alive),
                waiting: queued - running,
                running,
                lanes,
                replicas,
            }
        };
        Ok([LEADER].into_iter().chain(system.agents.keys().map(String::as_str)).chain(others).map(view).collect())
    }

    fn replica_view(&self, status: &ReplicaStatus) -> ReplicaView {
        let heartbeat = &status.heartbeat;
        let alive = status.is_alive(&self.bus);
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
            last_seen: status.signed_at,
            problem: heartbeat.problem.clone(),
        }
    }

    /// The oldest messages in an inbox, which stay there.
    pub(crate) async fn peek(&self, agent: &str, limit: usize) -> Result<Vec<TaskView>> {
        let known: Vec<String> = self.agents().await?.into_iter().map(|agent| agent.name).collect();
        if !known.iter().any(|name| name == agent) {
            return Err(Error::not_found(format!("there is no agent `{agent}`")).help(suggest(agent, known)));
        }
        let statuses = self.replica_statuses().await?;
        let held: HashSet<&String> = statuses
            .iter()
            .filter(|status| status.is_alive(&self.bus))
            .flat_map(|status| &status.heartbeat.held)
            .collect();
        let mut views = Vec::new();
        if self.bus.provisioning().is_done().await? {
            for queued in self.bus.inboxes().peek(agent, limit).await? {
                views.push(self.task_view(queued, &held).await?);
            }
        }
        Ok(views)
    }

    /// `held` has the keys of the attempts that live replicas hold.
    async fn task_view(&self, queued: Queued, held: &HashSet<&String>) -> Result<TaskView> {
        let frame = match queued.frame {
            Ok(frame) => self.bus.frames().check_limits(&frame).await?.map(|()| frame),
            Err(refusal) => Err(refusal),
        };
        let address = frame.as_ref().ok().map(|frame| &frame.address).filter(|address| address.is_in_run());
        let task = match frame.as_ref().map(|frame| &frame.body) {
            Ok(Body::Task(task)) => Some(task),
            _ => None,
        };
        if let Some((address, task)) = address.zip(task) {
            self.bus.blobs().load(&address.root, vec![&task.input]).await?;
        }
        Ok(TaskView {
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
        })
    }
}
