//! The job that removes what has grown old: finished runs, the tombstones of forgotten ones and the records of replays
//! after `limits.retention`, and sessions after `limits.session_retention`.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::bus::{Bus, IndexRecord, Log, Receipt, ReceiptStage};
use crate::error::Result;
use crate::leader::Leader;
use crate::leader::forget::{RunTrees, erase_runs, has_run_in_session, was_refused};
use crate::protocol::Timestamp;

/// A time by the broker's clock, and the moment at which this process learned it.
#[derive(Clone, Copy)]
struct ClockReading {
    time: Timestamp,
    read_at: Instant,
}

/// How far this replica has come with the entries of sessions. The old entries of a session that is still in use stay
/// at the start of their stream, and would otherwise be read in every round.
#[derive(Default)]
struct SessionCursor {
    next: u64,
    /// The connection's `restored_at` when `next` was set. After a reconnect, the sequence may mean another message.
    restored_at: Option<Timestamp>,
    /// The sessions whose last entry is old, but which had a recent or unfinished run when they were last looked at.
    unchanged: HashSet<String>,
}

pub(super) async fn run(leader: &Leader) {
    let bus = &leader.bus;
    let retention = bus.limits.retention.0;
    let shortest = bus.limits.session_retention.map_or(retention, |age| age.0.min(retention));
    let mut last_reading = None;
    let mut cursor = SessionCursor::default();
    loop {
        sleep((shortest / 2).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
        let round = async {
            let now = read_broker_clock(leader, &mut last_reading).await?;
            remove_old_runs(bus, now).await?;
            remove_old_tombstones(bus, now).await?;
            bus.replays().remove_old(|changed_at| changed_at + retention <= now).await?;
            remove_old_sessions(bus, &mut cursor, now).await?;
            settle_receipts(bus, now).await
        };
        if let Err(error) = round.await {
            tracing::warn!("cannot expire old runs now: {}", error.message());
        }
    }
}

/// The broker's clock has dated the runs, so their age must be measured by it too. Reading that clock takes a write,
/// which a full store refuses just when removing runs matters most. In that case this counts on from the last time that
/// the broker gave.
async fn read_broker_clock(leader: &Leader, last_reading: &mut Option<ClockReading>) -> Result<Timestamp> {
    let reading = match (leader.replica.broker_time().await, *last_reading) {
        (Ok(time), _) => ClockReading { time, read_at: Instant::now() },
        (Err(_), Some(reading)) => reading,
        (Err(_), None) => ClockReading { time: leader.bus.index().last_written_at().await?, read_at: Instant::now() },
    };
    *last_reading = Some(reading);
    Ok(reading.time + reading.read_at.elapsed())
}

/// The index is in the order of last change, so this stops at the first record that is too young.
async fn remove_old_runs(bus: &Bus, now: Timestamp) -> Result<()> {
    let mut from = 0;
    while let Some((raw, record)) = bus.index().next_from(from).await?
        && raw.time + bus.limits.retention.0 <= now
    {
        from = raw.sequence + 1;
        if let Some(record) = record
            && (record.status.is_finished() || was_refused(bus, &record).await?)
        {
            remove_session_without_entries(bus, &record).await?;
            bus.eraser().remove_run(&record.root_id).await?;
        }
    }
    Ok(())
}

/// A session whose runs have all failed has no entry by which it could be found, but may have their turns. Nothing
/// refers to those once its last run has expired.
async fn remove_session_without_entries(bus: &Bus, expiring: &IndexRecord) -> Result<()> {
    if let Some(session) = &expiring.session
        && bus.limits.session_retention.is_some()
        && bus.sessions().has_only_chunks(session).await?
        && !has_run_in_session(bus, session, |run| run.run_id != expiring.run_id).await?
    {
        bus.sessions().erase(session).await?;
    }
    Ok(())
}

/// Removes the sessions that have had no entry, and no run that was going, for `limits.session_retention`.
async fn remove_old_sessions(bus: &Bus, cursor: &mut SessionCursor, now: Timestamp) -> Result<()> {
    let Some(retention) = bus.limits.session_retention else { return Ok(()) };
    let is_old = |time: Timestamp| time + retention.0 <= now;
    let restored_at = bus.link().restored_at;
    if cursor.restored_at != restored_at {
        *cursor = SessionCursor { restored_at, ..SessionCursor::default() };
    }
    while let Some((session, entry)) = bus.sessions().next_entry(cursor.next).await?
        && is_old(entry.time)
    {
        cursor.next = entry.sequence + 1;
        cursor.unchanged.insert(session);
    }
    let is_recent = |run: &IndexRecord| !run.status.is_finished() || !is_old(run.updated_at);
    for session in cursor.unchanged.clone() {
        // A session with a newer entry is looked at again when that entry has grown old.
        if bus.sessions().changed_at(&session).await?.is_none_or(is_old) {
            if has_run_in_session(bus, &session, is_recent).await? {
                continue;
            }
            // A run that has ended since the first look has left an entry.
            if bus.sessions().changed_at(&session).await?.is_none_or(is_old) {
                bus.sessions().erase(&session).await?;
            }
        }
        cursor.unchanged.remove(&session);
    }
    Ok(())
}

/// Erases forgotten runs a second time. An agent cannot see a tombstone, so one that was still working on a cancelled
/// task may have stored its result or a checkpoint after the first time.
async fn settle_receipts(bus: &Bus, now: Timestamp) -> Result<()> {
    let delay = (bus.limits.lease.0 * 12).min(bus.limits.retention.0);
    let mut from = 0;
    while let Some((raw, receipt)) = bus.receipts().next_from(ReceiptStage::Recent, from).await?
        && raw.time + delay <= now
    {
        from = raw.sequence + 1;
        if let Some(receipt) = receipt {
            let mut trees = RunTrees::new();
            for root in &receipt.runs {
                if Log::find_tombstone(bus, root, root).await?.is_some() {
                    trees.insert(root.clone(), BTreeSet::new());
                }
            }
            erase_runs(bus, trees, &mut Receipt { request: receipt.request.clone(), ..Receipt::default() }).await?;
            bus.receipts().put(ReceiptStage::Settled, &receipt).await?;
        }
        bus.receipts().remove(raw.sequence).await?;
    }
    Ok(())
}

async fn remove_old_tombstones(bus: &Bus, now: Timestamp) -> Result<()> {
    let mut from = 0;
    while let Some((raw, receipt)) = bus.receipts().next_from(ReceiptStage::Settled, from).await?
        && raw.time + bus.limits.retention.0 <= now
    {
        from = raw.sequence + 1;
        for root in receipt.iter().flat_map(|receipt| &receipt.runs) {
            // If the run was forgotten twice, its tombstone is gone already, and a new run may have its id.
            if Log::find_tombstone(bus, root, root).await?.is_some() {
                bus.eraser().remove_run(root).await?;
            }
        }
        bus.receipts().remove(raw.sequence).await?;
    }
    Ok(())
}
