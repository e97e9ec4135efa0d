//! Notes: the records that an identity keeps for itself about an attempt, such as the starts of a task or the strikes
//! of a run. A note can be rewritten, and expires with its run.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::error::Result;
use crate::protocol::Address;

/// This identity's notes.
#[derive(Clone, Copy)]
pub(crate) struct Notes<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn notes(&self) -> Notes<'_> {
        Notes { bus: self }
    }
}

impl Notes<'_> {
    /// The latest version of this identity's note on an attempt.
    pub async fn get<T: DeserializeOwned + Send>(self, address: &Address, name: &str) -> Result<Option<T>> {
        self.get_of(self.bus.identity(), address, name).await
    }

    /// The latest version of any identity's note on an attempt.
    pub async fn get_of<T: DeserializeOwned + Send>(
        self,
        writer: &str,
        address: &Address,
        name: &str,
    ) -> Result<Option<T>> {
        let subject = self.subject(writer, address, name);
        let open = |raw: &Raw| self.bus.streams().open_record(raw, &[writer]).ok();
        let Some(last) = self.bus.streams().get(StreamKind::Results, Query::Last(&subject)).await? else {
            return Ok(None);
        };
        if let Some(note) = open(&last) {
            return Ok(Some(note));
        }
        // The last message is junk, so look for the latest valid version before it.
        let all = self.bus.streams().scan(StreamKind::Results, &subject, 0, usize::MAX).await?;
        Ok(all.iter().rev().find_map(open))
    }

    pub async fn put(self, address: &Address, name: &str, note: &impl Serialize) -> Result<()> {
        self.bus.streams().put_record(&self.subject(self.bus.identity(), address, name), note).await
    }

    fn subject(self, writer: &str, address: &Address, name: &str) -> String {
        self.bus.subjects.note(writer, address, &format!("{name}-{}", address.attempt))
    }
}
