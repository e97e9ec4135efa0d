//! What a run's log is made of. These types are a stored format: add optional fields and variants, change none.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RunStatus;
use crate::contract::Lane;
use crate::protocol::{Answer, ContractId, Outcome, Payload, Place, Received, TaskError, Timestamp};

/// A step, by its position in the pinned workflow, or one item of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct At {
    pub step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<usize>,
}

/// Tasks and waits are numbered from 0, in the order of their `assigned` and `asked` events.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Started(Box<Start>),
    /// A leader replica owns the run from here on, under this message of its inbox.
    Claimed {
        replica: String,
        message: u64,
        /// The tasks whose nested runs have moved on. Without the key, any of them may have.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unblocks: Option<Vec<usize>>,
    },
    /// The run only waits, and nobody owns it until a message wakes it.
    Parked {
        #[serde(default, skip_serializing_if = "ParkedFor::is_person")]
        reason: ParkedFor,
    },
    /// Why the next event happens, for people to read.
    Decided {
        at: Option<At>,
        text: String,
    },

    /// A `for_each` step has its items.
    Expanded {
        step: usize,
        items: Payload,
        /// With it, a replay need not load them.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        count: Option<usize>,
    },
    /// A new task, and its first attempt.
    Assigned(Box<Assignment>),
    Queued {
        task: usize,
        message: u64,
        /// The replica that had started it has handed it back, so its time stands still.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        again: bool,
    },
    Acked {
        task: usize,
        replica: String,
        #[serde(default, skip_serializing_if = "crate::protocol::is_zero")]
        extensions: u32,
    },
    /// Why nobody takes the task, or that somebody now can.
    Stalled {
        task: usize,
        reason: Option<String>,
    },
    /// The nested run that the task started is parked.
    Blocked {
        task: usize,
    },
    /// The attempt is past its timeout, and its replica has not said so.
    Overdue {
        task: usize,
    },
    Returned {
        task: usize,
        outcome: Box<Outcome>,
        message_id: String,
    },
    /// The task gets another attempt later. With a lane, the last one does not count: it met the wrong replica.
    Postponed {
        task: usize,
        until: Timestamp,
        lane: Option<Lane>,
    },
    Attempted {
        task: usize,
    },

    Asked(Box<Wait>),
    Notified {
        wait: usize,
    },
    Answered(Box<Answer>),
    /// The step or item starts over with a new task: after a doubted result, or after a person's answer.
    Reopened {
        at: At,
        doubted: bool,
        input: Option<Payload>,
    },
    /// The loop that ends at this step goes round again.
    Revised {
        at: At,
        feedback: Payload,
    },
    /// The step or item is done, with the result that came back as it is.
    Accepted {
        at: At,
    },
    /// The step or item is done with this outcome, or skipped.
    Settled {
        at: At,
        outcome: Option<Box<Outcome>>,
    },

    /// A team turns to its model: a new step.
    Consulting {},
    /// What the model said at that step is carried out: each delegation is a new step.
    Directed {
        at: At,
        turn: Payload,
    },

    /// The run will end with this outcome, once its session has its changes.
    Concluded {
        outcome: Box<Outcome>,
    },
    /// The run will end so, once its attempts in flight are stopped.
    Ending {
        status: RunStatus,
        fault: TaskError,
    },
    Finished {
        status: RunStatus,
        outcome: Box<Outcome>,
    },
}

/// What a parked run waits for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ParkedFor {
    /// An answer, to a wait of its own or of a nested run.
    #[default]
    Person,
    /// A replica to take one of its tasks, or one of a nested run's.
    Replica,
    /// Its turn among the runs of its target.
    Room,
    /// The end of a long pause between attempts.
    #[serde(other)]
    Time,
}

impl ParkedFor {
    fn is_person(&self) -> bool {
        *self == Self::Person
    }
}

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
    /// Copies of what an earlier run finished.
    pub reused: Option<Payload>,
    /// What it read of its session, or was given by its parent: a [`Shared`](crate::protocol::Shared).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Payload>,
    /// The sequence up to which it has read its session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_position: Option<u64>,
    /// What was left of its parent's token budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_left: Option<u64>,
    /// The message because of which it, or a run around it, was started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<crate::protocol::Origin>,
}

/// The run that this one is a step of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub run_id: String,
    /// How many runs enclose this one.
    pub depth: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub at: At,
    pub task_id: String,
    pub agent: String,
    pub lane: Lane,
    pub handoff: Handoff,
}

/// A payload on its way to a consumer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Handoff {
    pub payload: Payload,
    pub contract: Option<ContractId>,
    pub producer: String,
}

/// Something that only a person can settle.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub kind: WaitKind,
    /// Absent when it is the output of the run itself.
    pub at: Option<At>,
    pub reason: String,
    pub producer: Option<String>,
    pub consumer: Option<String>,
    /// The payload in question as `output`, and a violation as `error`.
    pub subject: Outcome,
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
}

impl WaitKind {
    pub fn is_approval(self) -> bool {
        matches!(self, Self::ApproveInput | Self::ApproveOutput)
    }

    pub fn is_violation(self) -> bool {
        matches!(self, Self::BadInput | Self::BadOutput)
    }
}

impl Event {
    pub fn payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Started(start) => {
                [&start.plan, &start.input].into_iter().chain(&start.reused).chain(&start.shared).collect()
            }
            Self::Expanded { items: payload, .. }
            | Self::Revised { feedback: payload, .. }
            | Self::Directed { turn: payload, .. } => vec![payload],
            Self::Assigned(assignment) => vec![&assignment.handoff.payload],
            Self::Returned { outcome, .. } | Self::Concluded { outcome } | Self::Finished { outcome, .. } => {
                outcome.payloads()
            }
            Self::Settled { outcome, .. } => outcome.iter().flat_map(|outcome| outcome.payloads()).collect(),
            Self::Asked(wait) => wait.subject.payloads(),
            Self::Answered(answer) => answer.payload.iter().collect(),
            Self::Reopened { input, .. } => input.iter().collect(),
            Self::Claimed { .. }
            | Self::Parked { .. }
            | Self::Consulting {}
            | Self::Decided { .. }
            | Self::Queued { .. }
            | Self::Acked { .. }
            | Self::Stalled { .. }
            | Self::Blocked { .. }
            | Self::Overdue { .. }
            | Self::Postponed { .. }
            | Self::Attempted { .. }
            | Self::Notified { .. }
            | Self::Accepted { .. }
            | Self::Ending { .. } => Vec::new(),
        }
    }

    /// Those of its payloads that become a part of the run's state, and so must be loaded before it is applied.
    pub fn state_payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Started(start) => [&start.plan].into_iter().chain(&start.reused).chain(&start.shared).collect(),
            Self::Expanded { items: payload, count: None, .. } | Self::Directed { turn: payload, .. } => vec![payload],
            Self::Returned { outcome, .. } | Self::Concluded { outcome } => outcome.changes.iter().collect(),
            Self::Settled { outcome, .. } => outcome.iter().flat_map(|outcome| &outcome.changes).collect(),
            Self::Asked(wait) => wait.subject.changes.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether the event may wait for the next append. Losing one costs a look at the store, and nothing else.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Acked { .. })
    }

    /// Whether the event must be in the same log entry as the next.
    pub fn leads_on(&self) -> bool {
        matches!(self, Self::Started(_) | Self::Claimed { .. } | Self::Decided { .. })
    }
}
