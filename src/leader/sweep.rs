//! What no message would ever start: waking overdue runs, expiring old ones, and mending the broker's set-up.
//!
//! Every replica does all of it. Each step is safe to repeat, so there is nothing to elect.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::sleep;

use super::Leader;
use crate::bus::persist;
use crate::error::Result;
use crate::protocol::Timestamp;

impl Leader {
    pub(super) async fn sweep(&self) {
        tokio::join!(self.ring_alarms(), self.expire_runs(), self.provision_again());
    }

    async fn ring_alarms(&self) {
        let (mut cursor, mut alarms) = (0, BTreeSet::new());
        loop {
            alarms.extend(self.bus.new_alarms(&mut cursor).await.unwrap_or_default());
            while let Some(alarm) = alarms.first().filter(|alarm| alarm.at <= Timestamp::now()).cloned() {
                let listing = self.bus.listing(&alarm.root_id, &alarm.run_id).await.ok().flatten();
                if !listing.is_some_and(|listing| listing.status.is_finished()) {
                    let _ = self.wake(&alarm.root_id, &alarm.run_id, "the deadline has come").await;
                }
                alarms.remove(&alarm);
            }
            sleep(self.bus.limits.heartbeat.0).await;
        }
    }

    async fn expire_runs(&self) {
        let retention = self.bus.limits.retention.0;
        loop {
            sleep((retention / 2).clamp(Duration::from_millis(100), Duration::from_secs(60))).await;
            if let Err(error) = self.expire_older_than(retention).await {
                tracing::warn!("cannot expire old runs now: {}", error.message());
            }
        }
    }

    /// The index is in the order of last change, so the old runs are at its start.
    async fn expire_older_than(&self, retention: Duration) -> Result<()> {
        let mut from = 0;
        while let Some((raw, listing)) =
            self.bus.next_listing(from).await?.filter(|(raw, _)| raw.time + retention <= Timestamp::now())
        {
            from = raw.sequence + 1;
            if let Some(listing) = listing.filter(|listing| listing.status.is_finished()) {
                self.bus.expire(&listing.root_id).await?;
            }
        }
        Ok(())
    }

    /// Never returns. It is done anew for each connection, since the broker may have been killed in between.
    async fn tidy_inboxes(&self) {
        let connected_at = Timestamp::now();
        while !self.bus.remove_acknowledged(connected_at).await.unwrap_or(false) {
            sleep(self.bus.limits.lease.0).await;
        }
        std::future::pending().await
    }

    /// The broker that comes back may be a new and empty one.
    async fn provision_again(&self) {
        loop {
            let restored = self.bus.restored();
            tokio::select! {
                () = restored => {}
                () = self.tidy_inboxes() => {}
            }
            if let Err(error) = persist("set up the broker", || super::provision(&self.bus, &self.project.system)).await
            {
                tracing::error!("{error}");
            }
        }
    }
}
