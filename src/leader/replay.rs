//! Rebuilding a run's state from its log.

use super::Leader;
use crate::bus::{Log, WorkingSet, retry_forever};
use crate::error::Result;
use crate::run::Run;

/// The id of a run's root run, and the run's own id.
pub(super) type RunKey = (String, String);

/// A run's state as of a position in its log.
pub(super) struct Replayed {
    pub log: Log,
    pub run: Box<Run>,
    pub payloads: WorkingSet,
}

/// What a replay has found in a log.
#[expect(clippy::large_enum_variant, reason = "it is taken apart as soon as it is returned")]
pub(super) enum LogContents {
    Empty(Log),
    Run(Replayed),
}

impl Leader {
    /// Replays a run's log from its first entry.
    pub(super) async fn replay(&self, (root, run_id): &RunKey) -> Result<LogContents> {
        Ok(match retry_forever("read a run's log", || Log::read(&self.bus, root, run_id)).await? {
            (log, Some(run)) => LogContents::Run(Replayed { log, run: Box::new(run), payloads: WorkingSet::new(root) }),
            (log, None) => LogContents::Empty(log),
        })
    }

    /// Takes the run's state out of the cache and replays only the new entries. Falls back to a full replay if there
    /// is no cached state, or if the log no longer begins with the entries that the state came from.
    pub(super) async fn replay_from_cache(&self, key: &RunKey) -> Result<LogContents> {
        if let Some(Replayed { mut log, run, payloads }) = self.registry.take_cached(key) {
            let mut run = Some(*run);
            if let Ok(started_over) = log.catch_up(&mut run).await
                && !started_over
                && let Some(run) = run
            {
                return Ok(LogContents::Run(Replayed { log, run: Box::new(run), payloads }));
            }
        }
        self.replay(key).await
    }
}
