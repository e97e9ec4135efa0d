//! The effect that adds a run's changes to its session.

use std::sync::Arc;

use tokio::time::sleep;

use super::Reporter;
use crate::bus::retry_forever;
use crate::leader::Leader;
use crate::protocol::Payload;
use crate::run::{Input, Run};

pub(super) struct SessionUpdate {
    session: String,
    /// The run's seed, by which the session recognises an update that it has already.
    seed: String,
    changes: Payload,
    /// How far the session had been read when the run started.
    position: u64,
}

impl SessionUpdate {
    pub fn of(run: &Run) -> Self {
        Self {
            session: run.start.session.clone().unwrap_or_default(),
            seed: run.start.seed.clone(),
            changes: run.session_changes().cloned().unwrap_or_default(),
            position: run.start.session_position.unwrap_or(0),
        }
    }

    /// Keeps trying even after an error that is not retryable, because the run cannot finish without the update.
    pub async fn save_and_report(self, leader: Arc<Leader>, reporter: Reporter) {
        let append = || leader.bus.sessions().append(&self.session, &self.seed, &self.changes, self.position);
        while let Err(error) = retry_forever("add to a session", append).await {
            tracing::error!("{error}");
            sleep(leader.bus.limits.lease.0).await;
        }
        reporter.report(Input::SessionSaved);
    }
}
