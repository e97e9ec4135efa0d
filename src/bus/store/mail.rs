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
pub(crate) enum MailRecordKind {
    Events,
    Notes,
}

/// The sequence and the time of the last message that was read.
#[derive(Default)]
pub(crate) struct MemoryCursor(Option<(u64, Timestamp)>);

/// The records about messages between agents.
#[derive(Clone, Copy)]
pub(crate) struct Mail<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn mail(&self) -> Mail<'_> {
        Mail { bus: self }
    }
}

impl Mail<'_> {
    pub(super) fn subject(self, shelf: MailRecordKind, writer: &str, id: &str, name: impl std::fmt::Display) -> String {
        let kind = if matches!(shelf, MailRecordKind::Events) { "mail" } else { "mailnote" };
        self.bus.names.subject(format_args!("{kind}.{writer}.{}.{name}", Token(id)))
    }

    /// Stores a record about a message unless this identity has one of that name, and returns the one that holds.
    pub async fn create<T: Serialize + DeserializeOwned>(
        self,
        shelf: MailRecordKind,
        id: &str,
        name: &str,
        record: T,
    ) -> Result<T> {
        self.bus.streams().create_record(Store::Mail, &self.subject(shelf, self.bus.identity(), id, name), record).await
    }

    /// This identity's own record about a message.
    pub async fn get<T: DeserializeOwned>(self, shelf: MailRecordKind, id: &str, name: &str) -> Result<Option<T>> {
        Ok(self
            .bus
            .streams()
            .first_valid(Store::Mail, &self.subject(shelf, self.bus.identity(), id, name), |raw| self.open_own(raw))
            .await?
            .0)
    }

    /// Everybody's events about a message, oldest first, each with its writer.
    pub async fn events_of<T: DeserializeOwned>(self, id: &str) -> Result<Vec<(String, T)>> {
        let stored = self
            .bus
            .streams()
            .scan(Store::Mail, &self.subject(MailRecordKind::Events, "*", id, "*"), 0, usize::MAX)
            .await?;
        Ok(stored.iter().filter_map(|raw| Some((writer(raw).to_owned(), self.open_own(raw).ok()?))).collect())
    }

    /// Shows events to `see`, newest first, for as long as it wants more.
    pub async fn recent_events<T: DeserializeOwned>(self, mut see: impl FnMut(T) -> bool) -> Result<()> {
        let state = self.bus.streams().stream(Store::Mail).await?.get_info().await.map_err(refused)?.state;
        let sequences = stream::iter((state.first_sequence.max(1)..=state.last_sequence).rev());
        let mut stored =
            sequences.map(|sequence| self.bus.streams().get(Store::Mail, Query::At(sequence))).buffered(32);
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

    fn open_own<T: DeserializeOwned>(self, raw: &Raw) -> Result<T, Refusal> {
        self.bus.streams().open_record(raw, &[writer(raw)])
    }
}

/// The system's logical clock, by which messages are delayed.
#[derive(Clone, Copy)]
pub(crate) struct LogicalClock<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn logical_clock(&self) -> LogicalClock<'_> {
        LogicalClock { bus: self }
    }
}

