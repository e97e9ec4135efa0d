//! The lists of runs and of dead letters.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Client, Found, check_id};
use crate::bus::{IndexRecord, Term};
use crate::error::{Error, Result};
use crate::protocol::{Labels, Timestamp, check_labels};
use crate::run::RunStatus;

/// How many runs are looked up at once.
const CONCURRENT_READS: usize = 16;

/// One page of [`Client::runs`].
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct RunPage {
    /// The runs, newest first.
    pub runs: Vec<ListedRun>,
    /// The `before` of the next page, if there is one.
    pub next: Option<u64>,
}

/// A run in a list. Times are RFC 3339.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ListedRun {
    /// The run's id.
    pub run_id: String,
    /// The agent, workflow or team that it runs.
    pub target: String,
    /// Where it stands.
    pub status: RunStatus,
    /// When it was submitted.
    #[schemars(with = "Timestamp")]
    pub created_at: String,
    /// When it last began, parked, went on or ended.
    #[schemars(with = "Timestamp")]
    pub updated_at: String,
    /// The session that it belongs to.
    pub session_id: Option<String>,
    /// The labels that it was submitted with.
    pub labels: BTreeMap<String, String>,
    /// The milliseconds from its submit to its end, once it has ended.
    pub duration_ms: Option<u64>,
    /// What its calls to models had cost at `updated_at`, if those models have prices.
    pub cost: Option<f64>,
    /// The start of its input on one line, for people. A run of an earlier release has none, and one whose input is
    /// over 16 KiB may have none.
    pub input_preview: Option<String>,
    /// The bytes of its input as JSON, unless the run is of an earlier release.
    pub input_size: Option<u64>,
}

impl From<IndexRecord> for ListedRun {
    fn from(run: IndexRecord) -> Self {
        let duration = run.finished_at.unwrap_or(run.updated_at).since(run.created_at);
        Self {
            run_id: run.run_id,
            target: run.target,
            status: run.status,
            created_at: run.created_at.to_string(),
            updated_at: run.updated_at.to_string(),
            session_id: run.session,
            labels: run.labels,
            duration_ms: run.status.is_finished().then_some(duration.as_millis() as u64),
            cost: run.cost,
            input_preview: run.input_preview,
            input_size: run.input_size,
        }
    }
}

/// Which runs to list, or to act on. A run must match every part that is set. Nested runs never match.
///
/// ```no_run
/// # async fn look(client: muster::Client) -> Result<(), muster::Error> {
/// let filter = muster::RunFilter::new().label("customer", "c-17");
/// for run in client.runs(&filter, None, 20).await?.runs {
///     println!("{}: {}", run.run_id, run.status);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct RunFilter {
    pub(crate) status: Option<RunStatus>,
    pub(crate) target: Option<String>,
    pub(crate) session: Option<String>,
    pub(crate) labels: Labels,
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    /// The runs of a replay have the session and the labels of the recorded run, only so that they are forgotten with
    /// it.
    pub(crate) includes_replays: bool,
}

impl RunFilter {
    /// Matches every run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only runs with this status.
    pub fn status(self, status: RunStatus) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Only runs of this agent, workflow or team.
    pub fn target(self, target: impl Into<String>) -> Self {
        Self { target: Some(target.into()), ..self }
    }

    /// Only runs of this session.
    pub fn session(self, session: impl Into<String>) -> Self {
        Self { session: Some(session.into()), ..self }
    }

