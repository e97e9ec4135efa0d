//! Noticing the first message in a lane for a high or a low priority. Until then the lane is not pulled, so a system
//! that uses no priorities does not pay for them.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Inboxes;
use crate::bus::Bus;
use crate::bus::nats::streams::broker_error;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::Timestamp;

/// A cluster can drop a message on its way to a subscriber and still store it, so the depths are also read this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// The lanes that are in use wait for a reading of the depths, so it must not take long.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

impl Inboxes<'_> {
    /// Subscribes to a lane of this identity's inbox. The returned future resolves when a message is next published
    /// there, which may be before the broker has stored it.
    pub async fn next_publish(self, lane: &Lane) -> Result<impl Future<Output = ()> + Send + use<>> {
        let subject = self.bus.subjects.inbox(self.bus.identity(), lane);
        let mut messages = self.bus.client.subscribe(subject).await.map_err(broker_error)?;
        Ok(async move {
            messages.next().await;
        })
    }
}

/// The lanes of this identity's inbox in which no message has been seen yet.
pub(super) struct UnusedLanes {
    lanes: Vec<UnusedLane>,
    next_check: Instant,
    /// The connection's `restored_at` when the depths were last read.
    restored_at: Option<Timestamp>,
}

struct UnusedLane {
    lane: Lane,
    /// Ends at the first message. It is a task so that the subscription ends then too, even if the replica is too busy
    /// to pull, and does not collect a copy of the whole backlog.
    listener: Option<AbortOnDropHandle<()>>,
}

impl UnusedLanes {
    pub fn new(lanes: Vec<Lane>) -> Self {
        let lanes = lanes.into_iter().map(|lane| UnusedLane { lane, listener: None }).collect();
        Self { lanes, next_check: Instant::now(), restored_at: None }
    }

    /// Removes and returns the lanes that have come into use. Safe to cancel.
    pub async fn take_used(&mut self, bus: &Bus) -> Result<Vec<Lane>> {
        for unused in self.lanes.iter_mut().filter(|unused| unused.listener.is_none()) {
            let published = bus.inboxes().next_publish(&unused.lane).await?;
            unused.listener = Some(AbortOnDropHandle::new(tokio::spawn(published)));
        }
        let with_messages = self.check_depths(bus).await;
        let is_used = |unused: &mut UnusedLane| {
            with_messages.contains(&unused.lane) || unused.listener.as_ref().is_some_and(|task| task.is_finished())
        };
        Ok(self.lanes.extract_if(.., is_used).map(|used| used.lane).collect())
    }

    /// If a check is due, returns the lanes that hold messages. That finds what was stored before the subscriptions
    /// began, or while the connection was down.
    async fn check_depths(&mut self, bus: &Bus) -> Vec<Lane> {
        let restored_at = bus.link().restored_at;
        if self.lanes.is_empty() || (restored_at == self.restored_at && Instant::now() < self.next_check) {
            return Vec::new();
        }
        let depths = timeout(CHECK_TIMEOUT, Box::pin(bus.inboxes().depths_of(bus.identity()))).await;
        let depths = depths.ok().and_then(Result::ok);
        self.restored_at = restored_at;
        self.next_check = Instant::now() + if depths.is_some() { RECHECK_INTERVAL } else { bus.limits.renewal() };
        depths.unwrap_or_default().into_keys().map(|(_, lane)| lane).collect()
    }
}
