//! The append-only log of a run. Each entry names its valid predecessor, so junk and copies change nothing.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hasher};

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::Store;
use crate::bus::sign::keys::UNKNOWN_KEY_REMEDY;
use crate::bus::{Bus, IndexRecord, retry_forever};
use crate::error::{Error, Result};
use crate::protocol::{Cause, Domain, LEADER, Refusal, Sealed, Timestamp, codec};
use crate::run::{Event, Run};

const FORMAT: u32 = 1;
/// An entry takes no further event once it is this large. With the largest event, it still fits a NATS message.
const FULL: usize = 256 * 1024;

#[derive(Debug, Serialize, Deserialize)]
struct Entry<E = Event> {
    format: u32,
    /// The stream sequence of the entry before it; 0 for the first.
    previous: u64,
    /// Each with the time at which it was decided.
    events: Vec<(Timestamp, E)>,
}

/// After this many entries one by one, the rest of a log is read in parts at once.
const LONG: usize = 32;

#[derive(Deserialize)]
struct Head {
    format: u32,
    previous: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Appended {
    Stored,
    /// Another owner has written first. This one must stop.
    Superseded,
}

/// A position in one run's log.
pub(crate) struct Log {
    bus: Bus,
    root: String,
    run: String,
    subject: String,
    /// The sequences of the first and last valid entries that have been read or written.
    pub first: u64,
    pub last: u64,
    /// The last sequence seen on the subject, valid or not.
    tail: u64,
    /// Tells the last entry from another at its sequence, which a store that was restored may have.
    last_digest: u64,
    /// How many entries have been read or written.
    pub length: usize,
    /// Messages that have been fetched ahead of the tail.
    ahead: VecDeque<Raw>,
    /// Entries that lost to a rival. Those that follow on from one are no part of the log either.
    off_the_chain: HashSet<u64>,
}

impl Log {
    /// At the start of a log, which may be empty. `first` is where it begins, if known: it saves the broker a search.
    pub fn new(bus: &Bus, root: &str, run: &str, first: u64) -> Self {
        let subject = bus.names.log(root, run);
        Self {
            bus: bus.clone(),
            root: root.to_owned(),
            run: run.to_owned(),
            subject,
            first,
            last: 0,
            tail: 0,
            last_digest: 0,
            length: 0,
            ahead: VecDeque::new(),
            off_the_chain: HashSet::new(),
        }
    }

    /// Replays a run's log. The run is `None` if the log is empty.
    pub async fn read(bus: &Bus, root: &str, run: &str) -> Result<(Self, Option<Run>)> {
        Self::replay(bus, root, run, bus.index().get(root, run).await?).await
    }

    /// Replays the log of a run that may be nested in any other.
    pub async fn find(bus: &Bus, run: &str) -> Result<(Self, Option<Run>)> {
        Self::of_listed(bus, run, bus.index().find(run).await?).await
    }

    /// A run with no record is taken for a root run.
    pub async fn of_listed(bus: &Bus, run: &str, listing: Option<IndexRecord>) -> Result<(Self, Option<Run>)> {
        let root = listing.as_ref().map_or(run, |listing| &listing.root_id).to_owned();
        Self::replay(bus, &root, run, listing).await
    }

