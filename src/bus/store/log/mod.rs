//! The append-only log of a run. This file reads it, `append` writes it, and `entry` has the stored format.
//! `tombstone` ends the log of a run that is forgotten.
//!
//! Each entry names the sequence of the previous one, so the valid entries form a chain. Any other message on the log's
//! subject, such as junk or a replayed entry, is not on the chain and changes nothing.

mod append;
mod entry;
mod tombstone;

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use append::Appended;
use entry::{FORMAT, Head, decode_events};

use super::index::IndexRecord;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::sign::keys::UNKNOWN_KEY_REMEDY;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Cause, Domain, LEADER, Refusal, Sealed, Timestamp, codec};
use crate::run::{Event, Run};

/// After this many entries have been read one by one, the rest of the log is fetched with concurrent requests.
const PREFETCH_AFTER: usize = 32;

/// One reader's or writer's position in a run's log. The caller keeps the [`Run`] that the entries have built.
///
/// A `Log` begins with [`read`](Self::read) or [`find`](Self::find), which replay what is stored, or with
/// [`new`](Self::new), which reads nothing. The run's owner then calls [`append`](Self::append), first with the event
/// that starts or claims the run, and then for each decision. An append succeeds only at the end of the log, so once a
/// rival has written, it returns [`Appended::Superseded`] and the owner must stop. An owner with nothing to write can
/// ask [`is_current`](Self::is_current) instead. A watching client passes each entry that the broker announces to
/// [`apply_announced`](Self::apply_announced). Anybody who may have missed entries calls [`catch_up`](Self::catch_up).
/// A `Log` holds nothing on the broker, so it can be dropped at any point.
pub(crate) struct Log {
    bus: Bus,
    root: String,
    run: String,
    subject: String,
    /// The sequence of the first entry, or 0 if that is not known.
    pub first: u64,
    /// The sequence of the last entry that has been read or written, or 0 if there is none.
    pub last: u64,
    /// The last sequence that has been seen on the subject, junk included. The next append expects it.
    tail: u64,
    /// A hash of the last entry. A broker that was restored from a backup may have another entry at its sequence.
    last_digest: u64,
    /// The connection's `since` when the last entry was read or written, which shows whether there was an outage since.
    link_since: Instant,
    /// How many entries have been read or written.
    pub length: usize,
    /// Messages after `tail` that have been fetched, and not yet examined.
    prefetched: VecDeque<Raw>,
    /// The sequences of signed entries that are not on the chain. Entries that follow one of them are not on it either.
    off_the_chain: HashSet<u64>,
    forgotten_at: Option<Timestamp>,
    /// The events that have been read, if the reader has asked for them.
    events: Option<Vec<(Timestamp, Event)>>,
}

/// What follows the last entry that has been read.
enum Next {
    /// The next entry on the chain, with its sequence.
    Entry(u64, Sealed),
    /// A key that is not trusted here has claimed the run. It may belong to a new leader that others do trust, so an
    /// append after that claim could fork the log. The text says why the key was refused.
    UnknownLeader(String),
    /// The run was forgotten at this time.
    Tombstone(Timestamp),
    End,
}

impl Log {
    /// A position at the start of a log, which may be empty. `first` is the sequence of the first entry, which saves
    /// the broker a search, or 0 if that is not known.
    pub fn new(bus: &Bus, root: &str, run: &str, first: u64) -> Self {
        let subject = bus.subjects.log(root, run);
        Self {
            bus: bus.clone(),
            root: root.to_owned(),
            run: run.to_owned(),
            subject,
            first,
            last: 0,
            tail: 0,
            last_digest: 0,
            link_since: bus.link().since,
            length: 0,
            prefetched: VecDeque::new(),
            off_the_chain: HashSet::new(),
            forgotten_at: None,
            events: None,
        }
    }

