//! Removing from inboxes the messages that no replica will ever acknowledge.

use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::RawMessage;
use futures_util::TryStreamExt;

use super::Inboxes;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::consumer_name;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Cause, Refusal, Timestamp};

impl Inboxes<'_> {
    /// Removes acknowledged messages that were stored before a time, and returns whether every lane could be checked.
    ///
    /// A killed nats-server 2.9 can restart with such messages. It never delivers them again, but they count as
    /// waiting, and against `limits.inbox`. A lane is checked only while no replica holds one of its messages, because
    /// only then is everything that it has delivered known to be acknowledged.
    pub async fn remove_acknowledged(self, before: Timestamp) -> Result<bool> {
        let mut lanes = self.bus.streams().stream(StreamKind::Inbox).await?.consumers();
        let mut all_idle = true;
        while let Some(lane) = lanes.try_next().await.map_err(broker_error)? {
            if lane.num_ack_pending > 0 {
                all_idle = false;
                continue;
            }
            let mut from = 0;
            while let Some(raw) =
                self.bus.streams().get(StreamKind::Inbox, Query::Next(&lane.config.filter_subject, from)).await?
                && raw.sequence <= lane.ack_floor.stream_sequence
                && raw.time < before
            {
                from = raw.sequence + 1;
                self.withdraw(raw.sequence).await;
            }
        }
        Ok(all_idle)
    }

    /// Makes dead letters of the messages with unreadable headers that a lane has tried to deliver.
    ///
    /// The client library drops its connection when it cannot parse a header. So such a message never arrives, and
    /// disconnects a replica each time that it is redelivered.
    pub(super) async fn remove_undeliverable(self, agent: &str, lane: &Lane) -> Result<()> {
        let stream = self.bus.streams().stream(StreamKind::Inbox).await?;
        let consumer = stream.consumer_info(consumer_name(agent, lane)).await.map_err(broker_error)?;
        let subject = self.bus.subjects.inbox(agent, lane);
        let mut from = 0;
        while let Some(message) = self.bus.streams().get_encoded(StreamKind::Inbox, Query::Next(&subject, from)).await?
            && message.sequence <= consumer.delivered.stream_sequence
        {
            from = message.sequence + 1;
            let parsed = StreamMessage::try_from(RawMessage { payload: String::new(), ..message.clone() });
            if let Err(why) = parsed.map_err(|error| format!("its NATS headers cannot be read: {error}")) {
                let raw = Raw::try_from(message)?;
                self.bus.dead_letters().record(&raw, &Refusal::new(Cause::Malformed, why)).await;
                // The message is acknowledged and not deleted, because a permission to delete would cover every agent's
                // inbox.
                let ack = super::ack_subject(&consumer, raw.sequence);
                self.bus.client.request(ack, "+ACK".into()).await.map_err(broker_error)?;
            }
        }
        Ok(())
    }
}