    async fn replay(bus: &Bus, root: &str, run: &str, listing: Option<IndexRecord>) -> Result<(Self, Option<Run>)> {
        let first = listing.as_ref().map_or(0, |listing| listing.first_sequence);
        let (mut log, mut state) = (Self::new(bus, root, run, first), None);
        let mut looks = 0;
        loop {
            log.catch_up(&mut state).await?;
            // Retention removes a finished run's whole log before its record.
            let expired = |listing: &IndexRecord| state.is_none() && listing.status.is_finished();
            if listing.as_ref().is_none_or(|listing| log.last >= listing.last_sequence || expired(listing)) {
                return Ok((log, state));
            }
            log.await_last_entries(&mut looks).await?;
        }
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    /// Folds the entries that are new into `run`. If the store no longer has what was read, it starts over, and
    /// returns true. Safe to cancel, and to call again after an error.
    pub async fn catch_up(&mut self, run: &mut Option<Run>) -> Result<bool> {
        let end = self.end().await?;
        let starts_over = !self.has_last_entry(end.as_ref()).await?;
        if starts_over {
            (*self, *run) = (Self::new(&self.bus, &self.root, &self.run, 0), None);
        }
        let (end, first_new) = (end.map_or(0, |raw| raw.sequence), self.length);
        self.ahead.clear();
        while let Some((sequence, sealed)) = self.next_entry(end).await? {
            self.fold(sequence, &sealed, run).await?;
            if self.length == first_new + LONG {
                self.ahead = self.bus.streams().scan_range(Store::Log, &self.subject, self.tail + 1, end).await?.into();
            }
        }
        self.ahead = VecDeque::new();
        Ok(starts_over)
    }

    /// Whether nobody else has added to the log, and the store still has it.
    pub async fn is_current(&mut self) -> Result<bool> {
        let end = self.end().await?;
        if !self.has_last_entry(end.as_ref()).await? {
            return Ok(false);
        }
        Ok(matches!(self.next_link(end.map_or(0, |raw| raw.sequence)).await?, Next::End))
    }

    async fn has_last_entry(&self, end: Option<&Raw>) -> Result<bool> {
        let is_it = |raw: &Raw| {
            Sealed::unverified(&raw.payload).is_ok_and(|sealed| digest_of(&sealed.bytes) == self.last_digest)
        };
        Ok(match end {
            _ if self.last == 0 => true,
            Some(end) if end.sequence == self.last => is_it(end),
            _ => self
                .bus
                .streams()
                .get(Store::Log, Query::At(self.last))
                .await?
                .is_some_and(|raw| raw.subject == self.subject && is_it(&raw)),
        })
    }

    /// Folds in an entry as the broker has announced it, which saves a reader two requests. Returns false if that is
    /// not simply the next one, and the caller must catch up. Nobody signs the sequence in an announcement, so
    /// catching up checks it, and an owner never comes this way.
    pub async fn follow(&mut self, announced: &Raw, run: &mut Option<Run>) -> Result<bool> {
        if announced.sequence <= self.last {
            return Ok(true);
        }
        match self.open(announced) {
            Ok((head, sealed)) if head.previous == self.last && head.format <= FORMAT => {
                self.fold(announced.sequence, &sealed, run).await?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    async fn fold(&mut self, sequence: u64, sealed: &Sealed, run: &mut Option<Run>) -> Result<()> {
        // A leader acts on the state, so it must understand every event. Others only show it.
        let is_strict = self.bus.identity() == LEADER;
        let events = decode_events(&sealed.bytes, is_strict).map_err(|refusal| {
            self.halt(&format!("entry {sequence} is from a later release ({})", refusal.detail), "upgrade Muster")
        })?;
        let known = events.iter().filter_map(|(_, event)| event.as_ref().ok());
        self.bus.blobs().load(&self.root, known.flat_map(Event::state_payloads).collect()).await?;
        for (time, event) in &events {
            let folded = match event {
                Ok(event) if is_strict => Run::fold(run, *time, event),
                event => Run::fold_leniently(run, *time, event.as_ref().map_err(String::as_str)),
            };
            folded.map_err(|why| self.halt(&format!("at entry {sequence}, {why}"), "upgrade Muster"))?;
        }
        self.advance(sequence, &sealed.bytes);
        Ok(())
    }

    /// The last message on the subject, valid or not.
    async fn end(&self) -> Result<Option<Raw>> {
        if let Some(last) = self.bus.streams().get(Store::Log, Query::Last(&self.subject)).await? {
            return Ok(Some(last));
        }
        // Once a subject's last message is deleted, nats-server 2.9 may say that it has none.
        let (mut end, mut from) = (None, self.first);
        while from > 0
            && let Some(raw) = self.bus.streams().get(Store::Log, Query::Next(&self.subject, from)).await?
        {
            (from, end) = (raw.sequence + 1, Some(raw));
        }
        Ok(end)
    }

    async fn next_entry(&mut self, end: u64) -> Result<Option<(u64, Sealed)>> {
        match self.next_link(end).await? {
            Next::Entry(sequence, sealed) => Ok(Some((sequence, sealed))),
            Next::UnknownLeader(why) => Err(self.halt(&why, UNKNOWN_KEY_REMEDY)),
            Next::End => Ok(None),
        }
    }

    /// Moves up to the next link of the chain, and returns it without passing it.
    async fn next_link(&mut self, end: u64) -> Result<Next> {
        let (mut tail, mut stranger) = (self.tail, None);
        while tail < end {
            let fetched = match self.ahead.pop_front() {
                Some(raw) => Some(raw),
                None => {
                    self.bus.streams().get(Store::Log, Query::Next(&self.subject, self.first.max(tail + 1))).await?
                }
            };
            let Some(raw) = fetched else { break };
            tail = raw.sequence;
            let refusal = match self.open(&raw) {
                Ok((head, _)) if head.previous < self.last || self.off_the_chain.contains(&head.previous) => {
                    self.off_the_chain.insert(raw.sequence);
                    Refusal::new(Cause::Stale, "a copy of an earlier log entry, or one of an owner that was superseded")
                }
                Ok((head, _)) if head.format > FORMAT => {
                    return Err(self.halt(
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
                    return Err(self.halt(&why, &remedy));
                }
                Err(refusal) => refusal,
            };
            // A log whose only key was retired looks like junk from end to end, and to call it empty would run it again.
            let is_suspect =
                refusal.cause == Cause::UnknownKey || (refusal.cause == Cause::RetiredKey && self.last == 0);
            if is_suspect && self.takes_the_run(&raw) {
                stranger.get_or_insert(refusal.detail.clone());
            }
            self.bus.dead_letters().record_junk(&raw, &refusal).await;
        }
        if let Some(why) = stranger {
            return Ok(Next::UnknownLeader(why));
        }
        self.tail = tail;
        Ok(Next::End)
    }

    /// Whether a message is what a leader would write to start or claim the run, if its key were trusted.
    fn takes_the_run(&self, raw: &Raw) -> bool {
        let sealed =
            Sealed::self_signed(Domain::Log, &self.subject, &raw.payload).filter(|sealed| sealed.signer == LEADER);
        let sealed = sealed.filter(|sealed| codec::decode::<Head>(&sealed.bytes).is_ok());
        let events = sealed.and_then(|sealed| decode_events(&sealed.bytes, false).ok()).unwrap_or_default();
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
        (self.last, self.tail, self.last_digest) = (sequence, sequence, digest_of(entry));
        self.length += 1;
    }

    fn halt(&self, why: &str, remedy: &str) -> Error {
        Error::unreadable(format!("cannot replay the log of run {}: {why}", self.run)).help(remedy)
    }

    /// The log ends before an entry that is known to have been stored. A node that is rejoining its cluster may answer
    /// from an old copy, so there this returns after a pause, to look again, until half a minute has gone by.
    async fn await_last_entries(&self, looks: &mut u32) -> Result<()> {
        *looks += 1;
        if *looks > 60 || !self.bus.is_clustered() {
            return Err(self.halt("it has lost its last entries", "restore the broker's data"));
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        Ok(())
    }

    /// Appends events after everything read so far, waiting out any outage.
    pub async fn append(&mut self, mut events: &[(Timestamp, Event)]) -> Result<Appended> {
        let payloads = || events.iter().flat_map(|(_, event)| event.payloads()).collect();
        retry_forever("store a large payload", || self.bus.blobs().store_large(&self.root, payloads())).await?;
        while !events.is_empty() {
            let (bytes, taken) = self.entry_of(events);
            let this = tokio::sync::Mutex::new(&mut *self);
            if retry_forever("append to a run's log", || async { this.lock().await.write(&bytes).await }).await?
                == Appended::Superseded
            {
                return Ok(Appended::Superseded);
            }
            events = &events[taken..];
        }
        Ok(Appended::Stored)
    }

    /// The next entry, and how many of the events it has taken.
    fn entry_of(&self, events: &[(Timestamp, Event)]) -> (Vec<u8>, usize) {
        let encode = |count: usize| {
            let events = events[..count].iter().map(|(time, event)| (*time, event)).collect();
            (codec::encode(&Entry { format: FORMAT, previous: self.last, events }), count)
        };
        // A few events nearly always fit, and then need not be measured one by one.
        if let Some(all) = (events.len() <= 8).then(|| encode(events.len())).filter(|(bytes, _)| bytes.len() < FULL) {
            return all;
        }
        let mut size = 0;
        let full = events.iter().position(|(_, event)| {
            size += codec::encode(event).len();
            size >= FULL && !event.leads_on()
        });
        encode(full.map_or(events.len(), |last| last + 1))
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<Appended> {
        let payload = self.bus.seal_with_others(Domain::Log, &self.subject, bytes.to_vec()).await;
        loop {
            if let Some(sequence) =
                self.bus.streams().put(&self.subject, payload.clone(), Some(self.tail), HeaderMap::new()).await?
            {
                self.advance(sequence, bytes);
                return Ok(Appended::Stored);
            }
            // What is in the way may be junk, a rival, or this very entry from a try whose answer was lost.
            let (before, end) = (self.tail, self.end().await?);
            // The store has gone back, or a node has answered from an old copy. Whoever takes the run next reads it anew.
            if !self.has_last_entry(end.as_ref()).await? {
                return Ok(Appended::Superseded);
            }
            let end = end.map_or(0, |raw| raw.sequence);
            match Box::pin(self.next_link(end)).await? {
                Next::Entry(sequence, sealed) if sealed.bytes == bytes => {
                    self.advance(sequence, bytes);
                    return Ok(Appended::Stored);
                }
                Next::Entry(..) | Next::UnknownLeader(_) => return Ok(Appended::Superseded),
                // Junk that this log had stepped over has been deleted since.
                Next::End if end < before => self.tail = end,
                Next::End if self.tail == before => return Err(refused("another write to the log is under way")),
                Next::End => {}
            }
        }
    }
}

enum Next {
    Entry(u64, Sealed),
    /// A key that is not trusted here has claimed the run. It may be that of a new leader, which others do trust, so to
    /// write after it would fork the log.
    UnknownLeader(String),
    End,
}

/// The error of an event is its name, where it is of a later release.
type Decoded = Vec<(Timestamp, Result<Event, String>)>;

/// The bytes must have passed as a [`Head`].
fn decode_events(bytes: &[u8], is_strict: bool) -> Result<Decoded, Refusal> {
    match codec::decode_checked::<Entry>(bytes) {
        Ok(entry) => Ok(entry.events.into_iter().map(|(time, event)| (time, Ok(event))).collect()),
        Err(refusal) if is_strict => Err(refusal),
        Err(_) => {
            let name =
                |event: &Value| event.as_object().and_then(|event| event.keys().next().cloned()).unwrap_or_default();
            let decode = |(time, event)| (time, codec::decode(&codec::encode(&event)).map_err(|_| name(&event)));
            Ok(codec::decode::<Entry<Value>>(bytes)?.events.into_iter().map(decode).collect())
        }
    }
}

fn digest_of(entry: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(entry);
    hasher.finish()
}