    /// Replays a run's log. The run is `None` if the log is empty.
    pub async fn read(bus: &Bus, root: &str, run: &str) -> Result<(Self, Option<Run>)> {
        Self::replay(bus, root, run, bus.index().get(root, run).await?).await
    }

    /// Replays the log of a run whose root is not known.
    pub async fn find(bus: &Bus, run: &str) -> Result<(Self, Option<Run>)> {
        Self::read_indexed(bus, run, bus.index().find(run).await?).await
    }

    /// Replays the log of a run whose index record the caller has read. A run with no record is taken to be a root run.
    pub async fn read_indexed(bus: &Bus, run: &str, record: Option<IndexRecord>) -> Result<(Self, Option<Run>)> {
        let root = record.as_ref().map_or(run, |record| &record.root_id).to_owned();
        Self::replay(bus, &root, run, record).await
    }

    /// Retention deletes a log entry by entry. A reader that finds a part of one waits a moment for the rest to go.
    async fn replay(bus: &Bus, root: &str, run: &str, mut record: Option<IndexRecord>) -> Result<(Self, Option<Run>)> {
        let is_expiring = |record: &IndexRecord| {
            record.run_id == record.root_id && record.has_expired(bus.limits.retention.0, Timestamp::now())
        };
        let mut may_be_partly_deleted = record.as_ref().is_some_and(is_expiring);
        for attempt in 0..20 {
            let error = match Self::replay_once(bus, root, run, record.as_ref(), may_be_partly_deleted).await {
                Err(error) if error.kind() == ErrorKind::Unreadable => error,
                result => return result,
            };
            // The run may have expired since its record was read, and a nested run expires with its root.
            // The root's record is deleted last. It is read first, so a removal that ends between these reads is seen.
            let was_expiring = may_be_partly_deleted;
            may_be_partly_deleted = Box::pin(bus.index().get(root, root)).await?.as_ref().is_some_and(is_expiring);
            record = Box::pin(bus.index().get(root, run)).await?;
            let may_have_just_gone = was_expiring || (attempt == 0 && record.is_none());
            if !may_be_partly_deleted && !may_have_just_gone {
                return Err(error);
            }
            Box::pin(tokio::time::sleep(Duration::from_millis(50))).await;
        }
        Err(Error::broker(format!("run {run} has expired, and is being removed"))
            .help("try again in a moment; the removal needs a running leader"))
    }

    async fn replay_once(
        bus: &Bus,
        root: &str,
        run: &str,
        record: Option<&IndexRecord>,
        may_be_partly_deleted: bool,
    ) -> Result<(Self, Option<Run>)> {
        let first = record.map_or(0, |record| record.first_sequence);
        let mut log = Self::new(bus, root, run, first);
        let mut state = None;
        let mut retries = 0;
        loop {
            log.catch_up(&mut state).await?;
            // Retention removes a finished run's whole log before its index record.
            let has_expired =
                |record: &IndexRecord| log.forgotten_at.is_some() || (state.is_none() && record.status.is_finished());
            if record.is_none_or(|record| log.last >= record.last_sequence || has_expired(record)) {
                return Ok((log, state));
            }
            if may_be_partly_deleted {
                return Err(log.replay_error("it has lost its last entries", "wait until it is removed"));
            }
            if let Err(error) = log.wait_for_missing_entries(&mut retries).await {
                // A broker that was killed can revive an earlier record of a run that has expired.
                let is_old = |record: &IndexRecord| record.updated_at + bus.limits.retention.0 <= Timestamp::now();
                return if state.is_none() && record.is_some_and(is_old) { Ok((log, None)) } else { Err(error) };
            }
        }
    }

    /// Whether a log is only what is left of a run that was removed: its root has no index record, and one of its
    /// entries follows one that is gone.
    pub async fn is_remnant(bus: &Bus, root: &str, run: &str) -> Result<bool> {
        if bus.index().get(root, root).await?.is_some() {
            return Ok(false);
        }
        let log = Self::new(bus, root, run, 0);
        let mut seen = HashSet::from([0]);
        let mut from = 0;
        while let Some(raw) = bus.streams().get(StreamKind::Log, Query::Next(&log.subject, from)).await? {
            if log.open(&raw).is_ok_and(|(head, _)| !seen.contains(&head.previous)) {
                return Ok(true);
            }
            seen.insert(raw.sequence);
            from = raw.sequence + 1;
        }
        Ok(false)
    }

