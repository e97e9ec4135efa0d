//! Decisions: [`Run::decide`] turns inputs into events.
//!
//! This file handles each [`Input`] and the timers. Then it advances the run, one unit at a time, until nothing is left
//! to decide. The file that decides depends on where the unit or the run is:
//!
//! | When | File |
//! |---|---|
//! | a unit can start | `begin` |
//! | a unit's result has returned | `result` |
//! | a person has answered a wait | `answer` |
//! | every step is done | `finish` |
//! | the run can only wait | `parking` |
//!
//! `request` checks a request before its run exists, `reuse` carries results over into a retry, and `shared_state`
//! keeps the states that tasks share.
//!
//! A decision changes the run only through [`Decider::emit`], so that a replay of the log gives the same state.

mod answer;
mod begin;
mod finish;
pub(super) mod input;
pub(super) mod parking;
pub(super) mod request;
mod result;
pub(super) mod reuse;
pub(super) mod shared_state;

use super::event::{Event, ParkedFor, UnitId, Wait};
use super::state::step::Phase;
use super::state::task::{InFlight, TaskState};
use super::{Run, RunStatus};
use crate::protocol::{Outcome, TaskError, Timestamp, code};
use crate::spec::{Step, System};
use crate::text::clip;
use input::{Fleet, Input};

/// What a decision may depend on besides the run. The decision's events are logged, so a replay needs none of this.
pub(crate) struct Env<'a> {
    pub now: Timestamp,
    /// The leader's current manifest, for contracts and limits.
    pub system: &'a System,
    pub fleet: &'a dyn Fleet,
}

/// Lives for one call of [`Run::decide`], and collects its events. Each event is applied as it is emitted, so the rest
/// of the decision sees its result.
pub(super) struct Decider<'a> {
    pub run: &'a mut Run,
    pub env: &'a Env<'a>,
    events: Vec<Event>,
    has_permit: bool,
}

impl Run {
    /// Handles the inputs, and advances the run as far as it can go. The events that it returns have already been
    /// applied. The caller must log them before it acts on the new state.
    pub fn decide(&mut self, env: &Env<'_>, inputs: impl IntoIterator<Item = Input>) -> Vec<Event> {
        let mut decider = Decider { run: self, env, events: Vec::new(), has_permit: true };
        if decider.run.finished.is_none() {
            for input in inputs {
                decider.handle_input(input);
            }
            decider.handle_timers();
            decider.advance();
            decider.finish_if_stopped();
            decider.park_if_idle();
        }
        decider.events
    }
}

