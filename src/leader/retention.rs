//! Removing finished runs once they are older than `limits.retention`.

use std::time::Duration;

use tokio::time::sleep;

use super::Leader;
use crate::bus::{Listing, Log};
use crate::error::Result;

impl Leader {
    pub(super) async fn expire_runs(&self) {
        let retention = self.bus.limits.retention.0;
        loop {
            sleep((retention / 2).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
            if let Err(error) = self.expire_older_than(retention).await {
                tracing::warn!("cannot expire old runs now: {}", error.message());
            }
        }
    }

    /// The index is in the order of last change, so the old runs are at its start. The broker's clock has dated them,
    /// and no other may judge their age.
    async fn expire_older_than(&self, retention: Duration) -> Result<()> {
        let (now, mut from) = (self.replica.broker_time().await?, 0);
        while let Some((raw, listing)) =
            self.bus.next_listing(from).await?.filter(|(raw, _)| raw.time + retention <= now)
        {
            from = raw.sequence + 1;
            if let Some(listing) = listing
                && (listing.status.is_finished() || self.was_refused(&listing).await?)
            {
                self.bus.expire(&listing.root_id).await?;
            }
        }
        Ok(())
    }

    /// Whether a run is listed as pending, though its TASK is gone and has begun nothing.
    async fn was_refused(&self, listing: &Listing) -> Result<bool> {
        let (Some(message), root) = (listing.message, &listing.root_id) else { return Ok(false) };
        Ok(self.bus.queued(message).await?.is_none()
            && matches!(Log::read(&self.bus, root, root).await, Ok((_, None)))
            && self.bus.listing(root, root).await?.as_ref() == Some(listing))
    }
}
