//! The JetStream consumers from which replicas pull the lanes of their inboxes. The leader creates them.

use std::collections::BTreeMap;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::consumer::{AckPolicy, Info, pull};
use async_nats::jetstream::stream::ConsumerErrorKind;
use futures_util::TryStreamExt;

use super::stream_kind::StreamKind;
use super::streams::broker_error;
use super::subjects::{consumer_name, lane_of_consumer};
use crate::bus::Bus;
use crate::contract::Lane;
use crate::error::Result;
use crate::sync::lock;

/// Creates and lists the consumers of lanes. A lane is open once it has a consumer.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn lanes(&self) -> Lanes<'_> {
        Lanes { bus: self }
    }
}

impl Lanes<'_> {
    /// The lanes that this process has opened, each with its agent.
    pub fn opened(self) -> Vec<(String, Lane)> {
        lock(&self.bus.opened_consumers).iter().filter_map(|name| lane_of_consumer(name)).collect()
    }

    /// The lanes that have a consumer, each with its agent and the number of messages that it has yet to deliver.
    pub async fn list(self) -> Result<BTreeMap<(String, Lane), u64>> {
        let describe = |consumer: Info| Some((lane_of_consumer(&consumer.name)?, consumer.num_pending));
        Ok(self.consumers().await?.into_iter().filter_map(describe).collect())
    }

    pub(in crate::bus) async fn consumers(self) -> Result<Vec<Info>> {
        self.bus.streams().stream(StreamKind::Inbox).await?.consumers().try_collect().await.map_err(broker_error)
    }

    /// Creates the consumer of a lane, even if this process has done so before.
    pub async fn reopen(self, agent: &str, lane: &Lane) -> Result<()> {
        lock(&self.bus.opened_consumers).remove(&consumer_name(agent, lane));
        self.open(agent, lane).await
    }

    /// Creates the consumer of a lane, unless this process has done so before.
    pub async fn open(self, agent: &str, lane: &Lane) -> Result<()> {
        self.open_one_of(1, agent, lane).await
    }

    /// Creates the consumers of these lanes, each of which comes with its agent.
    pub async fn open_all(self, lanes: &[(&str, Lane)]) -> Result<()> {
        for (agent, lane) in lanes {
            self.open_one_of(lanes.len(), agent, lane).await?;
        }
        Ok(())
    }

    /// `wanted` is how many lanes the caller is opening, for the error if the broker allows fewer.
    async fn open_one_of(self, wanted: usize, agent: &str, lane: &Lane) -> Result<()> {
        let name = consumer_name(agent, lane);
        if lock(&self.bus.opened_consumers).contains(&name) {
            return Ok(());
        }
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: self.bus.subjects.inbox(agent, lane),
            ack_policy: AckPolicy::Explicit,
            ack_wait: self.bus.limits.lease.0,
            // The broker would silently stop delivering a message at its limit, so replicas count deliveries instead.
            max_deliver: -1,
            // Each replica's concurrency already bounds the messages that are held.
            max_ack_pending: -1,
            max_waiting: 8192,
            ..pull::Config::default()
        };
        let stream = self.bus.subjects.stream_name(StreamKind::Inbox);
        if let Err(error) = self.bus.jetstream.create_consumer_on_stream(config, stream).await {
            let passing = [ErrorCode::CLUSTER_NOT_AVAILABLE, ErrorCode::STREAM_NOT_FOUND];
            return Err(match error.kind() {
                ConsumerErrorKind::JetStream(cause) if !passing.contains(&cause.error_code()) => {
                    let existing = self.bus.streams().info(StreamKind::Inbox).await?.state.consumer_count;
                    self.bus.provisioning().consumer_refused(&name, cause, wanted.max(existing + 1))
                }
                _ => broker_error(error),
            });
        }
        lock(&self.bus.opened_consumers).insert(name);
        Ok(())
    }
}
