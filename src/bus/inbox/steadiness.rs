//! Whether the broker's count of deliveries can be believed for a message that is only moments old.
//!
//! The count starts again when the broker restarts, when a consumer is deleted and created again, and when a cluster
//! moves a consumer to another node.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::jetstream::message::Info;
use tokio::time::Instant;

use crate::bus::Bus;

/// How long the connection and a consumer must have gone on undisturbed.
const STEADY_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Steadiness {
    /// For each consumer, the number of its last delivery here, and since when those numbers have only risen.
    consumers: HashMap<String, (u64, Instant)>,
}

impl Steadiness {
    /// Must be called for every delivery.
    pub fn can_trust_count(&mut self, bus: &Bus, delivery: &Info) -> bool {
        let has_risen_for = match self.consumers.get_mut(delivery.consumer) {
            Some((last, since)) if delivery.consumer_sequence > *last => {
                *last = delivery.consumer_sequence;
                since.elapsed()
            }
            _ => {
                self.consumers.insert(delivery.consumer.to_owned(), (delivery.consumer_sequence, Instant::now()));
                Duration::ZERO
            }
        };
        has_risen_for.min(bus.link().since.elapsed()) >= STEADY_FOR && bus.is_single_node()
    }
}
