//! What each event does to a run's state. Live decisions and replays both go through [`Run::apply`].

use super::step::{Phase, Revision, StepState, Unit};
use super::task::{Attempt, InFlight, Task, TaskState};
use super::waits::WaitState;
use super::{DecisionRecord, Ending, ErrorRecord, Finished, Run};
use crate::contract::Lane;
use crate::protocol::{Ack, Answer, Outcome, Payload, Ruling, TaskError, Timestamp};
use crate::run::RunStatus;
use crate::run::event::{Assignment, Event, UnitId, Wait, WaitKind};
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
            Event::Blocked { task } => self.apply_blocked(*task)?,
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
            Event::Reopened { at, doubted, input } => self.apply_reopened(*at, *doubted, input.as_ref())?,
            Event::Revised { at, feedback } => self.apply_revised(*at, feedback)?,
            Event::Accepted { at } => {
                let outcome = self.undecided_result(*at).ok_or("no result to accept")?;
                self.apply_settled(now, *at, Some(outcome))?;
            }
            Event::Settled { at, outcome } => self.apply_settled(now, *at, outcome.as_deref().cloned())?,

            Event::Consulting {} => self.apply_consulting()?,
            Event::Directed { at, turn } => self.apply_directed(*at, turn)?,

            Event::Concluded { outcome } => self.concluded = Some((**outcome).clone()),
            Event::Ending { status, fault: error } => self.apply_ending(now, *status, error),
            Event::Finished { status, outcome } => {
                self.finished = Some(Finished { status: *status, outcome: (**outcome).clone(), at: now });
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
        let unblocked = match unblocks {
            Some(tasks) => tasks.to_vec(),
            None => self.blocked_tasks.iter().copied().collect(),
        };
        for task in unblocked {
            self.in_flight_mut(task)?.stalled = None;
            self.blocked_tasks.remove(&task);
            self.open_tasks.insert(task);
            self.set_phase(self.tasks[task].assignment.at, Phase::Working)?;
        }
        Ok(())
    }

    fn apply_assigned(&mut self, now: Timestamp, assignment: &Assignment) -> Result<(), String> {
        let number = self.tasks.len();
        self.set_phase(assignment.at, Phase::Working)?.task = Some(number);
        self.task_numbers.insert(assignment.task_id.clone(), number);
        self.open_tasks.insert(number);
        self.tasks.push(Task::start(assignment.clone(), now));
        Ok(())
    }

    fn apply_blocked(&mut self, task: usize) -> Result<(), String> {
        self.in_flight_mut(task)?;
        if self.ending.is_some() {
            // The task stays open, because a run that is ending must still cancel it.
            self.blocked_tasks.remove(&task);
            self.open_tasks.insert(task);
        } else {
            self.open_tasks.remove(&task);
            self.blocked_tasks.insert(task);
        }
        self.set_phase(self.tasks[task].assignment.at, Phase::Blocked)?;
        Ok(())
    }

    fn apply_returned(
        &mut self,
        now: Timestamp,
        number: usize,
        outcome: &Outcome,
        message_id: &str,
    ) -> Result<(), String> {
        let InFlight { sent_at, queued_at, starts, .. } = std::mem::take(self.in_flight_mut(number)?);
        let task = &mut self.tasks[number];
        task.state = TaskState::Closed;
        let at = task.assignment.at;
        self.attempts.push(Attempt {
            at,
            step: self.workflow.steps[at.step].id.clone(),
            agent: task.assignment.agent.clone(),
            task_id: task.assignment.task_id.clone(),
            number: task.attempt,
            sent_at,
            queued_at,
            starts,
            ended_at: now,
            message_id: message_id.to_owned(),
            outcome: outcome.clone(),
        });
        self.usage.add(&outcome.metadata.usage.unwrap_or_default());
        self.open_tasks.remove(&number);
        self.blocked_tasks.remove(&number);
        self.set_phase(at, Phase::Returned(Box::new(outcome.clone())))?;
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
        if let Some(at) = wait.at {
            self.set_phase(at, Phase::Asking)?;
        }
        self.unnotified_waits.insert(self.waits.len());
        self.waits.push(WaitState { wait: wait.clone(), asked_at: now, answer: None });
        Ok(())
    }

    fn apply_answered(&mut self, answer: &Answer) -> Result<(), String> {
        let number = answer.wait as usize;
        let state = self.waits.get_mut(number).filter(|state| state.answer.is_none()).ok_or("no such open wait")?;
        state.answer = Some(answer.clone());
        let approves_input = state.wait.kind == WaitKind::ApproveInput && answer.ruling == Ruling::Approve;
        self.unnotified_waits.remove(&number);
        if let Some(at) = state.wait.at {
            self.set_phase(at, Phase::Answered(number))?.input_approved |= approves_input;
        }
        Ok(())
    }

    fn apply_reopened(&mut self, at: UnitId, low_confidence: bool, input: Option<&Payload>) -> Result<(), String> {
        let result = self.undecided_result(at);
        let unit = self.set_phase(at, Phase::New)?;
        if low_confidence {
            unit.low_confidence_results.extend(result);
            // The gate's fallback may give the next task another agent or another input.
            unit.input_approved = false;
        }
        if let Some(input) = input {
            unit.supplied_input = Some(input.clone());
        }
        Ok(())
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

    /// Marks a unit as done. An `outcome` of `None` means that it was skipped.
    fn apply_settled(&mut self, now: Timestamp, at: UnitId, outcome: Option<Outcome>) -> Result<(), String> {
        let had_task = self.set_phase(at, Phase::Done(outcome.clone().map(Box::new)))?.task.is_some();
        let reused = self.reuse.take(at);
        let Some(outcome) = outcome else { return Ok(()) };
        if let Some(error) = outcome.task_error() {
            self.record_failure(now, at, error);
            return Ok(());
        }
        if let Some(changes) = &outcome.changes {
            self.apply_changes(now, at, changes);
        }
        if !had_task && let Some(reused) = reused {
            self.record_reused_result(now, at, reused.agent, outcome);
        }
        Ok(())
    }

    fn apply_ending(&mut self, now: Timestamp, status: RunStatus, error: &TaskError) {
        // If a step's failure ends the run, `record_failure` has already listed the error.
        if self.fatal_error.take().is_none() {
            self.errors.push(ErrorRecord { time: now, at: None, error: error.clone() });
        }
        self.ending = Some(Ending { status, error: error.clone() });
        // Only the attempts that must be cancelled stay open, and that includes the blocked ones.
        self.open_tasks.retain(|task| self.tasks[*task].in_flight().is_some());
        self.open_tasks.append(&mut self.blocked_tasks);
        self.unnotified_waits.clear();
    }

    fn record_failure(&mut self, now: Timestamp, at: UnitId, error: TaskError) {
        let step = &self.workflow.steps[at.step];
        let is_tolerated = step.on_error == Some(OnError::Continue)
            && step.max_failures.is_none_or(|max| self.steps[at.step].failures <= max);
        if !is_tolerated {
            self.fatal_error.get_or_insert((at, error.clone()));
        }
        self.errors.push(ErrorRecord { time: now, at: Some(at), error });
    }

    fn record_reused_result(&mut self, now: Timestamp, at: UnitId, agent: String, mut outcome: Outcome) {
        // The usage was counted in the earlier run.
        outcome.metadata.usage = None;
        self.attempts.push(Attempt {
            at,
            step: self.workflow.steps[at.step].id.clone(),
            agent,
            task_id: String::new(),
            number: 0,
            sent_at: now,
            queued_at: None,
            starts: Vec::new(),
            ended_at: now,
            message_id: String::new(),
            outcome,
        });
    }

    pub(in crate::run) fn record_decision(&mut self, now: Timestamp, at: Option<UnitId>, text: String) {
        self.decisions.push(DecisionRecord { time: now, at, text });
    }

    /// Moves a unit to a phase, and returns the unit for further changes.
    pub(in crate::run) fn set_phase(&mut self, at: UnitId, phase: Phase) -> Result<&mut Unit, String> {
        self.step_mut(at.step)?.set_phase(at.index(), phase).map_err(|why| format!("step {}: {why}", at.step))
    }

    fn step_mut(&mut self, step: usize) -> Result<&mut StepState, String> {
        self.steps.get_mut(step).ok_or_else(|| format!("there is no step {step}"))
    }

    fn in_flight_mut(&mut self, task: usize) -> Result<&mut InFlight, String> {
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
                (wait.kind != WaitKind::ApproveInput).then(|| wait.subject.clone())
            }
            _ => None,
        }
    }
}
