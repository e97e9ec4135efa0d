//! Watches a running handler: sends its ACKs and its progress, and stops it on a timeout or a cancel.

use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::job::{Handler, Job, STOP_GRACE, panic_error};
use super::progress::relay_progress;
use crate::protocol::{Ack, Address, Body, Outcome, Progress, TaskError, code};
use crate::replica::Replica;
use crate::spec::HumanDuration;
use crate::sync::lock;

/// The delay before the first ACK. A task that finishes sooner needs none, which saves making and checking a signature.
const ACK_AFTER: Duration = Duration::from_millis(100);

struct Watchdog<'a> {
    replica: &'a Replica,
    address: Address,
    /// How often the leader has been asked to restart its timeout for the attempt.
    extensions: AtomicU32,
    /// When it was last asked, or else when the handler started.
    extended_at: Mutex<Instant>,
}

/// Runs the handler under its timeout, and passes its progress on. Returns `None` if the job was cancelled, or the
/// drain ran out. If `suspended` ends first, the handler is stopped and that is the outcome.
///
/// `is_repeat` says that an earlier delivery has started this attempt, and so may have left text.
pub(super) async fn run_with_watchdog(
    replica: &Arc<Replica>,
    handler: &Handler,
    job: Job,
    reports: mpsc::Receiver<Progress>,
    is_repeat: bool,
    allowed: Duration,
    suspended: impl Future<Output = Outcome>,
) -> Option<Outcome> {
    let watchdog = Watchdog {
        replica,
        address: job.address.clone(),
        extensions: AtomicU32::new(0),
        extended_at: Mutex::new(Instant::now()),
    };
    let cancelled = job.cancelled.clone();
    let activity = job.activity.clone();
    let mut work = AbortOnDropHandle::new(tokio::spawn(handler(job)));
    let ended = Notify::new();
    let is_first_start = watchdog.address.attempt == 1 && !is_repeat;
    let mut relay =
        pin!(relay_progress(&replica.bus, &watchdog.address, reports, &activity.text, is_first_start, &ended));
    let end_reports = |outcome: Option<&Outcome>| {
        // After a failure, the text shows how far the handler has come.
        if outcome.is_none_or(|outcome| outcome.error.is_none()) {
            activity.text.retract_unfinished();
        }
        if outcome.is_some_and(|outcome| outcome.error.is_none()) {
            activity.text.retract_unreplayed();
        }
        activity.text.close();
        ended.notify_one();
    };
    let outcome = tokio::select! {
        biased;
        () = cancelled.cancelled() => None,
        joined = &mut work => {
            activity.operations.close();
            let outcome = joined.unwrap_or_else(|error| Outcome::failed(panic_error(error)));
            end_reports(Some(&outcome));
            relay.await;
            return Some(outcome);
        }
        () = replica.drain_expired.cancelled() => None,
        outcome = suspended => Some(outcome),
        () = watchdog.await_timeout(allowed, activity.waiting.subscribe()) => {
            let why = format!("timed out after {}", HumanDuration(allowed));
            Some(Outcome::failed(TaskError::retryable(code::TIMEOUT, why)))
        }
        () = watchdog.ack_until_slot_is_filled() => None,
        () = &mut relay => None,
    };
    activity.operations.close();
    cancelled.cancel();
    let _ = timeout(STOP_GRACE + Duration::from_millis(250), work).await;
    // A replay will not emit these chunks again.
    if activity.operations.is_suspended() {
        end_reports(None);
        relay.await;
    }
    outcome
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

    /// Makes the leader restart its own timeout for the attempt. The leader allows a lease more than the timeout, so
    /// one request in each half of a lease is enough, however many quick calls the handler waits for.
    async fn extend_timeout(&self) {
        {
            let mut extended_at = lock(&self.extended_at);
            if extended_at.elapsed() < self.replica.bus.limits.lease.0 / 2 {
                return;
            }
            *extended_at = Instant::now();
        }
        self.extensions.fetch_add(1, Ordering::Relaxed);
        self.send_ack().await;
    }

    async fn send_ack(&self) {
        let ack = Ack { replica: self.replica.id.clone(), extensions: self.extensions.load(Ordering::Relaxed) };
        self.replica.bus.live().send_to_leader(&self.address, Body::Ack(ack)).await;
    }
}
