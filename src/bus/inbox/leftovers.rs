//! Removing the acknowledged messages that a killed nats-server 2.9 brings back.
//!
//! It never delivers them again, but they count as waiting, and against `limits.inbox`. The broker does not say which
//! messages of a lane await an acknowledgement, only how many. So a leftover is recognised once that number is zero.
//!
//! A kill can also have the opposite effect: a lane awaits the acknowledgement of a message that is gone. The broker
//! waits for as long as the stream has an older message, such as a leftover, so each would keep the other for good.

use async_nats::jetstream::consumer::Info;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Inboxes;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::error::Result;

/// A lane that delivers no more than this between two looks is often idle. A schedule alone may never let it rest.
const QUIET_DELIVERIES: u64 = 100;

/// A lane as it was when the search began. Any message that it had delivered may be a leftover.
struct SuspectLane {
    consumer: String,
    /// The highest sequence that it had delivered.
    delivered_to: u64,
    /// The sequences of its delivered messages, oldest first.
    suspects: Vec<u64>,
    /// The number of the lane's last delivery, at the previous look.
    last_delivery: Option<u64>,
    has_acknowledged_missing: bool,
}

impl Inboxes<'_> {
    /// Whether the broker is one that brings back acknowledged messages. Behind a leaf node its version is not known,
    /// but one that replicates streams is new enough. There a message that looks the same may still be owed.
    pub async fn may_have_leftovers(self) -> Result<bool> {
        Ok(self.bus.needs_workarounds() && self.bus.streams().info(StreamKind::Inbox).await?.config.num_replicas <= 1)
    }

    /// Returns once every message that had been delivered before the call is gone. The caller must drop the future at a
    /// reconnect, because sequences mean nothing on a broker that was restored from a backup.
    pub async fn remove_leftovers(self) -> Result<()> {
        let mut lanes = self.find_suspects().await?;
        loop {
            for lane in &mut lanes {
                self.examine(lane).await?;
            }
            lanes.retain(|lane| !lane.suspects.is_empty());
            if lanes.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(self.bus.limits.lease.0).await;
        }
    }

    async fn find_suspects(self) -> Result<Vec<SuspectLane>> {
        let streams = self.bus.streams();
        let consumers = self.bus.lanes().consumers().await?;
        let state = streams.info(StreamKind::Inbox).await?.state;
        // A consumer may have come back ahead of its stream, whose next messages will then have those sequences.
        let delivered_to = |consumer: &Info| consumer.delivered.stream_sequence.min(state.last_sequence);
        let range = state.first_sequence..=consumers.iter().map(delivered_to).max().unwrap_or(0);
        // With any filter but `>`, nats-server 2.9 may miss a message.
        let describe = |raw: Raw| Some((raw.sequence, raw.subject));
        let stored = streams.scan_range(StreamKind::Inbox, ">", range, describe).await?;
        let suspect_lane = |consumer: &Info| {
            let in_lane = stored.iter().filter(|(_, subject)| *subject == consumer.config.filter_subject);
            let delivered_to = delivered_to(consumer);
            SuspectLane {
                consumer: consumer.name.clone(),
                delivered_to,
                suspects: in_lane.map(|(sequence, _)| *sequence).filter(|sequence| *sequence <= delivered_to).collect(),
                last_delivery: None,
                has_acknowledged_missing: false,
            }
        };
        Ok(consumers.iter().map(suspect_lane).collect())
    }

    /// Takes out of `lane.suspects` those that are gone, or that this removes.
    async fn examine(self, lane: &mut SuspectLane) -> Result<()> {
        let streams = self.bus.streams();
        while let Some(newest) = lane.suspects.last()
            && streams.get(StreamKind::Inbox, Query::At(*newest)).await?.is_none()
        {
            lane.suspects.pop();
        }
        let Some(&oldest) = lane.suspects.first() else { return Ok(()) };
        let stream = streams.stream(StreamKind::Inbox).await?;
        let now = stream.consumer_info(&lane.consumer).await.map_err(broker_error)?;
        if now.num_ack_pending == 0 {
            for sequence in lane.suspects.drain(..).filter(|sequence| *sequence <= now.ack_floor.stream_sequence) {
                streams.delete(StreamKind::Inbox, sequence).await?;
            }
            return Ok(());
        }
        // What follows may take many requests, and would not help a busy lane to become idle.
        let last_delivery = now.delivered.consumer_sequence;
        let is_quiet = lane.last_delivery.is_some_and(|before| last_delivery <= before + QUIET_DELIVERIES);
        if is_quiet && !lane.has_acknowledged_missing {
            let sequences = oldest.min(now.ack_floor.stream_sequence + 1)..=lane.delivered_to;
            let checks = stream::iter(sequences).map(|sequence| self.acknowledge_if_missing(&now, sequence));
            checks.buffered(16).try_collect::<()>().await?;
            lane.has_acknowledged_missing = true;
        }
        lane.last_delivery = Some(last_delivery);
        Ok(())
    }

    async fn acknowledge_if_missing(self, consumer: &Info, sequence: u64) -> Result<()> {
        if self.bus.streams().get(StreamKind::Inbox, Query::At(sequence)).await?.is_none() {
            let subject = super::ack_subject(consumer, sequence);
            self.bus.client.publish(subject, "+ACK".into()).await.map_err(broker_error)?;
        }
        Ok(())
    }
}
