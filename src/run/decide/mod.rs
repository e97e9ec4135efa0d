//! From inputs to events.

mod begin;
mod finish;
pub(super) mod parking;
pub(super) mod request;
mod result;
pub(super) mod reuse;
pub(super) mod shared_state;

use super::event::{At, Event, ParkedFor, Wait};
use super::state::step::Phase;
use super::state::task::{Flight, TaskState};
use super::{Run, RunStatus};
use crate::contract::Lane;
use crate::protocol::{Answer, ContractId, Outcome, Payload, TaskError, Timestamp, code};
use crate::spec::{Step, System};

/// What happened outside. Late, repeated and reordered inputs are harmless.
#[derive(Debug, Clone)]
pub(crate) enum Input {
    Claim {
        replica: String,
        message: u64,
        /// The tasks whose nested runs have moved on, or `None` if any may have.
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
    /// The session has the run's changes.
    SessionSaved,
    Answer(Box<Answer>),
    Cancel {
        reason: String,
    },
    /// The run cannot go on, for a reason outside its steps.
    Fail(TaskError),
    /// Its target has as many runs going as it may.
    NoRoom,
}

impl Input {
    /// Whether a decision that takes it in may read payloads.
    pub fn reads_payloads(&self) -> bool {
        !matches!(
            self,
            Self::Queued { .. } | Self::Acked { .. } | Self::Stalled { .. } | Self::Notified { .. } | Self::NoRoom
        )
    }

    /// What it brings for a decision to read.
    pub fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Returned { outcome, .. } => Some(&outcome.output),
            Self::Answer(answer) => answer.payload.as_ref(),
            _ => None,
        }
    }
}

/// What heartbeats say of the agents' replicas.
pub(crate) trait Fleet {
    /// Whether a live replica of an agent takes the major version of a contract.
    fn serves(&self, agent: &str, contract: &ContractId) -> bool;

    /// Whether a live replica of an agent can take tasks from a lane.
    fn takes(&self, agent: &str, lane: &Lane) -> bool;

    /// Whether a replica has said, since it began an attempt, that it no longer holds it. One that is only silent may
    /// still be at work.
    fn has_let_go(&self, agent: &str, replica: &str, attempt: &str, began: Timestamp) -> bool;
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

    fn has_let_go(&self, _: &str, _: &str, _: &str, _: Timestamp) -> bool {
        false
    }
}

/// What a decision may depend on besides the run. Its outcome is logged, so a replay needs none of this.
pub(crate) struct Env<'a> {
    pub now: Timestamp,
    /// The leader's manifest of today, for contracts and limits.
    pub system: &'a System,
    pub fleet: &'a dyn Fleet,
}

pub(super) struct Decider<'a> {
    pub run: &'a mut Run,
    pub env: &'a Env<'a>,
    events: Vec<Event>,
    has_room: bool,
}

impl Run {
    /// Takes in what happened, and goes as far as it can. The events are applied already; the caller must log
    /// them before it acts on the new state.
    pub fn decide(&mut self, env: &Env<'_>, inputs: impl IntoIterator<Item = Input>) -> Vec<Event> {
        let mut decider = Decider { run: self, env, events: Vec::new(), has_room: true };
        if decider.run.finished.is_none() {
            inputs.into_iter().for_each(|input| decider.take(input));
            decider.watch_clock();
            decider.advance();
        }
        decider.events
    }
}

