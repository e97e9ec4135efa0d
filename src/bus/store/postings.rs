//! The postings by which root runs are found by session and by label. Like the index, they are only a cache.
//!
//! A *term* is the digest of a session or of one label. Each term has one subject, with a *posting* for each run that
//! has the term. Readers name that subject in full, because with a wildcard nats-server 2.9 examines every message.
//!
//! Each run also has a *receipt*, with its terms and the sequences of their postings. It spares later writers the work,
//! and lets readers skip a posting that was written twice.
//!
//! A removed run's posting stays, and is skipped, until `sweep` comes by. On nats-server 2.9 it also stays while an
//! older one is in use, because that version can fail to find a subject's messages after any but the oldest was
//! deleted.

#[cfg(feature = "cli")]
pub(in crate::bus) mod sweep;

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::jetstream::message::PublishMessage;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::index::IndexRecord;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error, encode_record};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Domain, EDITION_OF_SCHEDULING, LEADER, Labels, OPERATOR, Timestamp, digest};

/// How many postings a reader fetches before it looks at their runs.
const WINDOW: usize = 32;

/// A receipt or a posting that is older than its run by more than this is from an earlier run with the same id.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

/// The digest of a session or of a label. Users' text is thus in no subject and no posting.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Term(String);

impl Term {
    /// The terms of a run or of a filter: that of the session first, and then those of the labels by name.
    pub fn all(session: Option<&str>, labels: &Labels) -> Vec<Self> {
        // A label's name is never empty, and has no `=`.
        let labels = labels.iter().map(|(name, value)| format!("{name}={value}"));
        let texts = session.map(|session| format!("={session}")).into_iter().chain(labels);
        texts.map(|text| Self(digest(text.as_bytes())[..32].to_owned())).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Posting {
    run_id: String,
}

/// It can be read as a [`Posting`] too.
#[derive(Serialize, Deserialize)]
struct Receipt {
    run_id: String,
    postings: BTreeMap<Term, u64>,
}

/// How far the leaders have come with posting the runs that earlier releases have indexed.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Backfill {
    /// The last sequence of the index stream that has been looked at.
    pub through: u64,
    /// When the pass that reached the end of the index began, or `None` while a pass is under way.
    pub complete_as_of: Option<Timestamp>,
}

/// The store of postings.
#[derive(Clone, Copy)]
pub(crate) struct Postings<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn postings(&self) -> Postings<'_> {
        Postings { bus: self }
    }
}

impl<'a> Postings<'a> {
    /// Posts a run under each of its terms, unless that has been done. For a nested run, and for one that has neither a
    /// session nor labels, this makes no request.
    pub async fn add(self, run: &IndexRecord) -> Result<()> {
        let terms = Term::all(run.session.as_deref(), &run.labels);
        if terms.is_empty() || run.run_id != run.root_id {
            return Ok(());
        }
        let subject = self.receipt_subject(&run.run_id);
        let stored = self.last(&subject).await?.filter(|raw| raw.time >= self.earliest_time(run));
        let earlier = stored.and_then(|raw| self.open::<Receipt>(&raw));
        if earlier.is_some_and(|earlier| terms.iter().all(|term| earlier.postings.contains_key(term))) {
            return Ok(());
        }
        let write = async {
            let sequences = try_join_all(terms.iter().map(|term| self.post(term, run))).await?;
            let postings = terms.iter().cloned().zip(sequences).collect();
            self.bus.streams().put_record(&subject, &Receipt { run_id: run.run_id.clone(), postings }).await
        };
        match write.await {
            // The leader that creates the stream posts all the runs that are indexed by then.
            Err(_) if !self.bus.provisioning().has_stream(StreamKind::Labels).await? => Ok(()),
            written => written,
        }
    }

    /// The time before which nothing can have been stored for this run.
    fn earliest_time(self, run: &IndexRecord) -> Timestamp {
        run.created_at.before(CLOCK_TOLERANCE.min(self.bus.limits.retention.0 / 2))
    }

