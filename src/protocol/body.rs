//! The bodies of the methods that have no file of their own. A new field must be optional and have a default.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{ContractId, Labels, Origin, Payload, Priority, Replay, Resumption, Timestamp};

/// TASK: a piece of work for an agent, or a request to the leader to start a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskBody {
    pub input: Payload,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contract: Option<ContractId>,
    /// Who made the input: an agent, or the workflow whose template shaped it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<TaskContext>,
    /// The states and the team, as [`Shared`](super::Shared).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Payload>,
    /// What is left of the run's token budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_left: Option<u64>,
    /// The agent's message that caused the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumption: Option<Box<Resumption>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<Box<Replay>>,
    /// To an agent: the attempt was assigned a moment ago, and has never been sent before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub first_send: bool,
    /// To the leader: the agent, workflow or team to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// To the leader: the labels of the run.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// To the leader: the priority of the run.
    #[serde(default, skip_serializing_if = "Priority::is_normal")]
    pub priority: Priority,
    /// To the leader: the time before which the run does no work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_at: Option<Timestamp>,
    /// To the leader: the place that the sender has taken for the run in the queue of its key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<super::KeyTicket>,
    /// From the leader to itself: the digests of the keys whose turns the new run shares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_keys: Vec<String>,
    /// From the leader to itself: the definitions that the root run pinned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<Payload>,
    /// From the leader to itself: how many runs enclose the new one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depth: Option<u32>,
    /// To the leader: the run whose finished work the new one reuses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry: Option<Retry>,
    /// From the leader to itself: where the new run is within its root run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    /// From the leader to itself: whether the new run may have work to undo. See
    /// [`Address::stop_slot`](super::Address).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_undo: bool,
    /// From the leader to itself: set if this is a copy of a TASK, which waits in its target's queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved: Option<Box<Moved>>,
}

impl TaskBody {
    /// What a TASK to the leader asks it to run.
    pub fn run_target(&self) -> Option<&str> {
        self.target.as_deref().or_else(|| self.replay.as_ref()?.target.as_deref())
    }
}

/// Where a nested run is within its root run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Place {
    /// The steps that lead to it, as `outer/inner`.
    pub step: String,
    /// The outermost item that it is for.
    pub item: Option<usize>,
    /// The earliest deadline of the runs around it.
    pub deadline: Option<Timestamp>,
}

/// The details of the original TASK, in the copy that a leader has moved to a queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Moved {
    pub from: String,
    pub message_id: String,
    /// The original's sequence number in the inbox stream.
    pub sequence: u64,
    pub stored_at: Timestamp,
}

/// A read-only view of the run that a task belongs to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TaskContext {
    pub request: Payload,
    /// By step id: the status, confidence and sources of the steps that this one needs.
    pub steps: Payload,
    /// In a revise loop: the round, the feedback and this step's previous output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<Payload>,
}

/// Names the earlier run that a new run is a retry of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retry {
    pub run_id: String,
    /// This step and all that depend on it run again, even if they finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// From the leader to itself: whether a run around the earlier one has undone its work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undone: bool,
}

/// ACK: this replica checked the task and has started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ack {
    pub replica: String,
    /// Goes up each time that the attempt's timeout restarts, because the attempt had to wait for its turn with a
    /// model.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub extensions: u32,
}

pub(crate) fn is_zero<N: Copy + Into<u64>>(count: &N) -> bool {
    (*count).into() == 0
}

/// PROGRESS: a note, a fraction, or a piece of output.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Progress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fraction: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chunk: Option<String>,
    /// Whether the chunk is in a stored batch too. A watcher that reads those takes the frame only as a notification.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stored: bool,
    /// Set by the leader when it passes the frame on to clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// From the leader to itself: why it wakes a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wake: Option<Wake>,
}

/// Why a run is woken. A wake-up without a `Wake` may be from any of the run's nested runs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Wake {
    /// The nested run that no longer waits. With `None`, a timer is due, a replica has appeared, or it is the run's
    /// turn.
    pub child: Option<String>,
    /// About how much memory the run's state takes.
    pub bytes: u64,
    /// Set if the run is woken because of a key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<super::KeyNotice>,
}

/// The level of features that this release announces in its heartbeats. Raise it when a release gains a feature that
/// other processes must know about. Replicas that announce none are of the first release: they index no waits, and they
/// refuse a manifest with a key that they do not know.
pub(crate) const EDITION: u32 = 6;

/// The first edition that knows operations, signals, questions and undo.
pub(crate) const EDITION_OF_OPERATIONS: u32 = 2;

/// The first edition that knows approvals of tool calls, and the questions of teams.
pub(crate) const EDITION_OF_APPROVED_CALLS: u32 = 3;

/// The first edition that knows `per_key`, priorities, delayed starts, schedules, labels and `muster forget`.
pub(crate) const EDITION_OF_SCHEDULING: u32 = 4;

/// The first edition that knows `muster replay`.
pub(crate) const EDITION_OF_REPLAYS: u32 = 5;

/// The first edition whose leaders divide the work of retention among themselves.
pub(crate) const EDITION_OF_SHARED_RETENTION: u32 = 6;

/// HEARTBEAT: a replica is alive, holds these tasks, and knows these contract versions.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Heartbeat {
    pub replica: String,
    pub state: ReplicaState,
    /// How many tasks the replica may run at once. These are permits, and not result slots.
    pub slots: u32,
    pub running: u32,
    /// The attempts that the replica holds, each as `<task_id>.<attempt>`.
    pub held: BTreeSet<String>,
    /// For some of those attempts, why they wait for a model's rate limit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub delays: BTreeMap<String, String>,
    pub accepts: Vec<Offer>,
    pub produces: Option<Offer>,
    pub host: String,
    pub pid: u32,
    pub version: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub edition: u32,
    /// Why the replica cannot do its work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// From a leader: the operator's keys that it trusts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trusts: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_version: Option<AgentVersion>,
    /// From a worker whose table has no `description`: what its code says that it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The replica's offer to be probed: it listens on its probe subject, through this node of the broker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<BrokerNode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roll_call: Option<RollCallAnswer>,
}

/// One process of nats-server. It has a new id after each restart, and keeps its name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BrokerNode {
    pub id: String,
    pub name: String,
}

/// Which messages a replica held when a leader asked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RollCallAnswer {
    /// The id of the roll call.
    pub id: String,
    /// The messages' sequences in the stream of inboxes.
    pub leases: Vec<u64>,
}

/// The version that a replica gives its results, and since when it has. If an agent's replicas differ, the latest
/// counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentVersion {
    pub version: String,
    pub since: Timestamp,
}

/// A contract version that a replica accepts or produces. The digest reveals a contract file that was edited without a
/// new version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub contract: ContractId,
    #[serde(default)]
    pub digest: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReplicaState {
    #[default]
    Serving,
    Draining,
    Stopped,
}

/// CANCEL: stop an attempt or a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Cancel {
    pub reason: String,
    /// The attempt ran out of time, and may be made again.
    pub timed_out: bool,
}

/// ANSWER: a person settles one approval, escalation or question.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Answer {
    /// The number of the wait within its run.
    pub wait: u32,
    pub ruling: Ruling,
    /// The person, as the client names them.
    #[serde(default)]
    pub by: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// With `supply`: the corrected payload. With `answer`: the answer to the question. With `approve`, of a tool
    /// call: the edited arguments, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<Payload>,
    /// A digest of the sender's idempotency key, by which it recognises its own answer in the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// What a person decides about a wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Ruling {
    Approve,
    Reject,
    Retry,
    Supply,
    Fail,
    Answer,
}
