//! The tombstone of a forgotten run: a log entry with no events, which replaces the run's log.
//!
//! It is on the log's own subject, so no other run pays for a check. An append that expects an empty log or an earlier
//! entry fails, and the read that follows finds the tombstone.

use async_nats::HeaderMap;

use super::Log;
use super::entry::{Head, encode_tombstone};
use crate::bus::Bus;
use crate::bus::nats::streams::{Raw, broker_error};
use crate::error::Result;
use crate::protocol::{Domain, Sealed, Timestamp, codec};

/// No tombstone is larger, with its signature.
const MAX_BYTES: usize = 512;

impl Log {
    /// When the run was forgotten, if the last read has found a tombstone. Such a log has no run, and takes no append.
    pub fn forgotten_at(&self) -> Option<Timestamp> {
        self.forgotten_at
    }

    /// The sequence of a run's tombstone, if its log ends in one.
    pub async fn find_tombstone(bus: &Bus, root: &str, run: &str) -> Result<Option<u64>> {
        let log = Self::new(bus, root, run, 0);
        Ok(log.last_message().await?.filter(|end| log.is_tombstone(end)).map(|end| end.sequence))
    }

    /// Ends a run's log in a tombstone, unless it ends in one already. Returns the tombstone's sequence.
    pub async fn put_tombstone(bus: &Bus, root: &str, run: &str) -> Result<u64> {
        let log = Self::new(bus, root, run, 0);
        let mut tried_after = None;
        loop {
            let end = log.last_message().await?;
            let tail = end.as_ref().map_or(0, |end| end.sequence);
            if end.is_some_and(|end| log.is_tombstone(&end)) {
                return Ok(tail);
            }
            if tried_after.replace(tail) == Some(tail) {
                return Err(broker_error("another write to the log is under way"));
            }
            let payload = Sealed::seal(&bus.signer(), Domain::Log, &log.subject, encode_tombstone(tail));
            if let Some(sequence) = bus.streams().put(&log.subject, payload, Some(tail), HeaderMap::new()).await? {
                return Ok(sequence);
            }
        }
    }

    /// Every read of a log asks this of its last message, so the signature is checked last.
    pub(super) fn is_tombstone(&self, raw: &Raw) -> bool {
        let read_head = || codec::decode::<Head>(&Sealed::unverified(&raw.payload).ok()?.bytes).ok();
        raw.payload.len() <= MAX_BYTES
            && read_head().is_some_and(|head| self.is_ended_by(&head))
            && self.open(raw).is_ok()
    }

    /// A tombstone from before the log's first entry is a copy of that of an earlier run with the same id.
    pub(super) fn is_ended_by(&self, head: &Head) -> bool {
        head.forgotten && head.previous >= self.first
    }
}
