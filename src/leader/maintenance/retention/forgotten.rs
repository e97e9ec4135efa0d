//! The last work for forgotten runs: erasing them again, and later removing their tombstones.

use std::collections::BTreeSet;

use super::late_write_delay;
use crate::bus::{Bus, Log, Receipt, ReceiptStage, StreamCopy};
use crate::error::Result;
use crate::leader::forget::{RunTrees, erase_runs};
use crate::protocol::Timestamp;

/// Erases forgotten runs a second time. An agent cannot see a tombstone, so one that was still working on a cancelled
/// task may have stored its result or a checkpoint after the first time.
pub(super) async fn settle_receipts(bus: &Bus, now: Timestamp) -> Result<()> {
    let delay = late_write_delay(bus).min(bus.limits.retention.0);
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

/// Erases the index records of forgotten runs that the broker has [revived](StreamCopy), once for each copy.
pub(super) async fn erase_revived_records(bus: &Bus, checked: &mut Option<StreamCopy>) -> Result<()> {
    let copy = Some(bus.index().copy_in_use().await?);
    let mut from = 0;
    while *checked != copy
        && let Some((raw, receipt)) = bus.receipts().next_from(ReceiptStage::Settled, from).await?
    {
        from = raw.sequence + 1;
        for root in receipt.iter().flat_map(|receipt| &receipt.runs) {
            if bus.index().has_anything_under(root).await?
                && let Some(tombstone) = Log::find_tombstone(bus, root, root).await?
            {
                bus.eraser().erase_run(root, tombstone).await?;
            }
        }
    }
    *checked = copy;
    Ok(())
}

pub(super) async fn remove_old_tombstones(bus: &Bus, now: Timestamp) -> Result<()> {
    let mut from = 0;
    while let Some((raw, receipt)) = bus.receipts().next_from(ReceiptStage::Settled, from).await?
        && raw.time + bus.limits.retention.0 <= now
    {
        from = raw.sequence + 1;
        // No new run can have the id while its tombstone stands, so the ends are read before the tombstones are.
        let ends = bus.eraser().ends().await?;
        for root in receipt.iter().flat_map(|receipt| &receipt.runs) {
            // If the run was forgotten twice, its tombstone is gone already, and a new run may have its id.
            if Log::find_tombstone(bus, root, root).await?.is_some() {
                bus.eraser().remove_run(root, ends).await?;
            }
        }
        bus.receipts().remove(raw.sequence).await?;
    }
    Ok(())
}
