//! Watches a running handler: sends its ACKs and its progress, and stops it on a timeout or a cancel.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::job::{Handler, Job, STOP_GRACE, panic_error};
use crate::protocol::{Ack, Address, Body, Outcome, Progress, TaskError, code};
use crate::replica::Replica;
use crate::spec::HumanDuration;

/// The delay before the first ACK. A task that finishes sooner needs none, which saves making and checking a signature.
const ACK_AFTER: Duration = Duration::from_millis(100);

struct Watchdog<'a> {
    replica: &'a Replica,
    address: Address,
    /// How often the leader has been asked to restart its timeout for the attempt.
    extensions: AtomicU32,
}

/// Runs the handler under its timeout, and passes its progress on. Returns `None` if the job was cancelled, or the
/// drain ran out.
pub(super) async fn run_with_watchdog(
    replica: &Arc<Replica>,
    handler: &Handler,
    job: Job,
    mut reports: mpsc::Receiver<Progress>,
    allowed: Duration,
) -> Option<Outcome> {
    let watchdog = Watchdog { replica, address: job.address.clone(), extensions: AtomicU32::new(0) };
    let cancelled = job.cancelled.clone();
    let waiting = job.activity.waiting.subscribe();
    let mut work = AbortOnDropHandle::new(tokio::spawn(handler(job)));
    let relay = async |progress| replica.bus.live().send_to_leader(&watchdog.address, Body::Progress(progress)).await;
    let relay_all = async {
        while let Some(progress) = reports.recv().await {
            relay(progress).await;
        }
        std::future::pending().await
    };
    let timeout_error = tokio::select! {
        biased;
        () = cancelled.cancelled() => None,
        joined = &mut work => {
            let outcome = joined.unwrap_or_else(|error| Outcome::failed(panic_error(error)));
            reports.close();
            while let Ok(progress) = reports.try_recv() {
                relay(progress).await;
            }
            return Some(outcome);
        }
        () = replica.drain_expired.cancelled() => None,
        () = watchdog.await_timeout(allowed, waiting) => {
            Some(TaskError::retryable(code::TIMEOUT, format!("timed out after {}", HumanDuration(allowed))))
        }
        () = watchdog.ack_until_slot_is_filled() => None,
        () = relay_all => None,
    };
    cancelled.cancel();
    let _ = timeout(STOP_GRACE + Duration::from_millis(250), work).await;
    timeout_error.map(Outcome::failed)
}

impl Watchdog<'_> {
    /// Sends an ACK once in each lease, and returns when the result slot is filled. The CANCEL that is broadcast to the
    /// replicas may be lost, but the one in the slot cannot be.
    async fn ack_until_slot_is_filled(&self) {
        let bus = &self.replica.bus;
        sleep(ACK_AFTER).await;
        loop {
            // The ACK is repeated because it is not stored, and a leader that has missed it does not time the attempt.
            self.send_ack().await;
            sleep(bus.limits.lease.0).await;
            if let Ok(Some(_)) = bus.results().get(bus.identity(), &self.address).await {
                return;
            }
        }
    }

    /// Returns once the task has used up its time. The time does not count while the task is paused, for example while
    /// it waits for a model's rate limit or for a reply.
    async fn await_timeout(&self, allowed: Duration, mut waiting: watch::Receiver<u32>) {
        let mut left = allowed;
        loop {
            let since = Instant::now();
            let is_paused = timeout(left, async { waiting.wait_for(|count| *count > 0).await.is_ok() }).await;
            if !is_paused.unwrap_or(false) {
                return sleep_until(since + left).await;
            }
            left = left.saturating_sub(since.elapsed());
            self.extend_timeout().await;
            while timeout(allowed / 2, async { waiting.wait_for(|count| *count == 0).await.is_ok() }).await.is_err() {
                self.extend_timeout().await;
            }
            self.extend_timeout().await;
        }
    }

    /// Makes the leader restart its own timeout for the attempt.
    async fn extend_timeout(&self) {
        self.extensions.fetch_add(1, Ordering::Relaxed);
        self.send_ack().await;
    }

    async fn send_ack(&self) {
        let ack = Ack { replica: self.replica.id.clone(), extensions: self.extensions.load(Ordering::Relaxed) };
        self.replica.bus.live().send_to_leader(&self.address, Body::Ack(ack)).await;
    }
}
