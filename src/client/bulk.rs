//! Cancelling or retrying all the runs that match a filter.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::listing::RunFilter;
use super::{Client, keeps_order};
use crate::bus::IndexRecord;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::digest;
use crate::run::RunStatus;

const CONCURRENT_RUNS: usize = 16;

/// How long one run's turn waits for room in the leader's inbox.
const FULL_INBOX_TIMEOUT: Duration = Duration::from_secs(60);

/// The id of a retry by filter is this prefix, and so many digits of a digest.
const RETRY_PREFIX: &str = "retry-";
const RETRY_DIGITS: usize = 32;

/// The runs that a filter has matched, and what is to be done to them. Nothing changes until [`Self::apply`].
///
/// ```no_run
/// # async fn mend(client: muster::Client) -> Result<(), muster::Error> {
/// let failed = muster::RunFilter::new().label("import", "march").status(muster::RunStatus::Failed);
/// let retries = client.bulk_retry(&failed, None).await?;
/// println!("retrying {} runs", retries.run_ids().count());
/// retries.apply(|done| println!("{} is retried as {:?}", done.run_id, done.retry_id)).await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Bulk {
    client: Client,
    action: Action,
    /// In the order of their submits.
    runs: Vec<IndexRecord>,
    /// The matches that are left out because a retry by filter has made them.
    earlier_retries: Vec<IndexRecord>,
}

enum Action {
    Cancel { reason: String },
    Retry { from: Option<String> },
}

/// What [`Bulk::apply`] has done with one run.
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct BulkResult {
    /// The run that matched.
    pub run_id: String,
    /// For a retry: the id of the new run.
    pub retry_id: Option<String>,
    /// Whether an earlier request had made that retry already.
    pub joined: bool,
    /// Why this run could not be cancelled or retried.
    pub error: Option<String>,
}

impl Client {
    /// Finds the unfinished runs that match a filter, to cancel them. The filter must have at least one part.
    pub async fn bulk_cancel(&self, filter: &RunFilter, reason: &str) -> Result<Bulk> {
        let mut runs = self.runs_to_act_on(filter).await?;
        runs.retain(|run| !run.status.is_finished());
        let action = Action::Cancel { reason: reason.to_owned() };
        Ok(Bulk { client: self.clone(), action, runs, earlier_retries: Vec::new() })
    }

    /// Finds the finished runs that match a filter, to [retry](Self::retry) them. The filter must have at least one
    /// part. Complete runs are left out, unless the filter names that status or `from` is given.
    ///
    /// A run always gets the same retry, and such retries are left out themselves. So repeating this starts nothing
    /// twice.
    pub async fn bulk_retry(&self, filter: &RunFilter, from: Option<&str>) -> Result<Bulk> {
        let mut runs = self.runs_to_act_on(filter).await?;
        let takes_complete = filter.status.is_some() || from.is_some();
        runs.retain(|run| run.status.is_finished() && (takes_complete || run.status != RunStatus::Complete));
        let (earlier_retries, runs) = runs.into_iter().partition(|run| is_retry_id(&run.run_id));
        let action = Action::Retry { from: from.map(str::to_owned) };
        Ok(Bulk { client: self.clone(), action, runs, earlier_retries })
    }

    async fn runs_to_act_on(&self, filter: &RunFilter) -> Result<Vec<IndexRecord>> {
        if *filter == RunFilter::new() {
            return Err(Error::usage("with no filter, every run would match")
                .help("name a status, a target, a session, a label or a time"));
        }
        Box::pin(self.all_runs(filter)).await
    }
}

impl Bulk {
    /// The runs that will be cancelled or retried, oldest first.
    pub fn run_ids(&self) -> impl Iterator<Item = &str> {
        self.runs.iter().map(|run| run.run_id.as_str())
    }

    /// Also retries the matching runs that an earlier retry by filter has made, each in place of the run that it was
    /// made from.
    pub fn again(mut self) -> Self {
        let Action::Retry { from } = &self.action else { return self };
        let retries: BTreeSet<String> = self.earlier_retries.iter().map(|run| run.run_id.clone()).collect();
        self.runs.append(&mut self.earlier_retries);
        self.runs.retain(|run| !retries.contains(&retry_id(run, from.as_deref())));
        self.runs.sort_by_key(|run| run.created_at);
        self
    }