    /// Returns the posting's sequence. A client and a leader often post a run at the same moment, so the message has an
    /// id, by which the broker stores it once.
    async fn post(self, term: &Term, run: &IndexRecord) -> Result<u64> {
        let run_id = &run.run_id;
        let streams = self.bus.streams();
        let subject = self.term_subject(term);
        let posting = encode_record(&Posting { run_id: run_id.to_owned() });
        let payload = self.bus.seal_in_batch(Domain::Record, &subject, posting).await;
        let id = digest(format!("{}{run_id}", term.0).as_bytes());
        let message = PublishMessage::build().payload(payload.clone()).message_id(&id[..32]);
        match async { self.bus.jetstream.send_publish(subject.clone(), message).await?.await }.await {
            Ok(ack) if !ack.duplicate => return Ok(ack.sequence),
            // The earlier message may have been deleted since, be about to expire with an earlier run, or be junk.
            Ok(ack) if ack.sequence > 0 => {
                if self.posted_at(ack.sequence, term, run_id).await?.is_some_and(|at| at >= self.earliest_time(run)) {
                    return Ok(ack.sequence);
                }
            }
            Ok(_) => {}
            Err(error) => streams.check_publish_error(&subject, error)?,
        }
        let stored = streams.put(&subject, payload, None, Default::default()).await?;
        stored.ok_or_else(|| broker_error("a posting was not stored"))
    }

    /// When the message with this sequence was stored, if it posts this run under this term.
    async fn posted_at(self, sequence: u64, term: &Term, run_id: &str) -> Result<Option<Timestamp>> {
        let stored = self.bus.streams().get(StreamKind::Labels, Query::At(sequence)).await?;
        let posts_the_run = |raw: &Raw| self.open(raw).is_some_and(|posting: Posting| posting.run_id == run_id);
        Ok(stored.filter(|raw| raw.subject == self.term_subject(term) && posts_the_run(raw)).map(|raw| raw.time))
    }

    /// Removes a forgotten run's receipts, and its postings as far as no older run has the same term. Call it after the
    /// run's index record is gone: until then, a removal that is interrupted must be able to find the run again.
    pub async fn remove(self, run_id: &str) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.receipt_subject(run_id);
        if self.last(&subject).await?.is_none() {
            return Ok(());
        }
        for raw in streams.scan(StreamKind::Labels, &subject, 0, usize::MAX).await? {
            for term in self.open(&raw).map(|receipt: Receipt| receipt.postings).unwrap_or_default().keys() {
                self.trim(term).await?;
            }
            streams.delete(StreamKind::Labels, raw.sequence).await?;
        }
        Ok(())
    }

    /// Deletes a term's oldest postings, up to the first whose run is in the index.
    async fn trim(self, term: &Term) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.term_subject(term);
        let mut from = 0;
        while let Some(raw) = streams.get(StreamKind::Labels, Query::Next(&subject, from)).await?
            && let Some(Posting { run_id }) = self.open(&raw)
            && !self.is_indexed(&run_id).await?
        {
            streams.delete(StreamKind::Labels, raw.sequence).await?;
            from = raw.sequence + 1;
        }
        Ok(())
    }

    async fn is_indexed(self, run_id: &str) -> Result<bool> {
        Ok(self.bus.index().get(run_id, run_id).await?.is_some())
    }

    /// Whether every indexed run has its postings. Leaders of earlier releases write none, so this is false from the
    /// start of such a leader until a backfill that began after its end.
    pub async fn are_complete(self) -> Result<bool> {
        let Some(as_of) = self.backfill().await?.complete_as_of else { return Ok(false) };
        let leaders = self.bus.presence().list(LEADER).await?;
        let mut earlier = leaders.iter().filter(|leader| leader.heartbeat.edition < EDITION_OF_SCHEDULING);
        Ok(earlier.all(|leader| leader.signed_at + self.bus.limits.dead_after.0 < as_of))
    }

    pub async fn backfill(self) -> Result<Backfill> {
        let stored = self.last(&self.backfill_subject()).await?;
        Ok(stored.and_then(|raw| self.bus.streams().open_record(&raw, &[LEADER]).ok()).unwrap_or_default())
    }

    pub async fn save_backfill(self, backfill: Backfill) -> Result<()> {
        let subject = self.backfill_subject();
        let previous = self.last(&subject).await?;
        self.bus.streams().put_record(&subject, &backfill).await?;
        match previous {
            Some(previous) => self.bus.streams().delete(StreamKind::Labels, previous.sequence).await,
            None => Ok(()),
        }
    }

    /// Starts to read the postings of a term that were stored at `since` or later, and below the sequence `before`.
    pub async fn read(self, term: Term, before: Option<u64>, since: Timestamp) -> Result<PostingReader<'a>> {
        let subject = self.term_subject(&term);
        let end = self.last(&subject).await?.map_or(0, |last| before.unwrap_or(u64::MAX).min(last.sequence + 1));
        let mut reader = PostingReader { store: self, term, since, first: 0, end, width: 0, fetched: Vec::new() };
        let oldest = reader.fetch(0).await?;
        if oldest.len() > WINDOW {
            reader.first = oldest[0].sequence;
            reader.width = oldest[WINDOW].sequence - reader.first;
        } else {
            reader.end = 0;
            reader.fetched = oldest;
        }
        Ok(reader)
    }

    /// The last message on a subject. The stream is missing until an upgraded leader has started.
    async fn last(self, subject: &str) -> Result<Option<Raw>> {
        match self.bus.streams().get(StreamKind::Labels, Query::Last(subject)).await {
            Err(_) if !self.bus.provisioning().has_stream(StreamKind::Labels).await? => Ok(None),
            found => found,
        }
    }

    fn open<T: serde::de::DeserializeOwned>(self, raw: &Raw) -> Option<T> {
        self.bus.streams().open_record(raw, &[LEADER, OPERATOR]).ok()
    }

    fn term_subject(self, term: &Term) -> String {
        self.bus.subjects.prefixed(format_args!("label.term.{}", Token(&term.0)))
    }

    fn receipt_subject(self, run_id: &str) -> String {
        self.bus.subjects.prefixed(format_args!("label.run.{}", Token(run_id)))
    }

    fn backfill_subject(self) -> String {
        self.bus.subjects.prefixed("label.backfill")
    }
}

