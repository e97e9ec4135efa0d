//! What each event does to a run's state. Live decisions and replays both go through [`Run::apply`].

use super::attempt::Attempt;
use super::prelude::Prelude;
use super::step::{Phase, Revision, StepState, Unit};
use super::task::{InFlight, Stop, Task, TaskState};
use super::waits::WaitState;
use super::{DecisionRecord, Ending, ErrorRecord, Finished, Run};
use crate::contract::Lane;
use crate::protocol::{Ack, Answer, JournalEntry, Outcome, Payload, Ruling, Status, TaskError, Timestamp, code};
use crate::run::RunStatus;
use crate::run::event::{Assignment, Event, UnitId, Wait};
use crate::spec::OnError;

impl Run {
    /// Applies the next event of a log. `run` is `None` until the first event has created it.
    pub fn fold(run: &mut Option<Self>, now: Timestamp, event: &Event) -> Result<(), String> {
        match (run.as_mut(), event) {
            (Some(run), event) => run.apply(now, event),
            (None, Event::Started(start)) => {
                *run = Some(Self::new((**start).clone())?);
                Ok(())
            }
            (None, _) => Err("it does not begin with the start of a run".to_owned()),
        }
    }

    /// Updates the state with one event, or refuses an event that cannot follow the earlier ones.
    pub(in crate::run) fn apply(&mut self, now: Timestamp, event: &Event) -> Result<(), String> {
        if self.finished.is_some() {
            return Err("an event follows the end of the run".to_owned());
        }
        self.footprint.add(event);
        match event {
            Event::Started(_) => return Err("the run starts twice".to_owned()),
            Event::Replaying {} => {}
            Event::Claimed { replica, message, unblocks } => {
                self.apply_claimed(now, replica, *message, unblocks.as_deref())?;
            }
            Event::Parked { reason } => self.parking.park(*reason),
            Event::Decided { at, text } => {
                if let Some(at) = at {
                    self.step_mut(at.step)?;
                }
                self.record_decision(now, *at, text.clone());
            }

            Event::KeyWanted(wanted) => self.apply_key_wanted(wanted)?,
            Event::KeyQueued { request, sequence } => self.keys.apply_queued(*request, *sequence)?,
            Event::KeyBusy { request } => self.keys.apply_busy(now, *request),
            Event::KeyGranted { request } => self.apply_key_granted(*request)?,
            Event::KeyLeft { request } => self.keys.apply_left(*request),
            Event::Ready {} => self.apply_ready(),
            Event::SessionRead { shared, position } => self.apply_session_read(shared, *position)?,

            Event::Expanded { step, items, count } => {
                let count = count.unwrap_or_else(|| items.value().as_array().map_or(0, Vec::len));
                let state = self.step_mut(*step)?;
                *state = state.expanded(items.clone(), count);
            }
            Event::Assigned(assignment) => self.apply_assigned(now, assignment)?,
            Event::Queued { task, message, again } => self.in_flight_mut(*task)?.record_queued(now, *message, *again),
            Event::Acked { task, replica, extensions } => {
                self.in_flight_mut(*task)?.record_ack(now, Ack { replica: replica.clone(), extensions: *extensions });
            }
            Event::Stalled { task, reason } => {
                let attempt = self.in_flight_mut(*task)?;
                attempt.stalled = reason.clone();
                attempt.stalled_at = now;
            }
            Event::Blocked { task, suspended } => self.apply_blocked(*task, *suspended)?,
            Event::StopSent { task } => {
                self.in_flight_mut(*task)?;
                self.tasks[*task].stop = Some(Stop::Sent);
            }
            Event::Overdue { task } => self.in_flight_mut(*task)?.overdue = true,
            Event::Returned { task, outcome, message_id } => self.apply_returned(now, *task, outcome, message_id)?,
            Event::Postponed { task, until, lane } => self.apply_postponed(*task, *until, lane.as_ref())?,
            Event::Attempted { task } => match self.tasks.get_mut(*task) {
                Some(task) if matches!(task.state, TaskState::Backoff { .. }) => task.start_attempt(now),
                _ => return Err(format!("task {task} is not due for another attempt")),
            },

            Event::Asked(wait) => self.apply_asked(now, wait)?,
            Event::Notified { wait } => {
                self.unnotified_waits.remove(wait);
            }
            Event::Answered(answer) => self.apply_answered(answer)?,
            Event::Reopened { at, doubted, input } => self.apply_reopened(now, *at, *doubted, input.as_ref())?,
            Event::Revised { at, feedback } => self.apply_revised(*at, feedback)?,
            Event::Accepted { at } => {
                let outcome = self.undecided_result(*at).ok_or("no result to accept")?;
                self.apply_settled(now, *at, Some(outcome))?;
            }
            Event::Settled { at, outcome } => self.apply_settled(now, *at, outcome.as_deref().cloned())?,

            Event::Requested { task, request } => self.apply_requested(now, *task, request)?,
            Event::Planned { plan } => self.apply_planned(plan)?,
            Event::Suspended { task, suspension, usage } => self.apply_suspended(*task, suspension, *usage)?,
            Event::Resumed { task } => self.apply_resumed(now, *task)?,
            Event::OperationAccepted { task, id } => {
                self.tasks.get(*task).ok_or("no such task")?;
                self.add_to_journal(*task, JournalEntry::Accepted { id: id.clone() });
            }

            Event::Recalled { at, call, outcome, timed_out } => {
                self.apply_recalled(now, *at, *call, outcome, *timed_out)?;
            }

            Event::Paused(pause) => self.apply_paused(now, pause)?,
            Event::Unpaused { pause, outcome, timed_out, signal } => {
                if let Some(signal) = signal {
                    self.signals.take(*signal)?;
                }
                self.apply_unpaused(now, *pause, outcome, *timed_out)?;
            }
            Event::Signalled(signal) => self.signals.add(signal),
            Event::SignalRefused { name, key, why } => self.signals.refuse(name, key, why),
            Event::SignalWanted { run, pause, name } => self.signals.add_waiter((run.clone(), *pause), name),
            Event::SignalForwarded { signal, run, pause } => self.signals.forward(*signal, (run.clone(), *pause))?,
            Event::SignalDelivered { pause, payload } => {
                self.signals.delivered.insert(*pause, payload.clone());
            }
            Event::SignalWithdrawn { run, pause } => self.signals.withdraw((run.clone(), *pause)),
            Event::SignalSent { message } => {
                self.signals.outbox.remove(message);
            }

            Event::Undoing { input } => self.apply_undoing(now, input)?,

            Event::Consulting {} => self.apply_consulting()?,
            Event::Directed { at, turn } => self.apply_directed(*at, turn)?,

            Event::Concluded { outcome } => self.concluded = Some(outcome.clone()),
            Event::Ending { status, fault: error } => self.apply_ending(now, *status, error)?,
            Event::Finished { status, outcome } => {
                self.finished = Some(Box::new(Finished { status: *status, outcome: (**outcome).clone(), at: now }));
            }
        }
        Ok(())
    }

