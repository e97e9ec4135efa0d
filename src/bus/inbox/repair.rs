//! Removing from inboxes the messages that no replica will ever acknowledge.

use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::RawMessage;
use futures_util::TryStreamExt;

use super::Inboxes;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::{Names, Store};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Cause, Refusal, Timestamp};

impl Inboxes<'_> {
    /// A killed broker can come back with messages that were acknowledged. It never delivers them again, but they
    /// count as waiting and against `limits.inbox`. Removes those stored before a time, and says whether it could
    /// look at every lane: only one with nothing in hand proves that all it has delivered was acknowledged.
    pub async fn remove_acknowledged(self, before: Timestamp) -> Result<bool> {
        let (mut lanes, mut all_idle) = (self.bus.streams().stream(Store::Inbox).await?.consumers(), true);
        while let Some(lane) = lanes.try_next().await.map_err(refused)? {
            if lane.num_ack_pending > 0 {
                all_idle = false;
                continue;
            }
            let mut from = 0;
            while let Some(raw) =
                self.bus.streams().get(Store::Inbox, Query::Next(&lane.config.filter_subject, from)).await?
                && raw.sequence <= lane.ack_floor.stream_sequence
                && raw.time < before
            {
                from = raw.sequence + 1;
                self.withdraw(raw.sequence).await;
            }
        }
        Ok(all_idle)
    }

    /// The client library drops its connection on a header that it cannot parse, so such a message never arrives,
    /// and cuts a replica off once in every lease. Makes dead letters of those that a lane has tried to deliver.
    pub(super) async fn remove_undeliverable(self, agent: &str, lane: &Lane) -> Result<()> {
        let stream = self.bus.streams().stream(Store::Inbox).await?;
        let delivered = stream.consumer_info(Names::consumer(agent, lane)).await.map_err(refused)?.delivered;
        let (subject, mut from) = (self.bus.names.inbox(agent, lane), 0);
        while let Some(message) = self.bus.streams().get_encoded(Store::Inbox, Query::Next(&subject, from)).await?
            && message.sequence <= delivered.stream_sequence
        {
            from = message.sequence + 1;
            let parsed = StreamMessage::try_from(RawMessage { payload: String::new(), ..message.clone() });
            if let Some(why) = parsed.err().map(|error| format!("its NATS headers cannot be read: {error}")) {
                let raw = Raw::try_from(message)?;
                self.bus.dead_letters().record(&raw, &Refusal::new(Cause::Malformed, why)).await;
                // By acknowledging it: the right to delete would reach into every other agent's inbox.
                let (inbox, consumer) = (self.bus.names.stream(Store::Inbox), Names::consumer(agent, lane));
                let ack = format!("$JS.ACK.{inbox}.{consumer}.1.{}.{}.0.0", raw.sequence, delivered.consumer_sequence);
                self.bus.client.request(ack, "+ACK".into()).await.map_err(refused)?;
            }
        }
        Ok(())
    }
}
