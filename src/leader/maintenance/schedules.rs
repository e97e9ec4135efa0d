//! The job that starts the runs of schedules. [`ScheduleState`] decides, and this file reads what that needs, stores
//! the result, and submits the runs.
//!
//! During a deploy, leaders may have different definitions of a schedule. That of the one that started last is in
//! force for as long as that leader lives, and leaders with another definition leave the schedule alone.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::bus::{IndexRecord, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::leader::Leader;
use crate::leader::forget::was_refused;
use crate::manifest::env;
use crate::protocol::{Address, Body, EDITION_OF_SCHEDULING, LEADER, OPERATOR, TaskBody, Timestamp, new_id};
use crate::run::Fleet;
use crate::run::schedule::{Circumstances, Pause, ScheduleState, SkipReason, Starting, scheduled_run_id};
use crate::spec::{Overlap, SCHEDULE_LABEL, Schedule};
use crate::text::{clip, printable};

const MIN_PAUSE: Duration = Duration::from_millis(20);

/// Whether this process starts the runs of schedules, as `MUSTER_SCHEDULES` says.
pub(in crate::leader) fn are_enabled() -> Result<bool> {
    match env::var("MUSTER_SCHEDULES").as_deref() {
        None | Some("on") => Ok(true),
        Some("off") => Ok(false),
        Some(other) => Err(Error::usage(format!("MUSTER_SCHEDULES is `{other}`")).help("set it to `on` or `off`")),
    }
}

pub(super) async fn run(leader: &Leader) {
    if matches!(are_enabled(), Ok(true)) {
        let schedules = leader.project.system.schedules.iter();
        let served = schedules.map(|(name, schedule)| Scheduler { leader, name, schedule }.serve());
        tokio::join!(join_all(served), remove_abandoned_states(leader));
    }
}

/// One leader's work on one schedule.
struct Scheduler<'a> {
    leader: &'a Leader,
    name: &'a str,
    schedule: &'a Schedule,
}

