//! The lists of runs and of dead letters.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Client, Found};
use crate::bus::{DeadLetter, IndexRecord};
use crate::error::Result;
use crate::protocol::{Labels, Timestamp};
use crate::run::RunStatus;

#[derive(Serialize, JsonSchema)]
pub(crate) struct RunPage {
    pub runs: Vec<RunView>,
    /// The `before` of the next page, if there is one.
    pub next: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ListedRun")]
pub(crate) struct RunView {
    pub run_id: String,
    pub target: String,
    pub status: RunStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

/// Which root runs to list, or to act on. A run must match every part that is set.
#[derive(Debug, Clone, Default)]
pub(crate) struct RunFilter {
    pub status: Option<RunStatus>,
    pub target: Option<String>,
    pub session: Option<String>,
    pub labels: Labels,
}

impl RunFilter {
    fn matches(&self, run: &IndexRecord) -> bool {
        self.status.is_none_or(|status| run.status == status)
            && self.target.as_ref().is_none_or(|target| run.target == *target)
            && (self.session.is_none() || run.session == self.session)
            && self.labels.iter().all(|(name, value)| run.labels.get(name) == Some(value))
    }
}

impl Client {
    /// One page of root runs, most recently changed first. `limit` must be at least 1.
    pub(crate) async fn runs(&self, filter: &RunFilter, before: Option<u64>, limit: usize) -> Result<RunPage> {
        let keep = |run: &IndexRecord| filter.matches(run);
        let mut found = if self.bus.provisioning().is_done().await? {
            self.bus.index().list(before, limit.saturating_add(1), keep).await?
        } else {
            Vec::new()
        };
        let next = (found.len() > limit).then(|| found[limit - 1].0);
        found.truncate(limit);
        // A run whose request was refused is still pending in the index, and is shown as failed.
        for (_, run) in &mut found {
            if let Some(message) = run.message
                && self.pending_at(message, &run.run_id).await?.is_none()
                && let Ok(Some((_, Found::Refused(_)))) = self.try_find(&run.run_id).await
            {
                run.status = RunStatus::Failed;
            }
        }
        found.retain(|(_, run)| keep(run));
        let view = |(_, IndexRecord { run_id, target, status, created_at, updated_at, .. })| RunView {
            run_id,
            target,
            status,
            created_at,
            updated_at,
        };
        Ok(RunPage { runs: found.into_iter().map(view).collect(), next })
    }

    /// All dead letters, oldest first.
    pub(crate) async fn dead_letters(&self) -> Result<Vec<DeadLetter>> {
        if self.bus.provisioning().is_done().await? { self.bus.dead_letters().list().await } else { Ok(Vec::new()) }
    }
}
