//! Create-only records of the parts of a task that are finished. They hold for every attempt, and expire with the run.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use super::Bus;
use super::names::Store;
use super::store::refused;
use crate::error::Result;
use crate::protocol::{Address, Payload, digest};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// The attempt that did the work.
    pub attempt: u32,
    pub value: Payload,
}

impl Bus {
    pub async fn checkpoint(&self, address: &Address, name: &str) -> Result<Option<Checkpoint>> {
        Ok(self.first_checkpoint(address, &self.checkpoint_subject(address, name)).await?.0)
    }

    /// Stores a value unless the name has one, and returns the one that holds.
    pub async fn keep(&self, address: &Address, name: &str, value: &Payload) -> Result<Checkpoint> {
        self.spill(&address.root, vec![value]).await?;
        let (subject, mut after) = (self.checkpoint_subject(address, name), 0);
        let own = Checkpoint { attempt: address.attempt, value: value.clone() };
        while self.put(&subject, self.seal_record(&subject, &own), Some(after), HeaderMap::new()).await?.is_none() {
            match self.first_checkpoint(address, &subject).await? {
                (Some(winner), _) => return Ok(winner),
                (None, last) if last == after => return Err(refused("another write to the checkpoint is under way")),
                (None, last) => after = last,
            }
        }
        Ok(own)
    }

    async fn first_checkpoint(&self, address: &Address, subject: &str) -> Result<(Option<Checkpoint>, u64)> {
        let open = |raw: &_| self.open_record::<Checkpoint>(raw, &[self.identity()]);
        let (found, last) = self.first_valid(Store::Results, subject, open).await?;
        self.load(&address.root, found.iter().map(|found| &found.value).collect()).await?;
        Ok((found, last))
    }

    /// The name is a user's text, of any length.
    fn checkpoint_subject(&self, address: &Address, name: &str) -> String {
        self.names.note(self.identity(), address, &format!("once-{}", &digest(name.as_bytes())[..32]))
    }
}
