//! The append-only log of a run. Each entry names its valid predecessor, so junk and copies change nothing.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use super::names::Store;
use super::store::{Query, Raw, refused};
use super::{Bus, Listing, persist};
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
    /// The last entry, if it has been seen only as an announcement.
    announced: Option<Raw>,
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
            announced: None,
        }
    }

    /// Replays a run's log. The run is `None` if the log is empty.
    pub async fn read(bus: &Bus, root: &str, run: &str) -> Result<(Self, Option<Run>)> {
        Self::replay(bus, root, run, bus.listing(root, run).await?).await
    }

    /// Replays the log of a run that may be nested in any other.
    pub async fn find(bus: &Bus, run: &str) -> Result<(Self, Option<Run>)> {
        let listing = bus.find_listing(run).await?;
        let root = listing.as_ref().map_or(run, |listing| &listing.root_id).to_owned();
        Self::replay(bus, &root, run, listing).await
    }

    async fn replay(bus: &Bus, root: &str, run: &str, listing: Option<Listing>) -> Result<(Self, Option<Run>)> {
        let first = listing.as_ref().map_or(0, |listing| listing.first_sequence);
        let (mut log, mut state) = (Self::new(bus, root, run, first), None);
        let mut looks = 0;
        loop {
            log.catch_up(&mut state).await?;
            // Retention removes a finished run's whole log before its record.
            let expired = |listing: &Listing| state.is_none() && listing.status.is_finished();
            if listing.as_ref().is_none_or(|listing| log.last >= listing.last_sequence || expired(listing)) {
                return Ok((log, state));
            }
            log.await_last_entries(&mut looks).await?;
        }
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    /// Folds the entries that are new into `run`, and says whether there were any. Safe to call again after an error.
    pub async fn catch_up(&mut self, run: &mut Option<Run>) -> Result<bool> {
        if let Some(announced) = &self.announced {
            let stored = self.bus.get(Store::Log, Query::At(announced.sequence)).await?;
            if stored.is_none_or(|stored| stored.payload != announced.payload) {
                (*self, *run) = (Self::new(&self.bus, &self.root, &self.run, 0), None);
            }
            self.announced = None;
        }
        let (before, end) = (self.last, self.end().await?);
        while let Some((sequence, sealed)) = self.next_entry(end).await? {
            self.fold(sequence, &sealed, run).await?;
        }
        Ok(self.last != before)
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
                self.announced = Some(announced.clone());
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    async fn fold(&mut self, sequence: u64, sealed: &Sealed, run: &mut Option<Run>) -> Result<()> {
        let entry: Entry = codec::decode_checked(&sealed.bytes).map_err(|refusal| {
            self.halt(&format!("entry {sequence} is from a later release ({})", refusal.detail), "upgrade Muster")
        })?;
        self.bus.load(&self.root, entry.events.iter().flat_map(|(_, event)| event.payloads()).collect()).await?;
        for (time, event) in &entry.events {
            Run::fold(run, *time, event)
                .map_err(|why| self.halt(&format!("at entry {sequence}, {why}"), "upgrade Muster"))?;
        }
        self.advance(sequence);
        Ok(())
    }

    async fn end(&self) -> Result<u64> {
        if let Some(last) = self.bus.get(Store::Log, Query::Last(&self.subject)).await? {
            return Ok(last.sequence);
        }
        // Once a subject's last message is deleted, nats-server 2.9 may say that it has none.
        let mut end = 0;
        while self.first > 0
            && let Some(raw) = self.bus.get(Store::Log, Query::Next(&self.subject, self.first.max(end + 1))).await?
        {
            end = raw.sequence;
        }
        Ok(end)
    }

    /// Moves up to the next link of the chain, and returns it without passing it.
    async fn next_entry(&mut self, end: u64) -> Result<Option<(u64, Sealed)>> {
        let (mut tail, mut stranger) = (self.tail, None);
        while tail < end
            && let Some(raw) = self.bus.get(Store::Log, Query::Next(&self.subject, self.first.max(tail + 1))).await?
        {
            tail = raw.sequence;
            let refusal = match self.open(&raw) {
                Ok((head, _)) if head.previous < self.last => {
                    Refusal::new(Cause::Stale, "a copy of an earlier log entry")
                }
                Ok((head, _)) if head.format > FORMAT => {
                    return Err(self.halt(
                        &format!("it has format {}, and this release reads {FORMAT}", head.format),
                        "upgrade Muster",
                    ));
                }
                Ok((head, sealed)) if head.previous == self.last => return Ok(Some((raw.sequence, sealed))),
                Ok((head, _)) => {
                    let why = format!(
                        "entry {} follows entry {}, which is gone or does not verify",
                        raw.sequence, head.previous
                    );
                    return Err(self.halt(&why, RESTORE_KEY));
                }
                Err(refusal) => refusal,
            };
            if matches!(refusal.cause, Cause::UnknownKey | Cause::RetiredKey) && self.last == 0 && begins_a_log(&raw) {
                stranger.get_or_insert(refusal.detail.clone());
            }
            self.bus.note_junk(&raw, &refusal).await;
        }
        // A log whose only key was removed looks like junk from end to end. To call it empty would run it again.
        if let Some(why) = stranger {
            return Err(self.halt(&why, RESTORE_KEY));
        }
        self.tail = tail;
        Ok(None)
    }

    fn open(&self, raw: &Raw) -> Result<(Head, Sealed), Refusal> {
        let sealed = Sealed::open(&self.bus.credentials.keyring, Domain::Log, &self.subject, &raw.payload, raw.time)?;
        if sealed.signer != LEADER {
            return Err(Refusal::new(Cause::NotAllowed, format!("`{}` may not write a run's log", sealed.signer)));
        }
        Ok((codec::decode(&sealed.bytes)?, sealed))
    }

    fn advance(&mut self, sequence: u64) {
        if self.last == 0 {
            self.first = sequence;
        }
        (self.last, self.tail) = (sequence, sequence);
    }

    fn halt(&self, why: &str, remedy: &str) -> Error {
        Error::unreadable(format!("cannot replay the log of run {}: {why}", self.run)).help(remedy)
    }

    /// The log ends before an entry that is known to have been stored. A node that is rejoining its cluster may answer
    /// from an old copy, so there this returns after a pause, to look again, until half a minute has gone by.
    async fn await_last_entries(&self, looks: &mut u32) -> Result<()> {
        *looks += 1;
        if *looks > 60 || self.bus.client.server_info().cluster.is_none() {
            return Err(self.halt("it has lost its last entries", "restore the broker's data"));
        }
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        Ok(())
    }

    /// Appends events after everything read so far, waiting out any outage.
    pub async fn append(&mut self, mut events: &[(Timestamp, Event)]) -> Result<Appended> {
        let payloads = || events.iter().flat_map(|(_, event)| event.payloads()).collect();
        persist("store a large payload", || self.bus.spill(&self.root, payloads())).await?;
        while !events.is_empty() {
            let (bytes, taken) = self.entry_of(events);
            let this = tokio::sync::Mutex::new(&mut *self);
            if persist("append to a run's log", || async { this.lock().await.write(&bytes).await }).await?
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
        let mut looks = 0;
        loop {
            if let Some(sequence) =
                self.bus.put(&self.subject, payload.clone(), Some(self.tail), HeaderMap::new()).await?
            {
                self.advance(sequence);
                return Ok(Appended::Stored);
            }
            // What is in the way may be junk, a rival, or this very entry from a try whose answer was lost.
            let (before, end) = (self.tail, self.end().await?);
            match Box::pin(self.next_entry(end)).await? {
                Some((sequence, sealed)) if sealed.bytes == bytes => {
                    self.advance(sequence);
                    return Ok(Appended::Stored);
                }
                Some(_) => return Ok(Appended::Superseded),
                None if end < self.last => self.await_last_entries(&mut looks).await?,
                // Junk that this log had stepped over has been deleted since.
                None if end < before => self.tail = end,
                None if self.tail == before => return Err(refused("another write to the log is under way")),
                None => {}
            }
        }
    }
}

const RESTORE_KEY: &str = "if a leader's key was removed from identities.toml, put it back under `retired`";

fn begins_a_log(raw: &Raw) -> bool {
    let sealed = Sealed::unverified(&raw.payload).ok().filter(|sealed| sealed.signer == LEADER);
    let entry = sealed.and_then(|sealed| codec::decode::<Entry>(&sealed.bytes).ok());
    entry.is_some_and(|entry| entry.previous == 0 && matches!(entry.events.first(), Some((_, Event::Started(_)))))
}
