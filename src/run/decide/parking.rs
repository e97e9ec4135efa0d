//! When a run parks, and which timers must wake it. A parked run has no owner until a message wakes it.

use serde::{Deserialize, Serialize};

use super::Env;
use crate::contract::Lane;
use crate::protocol::{LEADER, Timestamp};
use crate::run::Run;
use crate::run::event::ParkedFor;
use crate::run::state::prelude::Prelude;
use crate::run::state::task::{InFlight, Stop, TaskState};

/// Whether a run is parked, what it has ever parked for, and when it was last claimed.
#[derive(Debug, Default)]
pub(crate) struct Parking {
    current: Option<ParkedFor>,
    past_reasons: Vec<ParkedFor>,
    claimed_at: Timestamp,
}

impl Parking {
    pub fn park(&mut self, reason: ParkedFor) {
        self.current = Some(reason);
        if !self.past_reasons.contains(&reason) {
            self.past_reasons.push(reason);
        }
    }

    pub fn claim(&mut self, now: Timestamp) {
        self.current = None;
        self.claimed_at = now;
    }
}

/// What wakes a parked run, besides a person, a cancel, a nested run and its deadline.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Timers {
    /// The earliest time at which the run starts, one of its tasks gets its next attempt, or one of its pauses ends.
    pub at: Option<Timestamp>,
    /// The run wakes when a replica appears for one of these tasks, or the task leaves its inbox.
    pub untaken: Vec<UnservedTask>,
}

/// The oldest of a run's tasks in a lane that no replica serves. It is a stored format, as a part of an alarm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct UnservedTask {
    pub agent: String,
    pub lane: Lane,
    pub message: u64,
}

impl Run {
    pub fn parked_for(&self) -> Option<ParkedFor> {
        if self.finished.is_some() { None } else { self.parking.current }
    }

    /// Whether the run needs an owner now, because it is neither finished nor parked.
    pub fn is_active(&self) -> bool {
        self.finished.is_none() && self.parking.current.is_none()
    }

    pub fn was_ever_parked(&self) -> bool {
        !self.parking.past_reasons.is_empty()
    }

    pub fn was_ever_parked_for(&self, reason: ParkedFor) -> bool {
        self.parking.past_reasons.contains(&reason)
    }

    /// What the run waits for, if it does nothing but wait.
    ///
    /// Parking and waking cost a few writes, so a run does not park for a wait that may be short. A backoff must have
    /// two leases left. A stall must have lasted for two leases, counted from the last claim at the earliest. A
    /// sleep must have two heartbeats left, because leaders look for new alarms once in each heartbeat.
    pub(super) fn reason_to_park(&self, env: &Env<'_>) -> Option<ParkedFor> {
        let has_messages_to_send = !self.unnotified_waits.is_empty() || !self.signals.outbox.is_empty();
        let has_store_work = self.prelude == Prelude::ReadingSession || self.keys.effects().next().is_some();
        if self.has_stopped() || self.concluded.is_some() || has_messages_to_send || has_store_work {
            return None;
        }
        let long_wait = env.system.limits.lease.0 * 2;
        let needs_person =
            !self.open_wait_numbers.is_empty() || self.blocked_tasks.len() > self.suspended_children.len();
        let mut reason = if needs_person { ParkedFor::Person } else { ParkedFor::Suspension };
        let is_soon = |time: Timestamp| time.since(env.now) < env.system.limits.heartbeat.0 * 2;
        // Its alarm gives a delayed run its place in the queue of its key, so such a run parks however soon it is due.
        if !needs_person && self.key_when_due().is_none() && self.next_timer().is_some_and(is_soon) {
            return None;
        }
        for &task in &self.open_tasks {
            match &self.tasks[task].state {
                _ if self.tasks[task].stop == Some(Stop::Wanted) => return None,
                TaskState::Backoff { until } => {
                    if until.since(env.now) < long_wait {
                        return None;
                    }
                    if reason != ParkedFor::Replica {
                        reason = ParkedFor::Time;
                    }
                }
                TaskState::InFlight(attempt) => {
                    let stalled_for = env.now.since(attempt.stalled_at.max(self.parking.claimed_at));
                    if stalled_for < long_wait || !self.waits_for_replica(task, attempt, env) {
                        return None;
                    }
                    reason = ParkedFor::Replica;
                }
                TaskState::Suspended | TaskState::Closed => {}
            }
        }
        Some(reason)
    }

    /// Whether the attempt is stalled in a lane that no replica serves, or is a nested run that is stalled itself.
    fn waits_for_replica(&self, task: usize, attempt: &InFlight, env: &Env<'_>) -> bool {
        let is_queued = attempt.message.is_some() && attempt.started_at.is_none();
        let lane = &self.tasks[task].assignment.lane;
        attempt.stalled.is_some()
            && is_queued
            && (self.result_sender(task) == LEADER || !env.fleet.takes(self.agent_of(task), lane))
    }

    pub fn timers(&self) -> Timers {
        let mut timers = Timers::default();
        if matches!(self.parked_for(), None | Some(ParkedFor::Room)) {
            return timers;
        }
        timers.at = self.next_timer();
        for &number in &self.open_tasks {
            let agent = self.result_sender(number);
            let lane = &self.tasks[number].assignment.lane;
            match &self.tasks[number].state {
                TaskState::Backoff { until } => timers.at = Some(timers.at.map_or(*until, |at| at.min(*until))),
                TaskState::InFlight(attempt) if agent != LEADER => {
                    let message = attempt.message.unwrap_or_default();
                    match timers.untaken.iter_mut().find(|known| known.agent == agent && known.lane == *lane) {
                        Some(known) => known.message = known.message.min(message),
                        None => {
                            timers.untaken.push(UnservedTask { agent: agent.to_owned(), lane: lane.clone(), message })
                        }
                    }
                }
                TaskState::InFlight(_) | TaskState::Suspended | TaskState::Closed => {}
            }
        }
        timers
    }
}