    /// Only runs with this label. Call it again for more labels.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// Only runs that were submitted at this time or later.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time.into()), ..self }
    }

    /// Only runs that were submitted before this time.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time.into()), ..self }
    }

    fn check(&self) -> Result<()> {
        if let Some(session) = &self.session {
            check_id("a session", session)?;
        }
        check_labels(&self.labels).map_err(|why| Error::usage(why).help("correct the labels"))
    }

    /// Whether the run matches, as far as the records of every release tell.
    fn matches_basics(&self, run: &IndexRecord) -> bool {
        (self.includes_replays || !run.is_replay)
            && self.status.is_none_or(|status| run.status == status)
            && self.target.as_ref().is_none_or(|target| run.target == *target)
            && self.since.is_none_or(|since| run.created_at >= since)
            && self.until.is_none_or(|until| run.created_at < until)
    }

    pub(super) fn matches(&self, run: &IndexRecord) -> bool {
        self.matches_basics(run)
            && (self.session.is_none() || run.session == self.session)
            && self.labels.iter().all(|(name, value)| run.labels.get(name) == Some(value))
    }

    /// Whether the run matches, or may do so once its details are known.
    fn may_match(&self, run: &IndexRecord) -> bool {
        if run.lacks_details() { self.matches_basics(run) } else { self.matches(run) }
    }
}

/// Where a page ended: a sequence in the index, or in the postings of one of the filter's terms. It is passed around as
/// one number, which JavaScript can hold.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Cursor {
    term: Option<usize>,
    sequence: u64,
}

impl Cursor {
    const SEQUENCE_BITS: u32 = 48;

    fn encode(self) -> u64 {
        self.term.map_or(0, |term| (term as u64 + 1) << Self::SEQUENCE_BITS) | self.sequence
    }

    fn decode(number: u64) -> Self {
        // No page ends at such a number. A caller may use it to mean "from the start".
        if number >= 1 << 53 {
            return Self { term: None, sequence: number };
        }
        let term = ((number >> Self::SEQUENCE_BITS) as usize).checked_sub(1);
        Self { term, sequence: number % (1 << Self::SEQUENCE_BITS) }
    }
}

type Matches = Vec<(Cursor, IndexRecord)>;

impl Client {
    /// Up to `limit` runs that match a filter. With a session or a label they are in the order of their submits, and
    /// otherwise in that of their last change, newest first. For the next page, pass [`RunPage::next`] as `before`.
    pub async fn runs(&self, filter: &RunFilter, before: Option<u64>, limit: usize) -> Result<RunPage> {
        if limit == 0 {
            return Err(Error::usage("a page of runs cannot have a limit of 0").help("ask for 1 or more"));
        }
        let mut found = Box::pin(self.search(filter, before.map(Cursor::decode), limit.saturating_add(1))).await?;
        let next = (found.len() > limit).then(|| found[limit - 1].0.encode());
        found.truncate(limit);
        Ok(RunPage { runs: found.into_iter().map(|(_, run)| run.into()).collect(), next })
    }

    /// All the runs that match a filter, in the order of their submits.
    pub(super) async fn all_runs(&self, filter: &RunFilter) -> Result<Vec<IndexRecord>> {
        filter.check()?;
        if !self.bus.provisioning().is_done().await? {
            return Ok(Vec::new());
        }
        let began_at = self.bus.index().last_written_at().await?;
        let mut found = self.search(filter, None, usize::MAX).await?;
        if !self.can_use_postings(filter).await? {
            // A run that changes during the search moves to the end of the index, where the search has been already.
            found.extend(self.search_index(filter, None, began_at, usize::MAX).await?);
        }
        let by_id: BTreeMap<_, _> = found.into_iter().map(|(_, run)| (run.run_id.clone(), run)).collect();
        let mut runs: Vec<_> = by_id.into_values().collect();
        runs.sort_by_key(|run| run.created_at);
        Ok(runs)
    }

    async fn search(&self, filter: &RunFilter, before: Option<Cursor>, limit: usize) -> Result<Matches> {
        filter.check()?;
        if !self.bus.provisioning().is_done().await? {
            return Ok(Vec::new());
        }
        let uses_postings = match before {
            Some(cursor) => cursor.term.is_some(),
            None => self.can_use_postings(filter).await?,
        };
        if uses_postings {
            return self.search_postings(filter, before, limit).await;
        }
        self.search_index(filter, before.map(|cursor| cursor.sequence), filter.since.unwrap_or_default(), limit).await
    }

