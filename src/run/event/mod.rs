//! The events of a run's log.
//!
//! These types are a stored format. You may add optional fields and variants, but never change or rename one.

mod parts;

use serde::{Deserialize, Serialize};

pub(crate) use self::parts::{Assignment, Handoff, KeyWanted, Parent, Pause, PauseKind, Start, Wait, WaitKind};
use super::RunStatus;
use crate::contract::Lane;
use crate::protocol::{Answer, OperationRequest, Outcome, Payload, Signal, Suspension, TaskError, Timestamp, Usage};

/// Names a unit of work: a step, by its index in the workflow, or one item of a `for_each` step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct UnitId {
    pub step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<usize>,
}

impl UnitId {
    /// The one unit of a step without items.
    pub fn of(step: usize) -> Self {
        Self { step, item: None }
    }

    /// The index among the step's units. A step without items has one unit.
    pub fn index(self) -> usize {
        self.item.unwrap_or(0)
    }
}

/// One fact in the life of a run. `decide` creates events, the owner logs them, and `apply` turns them into state.
///
/// Tasks, waits, pauses, signals and requests for keys are numbered from 0, in the order of their `Assigned`, `Asked`,
/// `Paused`, `Signalled` and `KeyWanted` events.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Started(Box<Start>),
    /// Follows the start of a replay's run. A leader that knows no replays halts here, where it would otherwise ignore
    /// [`Start::replay`] and do the run in earnest.
    Replaying {},
    /// A leader replica owns the run from here on. `message` is the inbox message whose lease it holds.
    Claimed {
        replica: String,
        message: u64,
        /// The tasks whose nested runs no longer wait. `None` unblocks every blocked task.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unblocks: Option<Vec<usize>>,
    },
    /// The run only waits, and nobody owns it until a message wakes it.
    Parked {
        #[serde(default, skip_serializing_if = "ParkedFor::is_person")]
        reason: ParkedFor,
    },
    /// An explanation for the report, usually of the next event.
    Decided {
        at: Option<UnitId>,
        text: String,
    },

    KeyWanted(Box<KeyWanted>),
    /// The request has a ticket with this sequence. `None` says that the broker has lost its ticket.
    KeyQueued {
        request: usize,
        sequence: Option<u64>,
    },
    /// Others have the key. The run is told when its turn has come.
    KeyBusy {
        request: usize,
    },
    KeyGranted {
        request: usize,
    },
    /// The request's ticket has left its queue.
    KeyLeft {
        request: usize,
    },
    /// The time of a run with a prelude has come, and it has its key.
    Ready {},
    /// The session of a run with a prelude, as `shared` and `session_position` of [`Start`] have it for other runs.
    SessionRead {
        shared: Payload,
        position: u64,
    },

    /// A `for_each` step has its items.
    Expanded {
        step: usize,
        items: Payload,
        /// The number of items, so that a replay need not load them. Older logs lack it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        count: Option<usize>,
    },
    /// A new task, and its first attempt.
    Assigned(Box<Assignment>),
    /// The attempt is in its inbox, with the sequence number `message`.
    Queued {
        task: usize,
        message: u64,
        /// The replica that had started the attempt has handed it back, so the timeout no longer runs.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        again: bool,
    },
    /// A replica has started the attempt, or extended its time. The timeout runs from here.
    Acked {
        task: usize,
        replica: String,
        #[serde(default, skip_serializing_if = "crate::protocol::is_zero")]
        extensions: u32,
    },
    /// No replica takes the attempt, or it waits for a model's rate limit, for this reason. `None` ends that.
    Stalled {
        task: usize,
        reason: Option<String>,
    },
    /// The nested run that the task started waits for a person or, if `suspended`, only for a time or a signal.
    Blocked {
        task: usize,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        suspended: bool,
    },
    /// The task's nested run has been asked to stop. Its result comes once it has undone its work.
    StopSent {
        task: usize,
    },
    /// The attempt is past its timeout, and its replica has stored no result.
    Overdue {
        task: usize,
    },
    /// The attempt has its result.
    Returned {
        task: usize,
        outcome: Box<Outcome>,
        message_id: String,
    },
    /// The task gets another attempt at `until`. If `lane` is set, the last attempt went to a replica that was too old
    /// for its input. That attempt does not count, and the next goes to this lane.
    Postponed {
        task: usize,
        until: Timestamp,
        lane: Option<Lane>,
    },
    /// The backoff is over, and the task's next attempt is in flight.
    Attempted {
        task: usize,
    },

    /// The run opens an approval, an escalation or a question.
    Asked(Box<Wait>),
    /// The notification of a wait has been dealt with.
    Notified {
        wait: usize,
    },
    Answered(Box<Answer>),
    /// The unit starts over with a new task, after a result of low confidence or a person's answer.
    Reopened {
        at: UnitId,
        /// Whether the cause is a result of low confidence.
        doubted: bool,
        /// The input that a person has supplied for the new task.
        input: Option<Payload>,
    },
    /// The revise loop that ends at this unit runs again.
    Revised {
        at: UnitId,
        feedback: Payload,
    },
    /// The unit is done, and its outcome is the result that returned, unchanged. This saves logging that result twice.
    Accepted {
        at: UnitId,
    },
    /// The unit is done with this outcome. `None` means that it was skipped.
    Settled {
        at: UnitId,
        outcome: Option<Box<Outcome>>,
    },

    /// The task's handler has asked for an operation, which becomes a step.
    Requested {
        task: usize,
        request: Box<OperationRequest>,
    },
    /// The run gains the definitions in this [`Plan`](crate::spec::Plan) that it lacks, for a call or an undo.
    Planned {
        plan: Payload,
    },
    /// The task's handler has been dropped, because it could only wait. `usage` is what it has used since its last
    /// start.
    Suspended {
        task: usize,
        suspension: Box<Suspension>,
        usage: Option<Usage>,
    },
    /// The task's handler starts again from its top, with the operations that it has.
    Resumed {
        task: usize,
    },
    /// A person lets the operation with this id stand for whatever the task's handler asks under its name.
    OperationAccepted {
        task: usize,
        id: String,
    },

    /// In a replay: the operation has ended without being carried out. `call` is its position in the recording. A sleep
    /// has none, and neither has an operation that fails for lack of a recording.
    Recalled {
        at: UnitId,
        call: Option<usize>,
        outcome: Box<Outcome>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        timed_out: bool,
    },

    Paused(Box<Pause>),
    /// The pause has ended with this outcome. `signal` is the signal of this run that it has taken.
    Unpaused {
        pause: usize,
        outcome: Box<Outcome>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        timed_out: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signal: Option<usize>,
    },
    Signalled(Box<Signal>),
    SignalRefused {
        name: String,
        key: String,
        why: String,
    },
    /// A pause of a nested run waits for a signal of this root run.
    SignalWanted {
        run: String,
        pause: usize,
        name: String,
    },
    SignalForwarded {
        signal: usize,
        run: String,
        pause: usize,
    },
    /// In the nested run: that signal has come. It is taken only if the pause then ends with it.
    SignalDelivered {
        pause: usize,
        payload: Payload,
    },
    /// In the root run: that pause has ended without a signal.
    SignalWithdrawn {
        run: String,
        pause: usize,
    },
    /// A message about a signal is in the leader's inbox, on its way to another run.
    SignalSent {
        message: usize,
    },

    /// The last piece of work that is still owed gets a step that undoes it, with this input.
    Undoing {
        input: Payload,
    },

    /// A team adds a step that calls its model.
    Consulting {},
    /// The team acts on the answer that its model gave at this step. Each delegation in `turn` becomes a new step.
    Directed {
        at: UnitId,
        turn: Payload,
    },

    /// The run will finish with this outcome, once its changes have been saved to its session.
    Concluded {
        outcome: Box<Outcome>,
    },
    /// The run has failed or been cancelled, and will finish once its attempts have stopped and its work is undone.
    Ending {
        status: RunStatus,
        fault: TaskError,
    },
    /// The last event of a log.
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
    /// A permit: its target has as many active runs as `leader.concurrency` and `limits.memory` allow.
    Room,
    /// A time, a signal or a key, for itself or for a nested run.
    Suspension,
    /// The end of a long pause between attempts. A reason that a later release adds is also read as this one.
    #[serde(other)]
    Time,
}