    fn apply_claimed(
        &mut self,
        now: Timestamp,
        replica: &str,
        message: u64,
        unblocks: Option<&[usize]>,
    ) -> Result<(), String> {
        self.owner = Some((replica.to_owned(), message));
        self.claimed_under.insert(message);
        self.parking.claim(now);
        self.keys.recheck_if_due(now);
        let unblocked = match unblocks {
            Some(tasks) => tasks.to_vec(),
            None => self.blocked_tasks.iter().copied().collect(),
        };
        for task in unblocked {
            self.in_flight_mut(task)?.stalled = None;
            self.unblock(task)?;
        }
        Ok(())
    }

    fn apply_assigned(&mut self, now: Timestamp, assignment: &Assignment) -> Result<(), String> {
        let number = self.tasks.len();
        self.set_phase(assignment.at, Phase::Working)?.task = Some(number);
        self.task_numbers.insert(assignment.task_id.clone(), number);
        self.open_tasks.insert(number);
        self.tasks.push(Task::start(assignment.clone(), now, self.change_history.len()));
        Ok(())
    }

    fn apply_blocked(&mut self, task: usize, suspended: bool) -> Result<(), String> {
        self.in_flight_mut(task)?;
        // A task that has yet to be cancelled stays open.
        if self.tasks[task].stop != Some(Stop::Wanted) {
            self.open_tasks.remove(&task);
            self.blocked_tasks.insert(task);
            if suspended {
                self.suspended_children.insert(task);
            }
        }
        let phase = if suspended { Phase::Paused } else { Phase::Blocked };
        self.set_phase(self.tasks[task].assignment.at, phase).map(drop)
    }

    fn apply_returned(
        &mut self,
        now: Timestamp,
        task: usize,
        outcome: &Outcome,
        message_id: &str,
    ) -> Result<(), String> {
        self.in_flight_mut(task)?;
        self.track_undo(task, outcome)?;
        if outcome.error.as_ref().is_some_and(|error| error.code == code::TIMEOUT) && self.is_under_key(task) {
            self.keys.timed_out.push((task, self.address(task).key()));
        }
        self.close_task(now, task, outcome.clone(), message_id);
        self.usage.add(&outcome.metadata.usage.unwrap_or_default());
        let at = self.tasks[task].assignment.at;
        self.set_phase(at, Phase::Returned(Box::new(outcome.clone())))?;
        if let (Some(journal), Some(suspension)) = (&mut self.tasks[task].journal, &outcome.suspension) {
            journal.keep_reported(suspension);
        }
        // A failure may be followed by another attempt, which keeps the turn.
        if outcome.status != Status::Failed || self.tasks[task].stop.is_some() {
            self.keys.end(Some(at));
        }
        if self.operation(at.step).is_some_and(|operation| operation.is_cancelled) {
            self.close_cancelled(at)?;
        } else if outcome.status != Status::Failed {
            self.release_task(now, Some(task))?;
        }
        Ok(())
    }

