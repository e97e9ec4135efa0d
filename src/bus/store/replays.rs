//! What `muster replay` has found. Only the operator writes it.
//!
//! A replay has one record in the index stream, with its settings and its totals. The comparison of each case is a note
//! of the run that replayed it, so it expires, and is forgotten, with that run.

use async_nats::HeaderMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Address, OPERATOR, Timestamp};

const VERSION: u32 = 1;

/// The content is JSON text, so that the users' values in it keep their form.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    json: String,
}

#[derive(Clone, Copy)]
pub(crate) struct Replays<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn replays(&self) -> Replays<'_> {
        Replays { bus: self }
    }
}

impl Replays<'_> {
    pub async fn put(self, id: &str, replay: &impl Serialize) -> Result<()> {
        self.write(&self.subject(Token(id)), replay).await.map(drop)
    }

    pub async fn get<T: DeserializeOwned>(self, id: &str) -> Result<Option<T>> {
        let stored = self.bus.streams().get(StreamKind::Index, Query::Last(&self.subject(Token(id)))).await?;
        Ok(stored.and_then(|raw| self.open(&raw)))
    }

    /// All replays, in the order of their last change.
    pub async fn list<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let stored = self.bus.streams().scan(StreamKind::Index, &self.subject("*"), 0, usize::MAX).await?;
        Ok(stored.iter().filter_map(|raw| self.open(raw)).collect())
    }

    /// Removes the replays whose last change is old.
    pub async fn remove_old(self, is_old: impl Fn(Timestamp) -> bool) -> Result<()> {
        self.bus.index().remove_old(&self.subject("*"), is_old).await
    }

    /// Returns the comparison's sequence, which is one of the stream of results.
    pub async fn put_case(self, id: &str, run: &str, case: &impl Serialize) -> Result<u64> {
        self.write(&self.case_subject(id, run), case).await
    }

    pub async fn case<T: DeserializeOwned>(self, id: &str, run: &str) -> Result<Option<T>> {
        let stored = self.bus.streams().get(StreamKind::Results, Query::Last(&self.case_subject(id, run))).await?;
        Ok(stored.and_then(|raw| self.open(&raw)))
    }

    /// The comparisons between two sequences, oldest first. One that was written twice is there twice.
    pub async fn cases<T: DeserializeOwned>(self, id: &str, first: u64, last: u64) -> Result<Vec<T>> {
        let filter = self.bus.subjects.prefixed(format_args!("note.*.*.{OPERATOR}.{}.comparison", Token(id)));
        let stored = self.bus.streams().scan_range(StreamKind::Results, &filter, first.max(1)..=last, Some).await?;
        Ok(stored.into_iter().filter_map(|raw| self.open(&raw)).collect())
    }

    async fn write(self, subject: &str, content: &impl Serialize) -> Result<u64> {
        let json = serde_json::to_string(content).expect("the runtime's types are valid JSON");
        let streams = self.bus.streams();
        let record = streams.seal_record(subject, &Record { version: VERSION, json });
        streams.put(subject, record, None, HeaderMap::new()).await?.ok_or_else(|| broker_error("it was not stored"))
    }

    /// Junk is skipped, and so is a record of a later release.
    fn open<T: DeserializeOwned>(self, raw: &Raw) -> Option<T> {
        let record: Record = self.bus.streams().open_record(raw, &[OPERATOR]).ok()?;
        serde_json::from_str(&record.json).ok().filter(|_| record.version <= VERSION)
    }

    fn subject(self, token: impl std::fmt::Display) -> String {
        self.bus.subjects.prefixed(format_args!("index.replay.{token}"))
    }

    /// The replay's id stands where other notes have their task's.
    fn case_subject(self, id: &str, run: &str) -> String {
        self.bus.subjects.note(OPERATOR, &Address { task: id.to_owned(), ..Address::of_run(run, run) }, "comparison")
    }
}