    /// Whether the broker has a message of this log after a sequence.
    pub async fn continues_after(&self, sequence: u64) -> Result<bool> {
        Ok(self.last_message().await?.is_some_and(|raw| raw.sequence > sequence))
    }

    /// All the events of a log. There are none if the run has expired or been forgotten.
    #[cfg(feature = "cli")]
    pub async fn read_events(bus: &Bus, root: &str, run: &str) -> Result<Vec<(Timestamp, Event)>> {
        let first = bus.index().get(root, run).await?.map_or(0, |record| record.first_sequence);
        let mut log = Self { events: Some(Vec::new()), ..Self::new(bus, root, run, first) };
        log.catch_up(&mut None).await?;
        Ok(log.events.unwrap_or_default())
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    /// Applies the new entries to `run`. If the broker no longer has what was read before, this replays the log from
    /// its start, and returns true. Safe to cancel, and to call again after an error.
    pub async fn catch_up(&mut self, run: &mut Option<Run>) -> Result<bool> {
        let end = self.last_message().await?;
        let starts_over = !self.has_last_entry(end.as_ref()).await?;
        if starts_over {
            *self = Self::new(&self.bus, &self.root, &self.run, 0);
            *run = None;
        }
        // The entries before a tombstone are not read, because they and their payloads may be partly erased.
        self.forgotten_at = end.as_ref().filter(|end| self.is_tombstone(end)).map(|end| end.time);
        let end = end.filter(|_| self.forgotten_at.is_none()).map_or(0, |raw| raw.sequence);
        let length_before = self.length;
        self.prefetched.clear();
        while let Some((sequence, sealed)) = self.next_entry(end).await? {
            self.apply_entry(sequence, &sealed, run).await?;
            if self.length == length_before + PREFETCH_AFTER {
                let rest = self.tail + 1..=end;
                self.prefetched =
                    self.bus.streams().scan_range(StreamKind::Log, &self.subject, rest, Some).await?.into();
            }
        }
        self.prefetched = VecDeque::new();
        if let Some(at) = self.forgotten_at {
            *self = Self { forgotten_at: Some(at), ..Self::new(&self.bus, &self.root, &self.run, 0) };
            *run = None;
        }
        Ok(starts_over)
    }

    /// Whether nobody else has appended to the log, and the broker still has its last entry.
    pub async fn is_current(&mut self) -> Result<bool> {
        let end = self.last_message().await?;
        if !self.has_last_entry(end.as_ref()).await? {
            return Ok(false);
        }
        Ok(matches!(self.find_next(end.map_or(0, |raw| raw.sequence)).await?, Next::End))
    }

    /// Whether the broker has come back from an outage without the last entry that was read or written. This asks the
    /// broker only if there has been an outage.
    pub async fn is_lost_in_outage(&self) -> Result<bool> {
        if self.bus.link().since == self.link_since {
            return Ok(false);
        }
        let mut retries = 0;
        while !self.has_last_entry(None).await? {
            if self.wait_for_missing_entries(&mut retries).await.is_err() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the broker still has the last entry that was read or written. `end` is the last message on the subject,
    /// which is usually that entry and then saves a request.
    async fn has_last_entry(&self, end: Option<&Raw>) -> Result<bool> {
        if self.last == 0 {
            return Ok(true);
        }
        let is_last_entry = |raw: &Raw| {
            Sealed::unverified(&raw.payload).is_ok_and(|sealed| digest_of(&sealed.bytes) == self.last_digest)
        };
        if let Some(end) = end.filter(|end| end.sequence == self.last) {
            return Ok(is_last_entry(end));
        }
        let stored = self.bus.streams().get(StreamKind::Log, Query::At(self.last)).await?;
        Ok(stored.is_some_and(|raw| raw.subject == self.subject && is_last_entry(&raw)))
    }

    /// Applies an entry that the broker has announced, which saves a reader two requests. Returns false if the entry is
    /// not the next on the chain, and the caller must then catch up.
    ///
    /// The sequence in an announcement is not signed. So owners never use this, and [`Self::catch_up`] checks the
    /// sequence later.
    pub async fn apply_announced(&mut self, announced: &Raw, run: &mut Option<Run>) -> Result<bool> {
        if announced.sequence <= self.last {
            return Ok(true);
        }
        match self.open(announced) {
            Ok((head, sealed)) if head.previous == self.last && head.format <= FORMAT => {
                self.apply_entry(announced.sequence, &sealed, run).await?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    async fn apply_entry(&mut self, sequence: u64, sealed: &Sealed, run: &mut Option<Run>) -> Result<()> {
        // A leader acts on the run's state, so it must understand every event. Other readers only display the state.
        let is_strict = self.bus.identity() == LEADER || self.events.is_some();
        let events = decode_events(&sealed.bytes, is_strict).map_err(|refusal| {
            self.replay_error(
                &format!("entry {sequence} is from a later release ({})", refusal.detail),
                "upgrade Muster",
            )
        })?;
        let known = events.iter().filter_map(|(_, event)| event.as_ref().ok());
        self.bus.blobs().load(&self.root, known.flat_map(Event::state_payloads).collect()).await?;
        for (time, event) in &events {
            let folded = match event {
                Ok(event) if is_strict => Run::fold(run, *time, event),
                event => Run::fold_leniently(run, *time, event.as_ref().map_err(String::as_str)),
            };
            folded.map_err(|why| self.replay_error(&format!("at entry {sequence}, {why}"), "upgrade Muster"))?;
        }
        if let Some(kept) = &mut self.events {
            kept.extend(events.into_iter().filter_map(|(time, event)| Some((time, event.ok()?))));
        }
        self.advance(sequence, &sealed.bytes);
        Ok(())
    }

    /// The last message on the subject, valid or not.
    async fn last_message(&self) -> Result<Option<Raw>> {
        if let Some(last) = self.bus.streams().get(StreamKind::Log, Query::Last(&self.subject)).await? {
            return Ok(Some(last));
        }
        // After a subject's last message is deleted, nats-server 2.9 may report the subject as empty, so scan it.
        let mut end = None;
        let mut from = self.first;
        while from > 0
            && self.bus.needs_workarounds()
            && let Some(raw) = self.bus.streams().get(StreamKind::Log, Query::Next(&self.subject, from)).await?
        {
            from = raw.sequence + 1;
            end = Some(raw);
        }
        Ok(end)
    }

    async fn next_entry(&mut self, end: u64) -> Result<Option<(u64, Sealed)>> {
        match self.find_next(end).await? {
            Next::Entry(sequence, sealed) => Ok(Some((sequence, sealed))),
            Next::UnknownLeader(why) => Err(self.replay_error(&why, UNKNOWN_KEY_REMEDY)),
            Next::Tombstone(at) => {
                self.forgotten_at = Some(at);
                Ok(None)
            }
            Next::End => Ok(None),
        }
    }

    /// Skips junk up to the sequence `end`, and returns the next entry on the chain without advancing past it.
    async fn find_next(&mut self, end: u64) -> Result<Next> {
        let mut tail = self.tail;
        let mut untrusted_claim = None;
        while tail < end {
            let fetched = match self.prefetched.pop_front() {
                Some(raw) => Some(raw),
                None => {
                    self.bus
                        .streams()
                        .get(StreamKind::Log, Query::Next(&self.subject, self.first.max(tail + 1)))
                        .await?
                }
            };
            let Some(raw) = fetched else { break };
            tail = raw.sequence;
            let refusal = match self.open(&raw) {
                Ok((head, _)) if head.previous < self.last || self.off_the_chain.contains(&head.previous) => {
                    self.off_the_chain.insert(raw.sequence);
                    Refusal::new(Cause::Stale, "a copy of an earlier log entry, or one of an owner that was superseded")
                }
                Ok((head, _)) if self.is_ended_by(&head) => return Ok(Next::Tombstone(raw.time)),
                Ok((head, _)) if head.forgotten => Refusal::new(Cause::Stale, "a copy of an earlier run's tombstone"),
                Ok((head, _)) if head.format > FORMAT => {
                    return Err(self.replay_error(
                        &format!("it has format {}, and this release reads {FORMAT}", head.format),
                        "upgrade Muster",
                    ));
                }
                Ok((head, sealed)) if head.previous == self.last => return Ok(Next::Entry(raw.sequence, sealed)),
                Ok((head, _)) => {
                    let why = format!(
                        "entry {} follows entry {}, which is gone or does not verify",
                        raw.sequence, head.previous
                    );
                    let remedy = format!("if it was deleted, restore the broker's data; {UNKNOWN_KEY_REMEDY}");
                    return Err(self.replay_error(&why, &remedy));
                }
                Err(refusal) => refusal,
            };
            // If the only key that signed a log was retired, the whole log looks like junk. Treating it as empty would
            // start the run again.
            let is_suspect =
                refusal.cause == Cause::UnknownKey || (refusal.cause == Cause::RetiredKey && self.last == 0);
            if is_suspect && self.is_start_or_claim(&raw) {
                untrusted_claim.get_or_insert(refusal.detail.clone());
            }
            self.bus.dead_letters().record_junk(&raw, &refusal).await;
        }
        if let Some(why) = untrusted_claim {
            return Ok(Next::UnknownLeader(why));
        }
        self.tail = tail;
        Ok(Next::End)
    }

    /// Whether a message would be a leader's start or claim of the run, if its key were trusted.
    fn is_start_or_claim(&self, raw: &Raw) -> bool {
        let Some(sealed) = Sealed::self_signed(Domain::Log, &self.subject, &raw.payload) else { return false };
        if sealed.signer != LEADER || codec::decode::<Head>(&sealed.bytes).is_err() {
            return false;
        }
        let events = decode_events(&sealed.bytes, false).unwrap_or_default();
        matches!(events.first(), Some((_, Ok(Event::Started(_) | Event::Claimed { .. }))))
    }

    fn open(&self, raw: &Raw) -> Result<(Head, Sealed), Refusal> {
        let sealed = self.bus.unseal(Domain::Log, raw)?;
        if sealed.signer != LEADER {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{}` may not write a run's log", sealed.signer)));
        }
        Ok((codec::decode(&sealed.bytes)?, sealed))
    }

    fn advance(&mut self, sequence: u64, entry: &[u8]) {
        if self.last == 0 {
            self.first = sequence;
        }
        self.last = sequence;
        self.tail = sequence;
        self.last_digest = digest_of(entry);
        self.link_since = self.bus.link().since;
        self.length += 1;
    }

    fn replay_error(&self, why: &str, remedy: &str) -> Error {
        Error::unreadable(format!("cannot replay the log of run {}: {why}", self.run)).help(remedy)
    }

    /// Handles a log that ends before an entry that the index shows was stored. On a single node, the entry is lost. In
    /// a cluster, a node that is rejoining may have answered from an old copy, so this pauses and lets the caller read
    /// again, for up to half a minute in all.
    async fn wait_for_missing_entries(&self, retries: &mut u32) -> Result<()> {
        *retries += 1;
        if *retries > 60 || !self.bus.is_clustered() {
            return Err(self.replay_error("it has lost its last entries", "restore the broker's data"));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(())
    }
}

fn digest_of(entry: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(entry);
    hasher.finish()
}
