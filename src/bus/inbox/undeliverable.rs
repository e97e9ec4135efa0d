//! Removing from inboxes the messages that can reach no replica.

use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::RawMessage;

use super::Inboxes;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::consumer_name;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Cause, Refusal};

impl Inboxes<'_> {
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
