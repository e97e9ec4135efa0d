//! Erasing runs and sessions on a FORGET from the operator, who has no right to purge anything.
//!
//! This file has the order of the work. `ended` decides whether a run may be erased, and `messages` finds the messages
//! that it has sent.
//!
//! The request is acknowledged only once its [`Receipt`] is stored, and every step is safe to repeat. So if this
//! replica dies, another one finishes the work.

mod ended;
mod messages;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use self::ended::{Verdict, await_end};
pub(super) use self::ended::{has_run_in_session, was_refused};
use super::Leader;
use crate::bus::{Bus, Erased, Log, Receipt, ReceiptStage, Removed};
use crate::error::{Error, Result};
use crate::protocol::ForgetBody;
use crate::replica::AckAction;

/// How many runs are read or given a tombstone at once.
const CONCURRENT_RUNS: usize = 16;

/// The ids of the nested runs of each root run.
pub(super) type RunTrees = BTreeMap<String, BTreeSet<String>>;

impl Leader {
    /// Carries out the request with this id.
    pub(super) async fn forget(&self, request: &str, body: ForgetBody) -> Result<AckAction> {
        // Purges are slow on a large broker, and other runs must still get their share of it.
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let work = async {
            let _guard = ONE_AT_A_TIME.lock().await;
            if self.bus.receipts().get(request).await?.is_none() {
                let receipt = carry_out(&self.bus, request, body).await?;
                self.bus.receipts().put(ReceiptStage::Recent, &receipt).await?;
                tracing::info!(request, "forgot runs: {}", receipt.runs.len());
            }
            Ok(AckAction::Ack)
        };
        self.replica.stopping.run_until_cancelled(work).await.unwrap_or(Ok(AckAction::HandBack(Duration::ZERO)))
    }

    /// Drops a message about a run that has a tombstone. It gets no dead letter, which would quote it, and whatever was
    /// stored along with it is erased.
    pub(super) async fn discard_for_forgotten_run(&self, root: &str) -> AckAction {
        let bus = &self.bus;
        let erase_again = async {
            // While the index lists the run as finished, the first erasing is under way, and still needs the index.
            if !bus.index().get(root, root).await?.is_some_and(|record| record.status.is_finished())
                && let Some(tombstone) = Log::find_tombstone(bus, root, root).await?
            {
                bus.eraser().erase_run(root, tombstone).await?;
            }
            Ok::<_, Error>(())
        };
        erase_again.await.map_or(AckAction::HandBack(bus.limits.lease.0), |()| AckAction::Ack)
    }
}

async fn carry_out(bus: &Bus, request: &str, ForgetBody { runs, session }: ForgetBody) -> Result<Receipt> {
    let mut receipt = Receipt { request: request.to_owned(), ..Receipt::default() };
    let judge = |root: String| async move { await_end(bus, &root).await.map(|verdict| (root, verdict)) };
    let verdicts: Vec<_> = stream::iter(runs).map(judge).buffered(CONCURRENT_RUNS).try_collect().await?;
    let mut trees = RunTrees::new();
    for (root, verdict) in verdicts {
        match verdict {
            Verdict::Ended { nested, is_stored } => {
                receipt.removed.add("runs", is_stored.into());
                trees.insert(root, nested);
            }
            Verdict::Unfinished => _ = receipt.unfinished.insert(root),
            Verdict::Unknown => {}
        }
    }
    erase_runs(bus, trees, &mut receipt).await?;
    if let Some(session) = session
        && !has_run_in_session(bus, &session, |_| true).await?
    {
        receipt.removed.merge(erase_session(bus, &session).await?);
        receipt.is_session_erased = true;
    }
    Ok(receipt)
}

/// Erases runs that have ended, and notes in the receipt what was removed and what stays.
///
/// The tombstones come first, so that nothing goes on with a run that is partly erased. What is stored under each run
/// comes last, because the run's index record is how a repeated command finds it.
pub(super) async fn erase_runs(bus: &Bus, mut trees: RunTrees, receipt: &mut Receipt) -> Result<()> {
    let eraser = bus.eraser();
    receipt.runs = trees.keys().cloned().collect();
    let queued = eraser.queued_for_runs(&receipt.runs).await?;
    for frame in &queued {
        trees.entry(frame.root.clone()).or_default().extend(frame.starts.clone());
    }
    let mut tombstones = Vec::new();
    // A try that has failed has left a dead letter of the request, which is filed under the request's id.
    let mut erased = Erased { runs: BTreeSet::from([receipt.request.clone()]), ..Erased::default() };
    for (root, mut nested) in trees {
        let tombstone = put_tombstones(bus, &root, &mut nested).await?;
        erased.runs.extend(nested.into_iter().chain([root.clone()]));
        tombstones.push((root, tombstone));
    }
    // An agent cannot see a tombstone. If it were given a task whose result is gone, it would do the task again.
    for frame in &queued {
        eraser.remove_from_inbox(frame.sequence).await?;
    }
    receipt.removed.add("queued_frames", queued.len() as u64);

    let sent = messages::sent_by(bus, &erased.runs, receipt).await?;
    erased.messages = sent.iter().cloned().collect();
    receipt.removed.add("dead_letters", bus.dead_letters().erase(&erased).await?);
    messages::erase(bus, &sent).await?;
    receipt.removed.add("messages", sent.len() as u64);

    for (root, tombstone) in tombstones {
        receipt.removed.merge(eraser.erase_run(&root, tombstone).await?);
    }
    Ok(())
}

/// Gives a root run and the runs nested in it their tombstones, and returns the sequence of the root run's. It adds to
/// `nested` the runs that only their logs or tombstones show.
async fn put_tombstones(bus: &Bus, root: &str, nested: &mut BTreeSet<String>) -> Result<u64> {
    let tombstone = Log::put_tombstone(bus, root, root).await?;
    let put = |run: String| async move { Log::put_tombstone(bus, root, &run).await };
    let _: Vec<u64> = stream::iter(nested.clone()).map(put).buffered(CONCURRENT_RUNS).try_collect().await?;
    // The purge of the logs ends at the root run's tombstone, so entries that came after it are removed here.
    for (run, count) in bus.eraser().logged_after(root, tombstone).await? {
        let has_only_tombstone =
            count == 1 && (nested.contains(&run) || Log::find_tombstone(bus, root, &run).await?.is_some());
        if run != root && !has_only_tombstone {
            bus.eraser().erase_log(root, &run, Log::put_tombstone(bus, root, &run).await?).await?;
        }
        nested.insert(run);
    }
    Ok(tombstone)
}

async fn erase_session(bus: &Bus, session: &str) -> Result<Removed> {
    let mut removed = bus.sessions().erase(session).await?;
    let erased = Erased { session: Some(session.to_owned()), ..Erased::default() };
    removed.add("dead_letters", bus.dead_letters().erase(&erased).await?);
    Ok(removed)
}
