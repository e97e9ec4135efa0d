//! Ending the leases of a replica that has died, so that the broker delivers its messages to others at once.
//!
//! The broker does not say who holds a message. So a leader lists all that an inbox has delivered, asks the living
//! replicas what they hold, and hands on the rest.

use std::collections::HashSet;

use async_nats::jetstream::consumer::Info;
use futures_util::future::try_join_all;

use super::Inboxes;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::lane_of_consumer;
use crate::contract::Lane;
use crate::error::Result;

/// The messages that one lane has delivered, and that nobody had acknowledged when they were listed.
pub(crate) struct Delivered {
    consumer: Info,
    sequences: Vec<u64>,
}

impl Inboxes<'_> {
    /// What each lane of an agent has delivered. The lane of mail is left out, because there a message that nobody
    /// holds may be waiting for its time.
    ///
    /// Listing the consumers also makes nats-server 2.9 drop the pulls of a dead replica, which would otherwise delay a
    /// message that is handed on by a whole lease.
    pub async fn list_delivered(self, agent: &str) -> Result<Vec<Delivered>> {
        let streams = self.bus.streams();
        let mut consumers = self.bus.lanes().consumers().await?;
        consumers.retain(|consumer| {
            let is_for_work = |(owner, lane)| owner == agent && lane != Lane::mail();
            consumer.num_ack_pending > 0 && lane_of_consumer(&consumer.name).is_some_and(is_for_work)
        });
        let list = |consumer: Info| async move {
            let subject = &consumer.config.filter_subject;
            let oldest = streams.get(StreamKind::Inbox, Query::Next(subject, 0)).await?;
            let range = oldest.map_or(u64::MAX, |raw| raw.sequence)..=consumer.delivered.stream_sequence;
            let sequences =
                streams.scan_range(StreamKind::Inbox, subject, range, |raw: Raw| Some(raw.sequence)).await?;
            Ok(Delivered { consumer, sequences })
        };
        try_join_all(consumers.into_iter().map(list)).await
    }

    /// Has the broker deliver the messages again, except those that are `held`. Returns how many that were. The broker
    /// ignores this for a message that has been acknowledged since.
    pub async fn hand_on(self, delivered: &[Delivered], held: &HashSet<u64>) -> Result<usize> {
        let mut count = 0;
        for Delivered { consumer, sequences } in delivered {
            for sequence in sequences.iter().filter(|sequence| !held.contains(sequence)) {
                let subject = super::ack_subject(consumer, *sequence);
                self.bus.client.publish(subject, "-NAK".into()).await.map_err(broker_error)?;
                count += 1;
            }
        }
        Ok(count)
    }
}
