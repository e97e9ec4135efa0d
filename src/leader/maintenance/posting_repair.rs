//! The job that makes the postings agree with the index. It posts the runs that an earlier release has indexed, and
//! removes the postings that have outlasted their runs.

use std::time::Duration;

use tokio::time::sleep;

use super::share::Share;
use crate::bus::{Backfill, Bus, IndexRecord, PostingSweep};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::Timestamp;

const BACKFILL_INTERVAL: Duration = Duration::from_secs(30);

/// A backfill saves its position after this many records, so that another leader can go on from there.
const SAVE_EVERY: usize = 1000;

pub(super) async fn run(leader: &Leader) {
    let bus = &leader.bus;
    let backfills = async {
        loop {
            if let Err(error) = backfill(bus).await {
                tracing::warn!("cannot post older runs under their sessions now: {}", error.message());
            }
            sleep(BACKFILL_INTERVAL).await;
        }
    };
    let removals = async {
        let retention = bus.limits.retention.0;
        let mut sweep = PostingSweep::new(bus);
        loop {
            // Each sweep looks up every run that has outlasted the retention, so it is not made more often.
            sleep((retention / 2).clamp(Duration::from_secs(1), Duration::from_secs(600))).await;
            let share = Share::of(leader);
            if let Err(error) = sweep.run(retention, |subject| share.includes(subject)).await {
                tracing::warn!("cannot remove the postings of expired runs now: {}", error.message());
            }
        }
    };
    tokio::join!(backfills, removals);
}

/// Asks for a backfill if the last leader to index a run was of an earlier release. After a rollback, that leader's
/// heartbeats may be long gone.
pub(super) async fn notice_rollback(bus: &Bus) -> Result<()> {
    let saved = bus.postings().backfill().await?;
    let Some(as_of) = saved.complete_as_of else { return Ok(()) };
    let is_by_leader = |record: &IndexRecord| record.last_sequence > 0;
    let newest = bus.index().list(None, as_of, 1, is_by_leader).await?;
    if newest.iter().any(|(_, record)| record.lacks_details()) {
        bus.postings().save_backfill(Backfill { complete_as_of: None, ..saved }).await?;
    }
    Ok(())
}

async fn backfill(bus: &Bus) -> Result<()> {
    if bus.postings().are_complete().await? {
        return Ok(());
    }
    let began_at = Timestamp::now();
    let end = bus.index().last_sequence().await?;
    // A position past the end is from an index that the broker has lost.
    let mut through = Some(bus.postings().backfill().await?.through).filter(|saved| *saved <= end).unwrap_or(0);
    let mut seen = 0_usize;
    while let Some((raw, record)) = bus.index().next_from(through + 1).await?
        && raw.sequence <= end
    {
        if let Some(mut record) = record {
            bus.index().add_details(&mut record).await?;
            bus.postings().add(&record).await?;
        }
        through = raw.sequence;
        seen += 1;
        if seen.is_multiple_of(SAVE_EVERY) {
            bus.postings().save_backfill(Backfill { through, complete_as_of: None }).await?;
        }
    }
    bus.postings().save_backfill(Backfill { through: end, complete_as_of: Some(began_at) }).await
}
