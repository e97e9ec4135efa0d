//! The larger values that events carry. Like the events, they are a stored format.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnitId;
use crate::contract::Lane;
use crate::protocol::{
    ContractId, KeyTicket, Labels, Origin, Outcome, Payload, Place, Priority, Received, Replay, Timestamp,
};
use crate::spec::{Key, KeySource};

/// Everything that is fixed when a run starts. It is the first event of the log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Start {
    pub run_id: String,
    pub root_id: String,
    pub target: String,
    /// A [`Plan`](crate::spec::Plan).
    pub plan: Payload,
    pub input: Payload,
    pub contract: Option<ContractId>,
    pub producer: String,
    /// The version of the input that was sent, and how it became `input`.
    pub received: Option<Received>,
    /// The digest of the target and the input as they were sent.
    pub request: String,
    pub session: Option<String>,
    /// The id of the TASK that asked for the run. Task ids and span ids are derived from it.
    pub seed: String,
    pub created_at: Timestamp,
    /// The W3C `traceparent` of the run's own span.
    pub trace: String,
    /// The W3C `traceparent` of the span above it.
    pub caller_trace: Option<String>,
    pub parent: Option<Parent>,
    /// For a retry: copies of the results that the earlier run finished.
    pub reused: Option<Payload>,
    /// A [`Shared`](crate::protocol::Shared) that the run read from its session, or was given by its parent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Payload>,
    /// The sequence number up to which the run has read its session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_position: Option<u64>,
    /// What was left of its parent's token budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_left: Option<u64>,
    /// The agent's message that caused this run, or a run that encloses it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// A nested run has those of its parent, and its priority too.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Priority::is_normal")]
    pub priority: Priority,
    /// For a delayed run: the time before which it does no work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_at: Option<Timestamp>,
    /// Whether the run may have to wait for a time or a key before its first step. It reads its session after that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_prelude: bool,
    /// The place that the submit has taken in the queue of the run's key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<KeyTicket>,
    /// For a delayed run: the digest of the key whose queue it will join when it is due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_when_due: Option<String>,
    /// The digests of the keys that the runs and tasks around this run hold. It shares their turns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_keys: Vec<String>,
    /// Set if the run is a part of a replay. It then neither reads nor changes its session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replay: Option<Box<Replay>>,
}

impl Start {
    /// For a run that replays a recorded task: its [`Recording`](crate::run::replay::Recording).
    pub fn recording(&self) -> Option<&Payload> {
        self.replay.as_ref()?.recording.as_ref()
    }

    /// What the key of the run's own target is worked out from.
    pub fn key_source(&self) -> KeySource<'_> {
        KeySource {
            input: &self.input,
            contract: self.contract.as_ref(),
            session: self.session.as_deref(),
            labels: &self.labels,
        }
    }
}

/// A run, or one of its units, asks for a turn at a key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyWanted {
    /// `None` if the key is that of the run's own target.
    pub at: Option<UnitId>,
    pub target: String,
    pub key: Key,
    /// The sequence of its ticket, if it has one already.
    pub sequence: Option<u64>,
}

/// The run that this one is a step of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub run_id: String,
    /// How many runs enclose this one.
    pub depth: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    /// Whether the parent cancels this run through [`Address::stop_slot`](crate::protocol::Address::stop_slot).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_undo: bool,
}

/// A new task: its unit, who gets it, and its input.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub at: UnitId,
    pub task_id: String,
    pub agent: String,
    pub lane: Lane,
    pub handoff: Handoff,
    /// Whether the task is a nested run that may have work to undo. A cancel then waits for that run to end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_undo: bool,
}

/// A unit begins to sleep, to wait for a signal, or to wait for the answer to a question.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pause {
    pub at: UnitId,
    pub kind: PauseKind,
    /// The end of a sleep, or the timeout of any other pause.
    pub until: Option<Timestamp>,
    /// The JSON Schema that the signal or the answer must fit.
    pub schema: Option<Payload>,
    /// The contract from which `schema` was copied.
    pub contract: Option<ContractId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PauseKind {
    Sleep,
    Signal(String),
    /// The next event opens its wait.
    Question,
}

/// A payload on its way to a consumer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Handoff {
    pub payload: Payload,
    pub contract: Option<ContractId>,
    pub producer: String,
}

/// An approval, an escalation or a question: something that only a person can settle.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub kind: WaitKind,
    /// `None` if the wait is about the output of the run itself.
    pub at: Option<UnitId>,
    pub reason: String,
    pub producer: Option<String>,
    pub consumer: Option<String>,
    /// What the person is asked about. Its `output` is the payload, even if that is an input. Its `error` is the
    /// contract violation, if there is one.
    pub subject: Outcome,
    /// For a step that waits, and for a tool call: the JSON Schema that a person's payload must fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Payload>,
    /// The timeout of a question.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

impl Wait {
    pub fn new(kind: WaitKind, at: Option<UnitId>, reason: String, subject: Outcome) -> Self {
        Self { kind, at, reason, producer: None, consumer: None, subject, schema: None, until: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "WaitCause")]
pub(crate) enum WaitKind {
    ApproveInput,
    ApproveOutput,
    BadInput,
    BadOutput,
    LowConfidence,
    RevisionsExhausted,
    Question,
    ChangedOperation,
    UndoFailed,
    UnreadableResult,
    ApproveCall,
}

impl WaitKind {
    pub fn is_approval(self) -> bool {
        matches!(self, Self::ApproveInput | Self::ApproveOutput | Self::ApproveCall)
    }

    /// Whether this is the approval of an input, which comes before the work.
    pub fn approves_input(self) -> bool {
        matches!(self, Self::ApproveInput | Self::ApproveCall)
    }

    /// The `kind` that users see.
    pub fn group(self) -> &'static str {
        match self {
            _ if self.is_approval() => "approval",
            Self::Question => "question",
            _ => "escalation",
        }
    }

    /// Whether this is an escalation of work that has gone wrong, as opposed to one of an undo that is still owed.
    pub fn is_about_a_fault(self) -> bool {
        !self.is_approval() && !matches!(self, Self::Question | Self::UndoFailed)
    }

    pub fn is_violation(self) -> bool {
        matches!(self, Self::BadInput | Self::BadOutput | Self::UnreadableResult)
    }
}
