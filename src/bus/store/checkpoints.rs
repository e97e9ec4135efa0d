//! Create-only records of the parts of a task that are finished. They hold for every attempt, and expire with the run.

use serde::{Deserialize, Serialize};

use crate::bus::nats::subjects::Store;
use crate::bus::{Bus, MailRecordKind};
use crate::error::{Error, Result};
use crate::protocol::{Address, Payload, digest};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// The attempt that did the work.
    pub attempt: u32,
    pub value: Payload,
}

/// The handler of a message has no run to keep chunks under, so its checkpoints must each fit one NATS message.
const LARGEST_OF_A_MESSAGE: u64 = 256 * 1024;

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
        let ((store, subject), open) = (self.location(address, name), |raw: &_| {
            self.bus.streams().open_record::<Checkpoint>(raw, &[self.bus.identity()])
        });
        let (found, _) = self.bus.streams().first_valid(store, &subject, open).await?;
        self.bus.blobs().load(&address.root, found.iter().map(|found| &found.value).collect()).await?;
        Ok(found)
    }

    /// Stores a value unless the name has one, and returns the one that holds.
    pub async fn create(self, address: &Address, name: &str, value: &Payload) -> Result<Checkpoint> {
        match value.size() {
            _ if address.is_in_run() => self.bus.blobs().store_large(&address.root, vec![value]).await?,
            ..=LARGEST_OF_A_MESSAGE => {}
            size => {
                return Err(Error::usage(format!(
                    "it has {size} bytes, and the handler of a message may keep 256 KiB"
                )));
            }
        }
        let (store, subject) = self.location(address, name);
        let kept = self
            .bus
            .streams()
            .create_record(store, &subject, Checkpoint { attempt: address.attempt, value: value.clone() })
            .await?;
        self.bus.blobs().load(&address.root, vec![&kept.value]).await.map(|()| kept)
    }

    /// The name is a user's text, of any length.
    fn location(self, address: &Address, name: &str) -> (Store, String) {
        let name = format!("once-{}", &digest(name.as_bytes())[..32]);
        match address.is_in_run() {
            true => (Store::Results, self.bus.names.note(self.bus.identity(), address, &name)),
            false => {
                (Store::Mail, self.bus.mail().subject(MailRecordKind::Notes, self.bus.identity(), &address.task, name))
            }
        }
    }
}
