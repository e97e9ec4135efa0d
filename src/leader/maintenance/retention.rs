//! Removing finished runs once they are older than `limits.retention`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::bus::{IndexRecord, Log};
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::Timestamp;

impl Leader {
    pub(crate) async fn expire_runs(&self) {
        let (retention, mut last_reading) = (self.bus.limits.retention.0, None);
        loop {
            sleep((retention / 2).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
            let sweep = async { self.expire_older_than(retention, self.read_clock(&mut last_reading).await?).await };
            if let Err(error) = sweep.await {
                tracing::warn!("cannot expire old runs now: {}", error.message());
            }
        }
    }

    /// The broker's clock has dated the runs, and no other may judge their age. To read it takes a write, which a full
    /// store refuses just when room is needed most. Then this counts on from a time that the broker has given before.
    async fn read_clock(&self, last_reading: &mut Option<(Timestamp, Instant)>) -> Result<Timestamp> {
        let (time, read_at) = match (self.replica.broker_time().await, *last_reading) {
            (Ok(time), _) => (time, Instant::now()),
            (Err(_), Some(reading)) => reading,
            (Err(_), None) => (self.bus.index().last_written_at().await?, Instant::now()),
        };
        *last_reading = Some((time, read_at));
        Ok(time + read_at.elapsed())
    }

    /// The index is in the order of last change, so the old runs are at its start.
    async fn expire_older_than(&self, retention: Duration, now: Timestamp) -> Result<()> {
        let mut from = 0;
        while let Some((raw, listing)) =
            self.bus.index().next_from(from).await?.filter(|(raw, _)| raw.time + retention <= now)
        {
            from = raw.sequence + 1;
            if let Some(listing) = listing
                && (listing.status.is_finished() || self.was_refused(&listing).await?)
            {
                self.bus.index().remove_run(&listing.root_id).await?;
            }
        }
        Ok(())
    }

    /// Whether a run is listed as pending, though its TASK is gone and has begun nothing.
    async fn was_refused(&self, listing: &IndexRecord) -> Result<bool> {
        let (Some(message), root) = (listing.message, &listing.root_id) else { return Ok(false) };
        Ok(self.bus.inboxes().get(message).await?.is_none()
            && matches!(Log::read(&self.bus, root, root).await, Ok((_, None)))
            && self.bus.index().get(root, root).await?.as_ref() == Some(listing))
    }
}
