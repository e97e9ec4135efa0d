//! Pulling messages and keeping their leases.
//!
//! A replica pulls only as many messages as it has free permits, renews each lease while the message's handler works,
//! and then does with the message what the handler returns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Replica, thread};
use crate::bus::{Delivery, Puller};
use crate::contract::Lane;
use crate::pause::Delay;
use crate::sync::lock;

/// How long a handler has to return once the drain is over. After that it is dropped, and its message handed back.
const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(2);
/// A small batch lets other replicas have their share of a backlog.
const MAX_BATCH: usize = 256;

/// What to do with a message when its handler is done.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AckAction {
    /// Remove the message from the inbox. Whatever it asked for is stored.
    Ack,
    /// Have the broker deliver the message again after this delay.
    HandBack(Duration),
    /// Tell the broker nothing. Another replica may have the message already, and any reply would disturb its lease.
    Leave,
}

/// One unit of a replica's concurrency. A handler that only waits releases it, so that another message can be pulled.
pub(crate) struct Permit {
    semaphore: Arc<Semaphore>,
    acquired: Option<OwnedSemaphorePermit>,
}

impl Permit {
    pub fn release(&mut self) {
        self.acquired = None;
    }

    /// Waits for a free permit, unless this one is still held.
    pub async fn reacquire(&mut self) {
        if self.acquired.is_none() {
            self.acquired = self.semaphore.clone().acquire_owned().await.ok();
        }
    }
}

/// A limit on how many messages are pulled, in addition to the permits.
pub(crate) struct Gate {
    /// Returns how many messages may be pulled now.
    pub room: Box<dyn Fn() -> usize + Send + Sync>,
    /// Notified whenever there may be more room.
    pub changed: Arc<Notify>,
}

/// While this exists, the replica's heartbeats list an attempt, so that other replicas do not start it too.
pub(crate) struct HeldAttempt {
    replica: Arc<Replica>,
    key: String,
    /// Cancelled when the attempt's handler must stop.
    pub cancelled: CancellationToken,
    pub delay: Delay,
}

/// The replica's side of a [`HeldAttempt`].
pub(super) struct Held {
    pub cancelled: CancellationToken,
    delay: Delay,
}

/// See [`Replica::list_overrun`].
pub(super) struct Overrun {
    key: String,
    in_use: Weak<dyn Send + Sync>,
    until: tokio::time::Instant,
}

impl Drop for HeldAttempt {
    fn drop(&mut self) {
        self.cancelled.cancel();
        lock(&self.replica.held).remove(&self.key);
    }
}

/// While this exists, a message's lease is renewed. It is a guard so that a handler's panic also ends the renewals.
struct Lease {
    replica: Arc<Replica>,
    id: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.replica.leases).remove(&self.id);
    }
}

