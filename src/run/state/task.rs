//! The state of a run's tasks and of their attempts.

use std::time::Duration;

use crate::protocol::{Ack, Address, LEADER, Outcome, Place, Timestamp, digest};
use crate::run::Run;
use crate::run::event::{Assignment, UnitId};

/// One piece of work for an agent, a nested run or a team's model.
///
/// The event `Assigned` creates a task with its first attempt in flight, and `Returned` closes it. If the result calls
/// for another attempt, `Postponed` puts the task into backoff, and `Attempted` puts it in flight again.
#[derive(Debug)]
pub(crate) struct Task {
    pub assignment: Assignment,
    /// The number of the latest attempt, from 1.
    pub attempt: u32,
    /// How many attempts do not count against `max_attempts`, because they went to a replica that was too old.
    pub uncounted_attempts: u32,
    pub state: TaskState,
}

#[derive(Debug)]
pub(crate) enum TaskState {
    InFlight(InFlight),
    Backoff { until: Timestamp },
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

/// An attempt that has its result.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub(in crate::run) at: UnitId,
    pub step: String,
    pub agent: String,
    pub task_id: String,
    /// Counted from 1. A result that was reused from an earlier run has the number 0.
    pub number: u32,
    pub sent_at: Timestamp,
    pub queued_at: Option<Timestamp>,
    pub starts: Vec<(String, Timestamp)>,
    pub ended_at: Timestamp,
    pub message_id: String,
    pub outcome: Outcome,
}

impl Task {
    pub fn start(assignment: Assignment, now: Timestamp) -> Self {
        let mut task = Self { assignment, attempt: 0, uncounted_attempts: 0, state: TaskState::Closed };
        task.start_attempt(now);
        task
    }

    pub fn start_attempt(&mut self, now: Timestamp) {
        self.attempt += 1;
        self.state = TaskState::InFlight(InFlight { sent_at: now, ..InFlight::default() });
    }

    pub fn in_flight(&self) -> Option<&InFlight> {
        match &self.state {
            TaskState::InFlight(attempt) => Some(attempt),
            TaskState::Backoff { .. } | TaskState::Closed => None,
        }
    }

    /// How many attempts count against `max_attempts`.
    pub fn counted_attempts(&self) -> u32 {
        self.attempt - self.uncounted_attempts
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
        let step = self.step_of(task);
        Place {
            step: if own.step.is_empty() { step.to_owned() } else { format!("{}/{step}", own.step) },
            item: own.item.or(self.tasks[task].assignment.at.item),
            deadline: own.deadline.into_iter().chain(self.deadline()).min(),
        }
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

    pub(in crate::run) fn is_in_flight(&self, task: usize, attempt: u32) -> bool {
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
            TaskState::Backoff { until } => Some(*until),
            TaskState::InFlight(attempt) if !attempt.overdue => Some(attempt.started_at? + self.timeout(task)? + grace),
            TaskState::InFlight(_) | TaskState::Closed => None,
        }
    }
}