    fn apply_postponed(&mut self, number: usize, until: Timestamp, lane: Option<&Lane>) -> Result<(), String> {
        let task = self.tasks.get_mut(number).filter(|task| task.in_flight().is_none()).ok_or("no task to postpone")?;
        task.state = TaskState::Backoff { until };
        if let Some(lane) = lane {
            task.assignment.lane = lane.clone();
            task.uncounted_attempts += 1;
        }
        let at = task.assignment.at;
        self.open_tasks.insert(number);
        self.set_phase(at, Phase::Working)?;
        Ok(())
    }

    fn apply_asked(&mut self, now: Timestamp, wait: &Wait) -> Result<(), String> {
        let number = self.waits.len();
        if let Some(at) = wait.at {
            self.set_phase(at, Phase::Asking)?.wait = Some(number);
        }
        self.open_wait_numbers.insert(number);
        self.unnotified_waits.insert(number);
        self.waits.push(WaitState { wait: wait.clone(), asked_at: now, answer: None, timed_out: false });
        Ok(())
    }

    fn apply_answered(&mut self, answer: &Answer) -> Result<(), String> {
        let number = answer.wait as usize;
        let state = self.waits.get_mut(number).filter(|state| state.answer.is_none()).ok_or("no such open wait")?;
        state.answer = Some(answer.clone());
        let approves_input = state.wait.kind.approves_input() && answer.ruling == Ruling::Approve;
        let at = state.wait.at;
        self.close_wait(number);
        if let Some(at) = at {
            self.set_phase(at, Phase::Answered(number))?.input_approved |= approves_input;
            // A question that has its answer can no longer time out.
            if let Some(pause) = self.unit(at).pause {
                self.pauses.stop_timer(pause);
            }
        }
        Ok(())
    }

    fn apply_reopened(
        &mut self,
        now: Timestamp,
        at: UnitId,
        low_confidence: bool,
        input: Option<&Payload>,
    ) -> Result<(), String> {
        let result = self.undecided_result(at);
        let unit = self.set_phase(at, Phase::New)?;
        if low_confidence {
            unit.low_confidence_results.extend(result);
            // The gate's fallback may give the next task another agent or another input.
            unit.input_approved = false;
        }
        if let Some(input) = input {
            unit.supplied_input = Some(input.clone());
            // The other members are told what this one was really asked.
            if let Some(team_input) = &mut unit.team_input {
                *team_input = input.clone();
            }
        }
        let task = unit.task;
        self.keys.end(Some(at));
        self.release_task(now, task)
    }

    /// Resets every step of the revise loop that ends at `at`, and gives each the feedback and its own last output.
    fn apply_revised(&mut self, at: UnitId, feedback: &Payload) -> Result<(), String> {
        let last_output = self.undecided_result(at).map(|outcome| outcome.output).unwrap_or_default();
        let unit = self.set_phase(at, Phase::New)?;
        let round = unit.rounds + 1;
        let revising = |previous| Unit {
            revision: Some(Revision { round, feedback: feedback.clone(), previous, item: None }),
            ..Unit::default()
        };
        *unit = Unit { rounds: round, ..revising(last_output) };
        for &step in self.graph.loops[at.step].iter().filter(|step| **step != at.step) {
            self.steps[step] = StepState::single(revising(self.steps[step].output()));
            self.reuse.forget(step);
        }
        if at.item.is_none() {
            // These caches describe earlier steps, which may now run again.
            self.steps[at.step].scope.take();
            self.steps[at.step].upstream.take();
        }
        Ok(())
    }

    /// The operation has no task, so its `undo` is not owed.
    fn apply_recalled(
        &mut self,
        now: Timestamp,
        at: UnitId,
        call: Option<usize>,
        outcome: &Outcome,
        timed_out: bool,
    ) -> Result<(), String> {
        self.playback.as_mut().ok_or("the run has no recording")?.note_answer(call, outcome);
        self.set_phase(at, Phase::Working)?.timed_out = timed_out;
        self.record_wait(now, at, now, outcome.clone());
        self.apply_settled(now, at, Some(outcome.clone()))
    }

