//! The prelude of a run that is delayed or has a key. Such a run waits for its time, then for its key, and only then
//! reads its session, so that it sees the turn before. It is `pending` until its first step can begin.

use crate::protocol::{Payload, Timestamp};
use crate::run::Run;
use crate::run::decide::shared_state::{SharedCache, initial_shared};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::run) enum Prelude {
    Waiting,
    ReadingSession,
    Over,
}

impl Run {
    pub fn is_in_prelude(&self) -> bool {
        self.prelude != Prelude::Over
    }

    /// The start time of a delayed run, until the run has acted on it.
    pub(in crate::run) fn start_timer(&self) -> Option<Timestamp> {
        self.start.start_at.filter(|_| self.prelude == Prelude::Waiting && self.keys.requests.is_empty())
    }

    /// For a delayed run that has yet to join the queue of its key: the key's digest, and the sequence of the run's
    /// TASK, which orders the runs that are due at the same time.
    pub fn key_when_due(&self) -> Option<(&str, u64)> {
        let key = self.start.key_when_due.as_deref().filter(|_| self.start_timer().is_some())?;
        Some((key, self.claimed_under.iter().copied().min()?))
    }

    /// When the run starts, or one of its pauses ends.
    pub(in crate::run) fn next_timer(&self) -> Option<Timestamp> {
        self.start_timer().or_else(|| self.pauses.next_timer())
    }

    pub(super) fn apply_ready(&mut self) {
        let reads_session = self.start.parent.is_none() && self.start.session.is_some();
        self.prelude = if reads_session { Prelude::ReadingSession } else { Prelude::Over };
    }

    pub(super) fn apply_session_read(&mut self, shared: &Payload, position: u64) -> Result<(), String> {
        self.start.shared = Some(shared.clone());
        self.start.session_position = Some(position);
        self.shared = initial_shared(&self.start, &self.plan)?;
        self.shared_cache = SharedCache::default();
        self.prelude = Prelude::Over;
        Ok(())
    }
}