impl Replica {
    /// Serves some lanes of this identity's inbox with `concurrency` messages at once, until the replica stops.
    ///
    /// `handle` is called for each message in the order of delivery, and must return its future at once. That future
    /// must hand the message back if the replica is stopping.
    pub async fn serve<F>(
        self: &Arc<Self>,
        lanes: Vec<Lane>,
        concurrency: usize,
        gate: Option<Gate>,
        handle: impl Fn(Delivery, Permit) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = AckAction> + Send + 'static,
    {
        lock(&self.lanes).extend(lanes.iter().cloned());
        let permits = Arc::new(Semaphore::new(concurrency));
        let mut puller = Puller::new(&self.bus, lanes);
        let replica = self.clone();
        thread::run(async move {
            while let Some(free) =
                replica.stopping.run_until_cancelled(replica.wait_for_room(&permits, gate.as_ref())).await
            {
                let start_handler = |delivery: Delivery| {
                    let permit =
                        Permit { acquired: permits.clone().try_acquire_owned().ok(), semaphore: permits.clone() };
                    replica.spawn_handler(delivery.clone(), Box::pin(handle(delivery, permit)));
                };
                puller.pull(free.min(MAX_BATCH), &replica.stopping, start_handler).await;
            }
        })
        .await;
    }

    /// Waits until there is room for at least one message, and returns for how many there is room.
    async fn wait_for_room(&self, permits: &Semaphore, gate: Option<&Gate>) -> usize {
        loop {
            drop(permits.acquire().await);
            let free = permits.available_permits().max(1);
            if self.is_suspended() {
                sleep(Duration::from_millis(50)).await;
                continue;
            }
            let Some(gate) = gate else { return free };
            // This comes before the look at the room, so that a change in between is not missed.
            let changed = gate.changed.notified();
            match (gate.room)() {
                0 => changed.await,
                room => return free.min(room),
            }
        }
    }

    /// A stopping replica must not hand a message back while its own last pulls are still open on the broker. If
    /// nats-server 2.9 finds a pull that nobody listens to, the message is delayed by a whole lease, and the newest
    /// message of its lane is delivered twice.
    async fn wait_for_pulls_to_expire(&self) {
        let pulls_last = if self.bus.needs_workarounds() { self.bus.limits.renewal() } else { Duration::ZERO };
        let stopped_at = *self.stopped_at.get_or_init(Instant::now);
        sleep_until(stopped_at + pulls_last + Duration::from_millis(50)).await;
    }

    /// Runs a handler on the main runtime, with its lease renewed, and then applies its [`AckAction`].
    fn spawn_handler(self: &Arc<Self>, delivery: Delivery, handler: BoxFuture<'static, AckAction>) {
        let lease = Lease { replica: self.clone(), id: self.next_lease_id.fetch_add(1, Ordering::Relaxed) };
        lock(&self.leases).insert(lease.id, delivery.clone());
        let work = async move {
            let replica = &lease.replica;
            let out_of_time = async {
                replica.drain_expired.cancelled().await;
                sleep(HAND_BACK_TIMEOUT).await;
            };
            let action = tokio::select! {
                action = handler => action,
                () = out_of_time => AckAction::HandBack(Duration::ZERO),
            };
            if matches!(action, AckAction::HandBack(_)) && replica.stopping.is_cancelled() {
                replica.wait_for_pulls_to_expire().await;
            }
            drop(lease);
            match action {
                AckAction::Ack => delivery.ack().await,
                AckAction::HandBack(delay) => delivery.hand_back(delay).await,
                AckAction::Leave => {}
            }
        };
        self.handlers.spawn_on(work, &self.runtime);
    }

    pub(super) async fn renew_leases(self: Arc<Self>) {
        loop {
            tokio::select! {
                () = sleep(self.bus.limits.renewal()) => {}
                () = self.bus.restored() => {}
            }
            let leases: Vec<Delivery> = lock(&self.leases).values().cloned().collect();
            for delivery in leases {
                delivery.renew().await;
            }
        }
    }

    /// Lists an attempt in the heartbeats. Returns `None` if this replica holds the attempt already.
    pub fn hold(self: &Arc<Self>, key: &str) -> Option<HeldAttempt> {
        let mut held = lock(&self.held);
        if held.contains_key(key) {
            return None;
        }
        let cancelled = CancellationToken::new();
        if self.is_suspended() {
            cancelled.cancel();
        }
        let delay = Delay::default();
        held.insert(key.to_owned(), Held { cancelled: cancelled.clone(), delay: delay.clone() });
        Some(HeldAttempt { replica: self.clone(), key: key.to_owned(), cancelled, delay })
    }

    /// Goes on listing an attempt whose handler was told to stop and has not, so that its key is not freed yet. That
    /// ends when `in_use` is dropped, or when a worker would have been ended by force.
    pub fn list_overrun(&self, key: String, in_use: Weak<dyn Send + Sync>) {
        let until = tokio::time::Instant::now() + self.bus.limits.drain.0 + self.bus.limits.lease.0;
        lock(&self.overruns).push(Overrun { key, in_use, until });
    }

    /// The attempts that this replica holds, and why some of them are delayed.
    pub(super) fn list_held(&self) -> (BTreeSet<String>, BTreeMap<String, String>) {
        const MAX_DELAYS: usize = 64;
        let held = lock(&self.held);
        let delays = held.iter().filter_map(|(key, held)| Some((key.clone(), held.delay.reason()?)));
        let mut delays: BTreeMap<String, String> = delays.collect();
        // Every leader and every peer reads each heartbeat, so it must stay small.
        while delays.len() > MAX_DELAYS {
            delays.pop_last();
        }
        let mut overruns = lock(&self.overruns);
        overruns.retain(|overrun| overrun.in_use.strong_count() > 0 && overrun.until.elapsed().is_zero());
        (held.keys().chain(overruns.iter().map(|overrun| &overrun.key)).cloned().collect(), delays)
    }

    /// Whether a cancel has come lately for any attempt, which this replica may not have held yet.
    pub fn has_had_cancel_within(&self, time: Duration) -> bool {
        lock(&self.last_cancel_at).is_some_and(|at| at.elapsed() < time)
    }

    /// Stops the handler of an attempt, if this replica holds it.
    pub fn cancel(&self, key: &str) {
        *lock(&self.last_cancel_at) = Some(Instant::now());
        if let Some(held) = lock(&self.held).get(key) {
            held.cancelled.cancel();
        }
    }
}