    /// How many matching runs are left out, unless [`Self::again`] is called.
    #[cfg(feature = "cli")]
    pub(crate) fn left_out(&self) -> usize {
        self.earlier_retries.len()
    }

    /// How many of the runs have their retry already.
    #[cfg(feature = "cli")]
    pub(crate) async fn retried_earlier(&self) -> Result<usize> {
        let Action::Retry { from } = &self.action else { return Ok(0) };
        let ids: Vec<String> = self.runs.iter().map(|run| retry_id(run, from.as_deref())).collect();
        let mut records = stream::iter(&ids).map(|id| self.client.bus.index().get(id, id)).buffered(CONCURRENT_RUNS);
        let mut count = 0;
        while let Some(record) = records.next().await.transpose()? {
            count += usize::from(record.is_some());
        }
        Ok(count)
    }

    /// When the last of the runs was submitted.
    #[cfg(feature = "cli")]
    pub(crate) fn last_submit(&self) -> Option<crate::protocol::Timestamp> {
        self.runs.last().map(|run| run.created_at)
    }

    pub(crate) fn targets(&self) -> BTreeSet<&str> {
        self.runs.iter().map(|run| run.target.as_str()).collect()
    }

    /// Stores the cancels or submits the retries, and does not wait for them to take effect. `progress` is called after
    /// each run. A run that cannot be acted on stops no other. An error means that the system cannot take the rest now,
    /// and the call may be repeated.
    pub async fn apply(&self, mut progress: impl FnMut(&BulkResult)) -> Result<Vec<BulkResult>> {
        let system = &self.client.project.system;
        let is_ordered = matches!(self.action, Action::Retry { .. })
            && self.targets().iter().any(|target| keeps_order(system, target));
        let each = stream::iter(0..self.runs.len()).map(|number| Box::pin(self.apply_to(&self.runs[number])));
        let mut each = each.buffered(if is_ordered { 1 } else { CONCURRENT_RUNS });
        let mut results = Vec::new();
        while let Some(result) = each.next().await.transpose()? {
            progress(&result);
            results.push(result);
        }
        Ok(results)
    }

    async fn apply_to(&self, run: &IndexRecord) -> Result<BulkResult> {
        let result = BulkResult { run_id: run.run_id.clone(), ..BulkResult::default() };
        let give_up_at = Instant::now() + FULL_INBOX_TIMEOUT;
        loop {
            let tried = match &self.action {
                Action::Cancel { reason } => self.client.cancel(&run.run_id, reason).await.map(|()| (None, false)),
                Action::Retry { from } => {
                    let id = retry_id(run, from.as_deref());
                    self.client.retry_as(&run.run_id, from.as_deref(), &id).await.map(|joined| (Some(id), joined))
                }
            };
            match tried {
                Ok((retry_id, joined)) => return Ok(BulkResult { retry_id, joined, ..result }),
                Err(error) if error.kind() == ErrorKind::InboxFull && Instant::now() < give_up_at => {
                    sleep(Duration::from_millis(250)).await;
                }
                Err(error) if matches!(error.kind(), ErrorKind::Usage | ErrorKind::Unreadable) => {
                    let remedy = error.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default();
                    return Ok(BulkResult { error: Some(format!("{}{remedy}", error.message())), ..result });
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// The time of the submit is part of the digest, because an id may be used again once its run has expired.
fn retry_id(run: &IndexRecord, from: Option<&str>) -> String {
    let text = format!("{}\n{}\n{}", run.run_id, run.created_at, from.unwrap_or_default());
    format!("{RETRY_PREFIX}{}", &digest(text.as_bytes())[..RETRY_DIGITS])
}

fn is_retry_id(id: &str) -> bool {
    id.strip_prefix(RETRY_PREFIX)
        .is_some_and(|digits| digits.len() == RETRY_DIGITS && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
