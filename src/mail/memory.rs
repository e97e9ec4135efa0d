//! The messages that an agent has kept as memories. Only the agent can sign its memories, and all its replicas read the
//! same ones.

use std::fmt;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Mailer, MessageEvent, Occasion};
use crate::bus::{Bus, MemoryCursor, retry_forever};
use crate::error::{Error, Result};
use crate::protocol::{Message, MessageKind, Timestamp};
use crate::text::clip;

/// Something that an agent was told, and by whom.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Memory {
    /// The id of the message, and so of the memory.
    pub message_id: String,
    /// `agent_message`.
    pub source: String,
    /// Who said it.
    pub sender: String,
    /// What kind of message it was.
    pub kind: MessageKind,
    /// What was said.
    pub content: String,
    /// The logical clock when it was said.
    pub sent_tick: u64,
    /// The logical clock when it was kept.
    pub tick: u64,
    /// When it was kept, in RFC 3339.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// Whether its owner has checked it.
    pub status: Standing,
    /// How often its status has changed.
    pub revision: u32,
}

/// What the owner of a memory has found it to be.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Standing {
    /// Only the sender's word.
    #[default]
    Unverified,
    /// True.
    Verified,
    /// False.
    Refuted,
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An agent's memories, as far as they have been read.
#[derive(Default)]
pub(crate) struct MemoryCache {
    cursor: MemoryCursor,
    pub memories: IndexMap<String, Memory>,
}

impl MemoryCache {
    /// Reads the memories that are new, or all of them if the broker has lost what was read before.
    pub async fn catch_up(&mut self, bus: &Bus, owner: &str) -> Result<()> {
        if !bus.memories().is_cursor_valid(&self.cursor).await? {
            *self = Self::default();
        }
        for memory in bus.memories().read_new::<Memory>(owner, &mut self.cursor).await? {
            // The highest revision wins, and not the latest record, because a copy of an old version has a valid
            // signature too.
            if self.memories.get(&memory.message_id).is_none_or(|known| known.revision <= memory.revision) {
                self.memories.insert(memory.message_id.clone(), memory);
            }
        }
        Ok(())
    }
}

impl Mailer {
    /// The newest `limit` memories, oldest first.
    pub async fn memories(&self, limit: usize) -> Result<Vec<Memory>> {
        self.read_memories(|all| all.values().skip(all.len().saturating_sub(limit)).cloned().collect()).await
    }

    /// Brings the cache up to date, and returns what `select` takes from it.
    async fn read_memories<T>(&self, select: impl Fn(&IndexMap<String, Memory>) -> T) -> Result<T> {
        retry_forever("read the memory", || async {
            let mut memory_cache = self.memory_cache.lock().await;
            memory_cache.catch_up(&self.bus, self.name()).await?;
            Ok(select(&memory_cache.memories))
        })
        .await
    }

    /// Keeps a message as a memory. If it is kept already, this returns the memory as it is now.
    pub async fn remember(&self, message: &Message, cause: &Occasion) -> Result<Memory> {
        let memory = Memory {
            message_id: message.id.clone(),
            source: "agent_message".to_owned(),
            sender: message.sender.clone(),
            kind: message.kind,
            content: message.content.clone(),
            sent_tick: message.sent_tick,
            tick: self.tick().await?,
            timestamp: Timestamp::now().to_string(),
            ..Memory::default()
        };
        let stored =
            retry_forever("store a memory", || self.bus.memories().create(&message.id, memory.clone())).await?;
        self.record(MessageEvent::new("remembered", &message.id, cause)).await?;
        Ok(self.read_memories(|all| all.get(&message.id).cloned()).await?.unwrap_or(stored))
    }

    /// Marks a memory as verified or refuted.
    pub async fn mark(&self, id: &str, status: Standing, cause: &Occasion) -> Result<Memory> {
        if status == Standing::Unverified {
            return Err(Error::usage("a memory can be marked `verified` or `refuted`"));
        }
        let unknown = || Error::not_found(format!("`{}` has no memory `{}`", self.name(), clip(id, 200)));
        let mut memory = self.read_memories(|all| all.get(id).cloned()).await?.ok_or_else(unknown)?;
        if memory.status != status {
            memory.status = status;
            memory.revision += 1;
            retry_forever("store a memory", || self.bus.memories().revise(id, &memory)).await?;
        }
        self.record_keyed(MessageEvent::new(&status.to_string(), id, cause), &memory.revision.to_string()).await?;
        Ok(memory)
    }
}