impl Decider<'_> {
    pub fn emit(&mut self, event: Event) {
        self.run.apply(self.env.now, &event).expect("the run's own events follow from its state");
        self.events.push(event);
    }

    pub fn say(&mut self, at: impl Into<Option<At>>, text: impl Into<String>) {
        self.emit(Event::Decided { at: at.into(), text: crate::text::clip(&text.into(), 5000) });
    }

    pub fn step(&self, at: At) -> &Step {
        &self.run.workflow.steps[at.step]
    }

    pub fn settle(&mut self, at: At, outcome: Option<Outcome>) {
        self.emit(Event::Settled { at, outcome: outcome.map(Box::new) });
    }

    pub fn fail(&mut self, at: At, fault: TaskError) {
        self.settle(at, Some(Outcome::failed(fault)));
    }

    pub fn ask(&mut self, wait: Wait) {
        self.say(wait.at, format!("waiting for a person: {}", wait.reason));
        self.emit(Event::Asked(Box::new(wait)));
    }

    pub fn end(&mut self, status: RunStatus, fault: TaskError) {
        // A run whose changes may be in its session already is past cancelling.
        if self.run.ending.is_none() && self.run.concluded.is_none() {
            self.emit(Event::Ending { status, fault });
        }
    }

    fn take(&mut self, input: Input) {
        if self.run.finished.is_some() {
            return;
        }
        if let Input::Queued { task, attempt, .. }
        | Input::Acked { task, attempt, .. }
        | Input::Stalled { task, attempt, .. }
        | Input::Blocked { task, attempt }
        | Input::Returned { task, attempt, .. } = &input
            && !self.run.is_flying(*task, *attempt)
        {
            return;
        }
        match input {
            Input::Claim { replica, message, mut unblocks } => {
                let in_flight = |task: &usize| self.run.tasks.get(*task).is_some_and(|task| task.flight().is_some());
                unblocks.iter_mut().for_each(|tasks| tasks.retain(in_flight));
                self.emit(Event::Claimed { replica, message, unblocks });
            }
            Input::Queued { task, message, .. } => self.emit(Event::Queued { task, message, again: false }),
            Input::Acked { task, replica, extensions, .. } => {
                let ack = Some((replica.clone(), extensions));
                // A replica repeats its ACK, and that must not start the timeout anew.
                if self.run.tasks[task].flight().is_some_and(|flight| flight.ack != ack) {
                    self.emit(Event::Acked { task, replica, extensions });
                }
            }
            Input::Stalled { task, reason, .. } => {
                if self.run.tasks[task].flight().is_some_and(|flight| flight.stalled != reason) {
                    self.emit(Event::Stalled { task, reason });
                }
                self.notice_hand_back(task);
            }
            Input::Blocked { task, .. } if self.run.blocked_tasks.contains(&task) => {}
            Input::Blocked { task, .. } => self.emit(Event::Blocked { task }),
            Input::Returned { task, outcome, message_id, .. } => {
                self.emit(Event::Returned { task, outcome, message_id })
            }
            Input::Notified { wait } if self.run.unannounced.contains(&wait) => self.emit(Event::Notified { wait }),
            Input::Notified { .. } => {}
            Input::SessionSaved => self.run.concluded.clone().into_iter().for_each(|outcome| self.close(outcome)),
            Input::Answer(answer) => self.hear(answer),
            Input::Cancel { reason } => self.end(RunStatus::Cancelled, TaskError::permanent(code::CANCELLED, reason)),
            Input::Fail(fault) => self.end(RunStatus::Failed, fault),
            Input::NoRoom => self.has_room = false,
        }
    }

    /// Stops the clock of an attempt that is back in its inbox, and says whether it is.
    fn notice_hand_back(&mut self, task: usize) -> bool {
        let Some(Flight { started_at: Some(started_at), ack: Some((replica, _)), message: Some(message), .. }) =
            self.run.tasks[task].flight()
        else {
            return false;
        };
        let is_back =
            self.env.fleet.has_let_go(self.run.answerer(task), replica, &self.run.address(task).key(), *started_at);
        if is_back {
            self.emit(Event::Queued { task, message: *message, again: true });
        }
        is_back
    }

    fn watch_clock(&mut self) {
        let now = self.env.now;
        if let Some(deadline) = self.run.workflow.deadline.filter(|_| self.run.deadline().is_some_and(|at| at <= now)) {
            self.end(
                RunStatus::Failed,
                TaskError::permanent(code::DEADLINE, format!("the deadline of {deadline} has passed")),
            );
        }
        if self.run.ending.is_some() {
            return;
        }
        let grace = self.env.system.limits.lease.0;
        let is_due = |task: &usize| self.run.alarm(*task, grace).is_some_and(|alarm| alarm <= now);
        for task in self.run.open_tasks.iter().copied().filter(is_due).collect::<Vec<_>>() {
            if matches!(self.run.tasks[task].state, TaskState::Backoff { .. }) {
                self.emit(Event::Attempted { task });
            } else if !self.notice_hand_back(task) {
                self.emit(Event::Overdue { task });
            }
        }
    }

    fn advance(&mut self) {
        while self.run.ending.is_none() && self.run.concluded.is_none() {
            if let Some((at, fault)) = self.run.fatal.clone() {
                self.end(RunStatus::Failed, self.blame(at, fault));
            } else if let Some(at) = self.next_unit() {
                match self.run.unit(at).phase.clone() {
                    Phase::Returned(outcome) => self.judge(at, *outcome),
                    Phase::Answered(wait) => self.obey(at, wait),
                    _ => self.begin(at),
                }
            } else if self.run.steps.iter().any(|step| step.result.is_none()) {
                break;
            } else if !self.lead_on() {
                self.finish();
                break;
            }
        }
        if let Some((status, fault)) = self.run.ending.clone().filter(|_| self.run.open_tasks.is_empty()) {
            let mut outcome = Outcome::failed(fault);
            outcome.metadata.usage = self.run.usage.if_any();
            self.emit(Event::Finished { status, outcome: Box::new(outcome) });
        }
        let has_no_room = !self.has_room && self.run.ending.is_none();
        if self.run.is_active()
            && let Some(reason) = self.run.reason_to_park(self.env).or(has_no_room.then_some(ParkedFor::Room))
        {
            self.emit(Event::Parked { reason });
        }
    }

    /// Results and answers come before new work, so that a failure stops a step before it starts more.
    fn next_unit(&self) -> Option<At> {
        let (run, steps) = (&*self.run, &self.run.steps);
        let due = steps.iter().enumerate().find_map(|(index, step)| Some((index, *step.due.first()?)));
        let fresh = || {
            steps.iter().enumerate().find_map(|(index, step)| {
                let unit = *step.fresh.first().filter(|_| step.working < run.workflow.steps[index].max_parallel())?;
                run.graph.waits_for[index]
                    .iter()
                    .all(|earlier| steps[*earlier].result.is_some())
                    .then_some((index, unit))
            })
        };
        due.or_else(fresh).map(|(step, unit)| run.at(step, unit))
    }

    /// A step's fault as the run's. It is permanent there: the step has had its retries, and its escalation.
    fn blame(&self, at: At, fault: TaskError) -> TaskError {
        let step = self.step(at);
        let item = at.item.map(|item| format!(", item {item},")).unwrap_or_default();
        let bound = step.max_failures.map(|most| format!(" (`max_failures` is {most})")).unwrap_or_default();
        TaskError::permanent(&fault.code, format!("step `{}`{item} failed{bound}: {}", step.id, fault.message))
    }
}
