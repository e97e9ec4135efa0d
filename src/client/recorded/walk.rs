//! Reading every recorded run that matches a filter, while the system goes on working.

use std::collections::HashMap;

use futures_util::future::{join_all, ready};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::bus::Log;
use crate::client::{Client, ListedRun, RunFilter};
use crate::error::{Error, Result};
use crate::protocol::Timestamp;
use crate::run::Run;

const RUNS_PER_PAGE: usize = 1000;
const MIN_CHANGES_FOLLOWED: u64 = 10_000;

/// The part of the memory budget that allows for reading one more run at the same time.
const BUDGET_PER_READ: u64 = 32 << 20;
const MAX_CONCURRENT_READS: u64 = 16;

/// What [`Client::recorded_runs`] has found under one id.
pub(crate) enum Recorded {
    /// A root run or a nested one. Its payloads are not loaded.
    Run(Box<Run>),
    /// The run's log cannot be replayed. The runs that are nested in it are not read.
    Unreadable { run_id: String, why: String },
}

impl Client {
    /// Every root run that matches and has a log, newest submit first, each followed by the runs that are nested in it.
    ///
    /// The ids are listed at the first poll, and only they are kept. The runs are then read a few at a time, and those
    /// that have expired or been forgotten by then are left out. Nothing is read unless the stream is polled.
    pub(crate) fn recorded_runs(&self, filter: &RunFilter) -> BoxStream<'_, Result<Recorded>> {
        let filter = filter.clone();
        let ids = async move { self.recorded_run_ids(&filter).await };
        stream::once(ids).map_ok(|ids| self.read_recorded(ids)).try_flatten().boxed()
    }

    /// The first half of [`Self::recorded_runs`], for a caller that wants to know how many root runs there are.
    pub(crate) async fn recorded_run_ids(&self, filter: &RunFilter) -> Result<Vec<String>> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(Vec::new());
        }
        let mut next_change = self.bus.index().last_sequence().await? + 1;
        let mut submitted_at = HashMap::new();
        let mut before = None;
        loop {
            let page = self.runs(filter, before, RUNS_PER_PAGE).await?;
            submitted_at.extend(page.runs.into_iter().map(|run| (run.run_id, run.created_at)));
            before = page.next;
            if before.is_none() {
                break;
            }
        }
        // A run that changes moves to the end of the index, where the pages have been already. It cannot escape a
        // search that goes forwards. That search has a limit, since a busy system may write faster than this reads.
        let backlog = (self.bus.index().last_sequence().await? + 1).saturating_sub(next_change);
        let last_change = next_change + backlog * 4 + MIN_CHANGES_FOLLOWED;
        while next_change <= last_change
            && let Some((raw, record)) = self.bus.index().next_from(next_change).await?
        {
            next_change = raw.sequence + 1;
            let Some(mut record) = record.filter(|record| !submitted_at.contains_key(&record.run_id)) else { continue };
            self.bus.index().add_details(&mut record).await?;
            if filter.matches(&record) {
                let run = ListedRun::from(record);
                submitted_at.insert(run.run_id, run.created_at);
            }
        }
        let mut runs: Vec<_> = submitted_at.into_iter().map(|(id, time)| (time, id)).collect();
        runs.sort_unstable();
        Ok(runs.into_iter().rev().map(|(_, id)| id).collect())
    }

    /// The second half of [`Self::recorded_runs`]: these root runs, each followed by its nested runs.
    pub(crate) fn read_recorded(&self, root_ids: Vec<String>) -> BoxStream<'_, Result<Recorded>> {
        self.read_with_nested(None, root_ids)
    }

    /// `root` is `None` if `ids` are those of root runs.
    fn read_with_nested(&self, root: Option<String>, ids: Vec<String>) -> BoxStream<'_, Result<Recorded>> {
        // A whole batch is read before any of it is given out. A read that was left half done might hold memory for
        // which the caller then waits.
        let read_batch = move |ids: Vec<String>| {
            let root = root.clone();
            async move { join_all(ids.iter().map(|id| self.read_one(root.as_deref().unwrap_or(id), id))).await }
        };
        let batch = (self.bus.memory_limits.budget / BUDGET_PER_READ).clamp(1, MAX_CONCURRENT_READS);
        let runs = stream::iter(ids).chunks(batch as usize).then(read_batch).flat_map(stream::iter);
        let with_nested = move |recorded: Recorded| {
            let nested = match &recorded {
                Recorded::Run(run) => self.read_with_nested(Some(run.start.root_id.clone()), run.nested_run_ids()),
                Recorded::Unreadable { .. } => stream::empty().boxed(),
            };
            stream::once(ready(Ok::<_, Error>(recorded))).chain(nested)
        };
        runs.try_filter_map(|found| ready(Ok(found))).map_ok(with_nested).try_flatten().boxed()
    }

    async fn read_one(&self, root: &str, run_id: &str) -> Result<Option<Recorded>> {
        match Log::read(&self.bus, root, run_id).await {
            Ok((_, run)) => Ok(run.map(|run| Recorded::Run(Box::new(run)))),
            Err(error) if error.is_retryable() => Err(error),
            Err(_) if self.is_being_removed(root).await? => Ok(None),
            Err(error) => Ok(Some(Recorded::Unreadable { run_id: run_id.to_owned(), why: error.message().to_owned() })),
        }
    }

    /// Whether a root run has expired or been forgotten. Its payloads go first, so until the rest is gone too, it looks
    /// like a damaged run.
    pub(crate) async fn is_being_removed(&self, root: &str) -> Result<bool> {
        let Some(record) = self.bus.index().get(root, root).await? else { return Ok(true) };
        if record.status.is_finished() && Timestamp::now().since(record.updated_at) >= self.bus.limits.retention.0 {
            return Ok(true);
        }
        match Log::read_indexed(&self.bus, root, Some(record)).await {
            Ok((log, _)) => Ok(log.forgotten_at().is_some()),
            Err(error) if error.is_retryable() => Err(error),
            Err(_) => Ok(false),
        }
    }
}
