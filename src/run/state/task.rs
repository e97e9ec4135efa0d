//! The state of a run's tasks and of their attempts.

use std::time::Duration;

use super::journal::Journal;
use super::operations::cancelled;
use super::step::Phase;
use crate::protocol::{Ack, Address, LEADER, Place, Timestamp, Usage, digest};
use crate::run::Run;
use crate::run::event::Assignment;

/// One piece of work for an agent, a nested run or a team's model.
///
/// The event `Assigned` creates a task with its first attempt in flight, and `Returned` closes it. If the result calls
/// for another attempt, `Postponed` puts the task into backoff, and `Attempted` puts it in flight again. An
/// attempt whose handler can only wait is `Suspended`, and later `Resumed` in a new result slot.
#[derive(Debug)]
pub(crate) struct Task {
    pub assignment: Assignment,
    /// The number of the latest result slot, from 1. Each attempt and each resumption takes a new one.
    pub attempt: u32,
    /// How many attempts do not count against `max_attempts`, such as those that went to a replica that was too old.
    pub uncounted_attempts: u32,
    /// How often the handler has been resumed after a suspension.
    pub resumptions: u32,
    /// When the latest attempt began, and what it had used when it was last suspended.
    pub began_at: Timestamp,
    pub earlier_usage: Usage,
    pub state: TaskState,
    /// Set once nothing waits for the attempt in flight any more.
    pub stop: Option<Stop>,
    pub journal: Option<Box<Journal>>,
    /// The length of the run's `change_history` when the task was assigned.
    pub changes_seen: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stop {
    Wanted,
    /// The task's nested run has been told, and is undoing its work.
    Sent,
}

#[derive(Debug)]
pub(crate) enum TaskState {
    InFlight(InFlight),
    Backoff { until: Timestamp },
    Suspended,
    Closed,
}

/// An attempt that has no result yet.
#[derive(Debug, Default)]
pub(crate) struct InFlight {
    pub sent_at: Timestamp,
    /// The sequence number of the TASK in the inbox stream.
    pub message: Option<u64>,
    pub queued_at: Option<Timestamp>,
    /// Each replica that has started the attempt, and when it first did.
    pub starts: Vec<(String, Timestamp)>,
    /// The time from which the timeout runs. It is `None` while no replica is known to hold the attempt.
    pub started_at: Option<Timestamp>,
    /// The latest ACK, from the replica that holds the attempt.
    pub ack: Option<Ack>,
    /// Why no replica takes the attempt.
    pub stalled: Option<String>,
    pub stalled_at: Timestamp,
    /// Whether the attempt is past its timeout, so that the leader must cancel it.
    pub overdue: bool,
}

impl Task {
    pub fn start(assignment: Assignment, now: Timestamp, changes_seen: usize) -> Self {
        let mut task = Self {
            assignment,
            attempt: 0,
            uncounted_attempts: 0,
            resumptions: 0,
            began_at: now,
            earlier_usage: Usage::default(),
            state: TaskState::Closed,
            stop: None,
            journal: None,
            changes_seen,
        };
        task.start_attempt(now);
        task
    }

    pub fn start_attempt(&mut self, now: Timestamp) {
        self.began_at = now;
        self.earlier_usage = Usage::default();
        self.take_next_slot(now);
    }

    pub fn resume_attempt(&mut self, now: Timestamp) {
        self.resumptions += 1;
        self.take_next_slot(now);
    }

    fn take_next_slot(&mut self, now: Timestamp) {
        self.attempt += 1;
        self.state = TaskState::InFlight(InFlight { sent_at: now, ..InFlight::default() });
    }

    pub fn in_flight(&self) -> Option<&InFlight> {
        match &self.state {
            TaskState::InFlight(attempt) => Some(attempt),
            TaskState::Backoff { .. } | TaskState::Suspended | TaskState::Closed => None,
        }
    }

    /// The number of the latest attempt, as handlers and reports have it.
    pub fn visible_attempt(&self) -> u32 {
        self.attempt - self.resumptions
    }

    /// How many attempts count against `max_attempts`.
    pub fn counted_attempts(&self) -> u32 {
        self.visible_attempt() - self.uncounted_attempts
    }

