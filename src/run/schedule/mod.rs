//! Which times of a schedule start a run, and which are skipped.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::protocol::Timestamp;
use crate::spec::{Overlap, Schedule, Times};

/// How many times wait their turn under `overlap = "queue"`. Later ones wait for room until `catch_up` has passed.
const MAX_QUEUED: usize = 100;
/// How many series of skipped times are remembered.
const MAX_SKIPS: usize = 20;
/// A leader is never exactly on time, so a shorter `catch_up` counts as this.
const MIN_CATCH_UP: Duration = Duration::from_secs(1);

/// How far a schedule has come. All leaders share one, which they replace by compare-and-set.
///
/// Each time passes through it once, and in order. It is `next` until it is due. [`advance`](Self::advance) then moves
/// it to `skipped` or to `queued`, and from there to `starting`. Only once that is stored does a leader submit the
/// run, and then call [`confirm_start`](Self::confirm_start). Any leader that finds a time in `starting` submits it, so
/// a crash loses none. No decision asks whether an old run still exists, so retention brings none back.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScheduleState {
    /// The digest of the definition that is in force.
    pub definition: String,
    /// The text of that definition's timing.
    timing: String,
    /// The replica whose manifest the definition came from.
    pub defined_by: String,
    /// When that replica started.
    pub defined_at: Timestamp,
    /// The first time that has not been decided.
    pub next: Option<Timestamp>,
    /// The times that will run, and wait for their turn.
    pub queued: VecDeque<Timestamp>,
    pub starting: Option<Starting>,
    /// The latest time whose run has been submitted.
    pub last: Option<Timestamp>,
    /// The oldest comes first.
    pub skipped: VecDeque<Skip>,
    /// What the operator's record last said, for the case that junk replaces that record.
    pub is_paused: bool,
}

/// A time whose run may or may not have been submitted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Starting {
    pub time: Timestamp,
    /// Every leader sends the TASK under this id, so that the broker stores only one.
    pub dedup_id: String,
    /// Why the last try to submit it failed.
    pub problem: Option<String>,
}

/// Consecutive times that were skipped for one reason.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Skip {
    pub first: Timestamp,
    pub last: Timestamp,
    pub count: Option<u64>,
    pub reason: SkipReason,
    pub detail: Option<String>,
}

/// Why a time of a schedule started no run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// It would have overlapped with another run of the schedule.
    Overlap,
    /// It could not be started within `catch_up`.
    Late,
    /// The schedule was paused.
    Paused,
    /// Its input could not be built, or its target does not accept it.
    BadInput,
}

/// The operator's latest word on a schedule.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Pause {
    Paused,
    /// It was resumed at this time.
    Resumed(Timestamp),
}

/// What a leader has found outside the state.
pub(crate) struct Circumstances {
    pub now: Timestamp,
    pub pause: Option<Pause>,
    /// Whether the run of [`ScheduleState::last`] is unfinished.
    pub is_running: bool,
    /// A new id, for the case that a time starts.
    pub dedup_id: String,
}

/// The id of the run of one time, such as `schedule.nightly.20270102T010000Z`.
pub(crate) fn scheduled_run_id(name: &str, time: Timestamp) -> String {
    let utc = humantime::format_rfc3339_seconds(time.into()).to_string();
    format!("schedule.{name}.{}", utc.replace(['-', ':'], ""))
}

impl ScheduleState {
    /// Puts a definition in force. New times count from now, so that an edit starts nothing for the past. The exception
    /// is a time that was due already: it may be one of the new times too, so they then count from there.
    pub fn define(&mut self, schedule: &Schedule, now: Timestamp) {
        self.definition = schedule.digest();
        let timing = schedule.timing.to_string();
        if self.timing != timing {
            let from = self.next.map_or(now, |next| just_before(next).min(now));
            // Another leader's clock may be ahead of this one's.
            let from = self.accepted().fold(from, Timestamp::max);
            self.next = schedule.timing.after(from);
            self.timing = timing;
        }
    }

    /// Whether a time is due, or on its way to a run.
    pub fn has_work(&self, now: Timestamp) -> bool {
        self.due(now).is_some() || self.waiting().next().is_some()
    }

    /// The times that will run, and are not known to have been submitted.
    pub fn waiting(&self) -> impl Iterator<Item = Timestamp> {
        self.starting.iter().map(|starting| starting.time).chain(self.queued.iter().copied())
    }

