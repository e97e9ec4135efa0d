//! Agents' memories. Each version of a memory is one record, and none expires.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::subjects::Token;
use crate::error::{Error, Result};
use crate::protocol::{Cause, Timestamp};

/// How far an agent's memories have been read: the sequence of the last record, and the time at which it was stored.
#[derive(Default)]
pub(crate) struct MemoryCursor(Option<(u64, Timestamp)>);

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
        self.bus
            .streams()
            .create_record(StreamKind::Memory, &self.subject(self.bus.identity(), Token(id)), memory)
            .await
    }

    /// Stores a new version of a memory.
    pub async fn revise(self, id: &str, memory: &impl Serialize) -> Result<()> {
        self.bus.streams().put_record(&self.subject(self.bus.identity(), Token(id)), memory).await
    }

    /// Whether the broker still has the last record that a cursor has read. After a restore from an older backup, it
    /// may not.
    pub async fn is_cursor_valid(self, cursor: &MemoryCursor) -> Result<bool> {
        match cursor.0 {
            Some((sequence, time)) => self.bus.streams().still_has(StreamKind::Memory, sequence, time).await,
            None => Ok(true),
        }
    }

    /// Returns the versions of an agent's memories that were stored after `cursor`, and moves the cursor past them.
    pub async fn read_new<T: DeserializeOwned>(self, owner: &str, cursor: &mut MemoryCursor) -> Result<Vec<T>> {
        let from = cursor.0.map_or(0, |(sequence, _)| sequence + 1);
        let stored = self.bus.streams().scan(StreamKind::Memory, &self.subject(owner, "*"), from, usize::MAX).await?;
        let mut memories = Vec::new();
        for raw in &stored {
            match self.bus.streams().open_owned_record(raw) {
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
        if let Some(last) = stored.last() {
            cursor.0 = Some((last.sequence, last.time));
        }
        Ok(memories)
    }

    fn subject(self, owner: &str, id: impl Display) -> String {
        self.bus.subjects.prefixed(format_args!("memory.{owner}.{id}"))
    }
}