    /// The pause before the next attempt. It starts at half a second and doubles up to a minute, with a jitter of
    /// ±50%. The jitter is a hash of the task's id and the attempt's number, because a run has no randomness.
    pub fn backoff(&self) -> Duration {
        let hash = digest(format!("{}.{}", self.assignment.task_id, self.attempt).as_bytes());
        let jitter = 0.5 + f64::from(u16::from_str_radix(&hash[..4], 16).unwrap_or(0)) / 65_536.0;
        let doublings = self.counted_attempts().saturating_sub(1).min(7);
        (Duration::from_millis(500) * 2_u32.pow(doublings)).min(Duration::from_secs(60)).mul_f64(jitter)
    }
}

impl InFlight {
    pub(super) fn record_queued(&mut self, now: Timestamp, message: u64, was_handed_back: bool) {
        if was_handed_back {
            self.started_at = None;
            self.ack = None;
        }
        self.message = Some(message);
        self.queued_at.get_or_insert(now);
    }

    pub(super) fn record_ack(&mut self, now: Timestamp, ack: Ack) {
        if self.starts.iter().all(|(replica, _)| *replica != ack.replica) {
            self.starts.push((ack.replica.clone(), now));
        }
        self.ack = Some(ack);
        self.started_at = Some(now);
        self.stalled = None;
    }
}

impl Run {
    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// The address of the task's latest attempt.
    pub fn address(&self, task: usize) -> Address {
        Address {
            root: self.start.root_id.clone(),
            run: self.start.run_id.clone(),
            task: self.tasks[task].assignment.task_id.clone(),
            attempt: self.tasks[task].attempt,
            session: self.start.session.clone(),
        }
    }

    /// Identifies the span of the task's latest attempt, which lasts through all its suspensions.
    pub fn span_key(&self, task: usize) -> String {
        format!("{}.{}", self.tasks[task].assignment.task_id, self.tasks[task].visible_attempt())
    }

    pub fn resumptions(&self, task: usize) -> u32 {
        self.tasks[task].resumptions
    }

    /// Notes that nothing waits for a task any more. An attempt in flight stays open until it has been cancelled.
    pub(super) fn stop_task(&mut self, now: Timestamp, number: usize) -> Result<(), String> {
        let task = &mut self.tasks[number];
        match task.state {
            TaskState::InFlight(_) if task.stop.is_none() => {
                task.stop = Some(Stop::Wanted);
                self.unblock(number)?;
            }
            TaskState::Backoff { .. } => {
                task.state = TaskState::Closed;
                self.open_tasks.remove(&number);
            }
            TaskState::Suspended => {
                self.note_stopped_while_suspended(number);
                self.close_task(now, number, cancelled(), "");
            }
            TaskState::InFlight(_) | TaskState::Closed => {}
        }
        Ok(())
    }

    pub(super) fn unblock(&mut self, task: usize) -> Result<(), String> {
        self.blocked_tasks.remove(&task);
        self.suspended_children.remove(&task);
        self.open_tasks.insert(task);
        self.set_phase(self.tasks[task].assignment.at, Phase::Working).map(drop)
    }

    /// Whether the run has an attempt to cancel. It needs no permit for that, and does not park before it is done.
    pub fn is_stopping(&self) -> bool {
        self.open_tasks.iter().any(|task| self.tasks[*task].stop == Some(Stop::Wanted))
    }

    /// Whether a task that has closed can be given another attempt. A nested run has only one.
    pub(in crate::run) fn can_repeat(&self, task: usize) -> bool {
        let is_over = self.tasks[task].journal.as_ref().is_some_and(|journal| journal.is_over);
        !is_over && !self.plan.is_nested(self.agent_of(task))
    }

    /// Where this run is within its root run. It is `None` for a nested run that a leader of the first release started,
    /// since that release did not record it.
    pub fn place_in_root(&self) -> Option<Place> {
        match &self.start.parent {
            Some(parent) => parent.place.clone(),
            None => Some(Place::default()),
        }
    }

    /// The place of a task's nested run. `own` is the place of this run.
    pub fn place_of_task(&self, task: usize, own: &Place) -> Place {
        let (step, item) = self.place_of_unit(Some(self.tasks[task].assignment.at), own);
        Place { step: step.unwrap_or_default(), item, deadline: self.deadline_within(own) }
    }

