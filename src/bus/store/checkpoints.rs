//! Checkpoints: create-only records of the finished parts of a task. All attempts at the task share them, and they
//! expire with the run.

use serde::{Deserialize, Serialize};

use super::mail::MailRecordKind;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::error::{Error, Result};
use crate::protocol::{Address, Payload, Usage, digest};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// The attempt that did the work.
    pub attempt: u32,
    pub value: Payload,
    /// What the work has streamed, as a string.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Payload>,
    /// What the work has recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// For a call to a model: a [`CallRecord`](crate::chat::record::CallRecord), as text. It is no payload, so that it
    /// neither counts against the limit of the value nor takes a write of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<String>,
}

impl Checkpoint {
    fn payloads(&self) -> Vec<&Payload> {
        [&self.value].into_iter().chain(&self.text).collect()
    }
}

/// Chunks are stored under a run. The handler of a message has no run, so each of its checkpoints must fit into one
/// NATS message.
const MAX_BYTES_OUTSIDE_A_RUN: u64 = 256 * 1024;

/// How the last token of a checkpoint's subject begins. The other notes on a task have subjects beside it.
const PREFIX: &str = "once-";

/// The store of checkpoints.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoints<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn checkpoints(&self) -> Checkpoints<'_> {
        Checkpoints { bus: self }
    }
}

impl Checkpoints<'_> {
    pub async fn get(self, address: &Address, name: &str) -> Result<Option<Checkpoint>> {
        let found = self.get_of(self.bus.identity(), address, name).await?;
        self.bus.blobs().load(&address.root, found.iter().flat_map(Checkpoint::payloads).collect()).await?;
        Ok(found)
    }

    /// A checkpoint that `agent` has signed. Its payloads are not loaded.
    pub async fn get_of(self, agent: &str, address: &Address, name: &str) -> Result<Option<Checkpoint>> {
        let (kind, subject) = self.location(agent, address, name);
        let open = |raw: &Raw| self.bus.streams().open_record::<Checkpoint>(raw, &[agent]);
        Ok(self.bus.streams().first_valid(kind, &subject, open).await?.found())
    }

    /// The first checkpoint of a task in a run that is stored at the sequence `from` or later, with its own sequence.
    /// Its payloads are not loaded.
    #[cfg(feature = "cli")]
    pub async fn next_of(self, agent: &str, address: &Address, mut from: u64) -> Result<Option<(u64, Checkpoint)>> {
        let of_task = self.bus.subjects.note(agent, address, "");
        let filter = format!("{of_task}*");
        while let Some(raw) = self.bus.streams().get(StreamKind::Results, Query::Next(&filter, from)).await? {
            if raw.subject.strip_prefix(&of_task).is_some_and(|name| name.starts_with(PREFIX))
                && let Ok(checkpoint) = self.bus.streams().open_record(&raw, &[agent])
            {
                return Ok(Some((raw.sequence, checkpoint)));
            }
            from = raw.sequence + 1;
        }
        Ok(None)
    }

    /// Stores a value unless the task already has a checkpoint of that name. Returns whichever came first.
    pub async fn create(self, address: &Address, name: &str, checkpoint: &Checkpoint) -> Result<Checkpoint> {
        let size = checkpoint.value.size();
        if address.is_in_run() {
            self.bus.blobs().store_large(&address.root, checkpoint.payloads()).await?;
        } else if size > MAX_BYTES_OUTSIDE_A_RUN {
            return Err(Error::usage(format!("it has {size} bytes, and the handler of a message may keep 256 KiB")));
        }
        let (kind, subject) = self.location(self.bus.identity(), address, name);
        let winner = self.bus.streams().create_record(kind, &subject, checkpoint.clone()).await?;
        self.bus.blobs().load(&address.root, winner.payloads()).await?;
        Ok(winner)
    }

    /// The stream and the subject of a checkpoint. The name is hashed, because users choose it and it may be of any
    /// length.
    fn location(self, agent: &str, address: &Address, name: &str) -> (StreamKind, String) {
        let name = format!("{PREFIX}{}", &digest(name.as_bytes())[..32]);
        if address.is_in_run() {
            (StreamKind::Results, self.bus.subjects.note(agent, address, &name))
        } else {
            (StreamKind::Mail, self.bus.mail().subject(MailRecordKind::Notes, agent, &address.task, name))
        }
    }
}
