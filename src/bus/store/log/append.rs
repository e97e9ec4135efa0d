//! Appending to a run's log, and finding out that another owner has taken the run.

use super::entry::encode_entry;
use super::{Log, Next};
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::broker_error;
use crate::bus::retry_forever;
use crate::error::Result;
use crate::protocol::{Domain, Timestamp};
use crate::run::Event;

#[derive(Debug, PartialEq)]
pub(crate) enum Appended {
    Stored,
    /// Another owner has written first, or the broker has lost entries. This owner must stop.
    Superseded,
}

impl Log {
    /// Appends events after everything that has been read so far, and retries through any outage. Events that do not
    /// fit into one entry are stored as several.
    pub async fn append(&mut self, mut events: &[(Timestamp, Event)]) -> Result<Appended> {
        let payloads = || events.iter().flat_map(|(_, event)| event.payloads()).collect();
        retry_forever("store a large payload", || self.bus.blobs().store_large(&self.root, payloads())).await?;
        while !events.is_empty() {
            let (bytes, count) = encode_entry(self.last, events);
            // The mutex is never contended. It only lets the future of each try borrow the log mutably.
            let log = tokio::sync::Mutex::new(&mut *self);
            let write = || async { log.lock().await.write_entry(&bytes).await };
            if retry_forever("append to a run's log", write).await? == Appended::Superseded {
                return Ok(Appended::Superseded);
            }
            events = &events[count..];
        }
        Ok(Appended::Stored)
    }

    async fn write_entry(&mut self, bytes: &[u8]) -> Result<Appended> {
        let payload = self.bus.seal_in_batch(Domain::Log, &self.subject, bytes.to_vec()).await;
        loop {
            if let Some(sequence) =
                self.bus.streams().append(StreamKind::Log, &self.subject, payload.clone(), self.tail).await?
            {
                self.advance(sequence, bytes);
                return Ok(Appended::Stored);
            }
            // The subject does not end where it was expected to. The new message may be junk, a rival owner's entry,
            // or this same entry from an earlier try whose confirmation was lost.
            let expected_tail = self.tail;
            let end = self.last_message().await?;
            if !self.has_last_entry(end.as_ref()).await? {
                // The broker was restored from a backup, or a node has answered from an old copy. The next owner
                // reads the log afresh.
                return Ok(Appended::Superseded);
            }
            let end = end.map_or(0, |raw| raw.sequence);
            match Box::pin(self.find_next(end)).await? {
                Next::Entry(sequence, sealed) if sealed.bytes == bytes => {
                    self.advance(sequence, bytes);
                    return Ok(Appended::Stored);
                }
                Next::Entry(..) | Next::UnknownLeader(_) | Next::Tombstone(_) => return Ok(Appended::Superseded),
                // Junk that was skipped earlier has been deleted since.
                Next::End if end < expected_tail => self.tail = end,
                Next::End if self.tail == expected_tail => {
                    return Err(broker_error("another write to the log is under way"));
                }
                // The new messages were junk, and `tail` has moved past them.
                Next::End => {}
            }
        }
    }
}
