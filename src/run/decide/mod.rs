//! Decisions: [`Run::decide`] turns inputs into events.
//!
//! This file handles each [`Input`] and the timers. Then it advances the run, one unit at a time, until nothing is left
//! to decide. The file that decides depends on where the unit or the run is:
//!
//! | When | File |
//! |---|---|
//! | the run waits for its time, or it or a unit for a key | `keys` |
//! | a unit can start | `begin` |
//! | a unit's result has returned | `result` |
//! | a person has answered a wait | `answer` |
//! | a model's tool call needs approval | `approval` |
//! | a handler asks for an operation, or is suspended | `operations` |
//! | a handler that is replayed asks for an operation | `replay` |
//! | a unit sleeps, asks a question or waits for a signal | `pause`, `signal` |
//! | the run has failed, and owes an undo | `undo` |
//! | every step is done | `finish` |
//! | the run can only wait | `parking` |
//!
//! `request` checks a request before its run exists, `reuse_plan` and `reuse` carry results over into a retry, and
//! `shared_state` keeps the states that tasks share.
//!
//! A decision changes the run only through [`Decider::emit`], so that a replay of the log gives the same state.

mod answer;
mod approval;
pub(super) mod begin;
mod finish;
pub(super) mod input;
mod keys;
mod operations;
pub(super) mod parking;
pub(super) mod pause;
mod replay;
pub(super) mod request;
mod result;
pub(super) mod reuse;
mod reuse_plan;
pub(super) mod shared_state;
mod signal;
mod undo;

use super::event::{Event, ParkedFor, UnitId, Wait};
use super::state::prelude::Prelude;
use super::state::step::{Phase, StepState};
use super::state::task::{InFlight, Stop, TaskState};
use super::{Run, RunStatus};
use crate::protocol::{LEADER, Outcome, TaskError, Timestamp, code};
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
    /// See [`Run::may_read_payloads`].
    has_payloads: bool,
}