    /// Marks a unit as done. An `outcome` of `None` means that it was skipped.
    fn apply_settled(&mut self, now: Timestamp, at: UnitId, outcome: Option<Outcome>) -> Result<(), String> {
        let unit = self.set_phase(at, Phase::Done(outcome.clone().map(Box::new)))?;
        let (task, has_paused) = (unit.task, unit.pause.is_some());
        let reused_agent = match self.operations.by_step.get(&at.step) {
            Some(operation) => self.reuse.take_operation(&operation.reuse_key),
            None => self.reuse.take(at),
        };
        self.release_task(now, task)?;
        let Some(outcome) = outcome else { return Ok(()) };
        if let Some(error) = outcome.task_error() {
            self.record_failure(now, at, error);
        } else {
            if let Some(changes) = &outcome.changes {
                self.apply_changes(now, at, changes);
            }
            match (task, reused_agent) {
                // This is for an output that a person has supplied. Any other is owed since it returned.
                (Some(task), _) => self.owe_for_task(task, &outcome.output),
                (None, Some(agent)) if !has_paused => self.record_reused_result(now, at, agent, outcome.clone()),
                (None, _) => {}
            }
        }
        self.end_operation(now, at.step, &outcome)
    }

    /// Stops everything that is under way. Only the attempts that must be cancelled stay open.
    fn apply_ending(&mut self, now: Timestamp, status: RunStatus, error: &TaskError) -> Result<(), String> {
        // If a step's failure ends the run, `record_failure` has already listed the error.
        if self.fatal_error.take().is_none() {
            self.errors.push(ErrorRecord { time: now, at: None, error: error.clone() });
        }
        self.ending = Some(Ending { status, error: error.clone(), at: now, first_undo_step: self.steps.len() });
        self.cancel_operations(now, self.operations.unfinished.iter().copied().collect())?;
        for task in 0..self.tasks.len() {
            self.stop_task(now, task)?;
        }
        self.end_idle_keys();
        self.prelude = Prelude::Over;
        let paused: Vec<UnitId> = self.pauses.open.values().map(|open| open.pause.at).collect();
        for at in paused {
            self.stop_waiting(now, at);
        }
        while let Some(&wait) = self.open_wait_numbers.first() {
            self.close_wait(wait);
        }
        Ok(())
    }

    fn apply_planned(&mut self, plan: &Payload) -> Result<(), String> {
        self.plan.extend(plan.parse().map_err(|error| format!("a definition is from a later release: {error}"))?);
        self.plan_payload = Payload::of(&self.plan);
        Ok(())
    }

    fn record_failure(&mut self, now: Timestamp, at: UnitId, error: TaskError) {
        let step = &self.workflow.steps[at.step];
        let is_tolerated = step.on_error == Some(OnError::Continue)
            && step.max_failures.is_none_or(|max| self.steps[at.step].failures <= max);
        if self.is_undo(at.step) {
            self.give_up_undo(format!("{}: it was not done: {}", step.id, error.message));
        }
        if !is_tolerated {
            self.fatal_error.get_or_insert_with(|| Box::new((at, error.clone())));
        }
        self.errors.push(ErrorRecord { time: now, at: Some(at), error });
    }

    fn record_reused_result(&mut self, now: Timestamp, at: UnitId, agent: String, mut outcome: Outcome) {
        // The usage was counted in the earlier run.
        outcome.metadata.usage = None;
        self.attempts.push(Attempt { agent, ..self.new_attempt(now, at, outcome) });
    }

    pub(in crate::run) fn record_decision(&mut self, now: Timestamp, at: Option<UnitId>, text: String) {
        self.decisions.push(DecisionRecord { time: now, at, text });
    }

    /// Moves a unit to a phase, and returns the unit for further changes.
    pub(in crate::run) fn set_phase(&mut self, at: UnitId, phase: Phase) -> Result<&mut Unit, String> {
        self.operations.track(at.step, &phase);
        if matches!(phase, Phase::Done(_)) {
            self.keys.end(Some(at));
        }
        self.step_mut(at.step)?.set_phase(at.index(), phase).map_err(|why| format!("step {}: {why}", at.step))
    }

    fn step_mut(&mut self, step: usize) -> Result<&mut StepState, String> {
        self.steps.get_mut(step).ok_or_else(|| format!("there is no step {step}"))
    }

    pub(super) fn in_flight_mut(&mut self, task: usize) -> Result<&mut InFlight, String> {
        match self.tasks.get_mut(task).map(|task| &mut task.state) {
            Some(TaskState::InFlight(attempt)) => Ok(attempt),
            _ => Err(format!("task {task} is not in flight")),
        }
    }

    /// The result that the next decision is about: one that has just returned, or one that a person has just ruled on.
    fn undecided_result(&self, at: UnitId) -> Option<Outcome> {
        match &self.steps.get(at.step)?.units().get(at.index())?.phase {
            Phase::Returned(outcome) => Some((**outcome).clone()),
            Phase::Answered(wait) => {
                let wait = &self.waits[*wait].wait;
                (!wait.kind.approves_input()).then(|| wait.subject.clone())
            }
            _ => None,
        }
    }
}
