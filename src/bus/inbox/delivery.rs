//! A message from an inbox, under a lease.

use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::Message;
use serde_json::json;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::nats::subjects::Store;
use crate::protocol::Timestamp;

/// A message in hand. The broker gives it to somebody else unless it is renewed or acknowledged in time.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub raw: Raw,
    /// How often it has been delivered, this time included. A broker restart may set it back.
    pub count: u64,
    /// The sender's W3C `traceparent`, not checked yet.
    pub trace: Option<String>,
    bus: Bus,
    reply: Subject,
    /// The last return of the connection before it came.
    restored_at: Option<Timestamp>,
}

/// None of these is a fence: the broker takes them from a replica that has lost the message, too.
impl Delivery {
    pub async fn renew(&self) {
        if self.bus.link().up {
            self.tell("+WPI".to_owned()).await;
        }
    }

    /// Removes the message for good. The broker goes by its sequence, which one that comes back empty or from an older
    /// copy may have given to another message. So in doubt it is left to come again.
    pub async fn ack(&self) {
        let link = self.bus.link();
        let is_there = async {
            let stored = self.bus.streams().get(Store::Inbox, Query::At(self.raw.sequence)).await;
            stored.is_ok_and(|stored| stored.is_some_and(|stored| stored.payload == self.raw.payload))
        };
        if link.up && (link.restored_at == self.restored_at || is_there.await) {
            self.tell("+ACK".to_owned()).await;
        }
    }

    /// Offers the message to the other replicas, after a delay.
    pub async fn hand_back(&self, delay: Duration) {
        self.tell(if delay.is_zero() {
            "-NAK".to_owned()
        } else {
            format!("-NAK {}", json!({"delay": delay.as_nanos() as u64}))
        })
        .await;
    }

    async fn tell(&self, word: String) {
        // If the word is lost, the lease runs out and the next holder finds what was stored.
        let _ = self.bus.client.publish(self.reply.clone(), word.into()).await;
    }
}

pub(in crate::bus) fn delivery(bus: &Bus, message: async_nats::Message) -> Option<Delivery> {
    let message = Message { message, context: bus.jetstream.clone() };
    let info = message.info().ok()?;
    Some(Delivery {
        raw: Raw {
            sequence: info.stream_sequence,
            time: std::time::SystemTime::from(info.published).into(),
            ..Raw::from(&message.message)
        },
        count: info.delivered.try_into().unwrap_or(1),
        trace: message.headers.as_ref().and_then(|headers| headers.get("traceparent")).map(ToString::to_string),
        bus: bus.clone(),
        restored_at: bus.link().restored_at,
        reply: message.reply.clone()?,
    })
}
