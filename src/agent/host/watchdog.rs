//! A handler at work: its ACKs, its progress, its timeout and its cancellation.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::job::{Handler, Job};
use crate::protocol::{Ack, Address, Body, Outcome, Progress, TaskError, code};
use crate::replica::Replica;
use crate::spec::HumanDuration;

/// A RESULT that comes sooner says all that an ACK would, and saves a signature and its check.
const ACK_AFTER: Duration = Duration::from_millis(100);

struct Overseer<'a> {
    replica: &'a Replica,
    address: Address,
    extensions: AtomicU32,
}

/// Runs the handler under its timeout, and passes its progress on. `None` if it was cancelled, or the drain ran out.
pub(super) async fn oversee(
    replica: &Arc<Replica>,
    handler: &Handler,
    job: Job,
    mut reports: mpsc::Receiver<Progress>,
    allowed: Duration,
) -> Option<Outcome> {
    let overseer = Overseer { replica, address: job.address.clone(), extensions: AtomicU32::new(0) };
    let (cancelled, waiting) = (job.cancelled.clone(), job.tally.waiting.subscribe());
    let mut work = AbortOnDropHandle::new(tokio::spawn(handler(job)));
    let relay = async |progress| replica.bus.live().send_to_leader(&overseer.address, Body::Progress(progress)).await;
    let relay_all = async {
        while let Some(progress) = reports.recv().await {
            relay(progress).await;
        }
        std::future::pending().await
    };
    let (finished, cut_short) = tokio::select! {
        biased;
        () = cancelled.cancelled() => (None, None),
        joined = &mut work => (Some(joined.unwrap_or_else(|error| Outcome::failed(crate::agent::kinds::rust::panicked(error)))), None),
        () = replica.abandoning.cancelled() => (None, None),
        () = overseer.run_out(allowed, waiting) => (None, Some(TaskError::retryable(code::TIMEOUT, format!("timed out after {}", HumanDuration(allowed))))),
        () = overseer.slot_taken() => (None, None),
        () = relay_all => (None, None),
    };
    if finished.is_some() {
        reports.close();
        while let Ok(progress) = reports.try_recv() {
            relay(progress).await;
        }
        return finished;
    }
    cancelled.cancel();
    let _ = timeout(crate::agent::kinds::exec::GRACE + Duration::from_millis(250), work).await;
    cut_short.map(Outcome::failed)
}

impl Overseer<'_> {
    /// Keeps sending ACK, until the slot is taken. The CANCEL that is sent to replicas may be lost; that one is not.
    async fn slot_taken(&self) {
        let bus = &self.replica.bus;
        sleep(ACK_AFTER).await;
        loop {
            // An ACK is not stored, and a leader that has missed it keeps no timeout of its own.
            self.acknowledge().await;
            sleep(bus.limits.lease.0).await;
            if let Ok(Some(_)) = bus.results().get(bus.identity(), &self.address).await {
                return;
            }
        }
    }

    /// Resolves once the task has had its time. The clock stands still while it waits for a model's turn or a reply.
    async fn run_out(&self, allowed: Duration, mut waiting: watch::Receiver<u32>) {
        let mut left = allowed;
        loop {
            let since = Instant::now();
            if !timeout(left, async { waiting.wait_for(|count| *count > 0).await.is_ok() }).await.unwrap_or(false) {
                return sleep_until(since + left).await;
            }
            left = left.saturating_sub(since.elapsed());
            self.extend().await;
            while timeout(allowed / 2, async { waiting.wait_for(|count| *count == 0).await.is_ok() }).await.is_err() {
                self.extend().await;
            }
            self.extend().await;
        }
    }

    /// Starts the leader's clock anew.
    async fn extend(&self) {
        self.extensions.fetch_add(1, Ordering::Relaxed);
        self.acknowledge().await;
    }

    async fn acknowledge(&self) {
        let ack = Ack { replica: self.replica.id.clone(), extensions: self.extensions.load(Ordering::Relaxed) };
        self.replica.bus.live().send_to_leader(&self.address, Body::Ack(ack)).await;
    }
}