    /// The earliest deadline of this run and of those around it. No deadline applies to an undo.
    pub(super) fn deadline_within(&self, place: &Place) -> Option<Timestamp> {
        place.deadline.into_iter().chain(self.deadline()).min().filter(|_| self.ending.is_none())
    }

    /// The only identity whose result is accepted for a task.
    pub fn result_sender(&self, task: usize) -> &str {
        let agent = self.agent_of(task);
        if self.plan.is_nested(agent) { LEADER } else { agent }
    }

    /// The number of the task that a frame is addressed to, if that attempt is still in flight.
    pub fn in_flight(&self, address: &Address) -> Option<usize> {
        self.task_numbers.get(&address.task).copied().filter(|task| self.is_in_flight(*task, address.attempt))
    }

    pub fn has_task(&self, id: &str) -> bool {
        self.task_numbers.contains_key(id)
    }

    /// The step of a task, if `writer` was given that task and watchers may see its text.
    pub fn step_that_streams(&self, id: &str, writer: &str) -> Option<&str> {
        let task = *self.task_numbers.get(id)?;
        let is_quiet = if writer == LEADER { self.is_quiet() } else { self.keeps_agents_quiet() };
        (self.agent_of(task) == writer && !is_quiet).then(|| self.step_of(task))
    }

    pub fn is_in_flight(&self, task: usize, attempt: u32) -> bool {
        self.tasks.get(task).is_some_and(|task| task.attempt == attempt && task.in_flight().is_some())
    }

    pub fn agent_of(&self, task: usize) -> &str {
        &self.tasks[task].assignment.agent
    }

    pub fn step_of(&self, task: usize) -> &str {
        &self.workflow.steps[self.tasks[task].assignment.at.step].id
    }

    /// The number of the task that started the nested run `child`, if it is still in flight. The two have the same id.
    pub fn task_of_child(&self, child: &str) -> Option<usize> {
        self.task_numbers.get(child).copied().filter(|task| self.tasks[*task].in_flight().is_some())
    }

    /// The task number and the run id of each nested run in flight.
    pub fn nested_runs(&self) -> Vec<(usize, String)> {
        let nested =
            self.open_tasks.union(&self.blocked_tasks).filter(|task| self.plan.is_nested(self.agent_of(**task)));
        nested.map(|&task| (task, self.tasks[task].assignment.task_id.clone())).collect()
    }

    /// Like [`Self::nested_runs`], but at most `limit`, with those that wait for a person first and then those that
    /// wait for anything else. The second value is how many that wait were left out.
    #[cfg(feature = "cli")]
    pub fn nested_runs_likely_to_wait(&self, limit: usize) -> (Vec<(usize, String)>, usize) {
        let mut nested = self.nested_runs();
        nested.sort_by_key(|(task, _)| (!self.blocked_tasks.contains(task), self.suspended_children.contains(task)));
        nested.truncate(limit);
        (nested, self.blocked_tasks.len().saturating_sub(limit))
    }

    /// Whether the task with this id has had its last result so far.
    #[cfg(feature = "cli")]
    pub fn is_task_closed(&self, id: &str) -> bool {
        self.task_numbers.get(id).is_some_and(|task| matches!(self.tasks[*task].state, TaskState::Closed))
    }

    /// If no replica takes one of the run's tasks, the reason.
    pub fn stalled(&self) -> Option<&String> {
        self.open_tasks.iter().find_map(|task| self.tasks[*task].in_flight()?.stalled.as_ref())
    }

    /// Only the tasks of agents have a timeout here.
    pub(in crate::run) fn timeout(&self, task: usize) -> Option<Duration> {
        self.plan.agents.get(self.agent_of(task)).map(|policy| policy.timeout.0)
    }

    /// When the task's backoff ends, or its attempt becomes overdue. A replica enforces the timeout itself, so the
    /// leader waits for `grace` longer before it cancels the attempt.
    pub(in crate::run) fn task_timer(&self, task: usize, grace: Duration) -> Option<Timestamp> {
        match &self.tasks[task].state {
            _ if self.tasks[task].stop.is_some() => None,
            TaskState::Backoff { until } => Some(*until),
            TaskState::InFlight(attempt) if !attempt.overdue => Some(attempt.started_at? + self.timeout(task)? + grace),
            TaskState::InFlight(_) | TaskState::Suspended | TaskState::Closed => None,
        }
    }
}
