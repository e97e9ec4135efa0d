//! Pauses: the time during which a unit sleeps, waits for a signal, or waits for the answer to a question.
//!
//! A step of a workflow and an operation of a handler pause in the same way.

use std::collections::{BTreeMap, BTreeSet};

use super::attempt::Attempt;
use super::operations::cancelled;
use super::step::Phase;
use crate::protocol::{Outcome, Timestamp};
use crate::run::Run;
use crate::run::event::{Pause, PauseKind, UnitId};

#[derive(Debug, Default)]
pub(in crate::run) struct Pauses {
    /// How many pauses the run has had, which is also the number of the next.
    count: usize,
    pub open: BTreeMap<usize, OpenPause>,
    /// The time at which each pause ends by itself, with its number.
    timers: BTreeSet<(Timestamp, usize)>,
}

#[derive(Debug)]
pub(in crate::run) struct OpenPause {
    pub pause: Pause,
    pub since: Timestamp,
}

impl Pauses {
    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn next_due(&self, now: Timestamp) -> Option<usize> {
        self.timers.first().filter(|(time, _)| *time <= now).map(|(_, number)| *number)
    }

    pub fn stop_timer(&mut self, number: usize) {
        if let Some(until) = self.open.get(&number).and_then(|open| open.pause.until) {
            self.timers.remove(&(until, number));
        }
    }
}

impl Run {
    /// The numbers of the pauses that are sleeps.
    pub fn sleeps(&self) -> Vec<usize> {
        let sleeps = self.pauses.open.iter().filter(|(_, open)| open.pause.kind == PauseKind::Sleep);
        sleeps.map(|(number, _)| *number).collect()
    }

    pub fn is_paused(&self, number: usize) -> bool {
        self.pauses.open.contains_key(&number)
    }

    pub(super) fn apply_paused(&mut self, now: Timestamp, pause: &Pause) -> Result<(), String> {
        let number = self.pauses.count;
        let unit = self.set_phase(pause.at, Phase::Paused)?;
        unit.pause = Some(number);
        unit.schema.clone_from(&pause.schema);
        self.pauses.count += 1;
        self.pauses.timers.extend(pause.until.map(|until| (until, number)));
        self.pauses.open.insert(number, OpenPause { pause: pause.clone(), since: now });
        if let PauseKind::Signal(name) = &pause.kind {
            self.want_signal(number, name);
        }
        Ok(())
    }

    pub(super) fn apply_unpaused(
        &mut self,
        now: Timestamp,
        number: usize,
        outcome: &Outcome,
        timed_out: bool,
    ) -> Result<(), String> {
        let at = self.close_pause(now, number, outcome, timed_out).ok_or("no such pause")?;
        if let Some(wait) = self.unit(at).wait.filter(|wait| self.is_open(*wait)) {
            self.waits[wait].timed_out = timed_out;
        }
        self.close_wait_of(at);
        self.set_phase(at, Phase::Returned(Box::new(outcome.clone())))?.timed_out = timed_out;
        Ok(())
    }

    /// Ends the pause and the wait of a unit that is cancelled, if it has them.
    pub(super) fn stop_waiting(&mut self, now: Timestamp, at: UnitId) {
        if let Some(number) = self.unit(at).pause {
            self.close_pause(now, number, &cancelled(), true);
        }
        self.close_wait_of(at);
    }

    /// Returns the pause's unit, or `None` if the pause was not open.
    fn close_pause(&mut self, now: Timestamp, number: usize, outcome: &Outcome, is_unmet: bool) -> Option<UnitId> {
        self.pauses.stop_timer(number);
        let OpenPause { pause, since } = self.pauses.open.remove(&number)?;
        if matches!(pause.kind, PauseKind::Signal(_)) {
            self.stop_wanting_signal(number, is_unmet);
        }
        self.record_wait(now, pause.at, since, outcome.clone());
        Some(pause.at)
    }

    /// Adds a unit that has only waited to the run's results, and so to its trace.
    pub(super) fn record_wait(&mut self, now: Timestamp, at: UnitId, since: Timestamp, outcome: Outcome) {
        let span_key = format!("wait {}", self.attempts.len());
        self.attempts.push(Attempt { number: 1, began_at: since, span_key, ..self.new_attempt(now, at, outcome) });
    }
}