impl Decider<'_> {
    pub fn emit(&mut self, event: Event) {
        self.run.apply(self.env.now, &event).expect("the run's own events follow from its state");
        self.events.push(event);
    }

    /// Adds a line to the decisions in the run's report.
    pub fn explain(&mut self, at: impl Into<Option<UnitId>>, text: impl Into<String>) {
        self.emit(Event::Decided { at: at.into(), text: clip(&text.into(), 5000) });
    }

    pub fn step(&self, at: UnitId) -> &Step {
        &self.run.workflow.steps[at.step]
    }

    /// Marks a unit as done with this outcome.
    pub fn settle(&mut self, at: UnitId, outcome: Outcome) {
        self.emit(Event::Settled { at, outcome: Some(Box::new(outcome)) });
    }

    pub fn fail_unit(&mut self, at: UnitId, error: TaskError) {
        self.settle(at, Outcome::failed(error));
    }

    fn open_wait(&mut self, wait: Wait) {
        self.explain(wait.at, format!("waiting for a person: {}", wait.reason));
        self.emit(Event::Asked(Box::new(wait)));
    }

    /// Fails or cancels the run. It finishes once its attempts have stopped.
    pub fn end_run(&mut self, status: RunStatus, error: TaskError) {
        // It is too late for a run that has concluded, because its changes may already be in its session.
        if self.run.ending.is_none() && self.run.concluded.is_none() {
            self.emit(Event::Ending { status, fault: error });
        }
    }

    fn handle_input(&mut self, input: Input) {
        let is_stale = input.attempt().is_some_and(|(task, attempt)| !self.run.is_in_flight(task, attempt));
        if is_stale || self.run.finished.is_some() {
            return;
        }
        match input {
            Input::Claim { replica, message, mut unblocks } => {
                if let Some(tasks) = &mut unblocks {
                    tasks.retain(|task| self.run.tasks.get(*task).is_some_and(|task| task.in_flight().is_some()));
                }
                self.emit(Event::Claimed { replica, message, unblocks });
            }
            Input::Queued { task, message, .. } => self.emit(Event::Queued { task, message, again: false }),
            Input::Acked { task, replica, extensions, .. } => {
                // A replica repeats its ACK, and a repeat must not restart the timeout.
                let last_ack = self.run.tasks[task].in_flight().and_then(|attempt| attempt.ack.as_ref());
                let is_repeat = last_ack.is_some_and(|ack| ack.replica == replica && ack.extensions == extensions);
                if !is_repeat {
                    self.emit(Event::Acked { task, replica, extensions });
                }
            }
            Input::Stalled { task, reason, .. } => {
                if self.run.tasks[task].in_flight().is_some_and(|attempt| attempt.stalled != reason) {
                    self.emit(Event::Stalled { task, reason });
                }
                if let Some(message) = self.handed_back_message(task) {
                    self.emit(Event::Queued { task, message, again: true });
                }
            }
            Input::Blocked { task, .. } => {
                if !self.run.blocked_tasks.contains(&task) {
                    self.emit(Event::Blocked { task });
                }
            }
            Input::Returned { task, outcome, message_id, .. } => {
                self.emit(Event::Returned { task, outcome, message_id });
            }
            Input::Notified { wait } => {
                if self.run.unnotified_waits.contains(&wait) {
                    self.emit(Event::Notified { wait });
                }
            }
            Input::SessionSaved => {
                if let Some(outcome) = self.run.concluded.clone() {
                    self.finish_with(outcome);
                }
            }
            Input::Answer(answer) => self.record_answer(answer),
            Input::Cancel { reason } => {
                self.end_run(RunStatus::Cancelled, TaskError::permanent(code::CANCELLED, reason));
            }
            Input::Fail(error) => self.end_run(RunStatus::Failed, error),
            Input::NoPermit => self.has_permit = false,
        }
    }

    /// If the replica that started the task's attempt no longer holds it, the attempt is back in its inbox. This then
    /// returns its sequence number there.
    fn handed_back_message(&self, task: usize) -> Option<u64> {
        let InFlight { started_at: Some(started_at), ack: Some(ack), message: Some(message), .. } =
            self.run.tasks[task].in_flight()?
        else {
            return None;
        };
        let attempt = self.run.address(task).key();
        self.env
            .fleet
            .has_released(self.run.result_sender(task), &ack.replica, &attempt, *started_at)
            .then_some(*message)
    }

    /// Acts on the run's deadline, and on the backoffs and timeouts of tasks that have run out.
    fn handle_timers(&mut self) {
        let now = self.env.now;
        if let Some(deadline) = self.run.workflow.deadline
            && self.run.deadline().is_some_and(|time| time <= now)
        {
            let error = TaskError::permanent(code::DEADLINE, format!("the deadline of {deadline} has passed"));
            self.end_run(RunStatus::Failed, error);
        }
        if self.run.ending.is_some() {
            return;
        }
        let grace = self.env.system.limits.lease.0;
        let is_due = |task: &usize| self.run.task_timer(*task, grace).is_some_and(|time| time <= now);
        let due: Vec<usize> = self.run.open_tasks.iter().copied().filter(is_due).collect();
        for task in due {
            if matches!(self.run.tasks[task].state, TaskState::Backoff { .. }) {
                self.emit(Event::Attempted { task });
            } else if let Some(message) = self.handed_back_message(task) {
                self.emit(Event::Queued { task, message, again: true });
            } else {
                self.emit(Event::Overdue { task });
            }
        }
    }

    /// Decides about one unit after another, until the run ends or has to wait.
    fn advance(&mut self) {
        while self.run.ending.is_none() && self.run.concluded.is_none() {
            if let Some((at, error)) = &self.run.fatal_error {
                self.end_run(RunStatus::Failed, self.run_error(*at, error));
            } else if let Some(at) = self.next_unit() {
                match self.run.unit(at).phase.clone() {
                    Phase::Returned(outcome) => self.handle_result(at, *outcome),
                    Phase::Answered(wait) => self.handle_answer(at, wait),
                    _ => self.begin(at),
                }
            } else if self.run.steps.iter().any(|step| !step.is_done()) {
                break;
            } else if self.run.team_has_more_to_do() {
                self.begin_team_turn();
            } else {
                self.finish();
                break;
            }
        }
    }

    /// Finishes a run that has failed or been cancelled, once it has no attempt in flight.
    fn finish_if_stopped(&mut self) {
        if let Some(ending) = &self.run.ending
            && self.run.open_tasks.is_empty()
        {
            let mut outcome = Outcome::failed(ending.error.clone());
            outcome.metadata.usage = self.run.usage.if_any();
            self.emit(Event::Finished { status: ending.status, outcome: Box::new(outcome) });
        }
    }

    fn park_if_idle(&mut self) {
        if !self.run.is_active() {
            return;
        }
        if let Some(reason) = self.run.reason_to_park(self.env) {
            self.emit(Event::Parked { reason });
        } else if !self.has_permit && self.run.ending.is_none() {
            self.emit(Event::Parked { reason: ParkedFor::Room });
        }
    }

    /// Picks the unit to decide about. Results and answers come before new work, so that a step that has failed starts
    /// no more items.
    fn next_unit(&self) -> Option<UnitId> {
        let run = &*self.run;
        for (step, state) in run.steps.iter().enumerate() {
            if let Some(&unit) = state.undecided.first() {
                return Some(run.unit_id(step, unit));
            }
        }
        for (step, state) in run.steps.iter().enumerate() {
            if let Some(&unit) = state.unstarted.first()
                && state.working < run.workflow.steps[step].max_parallel()
                && run.graph.waits_for[step].iter().all(|earlier| run.steps[*earlier].is_done())
            {
                return Some(run.unit_id(step, unit));
            }
        }
        None
    }

    /// Turns a step's error into the run's. The run's error is always permanent, because the step has already had its
    /// retries and its escalation.
    fn run_error(&self, at: UnitId, error: &TaskError) -> TaskError {
        let step = self.step(at);
        let item = at.item.map(|item| format!(", item {item},")).unwrap_or_default();
        let limit = step.max_failures.map(|max| format!(" (`max_failures` is {max})")).unwrap_or_default();
        TaskError::permanent(&error.code, format!("step `{}`{item} failed{limit}: {}", step.id, error.message))
    }
}
