//! What a decision learns from outside the run: inputs, and what heartbeats say about the replicas.

use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{
    Answer, ContractId, EDITION_OF_OPERATIONS, KeyNotice, OperationRequest, Outcome, Payload, SignalBody, TaskError,
    Timestamp,
};
use crate::spec::{Plan, System};

/// Something that has happened outside the run. An input may come late, twice or out of order without harm.
///
/// Inputs are not logged. Most become the [`Event`](crate::run::Event) of the same name, unless they tell nothing new.
#[derive(Debug, Clone)]
pub(crate) enum Input {
    Claim {
        replica: String,
        message: u64,
        /// The tasks whose nested runs no longer wait, or `None` if that may be true of any.
        unblocks: Option<Vec<usize>>,
    },
    Queued {
        task: usize,
        attempt: u32,
        message: u64,
    },
    Acked {
        task: usize,
        attempt: u32,
        replica: String,
        extensions: u32,
    },
    Stalled {
        task: usize,
        attempt: u32,
        reason: Option<String>,
    },
    Blocked {
        task: usize,
        attempt: u32,
        suspended: bool,
    },
    StopSent {
        task: usize,
    },
    /// The attempt's handler asks for these operations, of which any may be known already.
    Requested {
        task: usize,
        attempt: u32,
        requests: Vec<OperationRequest>,
    },
    Signal(Box<SignalBody>),
    SignalSent {
        message: usize,
    },
    Returned {
        task: usize,
        attempt: u32,
        outcome: Box<Outcome>,
        message_id: String,
    },
    Notified {
        wait: usize,
    },
    Key(KeyInput),
    SessionRead {
        shared: Payload,
        position: u64,
    },
    /// The run's changes have been saved to its session.
    SessionSaved,
    Answer(Box<Answer>),
    Cancel {
        reason: String,
    },
    /// The run cannot go on, for a reason outside its steps.
    Fail(TaskError),
    /// The run has no permit, because its target has as many active runs as it may.
    NoPermit,
}

/// What has become of one of the run's requests for a key.
#[derive(Debug, Clone)]
pub(crate) enum KeyInput {
    Queued {
        request: usize,
        sequence: u64,
    },
    /// The ticket is not at the front of its queue.
    Checked {
        request: usize,
        sequence: u64,
        standing: Standing,
    },
    /// The ticket is at the front, as the run has seen itself or been told.
    Notice(KeyNotice),
    Left {
        request: usize,
    },
}

/// Why a ticket is not at the front.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Standing {
    Behind,
    /// It is behind, and the target has `when_full = "reject"`.
    Refused {
        held_by: String,
    },
    /// The broker no longer has it.
    Missing,
}

impl Input {
    /// The task and the attempt that this input is about, if it is about one.
    pub(super) fn attempt(&self) -> Option<(usize, u32)> {
        match *self {
            Self::Queued { task, attempt, .. }
            | Self::Acked { task, attempt, .. }
            | Self::Stalled { task, attempt, .. }
            | Self::Blocked { task, attempt, .. }
            | Self::Requested { task, attempt, .. }
            | Self::Returned { task, attempt, .. } => Some((task, attempt)),
            _ => None,
        }
    }

    /// Whether a decision on this input may read the run's payloads, which must then be loaded.
    pub fn reads_payloads(&self) -> bool {
        !matches!(
            self,
            Self::Queued { .. }
                | Self::Acked { .. }
                | Self::Stalled { .. }
                | Self::Notified { .. }
                | Self::StopSent { .. }
                | Self::Key(KeyInput::Queued { .. } | KeyInput::Left { .. })
                | Self::NoPermit
        )
    }

    /// The input's own payloads, which a decision may read.
    pub fn payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Returned { outcome, .. } => vec![&outcome.output],
            Self::Answer(answer) => answer.payload.iter().collect(),
            Self::Requested { requests, .. } => requests.iter().flat_map(|request| request.action.payloads()).collect(),
            Self::Signal(signal) => signal.payload().into_iter().collect(),
            _ => Vec::new(),
        }
    }
}

/// What the leader knows besides its manifest, above all from the heartbeats of replicas.
pub(crate) trait Fleet {
    /// Whether a live replica of an agent takes the major version of a contract.
    fn serves(&self, agent: &str, contract: &ContractId) -> bool;

    /// Whether a live replica of an agent can take tasks from a lane.
    fn takes(&self, agent: &str, lane: &Lane) -> bool;

    /// Whether a heartbeat since `began` has shown that the replica no longer holds the attempt. Silence does not
    /// count, because a silent replica may still be working.
    fn has_released(&self, agent: &str, replica: &str, attempt: &str, began: Timestamp) -> bool;

    /// Whether a leader of an earlier edition than this is alive.
    fn has_leader_before(&self, edition: u32) -> bool;

    /// Whether a leader is alive that could not read the events of operations.
    fn has_old_leader(&self) -> bool {
        self.has_leader_before(EDITION_OF_OPERATIONS)
    }

    /// The definitions that a run of `target` depends on, with the leader's environment variables filled in.
    fn pin_plan(&self, system: &System, target: &str) -> Result<Plan>;
}

/// A fleet of which nothing is known, for a dry run.
pub(crate) struct Offline;

impl Fleet for Offline {
    fn serves(&self, _: &str, _: &ContractId) -> bool {
        false
    }

    fn takes(&self, _: &str, _: &Lane) -> bool {
        false
    }

    fn has_released(&self, _: &str, _: &str, _: &str, _: Timestamp) -> bool {
        false
    }

    fn has_leader_before(&self, _: u32) -> bool {
        false
    }

    fn pin_plan(&self, system: &System, target: &str) -> Result<Plan> {
        system.plan(target)
    }
}
