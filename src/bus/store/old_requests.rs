//! Finding the TASKs that have stayed in the leader's inbox for longer than the retention.
//!
//! A leader that dies just as a run ends leaves the run's TASK behind. Only the log tells the next leader that the run
//! is done, so retention must keep the log until that TASK is gone.

use std::collections::HashMap;

use super::erase::unverified_frame;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::Query;
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Body, LEADER, Timestamp};

/// A position in the inbox stream, and the TASKs that were met on the way there. Each message is read only once.
#[derive(Default)]
pub(crate) struct OldRequests {
    next: u64,
    sequences_by_root: HashMap<String, Vec<u64>>,
}

impl OldRequests {
    /// Notes the TASKs up to a time, for the root runs whose tokens are `wanted`.
    pub async fn advance(&mut self, bus: &Bus, until: Timestamp, wanted: impl Fn(&str) -> bool) -> Result<()> {
        while let Some(raw) = bus.streams().get(StreamKind::Inbox, Query::Next(">", self.next)).await?
            && raw.time <= until
        {
            self.next = raw.sequence + 1;
            if let Some(frame) = unverified_frame(&raw)
                && raw.owner() == LEADER
                && matches!(frame.body, Body::Task(_))
                && wanted(&Token(&frame.address.root).to_string())
            {
                self.sequences_by_root.entry(frame.address.root).or_default().push(raw.sequence);
            }
        }
        Ok(())
    }

    /// Whether a TASK that was noted for a root run, or for a run nested in it, is still there.
    pub async fn has_any_for(&self, bus: &Bus, root: &str) -> Result<bool> {
        for sequence in self.sequences_by_root.get(root).into_iter().flatten() {
            if bus.streams().get(StreamKind::Inbox, Query::At(*sequence)).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn forget(&mut self, root: &str) {
        self.sequences_by_root.remove(root);
    }
}