/// Reads the postings of one term, newest first. The broker searches only forwards, so this reads one window of
/// sequences after another from the end back, and fits their width to how far apart the postings are.
pub(crate) struct PostingReader<'a> {
    store: Postings<'a>,
    term: Term,
    since: Timestamp,
    /// The postings that are still to be fetched have the sequences `first..end`.
    first: u64,
    end: u64,
    width: u64,
    /// Postings that are fetched and not yet returned, oldest first.
    fetched: Vec<Raw>,
}

impl PostingReader<'_> {
    /// About how many postings are left. It is exact if there are few.
    pub fn estimated_len(&self) -> u64 {
        self.fetched.len() as u64 + self.end.saturating_sub(self.first) * WINDOW as u64 / self.width.max(1)
    }

    /// The records of the runs of up to `limit` more postings, each with its posting's sequence, or `None` at the end.
    /// The caller must check each record against the term, because a run's id may have been used again.
    pub async fn next(&mut self, limit: usize) -> Result<Option<Vec<(u64, IndexRecord)>>> {
        while self.fetched.is_empty() && self.end > self.first {
            self.fetch_window().await?;
        }
        let mut postings = self.fetched.split_off(self.fetched.len().saturating_sub(limit));
        postings.retain(|raw| raw.time >= self.since);
        if postings.is_empty() {
            return Ok(None);
        }
        let runs = try_join_all(postings.iter().rev().map(|raw| self.run_of(raw))).await?;
        Ok(Some(runs.into_iter().flatten().collect()))
    }

    async fn fetch_window(&mut self) -> Result<()> {
        let start = self.end.saturating_sub(self.width);
        let window = self.fetch(start).await?;
        if window.len() > WINDOW {
            self.width = window[WINDOW].sequence - window[0].sequence;
            return Ok(());
        }
        if window.len() <= WINDOW / 2 {
            self.width *= 2;
        }
        self.end = start;
        self.fetched = window;
        Ok(())
    }

    /// The first postings in `from..self.end`. It stops at one more than a window holds.
    async fn fetch(&self, mut from: u64) -> Result<Vec<Raw>> {
        let subject = self.store.term_subject(&self.term);
        let mut found = Vec::new();
        while found.len() <= WINDOW
            && from < self.end
            && let Some(raw) = self.store.bus.streams().get(StreamKind::Labels, Query::Next(&subject, from)).await?
            && raw.sequence < self.end
        {
            from = raw.sequence + 1;
            found.push(raw);
        }
        Ok(found)
    }

    /// `None` for junk, for a second posting of a run, and for a run that is gone.
    async fn run_of(&self, raw: &Raw) -> Result<Option<(u64, IndexRecord)>> {
        let store = self.store;
        let Some(Posting { run_id }) = store.open(raw) else { return Ok(None) };
        let subject = store.receipt_subject(&run_id);
        let (receipt, record) = tokio::try_join!(store.last(&subject), store.bus.index().get(&run_id, &run_id))?;
        let receipt = receipt.and_then(|raw| store.open::<Receipt>(&raw));
        let listed = receipt.and_then(|receipt| receipt.postings.get(&self.term).copied());
        // Two leaders may move a run's postings at once, so a receipt can name one that has been deleted since.
        let is_copy = match listed {
            Some(sequence) if sequence != raw.sequence => {
                store.posted_at(sequence, &self.term, &run_id).await?.is_some()
            }
            _ => false,
        };
        Ok(record.filter(|_| !is_copy).map(|record| (raw.sequence, record)))
    }
}
