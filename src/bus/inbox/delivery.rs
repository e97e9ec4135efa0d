//! A message that a replica has taken from an inbox, and its lease.

use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::Message;
use serde_json::json;

use super::steadiness::Steadiness;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::error::Result;
use crate::protocol::Timestamp;

/// A message that this replica holds. The broker gives it to another replica unless it is renewed or acknowledged in
/// time.
///
/// Renewing, acknowledging and handing back do not prove ownership: the broker also accepts them from a replica whose
/// lease has run out.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub raw: Raw,
    /// How often the message has been delivered, this time included. A restart of the broker may lower the count.
    pub count: u64,
    /// The sender's W3C `traceparent`, not checked yet.
    pub trace: Option<String>,
    /// The id by which the broker drops copies, if the message is known to have reached no replica before.
    pub first_delivery_of: Option<String>,
    bus: Bus,
    reply: Subject,
    /// The connection's `restored_at` when the message arrived, which shows whether there has been a reconnect since.
    restored_at: Option<Timestamp>,
}

impl Delivery {
    /// Returns `None` if the message is not a delivery from a JetStream consumer.
    pub(super) fn new(bus: &Bus, message: async_nats::Message, steadiness: &mut Steadiness) -> Option<Self> {
        let message = Message { message, context: bus.jetstream.clone() };
        let info = message.info().ok()?;
        let header = |name: &str| message.headers.as_ref()?.get(name).map(ToString::to_string);
        let is_first = steadiness.can_trust_count(bus, &info) && info.delivered == 1;
        Some(Self {
            first_delivery_of: is_first.then(|| header("Nats-Msg-Id")).flatten(),
            raw: Raw::of_delivery(&message, &info),
            count: info.delivered.try_into().unwrap_or(1),
            trace: header("traceparent"),
            bus: bus.clone(),
            restored_at: bus.link().restored_at,
            reply: message.reply.clone()?,
        })
    }

    /// Whether the broker may have delivered the message a second time, before this delivery or since. A cluster's
    /// count of deliveries cannot be believed.
    pub fn may_have_twin(&self) -> bool {
        self.count > 1
            || self.bus.link().restored_at != self.restored_at
            || Timestamp::now().since(self.raw.time) > self.bus.limits.lease.0 / 2
            || !self.bus.is_single_node()
    }

    /// Extends the lease.
    pub async fn renew(&self) {
        if self.bus.link().up {
            self.send_reply("+WPI".to_owned()).await;
        }
    }

    /// Removes the message from its inbox.
    ///
    /// The broker identifies the message by its sequence, and a broker that has come back empty or from a backup may
    /// have given that sequence to another message. So after a reconnect, this first checks that the message is still
    /// there. If in doubt it sends nothing, and the message is delivered again.
    pub async fn ack(&self) {
        let link = self.bus.link();
        if link.up && (link.restored_at == self.restored_at || self.is_still_stored().await.unwrap_or(false)) {
            self.send_reply("+ACK".to_owned()).await;
        }
    }

    /// Whether the message is still in its inbox. Another delivery of it may have been acknowledged.
    pub async fn is_still_stored(&self) -> Result<bool> {
        let stored = self.bus.streams().get(StreamKind::Inbox, Query::At(self.raw.sequence)).await?;
        Ok(stored.is_some_and(|stored| stored.payload == self.raw.payload))
    }

    /// Offers the message to the other replicas, after a delay.
    pub async fn hand_back(&self, delay: Duration) {
        let command = if delay.is_zero() {
            "-NAK".to_owned()
        } else {
            format!("-NAK {}", json!({"delay": delay.as_nanos() as u64}))
        };
        self.send_reply(command).await;
    }

    async fn send_reply(&self, command: String) {
        // If the reply is lost, the lease runs out, and the next replica to receive the message finds any stored
        // result.
        let _ = self.bus.client.publish(self.reply.clone(), command.into()).await;
    }
}