    async fn can_use_postings(&self, filter: &RunFilter) -> Result<bool> {
        Ok((filter.session.is_some() || !filter.labels.is_empty()) && self.bus.postings().are_complete().await?)
    }

    async fn search_index(
        &self,
        filter: &RunFilter,
        mut before: Option<u64>,
        changed_since: Timestamp,
        limit: usize,
    ) -> Result<Matches> {
        let mut found = Vec::new();
        loop {
            // Most records of an earlier release may turn out not to match, so more are read than are missing.
            let wanted = if before.is_none() { limit } else { (limit - found.len()).max(64) };
            let candidates = self.bus.index().list(before, changed_since, wanted, |run| filter.may_match(run)).await?;
            let is_last = candidates.len() < wanted;
            before = candidates.last().map(|(sequence, _)| *sequence);
            found.extend(self.keep_matches(filter, None, candidates).await?);
            if is_last || found.len() >= limit {
                return Ok(found);
            }
        }
    }

    /// Reads the postings of the filter's rarest term, or of the term that the earlier pages have used.
    async fn search_postings(&self, filter: &RunFilter, before: Option<Cursor>, limit: usize) -> Result<Matches> {
        let terms = Term::all(filter.session.as_deref(), &filter.labels).into_iter().enumerate();
        let terms = terms.filter(|(number, _)| before.is_none_or(|cursor| cursor.term == Some(*number)));
        let open = |(number, term)| async move {
            let before = before.map(|cursor| cursor.sequence);
            Ok::<_, Error>((number, self.bus.postings().read(term, before, filter.since.unwrap_or_default()).await?))
        };
        let readers = try_join_all(terms.map(open)).await?;
        let Some((term, mut reader)) = readers.into_iter().min_by_key(|(_, reader)| reader.estimated_len()) else {
            return Err(Error::usage("`before` is not from a page of this filter")
                .help("give the filters of the earlier page, or start again without it"));
        };
        let mut found = Vec::new();
        while found.len() < limit
            && let Some(mut candidates) = reader.next(limit).await?
        {
            candidates.retain(|(_, run)| filter.may_match(run));
            for (_, run) in candidates.iter_mut().filter(|(_, run)| run.lacks_details() && term == 0) {
                // If the run's log is gone, as after an interrupted removal, only the posting knows its session.
                run.session.clone_from(&filter.session);
            }
            found.extend(self.keep_matches(filter, Some(term), candidates).await?);
        }
        Ok(found)
    }

    async fn keep_matches(
        &self,
        filter: &RunFilter,
        term: Option<usize>,
        candidates: Vec<(u64, IndexRecord)>,
    ) -> Result<Matches> {
        let complete = |(sequence, mut run): (u64, IndexRecord)| async move {
            self.bus.index().add_details(&mut run).await?;
            // A run whose request was refused is still pending in the index, and is shown as failed.
            if let Some(message) = run.message
                && self.pending_at(message, &run.run_id).await?.is_none()
                && let Ok(Some((_, Found::Refused(_)))) = self.try_find(&run.run_id).await
            {
                run.status = RunStatus::Failed;
            }
            Ok::<_, Error>((Cursor { term, sequence }, run))
        };
        let mut found: Matches =
            stream::iter(candidates).map(complete).buffered(CONCURRENT_READS).try_collect().await?;
        found.retain(|(_, run)| filter.matches(run));
        Ok(found)
    }

    /// All dead letters, oldest first.
    #[cfg(feature = "cli")]
    pub(crate) async fn dead_letters(&self) -> Result<Vec<crate::bus::DeadLetter>> {
        if self.bus.provisioning().is_done().await? { self.bus.dead_letters().list().await } else { Ok(Vec::new()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_is_one_number_that_a_double_holds() {
        let last = Cursor { term: Some(16), sequence: (1 << 48) - 1 };
        assert!(last.encode() < 1 << 53);
        assert_eq!(Cursor::decode(last.encode()), last);
        assert_eq!(Cursor::decode(7), Cursor { term: None, sequence: 7 });
    }
}