impl ParkedFor {
    fn is_person(&self) -> bool {
        *self == Self::Person
    }
}

impl Event {
    pub fn payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Started(start) => {
                let own = [&start.plan, &start.input].into_iter();
                own.chain(&start.reused).chain(&start.shared).chain(start.recording()).collect()
            }
            Self::Expanded { items: payload, .. }
            | Self::Revised { feedback: payload, .. }
            | Self::Directed { turn: payload, .. }
            | Self::Planned { plan: payload }
            | Self::SessionRead { shared: payload, .. }
            | Self::SignalDelivered { payload, .. }
            | Self::Undoing { input: payload } => vec![payload],
            Self::Requested { request, .. } => request.action.payloads(),
            Self::Suspended { suspension, .. } => suspension.reported.iter().collect(),
            Self::Paused(pause) => pause.schema.iter().collect(),
            Self::Signalled(signal) => vec![&signal.payload],
            Self::Assigned(assignment) => vec![&assignment.handoff.payload],
            Self::Returned { outcome, .. }
            | Self::Unpaused { outcome, .. }
            | Self::Recalled { outcome, .. }
            | Self::Concluded { outcome }
            | Self::Finished { outcome, .. } => outcome.payloads(),
            Self::Settled { outcome, .. } => outcome.iter().flat_map(|outcome| outcome.payloads()).collect(),
            Self::Asked(wait) => wait.subject.payloads().into_iter().chain(&wait.schema).collect(),
            Self::Answered(answer) => answer.payload.iter().collect(),
            Self::Reopened { input, .. } => input.iter().collect(),
            Self::Claimed { .. }
            | Self::Parked { .. }
            | Self::KeyWanted(_)
            | Self::KeyQueued { .. }
            | Self::KeyBusy { .. }
            | Self::KeyGranted { .. }
            | Self::KeyLeft { .. }
            | Self::Ready {}
            | Self::Replaying {}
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
            | Self::StopSent { .. }
            | Self::Resumed { .. }
            | Self::OperationAccepted { .. }
            | Self::SignalRefused { .. }
            | Self::SignalWanted { .. }
            | Self::SignalForwarded { .. }
            | Self::SignalWithdrawn { .. }
            | Self::SignalSent { .. }
            | Self::Ending { .. } => Vec::new(),
        }
    }

    /// The payloads that `apply` parses into the run's state. They must be loaded before the event is applied.
    pub fn state_payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Started(start) => {
                [&start.plan].into_iter().chain(&start.reused).chain(&start.shared).chain(start.recording()).collect()
            }
            Self::Expanded { items: payload, count: None, .. }
            | Self::Directed { turn: payload, .. }
            | Self::SessionRead { shared: payload, .. }
            | Self::Planned { plan: payload } => vec![payload],
            Self::Returned { outcome, .. } => outcome.changes.iter().chain(&outcome.undo).collect(),
            Self::Concluded { outcome } => outcome.changes.iter().collect(),
            Self::Settled { outcome, .. } => outcome.iter().flat_map(|outcome| &outcome.changes).collect(),
            Self::Asked(wait) => wait.subject.changes.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether logging the event can be put off until the next append. If a crash loses such an event, the next owner
    /// only has to read the broker to learn the same.
    pub fn can_be_logged_later(&self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Acked { .. })
    }

    /// Whether the event must be in the same log entry as the next.
    pub fn shares_entry_with_next(&self) -> bool {
        match self {
            Self::Started(_) | Self::Replaying {} | Self::Claimed { .. } | Self::Decided { .. } => true,
            Self::Paused(pause) => pause.kind == PauseKind::Question,
            _ => false,
        }
    }
}
