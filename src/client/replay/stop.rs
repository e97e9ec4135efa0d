//! Finds the runs that unfinished replays have left going.

use std::collections::BTreeSet;

use super::report::StoredReplay;
use crate::client::{Client, Found, RunFilter};
use crate::error::Result;
use crate::protocol::Timestamp;

impl Client {
    /// Those of all the unfinished replays of an agent.
    pub(crate) async fn open_runs_of_replays(&self, agent: &str) -> Result<Vec<String>> {
        let mut replays = self.stored_replays().await?;
        replays.retain(|stored| stored.report.agent == agent);
        self.open_runs_of(&replays).await
    }

    pub(super) async fn open_runs_of(&self, replays: &[StoredReplay]) -> Result<Vec<String>> {
        let unfinished = replays.iter().filter(|stored| !stored.report.finished);
        let ids: BTreeSet<&str> = unfinished.clone().map(|stored| stored.report.replay_id.as_str()).collect();
        let Some(began_at) = unfinished.map(|stored| stored.until).min() else { return Ok(Vec::new()) };
        // The broker's clock dates the runs, and may be behind that of the client which began the replay.
        let since = Timestamp::default() + began_at.since(Timestamp::default() + self.bus.limits.clock_skew.0);
        let runs = self.all_runs(&RunFilter { since: Some(since), includes_replays: true, ..RunFilter::new() }).await?;
        let mut open = Vec::new();
        for run in runs.into_iter().filter(|run| run.is_replay && !run.status.is_finished()) {
            let id = match self.find(&run.run_id).await?.1 {
                Found::Started(run) => run.start.replay.map(|replay| replay.id),
                Found::Pending(pending) => pending.replay_id,
                Found::Refused(_) => None,
            };
            if id.is_some_and(|id| ids.contains(id.as_str())) {
                open.push(run.run_id);
            }
        }
        Ok(open)
    }
}
