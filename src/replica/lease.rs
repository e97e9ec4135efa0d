//! The lease loop: pull for free slots only, renew while working, and let go only as the handler says.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{LAST_WORD, Replica};
use crate::bus::{Delivery, Puller};
use crate::contract::Lane;
use crate::sync::lock;

/// What becomes of a message when its handler is done.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum AckAction {
    /// Whatever it asked for is stored.
    Ack,
    /// Another replica should have it, after this delay.
    HandBack(Duration),
    /// Another replica has it already, so even a word to the broker would disturb its lease.
    Leave,
}

/// One of a replica's places for work. A handler that only waits gives it up.
pub(crate) struct Permit {
    slots: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Permit {
    pub fn release(&mut self) {
        self.permit = None;
    }

    pub async fn occupy(&mut self) {
        if self.permit.is_none() {
            self.permit = self.slots.clone().acquire_owned().await.ok();
        }
    }
}

/// A further bound on how many messages are pulled.
pub(crate) struct Gate {
    pub room: Box<dyn Fn() -> usize + Send + Sync>,
    /// Notified whenever there may be more room.
    pub changed: Arc<Notify>,
}

/// Lists an attempt in the replica's heartbeats for as long as it lives.
pub(crate) struct Hold {
    replica: Arc<Replica>,
    key: String,
    pub cancelled: CancellationToken,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.cancelled.cancel();
        lock(&self.replica.held).remove(&self.key);
    }
}

/// Keeps a message's lease renewed for as long as it lives, which a panic ends too.
struct Lease(Arc<Replica>, u64);

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.leases).remove(&self.1);
    }
}

impl Replica {
    /// Serves some lanes of this identity's inbox with `slots` messages at once, until the replica stops.
    ///
    /// `handle` is called for each message in the order of delivery, and must return its future at once. That future
    /// must hand the message back if the replica is stopping.
    pub async fn serve<F>(
        self: &Arc<Self>,
        lanes: Vec<Lane>,
        slots: usize,
        gate: Option<Gate>,
        handle: impl Fn(Delivery, Permit) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = AckAction> + Send + 'static,
    {
        lock(&self.lanes).extend(lanes.iter().cloned());
        let (slots, mut puller) = (Arc::new(Semaphore::new(slots)), Puller::new(&self.bus, lanes));
        let replica = self.clone();
        super::thread::run(async move {
            while let Some(free) = replica.stopping.run_until_cancelled(replica.await_room(&slots, gate.as_ref())).await
            {
                let take = |delivery: Delivery| {
                    let slot = Permit { permit: slots.clone().try_acquire_owned().ok(), slots: slots.clone() };
                    replica.supervise(delivery.clone(), Box::pin(handle(delivery, slot)));
                };
                // A small batch lets other replicas have their share of a backlog.
                puller.pull(free.min(256), &replica.stopping, take).await;
            }
        })
        .await;
    }

    /// Waits until there is room for at least one message, and says for how many.
    async fn await_room(&self, slots: &Semaphore, gate: Option<&Gate>) -> usize {
        loop {
            drop(slots.acquire().await);
            let free = slots.available_permits().max(1);
            match gate {
                _ if self.suspended.load(Ordering::Relaxed) => sleep(Duration::from_millis(50)).await,
                None => return free,
                Some(gate) => {
                    let changed = gate.changed.notified();
                    match (gate.room)() {
                        0 => changed.await,
                        room => return free.min(room),
                    }
                }
            }
        }
    }

    /// If nats-server 2.9 meets a pull that nobody listens to any more, the message that was handed back sits out a whole
    /// lease, and the newest one of its lane is delivered twice.
    async fn await_end_of_pulls(&self) {
        let stopped_at = *self.stopped_at.get_or_init(Instant::now);
        sleep_until(stopped_at + self.bus.limits.renewal() + Duration::from_millis(50)).await;
    }

    fn supervise(self: &Arc<Self>, delivery: Delivery, work: BoxFuture<'static, AckAction>) {
        let lease = Lease(self.clone(), self.next_lease.fetch_add(1, Ordering::Relaxed));
        lock(&self.leases).insert(lease.1, delivery.clone());
        let work = async move {
            let replica = &lease.0;
            let cut_off = async {
                replica.abandoning.cancelled().await;
                sleep(LAST_WORD).await;
            };
            let disposal = tokio::select! {
                disposal = work => disposal,
                () = cut_off => AckAction::HandBack(Duration::ZERO),
            };
            if matches!(disposal, AckAction::HandBack(_)) && replica.stopping.is_cancelled() {
                replica.await_end_of_pulls().await;
            }
            drop(lease);
            match disposal {
                AckAction::Ack => delivery.ack().await,
                AckAction::HandBack(delay) => delivery.hand_back(delay).await,
                AckAction::Leave => {}
            }
        };
        self.handlers.spawn_on(work, &self.runtime);
    }

    pub(super) async fn keep_leases(self: Arc<Self>) {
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

    /// `None` if this replica holds the attempt already.
    pub fn hold(self: &Arc<Self>, key: &str) -> Option<Hold> {
        let mut held = lock(&self.held);
        if held.contains_key(key) {
            return None;
        }
        let cancelled = CancellationToken::new();
        if self.suspended.load(Ordering::Relaxed) {
            cancelled.cancel();
        }
        held.insert(key.to_owned(), cancelled.clone());
        Some(Hold { replica: self.clone(), key: key.to_owned(), cancelled })
    }

    /// Stops the handler of an attempt, if this replica holds it.
    pub fn cancel(&self, key: &str) {
        lock(&self.held).get(key).inspect(|token| token.cancel());
    }
}
