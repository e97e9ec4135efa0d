//! What is stored about messages: their events, their handlers' notes, memories, and the logical clock.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::{Store, Token};
use crate::error::{Error, Result};
use crate::protocol::{Cause, OPERATOR, Refusal, Timestamp};

/// The subjects of these records name their writer, and a record that anybody else has signed is junk.
#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    Events,
    Notes,
}

/// The sequence and the time of the last message that was read.
#[derive(Default)]
pub(crate) struct MemoryCursor(Option<(u64, Timestamp)>);

impl Bus {
    pub(super) fn shelf(&self, shelf: Shelf, writer: &str, id: &str, name: impl std::fmt::Display) -> String {
        let kind = if matches!(shelf, Shelf::Events) { "mail" } else { "mailnote" };
        self.names.subject(format_args!("{kind}.{writer}.{}.{name}", Token(id)))
    }

    /// Stores a record about a message unless this identity has one of that name, and returns the one that holds.
    pub async fn file_once<T: Serialize + DeserializeOwned>(
        &self,
        shelf: Shelf,
        id: &str,
        name: &str,
        record: T,
    ) -> Result<T> {
        self.create_record(Store::Mail, &self.shelf(shelf, self.identity(), id, name), record).await
    }

    /// This identity's own record about a message.
    pub async fn filed<T: DeserializeOwned>(&self, shelf: Shelf, id: &str, name: &str) -> Result<Option<T>> {
        Ok(self
            .first_valid(Store::Mail, &self.shelf(shelf, self.identity(), id, name), |raw| self.open_own(raw))
            .await?
            .0)
    }

    /// Everybody's events about a message, oldest first, each with its writer.
    pub async fn events_of<T: DeserializeOwned>(&self, id: &str) -> Result<Vec<(String, T)>> {
        let stored = self.scan(Store::Mail, &self.shelf(Shelf::Events, "*", id, "*"), 0, usize::MAX).await?;
        Ok(stored.iter().filter_map(|raw| Some((writer(raw).to_owned(), self.open_own(raw).ok()?))).collect())
    }

    /// Shows events to `see`, newest first, for as long as it wants more.
    pub async fn recent_events<T: DeserializeOwned>(&self, mut see: impl FnMut(T) -> bool) -> Result<()> {
        let state = self.stream(Store::Mail).await?.get_info().await.map_err(refused)?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored = sequences.map(|sequence| self.get(Store::Mail, Query::At(sequence))).buffered(32);
        while let Some(found) = stored.try_next().await? {
            let event = found
                .filter(|raw| raw.subject.split('.').nth(2) == Some("mail"))
                .and_then(|raw| self.open_own(&raw).ok());
            if event.is_some_and(|event| !see(event)) {
                break;
            }
        }
        Ok(())
    }

    /// Stores a memory unless there is one with that id, and returns its first version.
    pub async fn create_memory<T: Serialize + DeserializeOwned>(&self, id: &str, memory: T) -> Result<T> {
        self.create_record(Store::Memory, &self.memory(self.identity(), Token(id)), memory).await
    }

    pub async fn revise_memory(&self, id: &str, memory: &impl Serialize) -> Result<()> {
        self.put_record(&self.memory(self.identity(), Token(id)), memory).await
    }

    /// Whether what was read up to a cursor is still stored. It is not once the broker is restored from an older copy.
    pub async fn memories_hold(&self, cursor: &MemoryCursor) -> Result<bool> {
        match cursor.0 {
            Some((sequence, time)) => self.still_has(Store::Memory, sequence, time).await,
            None => Ok(true),
        }
    }

    /// The versions of an agent's memories that were stored after `cursor`, which moves past them.
    pub async fn new_memories<T: DeserializeOwned>(&self, owner: &str, cursor: &mut MemoryCursor) -> Result<Vec<T>> {
        let from = cursor.0.map_or(0, |(sequence, _)| sequence + 1);
        let stored = self.scan(Store::Memory, &self.memory(owner, "*"), from, usize::MAX).await?;
        let mut memories = Vec::new();
        for raw in &stored {
            match self.open_own(raw) {
                Ok(memory) => memories.push(memory),
                Err(refusal) if refusal.cause == Cause::UnknownVersion => {
                    return Err(Error::unreadable(format!("cannot read the memory of `{owner}`: {}", refusal.detail))
                        .help("upgrade Muster"));
                }
                Err(refusal) => {
                    self.check_for_lost_key(raw, &refusal, owner, &format!("the memory of `{owner}`"))?;
                    self.note_junk(raw, &refusal).await;
                }
            }
        }
        cursor.0 = stored.last().map(|raw| (raw.sequence, raw.time)).or(cursor.0);
        Ok(memories)
    }

    fn memory(&self, owner: &str, id: impl std::fmt::Display) -> String {
        self.names.subject(format_args!("memory.{owner}.{id}"))
    }

    fn open_own<T: DeserializeOwned>(&self, raw: &Raw) -> Result<T, Refusal> {
        self.open_record(raw, &[writer(raw)])
    }

    /// The system's logical clock.
    pub async fn tick(&self) -> Result<u64> {
        Ok(self.read_clock().await?.0)
    }

    /// Moves the clock on, and returns where it then stands. Of two callers at once, each moves it.
    pub async fn advance_clock(&self, by: u64) -> Result<u64> {
        let (subject, mut before) = (self.names.subject("clock.now"), None);
        loop {
            let (now, after) = self.read_clock().await?;
            if before.replace(after) == Some(after) {
                return Err(refused("another write is under way"));
            }
            let next = now.checked_add(by).ok_or_else(|| Error::usage("the clock cannot go that far"))?;
            let record = self.seal_record(&subject, &Reading { tick: next, after });
            if self.put(&subject, record, Some(after), async_nats::HeaderMap::new()).await?.is_some() {
                return Ok(next);
            }
        }
    }

    /// The tick, and the last sequence on its subject. The last reading counts only if it follows on from the
    /// message before it, which a copy does not. Otherwise the highest does.
    async fn read_clock(&self) -> Result<(u64, u64)> {
        let subject = self.names.subject("clock.now");
        let open = |raw: &Raw| self.open_record::<Reading>(raw, &[OPERATOR]).ok();
        let Some(last) = self.get(Store::Memory, Query::Last(&subject)).await? else { return Ok((0, 0)) };
        if let Err(refusal) = self.open_record::<Reading>(&last, &[OPERATOR]) {
            self.check_for_lost_key(&last, &refusal, OPERATOR, "the logical clock")?;
        }
        if let Some(reading) = open(&last) {
            let next = self.get(Store::Memory, Query::Next(&subject, reading.after + 1)).await?;
            if next.is_some_and(|next| next.sequence == last.sequence) {
                return Ok((reading.tick, last.sequence));
            }
        }
        let all = self.scan(Store::Memory, &subject, 0, usize::MAX).await?;
        Ok((
            all.iter().filter_map(open).map(|reading| reading.tick).max().unwrap_or(0),
            all.last().map_or(0, |raw| raw.sequence),
        ))
    }
}

#[derive(Serialize, serde::Deserialize)]
struct Reading {
    tick: u64,
    after: u64,
}

fn writer(raw: &Raw) -> &str {
    raw.subject.split('.').nth(3).unwrap_or_default()
}