impl Run {
    /// Handles the inputs, and advances the run as far as it can go. The events that it returns have already been
    /// applied. The caller must log them before it acts on the new state.
    pub fn decide(&mut self, env: &Env<'_>, inputs: impl IntoIterator<Item = Input>) -> Vec<Event> {
        let inputs: Vec<Input> = inputs.into_iter().collect();
        let has_payloads = self.may_read_payloads(&inputs);
        let mut decider = Decider { run: self, env, events: Vec::new(), has_permit: true, has_payloads };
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

    /// Whether a decision on these inputs may read any payload. One that only stops the run reads none, so a run can be
    /// cancelled or set aside however large it is. Its undo begins in a later decision.
    pub fn may_read_payloads(&self, inputs: &[Input]) -> bool {
        if self.is_ending() {
            return self.finished.is_none() && self.may_still_wait();
        }
        self.finished.is_none() && !inputs.iter().any(|input| matches!(input, Input::Cancel { .. } | Input::Fail(_)))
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
        if self.run.is_undo(at.step) {
            self.escalate_undo(at, error);
        } else {
            self.settle(at, Outcome::failed(error));
        }
    }

    fn open_wait(&mut self, wait: Wait) {
        if self.run.start.replay.is_some() && wait.kind.is_about_a_fault() {
            return self.fail_instead_of_escalating(wait);
        }
        self.explain(wait.at, format!("waiting for a person: {}", wait.reason));
        self.emit(Event::Asked(Box::new(wait)));
    }

    /// Fails or cancels the run. It finishes once its attempts have stopped, and its work is undone.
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
            Input::Queued { task, message, .. } => {
                self.emit(Event::Queued { task, message, again: false });
                // A stall of the send would pass for one of the nested run. This run would then park, and a nested run
                // that has never parked wakes nobody.
                let was_stalled = self.run.tasks[task].in_flight().is_some_and(|attempt| attempt.stalled.is_some());
                if was_stalled && self.run.result_sender(task) == LEADER {
                    self.emit(Event::Stalled { task, reason: None });
                }
            }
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
            Input::Blocked { task, suspended, .. } => {
                if !self.run.blocked_tasks.contains(&task) {
                    self.emit(Event::Blocked { task, suspended });
                }
            }
            Input::StopSent { task } => {
                if self.run.tasks[task].in_flight().is_some() && self.run.tasks[task].stop == Some(Stop::Wanted) {
                    self.emit(Event::StopSent { task });
                }
            }
            Input::Returned { task, outcome, message_id, .. } => self.record_result(task, outcome, message_id),
            Input::Requested { task, requests, .. } => self.handle_requests(task, requests),
            Input::Signal(signal) => self.handle_signal(*signal),
            Input::SignalSent { message } => {
                if self.run.signals.outbox.contains_key(&message) {
                    self.emit(Event::SignalSent { message });
                }
            }
            Input::Notified { wait } => {
                if self.run.unnotified_waits.contains(&wait) {
                    self.emit(Event::Notified { wait });
                }
            }
            Input::Key(input) => self.handle_key_input(input),
            Input::SessionRead { shared, position } => {
                if self.run.prelude == Prelude::ReadingSession {
                    self.emit(Event::SessionRead { shared, position });
                }
            }
            Input::SessionSaved => {
                if let Some(outcome) = self.run.concluded.as_deref().cloned() {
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

    /// Acts on the run's deadline, and on the backoffs and timeouts that have run out.
    fn handle_timers(&mut self) {
        let now = self.env.now;
        if let Some(deadline) = self.run.workflow.deadline
            && self.run.deadline().is_some_and(|time| time <= now)
        {
            let error = TaskError::permanent(code::DEADLINE, format!("the deadline of {deadline} has passed"));
            self.end_run(RunStatus::Failed, error);
        }
        if !self.has_payloads {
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

    /// Decides about one unit after another, until the run has to wait or has nothing left to do. Results and answers
    /// come before new work, so that a step that has failed starts no more items. They also come before
    /// signals, so that the loser of a `first` takes none, and a signal comes before the timeout of its wait.
    fn advance(&mut self) {
        while self.has_payloads && self.run.concluded.is_none() {
            if let Some((at, error)) = self.run.fatal_error.as_deref() {
                self.end_run(RunStatus::Failed, self.run_error(*at, error));
            } else if self.run.is_in_prelude() {
                if !self.advance_prelude() {
                    break;
                }
            } else if let Some(at) = self.next_undecided() {
                match self.run.unit(at).phase.clone() {
                    Phase::Answered(wait) => self.handle_answer(at, wait),
                    Phase::Returned(outcome) => self.handle_result(at, *outcome),
                    _ => unreachable!("an undecided unit has a result or an answer"),
                }
            } else if let Some((signal, waiter)) = self.run.signals.next_match() {
                self.pass_on_signal(signal, waiter);
            } else if let Some((&pause, payload)) = self.run.signals.delivered.first() {
                self.end_pause_with(pause, payload.clone(), None);
            } else if let Some(pause) = self.run.pauses.next_due(self.env.now) {
                self.end_pause_at_its_time(pause);
            } else if let Some(at) = self.next_unstarted() {
                self.begin(at);
            } else if let Some(&task) = self.run.due_handlers.first() {
                self.emit(Event::Resumed { task });
            } else if self.run.ending.is_some() {
                if !self.begin_undo() {
                    break;
                }
            } else if self.has_work_under_way() {
                break;
            } else if self.run.team_has_more_to_do() {
                self.begin_team_turn();
            } else {
                self.finish();
                if self.run.ending.is_none() {
                    break;
                }
            }
        }
    }

    fn has_work_under_way(&self) -> bool {
        let run = &*self.run;
        !run.operations.unfinished.is_empty()
            || !run.signals.outbox.is_empty()
            || run.own_steps.iter().any(|step| !run.steps[*step].is_done())
    }

    /// Finishes a run that has failed or been cancelled, once it has no attempt in flight and nothing to undo.
    fn finish_if_stopped(&mut self) {
        if let Some(ending) = &self.run.ending
            && self.run.has_stopped()
            && !self.run.is_undoing()
            && self.run.signals.outbox.is_empty()
        {
            let mut outcome = Outcome::failed(ending.error.clone());
            outcome.metadata.usage = self.run.usage.if_any();
            outcome.caveats = self.run.undo_caveats();
            finish::truncate_notes(&mut outcome.caveats);
            self.emit(Event::Finished { status: ending.status, outcome: Box::new(outcome) });
        }
    }

    fn park_if_idle(&mut self) {
        if !self.run.is_active() {
            return;
        }
        if let Some(reason) = self.run.reason_to_park(self.env) {
            self.emit(Event::Parked { reason });
        } else if !self.has_permit && !self.run.is_stopping() {
            self.emit(Event::Parked { reason: ParkedFor::Room });
        }
    }

    /// The steps of the workflow or the team that may still advance. In a run that is ending, only the undo does.
    fn advancing_steps(&self) -> impl Iterator<Item = (usize, &StepState)> {
        let steps = if self.run.ending.is_some() { &[][..] } else { &self.run.own_steps };
        steps.iter().map(|&step| (step, &self.run.steps[step]))
    }

    fn next_undecided(&self) -> Option<UnitId> {
        let own =
            self.advancing_steps().find_map(|(step, state)| Some(self.run.unit_id(step, *state.undecided.first()?)));
        own.or_else(|| self.run.operations.undecided.first().copied().map(UnitId::of))
    }

    fn next_unstarted(&self) -> Option<UnitId> {
        let run = &*self.run;
        for (step, state) in self.advancing_steps() {
            if let Some(&unit) = state.unstarted.first()
                && state.working < run.workflow.steps[step].max_parallel()
                && run.graph.waits_for[step].iter().all(|earlier| run.steps[*earlier].is_done())
            {
                return Some(run.unit_id(step, unit));
            }
        }
        run.operations.unstarted.first().copied().map(UnitId::of)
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