impl Scheduler<'_> {
    async fn serve(self) {
        let mut last_error = String::new();
        loop {
            let pause = match self.run_round().await {
                Ok(pause) => {
                    last_error.clear();
                    pause
                }
                Err(error) => {
                    if last_error != error.message() {
                        tracing::warn!("cannot serve schedule `{}` now: {}", self.name, error.message());
                        error.message().clone_into(&mut last_error);
                    }
                    self.leader.bus.limits.heartbeat.0
                }
            };
            sleep(pause).await;
        }
    }

    /// Changes the state step by step, until nothing is left to do. Returns how long to wait for the next round.
    async fn run_round(&self) -> Result<Duration> {
        let bus = &self.leader.bus;
        // Two leaders that take each other for dead must not take the schedule from each other without end.
        let mut may_take_over = true;
        loop {
            let stored = bus.schedules().get(self.name).await?;
            let mut state = stored.state.clone().unwrap_or_default();
            let is_in_force = state.definition == self.schedule.digest();
            let is_newer = !is_in_force && self.leader.started_at > state.defined_at;
            if std::mem::take(&mut may_take_over) && (is_newer || !is_alive(self.leader, &state.defined_by)) {
                state.define(self.schedule, Timestamp::now());
                state.defined_by.clone_from(&self.leader.replica.id);
                state.defined_at = self.leader.started_at;
            } else if !is_in_force || self.leader.has_leader_before(EDITION_OF_SCHEDULING) {
                // A leader of an earlier release might take the TASK, and would drop its label.
                return Ok(bus.limits.heartbeat.0);
            } else if state.has_work(Timestamp::now()) {
                self.take_step(&mut state).await?;
            }
            if stored.state.as_ref() == Some(&state) {
                return Ok(self.pause_after(&state, stored.written_at));
            }
            if bus.schedules().replace(self.name, stored.sequence, &state).await? {
                match &stored.state {
                    Some(before) => self.log_skip(before, &state),
                    None if stored.sequence > 0 => {
                        tracing::warn!("the state of schedule `{}` was unreadable, so it starts anew", self.name);
                    }
                    None => {}
                }
            }
        }
    }

    /// Submits the time that the stored state has in `starting`, or else decides on the times that are due.
    async fn take_step(&self, state: &mut ScheduleState) -> Result<()> {
        let pause = self.leader.bus.schedules().pause(self.name).await?;
        let is_paused = pause.map_or(state.is_paused, |pause| pause == Pause::Paused);
        if let Some(starting) = &mut state.starting {
            match self.submit(starting, is_paused).await {
                Ok(true) => state.confirm_start(),
                Ok(false) => {}
                Err(error) if error.kind() == ErrorKind::Usage => state.refuse_start(clip(error.message(), 500)),
                Err(error) if error.kind() == ErrorKind::InboxFull => {
                    starting.problem = Some(error.message().to_owned());
                }
                Err(error) => return Err(error),
            }
        }
        let is_running = match state.last {
            Some(last) if self.schedule.overlap != Overlap::Allow => self.is_unfinished(last).await?,
            _ => false,
        };
        state.advance(self.schedule, Circumstances { now: Timestamp::now(), pause, is_running, dedup_id: new_id() });
        Ok(())
    }

    /// Makes sure that the run of a time has been submitted, and returns true. If it has not been, and the schedule is
    /// paused, this returns false instead.
    async fn submit(&self, starting: &Starting, is_paused: bool) -> Result<bool> {
        let bus = &self.leader.bus;
        let run_id = scheduled_run_id(self.name, starting.time);
        if bus.index().get(&run_id, &run_id).await?.is_some() {
            return Ok(true);
        }
        if is_paused {
            return Ok(false);
        }
        let (input, contract) = self.leader.project.scheduled_input(self.name, starting.time)?;
        let task = TaskBody {
            input,
            contract,
            target: Some(self.schedule.target.clone()),
            producer: Some(OPERATOR.to_owned()),
            labels: [(SCHEDULE_LABEL.to_owned(), self.name.to_owned())].into(),
            ..TaskBody::default()
        };
        let address = Address::of_run(&run_id, &run_id);
        let record = IndexRecord::pending(&address, &task, Timestamp::now(), 0);
        let body = Body::Task(Box::new(task));
        let message =
            bus.inboxes().send(LEADER, &Lane::runs(0), &address, body, None, Some(&starting.dedup_id)).await?;
        // The next time looks for this record to see whether the run is unfinished.
        bus.index().put(&IndexRecord { message: Some(message), ..record }).await?;
        Ok(true)
    }

    /// A run with no record in the index has expired, or has been erased.
    async fn is_unfinished(&self, time: Timestamp) -> Result<bool> {
        let bus = &self.leader.bus;
        let run_id = scheduled_run_id(self.name, time);
        Ok(match bus.index().get(&run_id, &run_id).await? {
            Some(record) => !record.status.is_finished() && !was_refused(bus, &record).await?,
            None => false,
        })
    }

    /// An idle schedule is looked at once in each lease, in case the leader that defined it has gone. One that waits
    /// is looked at often at first, so that a queue of quick runs empties quickly.
    fn pause_after(&self, state: &ScheduleState, written_at: Timestamp) -> Duration {
        let limits = &self.leader.bus.limits;
        let now = Timestamp::now();
        if state.waiting().next().is_some() {
            return (now.since(written_at) / 2).min(limits.heartbeat.0).max(MIN_PAUSE);
        }
        state.next.map_or(Duration::MAX, |next| next.since(now)).min(limits.lease.0)
    }

    fn log_skip(&self, before: &ScheduleState, after: &ScheduleState) {
        if let Some(skip) = after.skipped.back()
            && before.skipped.back() != Some(skip)
        {
            let name = self.name;
            let time = self.schedule.timing.format(skip.last);
            match skip.reason {
                SkipReason::Paused => {}
                SkipReason::Overlap => tracing::info!("schedule `{name}` skips {time}, since its runs would overlap"),
                SkipReason::Late => tracing::warn!("schedule `{name}` skips up to {time}, which is past `catch_up`"),
                SkipReason::BadInput => {
                    let why = printable(skip.detail.as_deref().unwrap_or_default());
                    tracing::warn!("schedule `{name}` skips {time}: {why}");
                }
            }
        }
    }
}

fn is_alive(leader: &Leader, replica: &str) -> bool {
    replica == leader.replica.id || leader.fleet.any(LEADER, |heartbeat| heartbeat.replica == replica)
}

/// Removes the states of schedules that the manifest no longer has, once no leader serves them. A schedule that comes
/// back then starts from that moment, and does not count the times of its absence as missed.
async fn remove_abandoned_states(leader: &Leader) {
    let store = leader.bus.schedules();
    let mut names = retry_forever("list the schedules", || store.names()).await.unwrap_or_default();
    names.retain(|name| !leader.project.system.schedules.contains_key(name));
    // For each name, the sequence at which its state was last seen with no leader.
    let mut abandoned_at: HashMap<String, Option<u64>> = names.into_iter().map(|name| (name, None)).collect();
    while !abandoned_at.is_empty() {
        for (name, seen) in std::mem::take(&mut abandoned_at) {
            let Ok(stored) = store.get(&name).await else {
                abandoned_at.insert(name, None);
                continue;
            };
            let is_served = stored.state.as_ref().is_some_and(|state| is_alive(leader, &state.defined_by));
            let is_gone =
                stored.sequence == 0 || (seen == Some(stored.sequence) && store.remove(&stored).await.is_ok());
            if !is_gone {
                abandoned_at.insert(name, (!is_served).then_some(stored.sequence));
            }
        }
        // Another leader that has the schedule takes it over within one lease.
        sleep(leader.bus.limits.lease.0 * 2).await;
    }
}
