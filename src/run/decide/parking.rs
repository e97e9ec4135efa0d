//! When a run only waits, it parks: it has no owner until a message wakes it. This says when, and what must wake it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Env;
use crate::contract::Lane;
use crate::protocol::{LEADER, Timestamp};
use crate::run::Run;
use crate::run::event::ParkedFor;
use crate::run::state::task::TaskState;

#[derive(Debug, Default)]
pub(crate) struct Parking {
    current: Option<ParkedFor>,
    ever: Vec<ParkedFor>,
    claimed_at: Timestamp,
}

impl Parking {
    pub fn park(&mut self, reason: ParkedFor) {
        self.current = Some(reason);
        if !self.ever.contains(&reason) {
            self.ever.push(reason);
        }
    }

    pub fn claim(&mut self, now: Timestamp) {
        (self.current, self.claimed_at) = (None, now);
    }
}

/// What wakes a parked run, besides a person, a cancel, a nested run and its deadline.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Timers {
    /// The next attempt of one of its tasks.
    pub at: Option<Timestamp>,
    pub untaken: Vec<UnservedTask>,
}

/// The first of a run's tasks in a lane that no replica serves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnservedTask {
    pub agent: String,
    pub lane: Lane,
    pub message: u64,
}

impl Run {
    pub fn parked_for(&self) -> Option<ParkedFor> {
        self.parking.current.filter(|_| self.finished.is_none())
    }

    /// Whether it needs an owner now.
    pub fn is_active(&self) -> bool {
        self.finished.is_none() && self.parking.current.is_none()
    }

    pub fn was_ever_parked(&self) -> bool {
        !self.parking.ever.is_empty()
    }

    pub fn was_ever_parked_for(&self, reason: ParkedFor) -> bool {
        self.parking.ever.contains(&reason)
    }

    /// What the run waits for, if that is all that it does. Parking and waking cost a few writes, so a wait that may
    /// end at any moment must have lasted a while, and a new owner first gives its tasks that long.
    pub(super) fn reason_to_park(&self, env: &Env<'_>) -> Option<ParkedFor> {
        if self.ending.is_some() || self.concluded.is_some() || !self.unannounced.is_empty() {
            return None;
        }
        let long: Duration = env.system.limits.lease.0 * 2;
        let mut reason = ParkedFor::Person;
        for &number in &self.open_tasks {
            let task = &self.tasks[number];
            reason = match &task.state {
                TaskState::Backoff { until } if until.since(env.now) < long => return None,
                TaskState::Backoff { .. } if reason == ParkedFor::Replica => reason,
                TaskState::Backoff { .. } => ParkedFor::Time,
                TaskState::InFlight(flight) => {
                    let for_long = env.now.since(flight.stalled_at.max(self.parking.claimed_at)) >= long;
                    let is_queued = flight.message.is_some() && flight.started_at.is_none();
                    let has_no_taker = || {
                        self.answerer(number) == LEADER
                            || !env.fleet.takes(self.agent_of(number), &task.assignment.lane)
                    };
                    if !(flight.stalled.is_some() && for_long && is_queued && has_no_taker()) {
                        return None;
                    }
                    ParkedFor::Replica
                }
                TaskState::Closed => reason,
            };
        }
        Some(reason)
    }

    pub fn timers(&self) -> Timers {
        let mut timers = Timers::default();
        if !matches!(self.parked_for(), Some(ParkedFor::Replica | ParkedFor::Time)) {
            return timers;
        }
        for &number in &self.open_tasks {
            let (agent, lane) = (self.answerer(number), &self.tasks[number].assignment.lane);
            match &self.tasks[number].state {
                TaskState::Backoff { until } => timers.at = Some(timers.at.map_or(*until, |at| at.min(*until))),
                TaskState::InFlight(flight) if agent != LEADER => {
                    let message = flight.message.unwrap_or_default();
                    match timers.untaken.iter_mut().find(|known| known.agent == agent && known.lane == *lane) {
                        Some(known) => known.message = known.message.min(message),
                        None => {
                            timers.untaken.push(UnservedTask { agent: agent.to_owned(), lane: lane.clone(), message })
                        }
                    }
                }
                TaskState::InFlight(_) | TaskState::Closed => {}
            }
        }
        timers
    }

    /// Why nobody takes one of its tasks.
    pub fn stalled(&self) -> Option<&String> {
        self.open_tasks.iter().find_map(|task| self.tasks[*task].flight()?.stalled.as_ref())
    }

    /// The task that a nested run answers, while it is in flight.
    pub fn task_of_child(&self, child: &str) -> Option<usize> {
        self.task_numbers.get(child).copied().filter(|task| self.tasks[*task].flight().is_some())
    }
}
