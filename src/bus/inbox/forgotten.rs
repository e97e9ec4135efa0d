//! Getting back the messages that a lane has forgotten.
//!
//! When a cluster moves a consumer to another node, the consumer can lose track of messages that it had delivered and
//! that nobody has acknowledged. They stay in the stream and are never delivered again, so their runs would stand still
//! for good. A new consumer delivers its whole lane, which is safe, since any message may come twice.
//!
//! A killed server can also bring back acknowledged messages, which look the same. Two kinds are deleted instead:
//!
//! - A task that has its result, because a new consumer would repeat the tasks that have only just begun.
//! - On a single node, which forgets none, a message that is older than the retention. Its run may have expired, and
//!   would start again.

use std::collections::HashMap;

use super::Inboxes;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::lane_of_consumer;
use crate::error::Result;
use crate::protocol::{Body, LEADER, Timestamp};

/// At how many looks in a row a message must be found. One that was just acknowledged is removed a moment later.
const LOOKS: u32 = 3;

/// The oldest message of each lane that counts it as acknowledged, with the number of looks that have found it.
#[derive(Default)]
pub(crate) struct ForgottenMessages(HashMap<(String, u64), u32>);

impl Inboxes<'_> {
    /// Looks at every lane once, and replaces the consumer of any that has forgotten a message.
    pub async fn recover_forgotten(self, found: &mut ForgottenMessages) -> Result<()> {
        let found_before = std::mem::take(&mut found.0);
        let streams = self.bus.streams();
        let inbox = streams.info(StreamKind::Inbox).await?;
        let is_single_node = inbox.config.num_replicas <= 1;
        for consumer in self.bus.lanes().consumers().await? {
            let settled_to = if consumer.num_ack_pending == 0 { consumer.delivered } else { consumer.ack_floor };
            let acknowledged_to = settled_to.stream_sequence;
            if acknowledged_to < inbox.state.first_sequence {
                continue;
            }
            let read_oldest = || async {
                let oldest = streams.get(StreamKind::Inbox, Query::Next(&consumer.config.filter_subject, 0)).await;
                oldest.map(|oldest| oldest.filter(|raw| raw.sequence <= acknowledged_to))
            };
            let mut oldest = read_oldest().await?;
            while let Some(raw) = &oldest
                && ((is_single_node && self.has_outlasted_retention(raw)) || self.is_task_with_result(raw).await?)
            {
                streams.delete(StreamKind::Inbox, raw.sequence).await?;
                oldest = read_oldest().await?;
            }
            let Some(oldest) = oldest else { continue };
            let message = (consumer.name.clone(), oldest.sequence);
            let looks = found_before.get(&message).unwrap_or(&0) + 1;
            if looks < LOOKS {
                found.0.insert(message, looks);
            } else if let Some((agent, lane)) = lane_of_consumer(&consumer.name) {
                tracing::warn!(
                    "the broker no longer delivers a message of {}; making its consumer again",
                    consumer.name
                );
                streams.stream(StreamKind::Inbox).await?.delete_consumer(&consumer.name).await.map_err(broker_error)?;
                self.bus.lanes().reopen(&agent, &lane).await?;
            }
        }
        Ok(())
    }

    fn has_outlasted_retention(self, raw: &Raw) -> bool {
        raw.time + self.bus.limits.retention.0 < Timestamp::now()
    }

    async fn is_task_with_result(self, raw: &Raw) -> Result<bool> {
        match self.bus.frames().open(raw) {
            Ok(frame) if frame.to != LEADER && matches!(frame.body, Body::Task(_)) => {
                Ok(self.bus.results().get(&frame.to, &frame.address).await?.is_some())
            }
            _ => Ok(false),
        }
    }
}
