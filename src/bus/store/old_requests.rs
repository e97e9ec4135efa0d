//! Finding the TASKs that have stayed in an inbox for longer than the retention.
//!
//! A process that dies just as its work ends leaves the TASK behind. Only the run's log or the attempt's result slot
//! says that the work is done, so retention must not remove those while the TASK can still be delivered.

use std::collections::HashMap;

use super::erase::unverified_frame;
use super::old_messages::OldMessage;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, StreamCopy};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Body, LEADER, Timestamp};

/// A position in the inbox stream, and the TASKs that were met on the way there. Each message is read only once.
#[derive(Default)]
pub(crate) struct OldRequests {
    next: u64,
    /// The copy of the inbox that has been read. Another may have messages that this one lacked.
    copy: Option<StreamCopy>,
    by_root: HashMap<String, Tasks>,
}

/// The TASKs of a root run and of the runs that are nested in it.
#[derive(Default)]
struct Tasks {
    for_leader: Vec<OldMessage>,
    for_agents: Vec<OldMessage>,
}

impl OldRequests {
    /// Notes the TASKs up to a time, for the root runs whose tokens are `wanted`.
    pub async fn advance(&mut self, bus: &Bus, until: Timestamp, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let copy = Some(bus.streams().copy_in_use(StreamKind::Inbox).await?);
        if self.copy != copy {
            *self = Self { copy, ..Self::default() };
        }
        while let Some(raw) = bus.streams().get(StreamKind::Inbox, Query::Next(">", self.next)).await?
            && raw.time <= until
        {
            self.next = raw.sequence + 1;
            if let Some(frame) = unverified_frame(&raw)
                && matches!(frame.body, Body::Task(_))
                && wanted(&Token(&frame.address.root).to_string())
            {
                let tasks = self.by_root.entry(frame.address.root).or_default();
                let list = if raw.owner() == LEADER { &mut tasks.for_leader } else { &mut tasks.for_agents };
                list.push(OldMessage::new(StreamKind::Inbox, &raw));
            }
        }
        Ok(())
    }

    /// Whether a TASK that was noted for a root run is still in the leader's inbox.
    pub async fn has_any_for_leader(&self, bus: &Bus, root: &str) -> Result<bool> {
        for task in self.by_root.get(root).into_iter().flat_map(|tasks| &tasks.for_leader) {
            if bus.streams().get(StreamKind::Inbox, Query::At(task.sequence)).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The TASKs of a root run that were noted in the inboxes of agents, and were stored up to a time.
    pub fn for_agents(&self, root: &str, until: Timestamp) -> Vec<OldMessage> {
        let tasks = self.by_root.get(root).into_iter().flat_map(|tasks| &tasks.for_agents);
        tasks.filter(|task| task.time <= until).copied().collect()
    }

    /// Drops the TASKs of a root run up to a time. Later ones may be of another run with the same id.
    pub fn forget(&mut self, root: &str, until: Timestamp) {
        let Some(tasks) = self.by_root.get_mut(root) else { return };
        tasks.for_leader.retain(|task| task.time > until);
        tasks.for_agents.retain(|task| task.time > until);
        if tasks.for_leader.is_empty() && tasks.for_agents.is_empty() {
            self.by_root.remove(root);
        }
    }
}