impl LogicalClock<'_> {
    /// The system's logical clock.
    pub async fn now(self) -> Result<u64> {
        Ok(self.read().await?.0)
    }

    /// Moves the clock on, and returns where it then stands. Of two callers at once, each moves it.
    pub async fn advance(self, by: u64) -> Result<u64> {
        let (subject, mut before) = (self.bus.names.subject("clock.now"), None);
        loop {
            let (now, after) = self.read().await?;
            if before.replace(after) == Some(after) {
                return Err(refused("another write is under way"));
            }
            let next = now.checked_add(by).ok_or_else(|| Error::usage("the clock cannot go that far"))?;
            let record = self.bus.streams().seal_record(&subject, &Reading { tick: next, after });
            if self.bus.streams().put(&subject, record, Some(after), async_nats::HeaderMap::new()).await?.is_some() {
                return Ok(next);
            }
        }
    }

    /// The tick, and the last sequence on its subject. The last reading counts only if it follows on from the
    /// message before it, which a copy does not. Otherwise the highest does.
    async fn read(self) -> Result<(u64, u64)> {
        let subject = self.bus.names.subject("clock.now");
        let open = |raw: &Raw| self.bus.streams().open_record::<Reading>(raw, &[OPERATOR]).ok();
        let Some(last) = self.bus.streams().get(Store::Memory, Query::Last(&subject)).await? else { return Ok((0, 0)) };
        if let Err(refusal) = self.bus.streams().open_record::<Reading>(&last, &[OPERATOR]) {
            self.bus.check_for_lost_key(&last, &refusal, OPERATOR, "the logical clock")?;
        }
        if let Some(reading) = open(&last) {
            let next = self.bus.streams().get(Store::Memory, Query::Next(&subject, reading.after + 1)).await?;
            if next.is_some_and(|next| next.sequence == last.sequence) {
                return Ok((reading.tick, last.sequence));
            }
        }
        let all = self.bus.streams().scan(Store::Memory, &subject, 0, usize::MAX).await?;
        Ok((
            all.iter().filter_map(open).map(|reading| reading.tick).max().unwrap_or(0),
            all.last().map_or(0, |raw| raw.sequence),
        ))
    }
}

/// The store of agents' memories.
#[derive(Clone, Copy)]
pub(crate) struct Memories<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn memories(&self) -> Memories<'_> {
        Memories { bus: self }
    }
}

impl Memories<'_> {
    /// Stores a memory unless there is one with that id, and returns its first version.
    pub async fn create<T: Serialize + DeserializeOwned>(self, id: &str, memory: T) -> Result<T> {
        self.bus.streams().create_record(Store::Memory, &self.subject(self.bus.identity(), Token(id)), memory).await
    }

    pub async fn revise(self, id: &str, memory: &impl Serialize) -> Result<()> {
        self.bus.streams().put_record(&self.subject(self.bus.identity(), Token(id)), memory).await
    }

    /// Whether what was read up to a cursor is still stored. It is not once the broker is restored from an older copy.
    pub async fn is_cursor_valid(self, cursor: &MemoryCursor) -> Result<bool> {
        match cursor.0 {
            Some((sequence, time)) => self.bus.streams().still_has(Store::Memory, sequence, time).await,
            None => Ok(true),
        }
    }

    /// The versions of an agent's memories that were stored after `cursor`, which moves past them.
    pub async fn read_new<T: DeserializeOwned>(self, owner: &str, cursor: &mut MemoryCursor) -> Result<Vec<T>> {
        let from = cursor.0.map_or(0, |(sequence, _)| sequence + 1);
        let stored = self.bus.streams().scan(Store::Memory, &self.subject(owner, "*"), from, usize::MAX).await?;
        let mut memories = Vec::new();
        for raw in &stored {
            match self.bus.mail().open_own(raw) {
                Ok(memory) => memories.push(memory),
                Err(refusal) if refusal.cause == Cause::UnknownVersion => {
                    return Err(Error::unreadable(format!("cannot read the memory of `{owner}`: {}", refusal.detail))
                        .help("upgrade Muster"));
                }
                Err(refusal) => {
                    self.bus.check_for_lost_key(raw, &refusal, owner, &format!("the memory of `{owner}`"))?;
                    self.bus.dead_letters().record_junk(raw, &refusal).await;
                }
            }
        }
        cursor.0 = stored.last().map(|raw| (raw.sequence, raw.time)).or(cursor.0);
        Ok(memories)
    }

    fn subject(self, owner: &str, id: impl std::fmt::Display) -> String {
        self.bus.names.subject(format_args!("memory.{owner}.{id}"))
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