    /// Decides on the times that are due, and moves the first that may run to `starting`.
    pub fn advance(&mut self, schedule: &Schedule, found: Circumstances) {
        let Circumstances { now, pause, is_running, dedup_id } = found;
        if let Some(pause) = pause {
            self.is_paused = pause == Pause::Paused;
        }
        match pause {
            Some(Pause::Resumed(time)) => self.skip_paused(schedule, time.min(now)),
            _ if self.is_paused => return self.skip_paused(schedule, now),
            _ => {}
        }
        let too_late = earlier(now, schedule.catch_up.max(MIN_CATCH_UP));
        self.skip_up_to(schedule, just_before(too_late), SkipReason::Late);

        let is_waiting = self.waiting().next().is_some();
        match schedule.overlap {
            Overlap::Skip if is_waiting || is_running => self.skip_up_to(schedule, now, SkipReason::Overlap),
            // Times that were missed would overlap with each other, so only the latest runs.
            Overlap::Skip => {
                if let Some(first) = self.due(now) {
                    let latest = schedule.timing.between(first, now).last;
                    self.skip_up_to(schedule, just_before(latest), SkipReason::Overlap);
                    self.queue_due(schedule, now, 1);
                }
            }
            Overlap::Allow if is_waiting => {}
            Overlap::Allow => self.queue_due(schedule, now, 1),
            Overlap::Queue => self.queue_due(schedule, now, MAX_QUEUED),
        }
        if self.starting.is_none() && (schedule.overlap == Overlap::Allow || !is_running) {
            self.starting = self.queued.pop_front().map(|time| Starting { time, dedup_id, problem: None });
        }
    }

    /// Records that the run of the time in `starting` has been submitted.
    pub fn confirm_start(&mut self) {
        if let Some(starting) = self.starting.take() {
            self.last = Some(starting.time);
        }
    }

    /// Records that the time in `starting` has no input with which it could run.
    pub fn refuse_start(&mut self, why: String) {
        if let Some(starting) = self.starting.take() {
            self.record_skip(Times::only(starting.time), SkipReason::BadInput, Some(why));
        }
    }

    fn due(&self, now: Timestamp) -> Option<Timestamp> {
        self.next.filter(|next| *next <= now)
    }

    /// The latest time that has run, and those that will.
    fn accepted(&self) -> impl Iterator<Item = Timestamp> {
        self.last.into_iter().chain(self.waiting())
    }

    fn queue_due(&mut self, schedule: &Schedule, now: Timestamp, capacity: usize) {
        while self.queued.len() < capacity
            && let Some(time) = self.due(now)
        {
            self.queued.push_back(time);
            self.next = schedule.timing.after(time);
        }
    }

    fn skip_paused(&mut self, schedule: &Schedule, end: Timestamp) {
        while let Some(time) = self.queued.front().copied().filter(|time| *time <= end) {
            self.queued.pop_front();
            self.record_skip(Times::only(time), SkipReason::Paused, None);
        }
        self.skip_up_to(schedule, end, SkipReason::Paused);
    }

    /// Skips the undecided times up to and including `end`.
    fn skip_up_to(&mut self, schedule: &Schedule, end: Timestamp, reason: SkipReason) {
        if let Some(first) = self.due(end) {
            self.record_skip(schedule.timing.between(first, end), reason, None);
            self.next = schedule.timing.after(end);
        }
    }

    /// Extends the latest series if these times follow it, so that a long pause takes one entry.
    fn record_skip(&mut self, times: Times, reason: SkipReason, detail: Option<String>) {
        let Times { first, last, count } = times;
        let follows_latest = self.skipped.back().is_some_and(|latest| {
            let is_between = |time: Timestamp| latest.last < time && time < first;
            // A queued time can be skipped after later ones, so another series may lie between.
            let mut others = self.accepted().chain(self.skipped.iter().map(|skip| skip.last));
            latest.reason == reason && latest.last < first && !others.any(is_between)
        });
        match self.skipped.back_mut() {
            Some(latest) if follows_latest => {
                let count = latest.count.zip(count).map(|(earlier, later)| earlier + later);
                *latest = Skip { first: latest.first, last, count, reason, detail };
            }
            _ => self.skipped.push_back(Skip { first, last, count, reason, detail }),
        }
        if self.skipped.len() > MAX_SKIPS {
            self.skipped.pop_front();
        }
    }
}

fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    Timestamp::default() + time.since(Timestamp::default()).saturating_sub(by)
}

fn just_before(time: Timestamp) -> Timestamp {
    earlier(time, Duration::from_micros(1))
}
