//! Going through a whole stream from its old end. A request for each message costs the broker about fifteen times as
//! much as a consumer's delivery, so a walk that finds more than a few messages goes on with a short-lived consumer.

use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::timeout;

use super::stream_kind::StreamKind;
use super::streams::{Query, Raw, broker_error};
use crate::bus::Bus;
use crate::error::Result;
use crate::protocol::{Timestamp, new_id};

/// How many messages are read one by one before a consumer is worth creating.
const SINGLE_READS: usize = 4;
/// The most messages and bytes in one pull. The messages must fit a subscription's backlog.
const BATCH: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether a walk needs the messages' payloads.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::bus) enum Payloads {
    Needed,
    NotNeeded,
}

/// Why [`Walk::advance`] has returned.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::bus) enum Stop {
    /// It has visited as many messages as it was asked to.
    Limit,
    /// The next message is too young.
    Young,
    /// The stream has no further message.
    End,
}

/// A position in a stream. It holds nothing on the broker between calls.
pub(in crate::bus) struct Walk {
    kind: StreamKind,
    payloads: Payloads,
    /// Every message below this sequence has been visited.
    pub next: u64,
    /// The sequence at which a consumer has failed, and how many more messages from there on are read without one. The
    /// broker may allow no more consumers, or a message's headers may have made the client drop its connection.
    failure: Option<(u64, usize)>,
    /// The sequence of the failure before that one.
    earlier_failure: Option<u64>,
}

impl Walk {
    pub fn new(kind: StreamKind, payloads: Payloads) -> Self {
        Self { kind, payloads, next: 1, failure: None, earlier_failure: None }
    }

    /// Goes back to the start of the stream. The way up to a failure is read without a consumer only if that has
    /// happened twice in the same place, because an outage makes a consumer fail too.
    pub fn rewind(&mut self) {
        self.next = 1;
        if let Some((at, _)) = self.failure
            && self.earlier_failure.replace(at) != Some(at)
        {
            self.failure = None;
        }
    }

    /// Visits the next messages that were stored up to a time, in order. It stops soon after `limit` of them.
    pub async fn advance(
        &mut self,
        bus: &Bus,
        until: Timestamp,
        limit: usize,
        mut visit: impl FnMut(Raw),
    ) -> Result<Stop> {
        // A consumer reads the copy of any node, and would miss the records that only the serving node has revived.
        let may_differ_by_node = self.kind == StreamKind::Index && bus.is_clustered();
        let mut count = 0;
        while count < limit {
            // Only this read ends the walk, because a consumer may be on a node that is behind.
            let Some(raw) = bus.streams().get(self.kind, Query::Next(">", self.next)).await? else {
                return Ok(Stop::End);
            };
            if !self.pass(raw, until, &mut visit) {
                return Ok(Stop::Young);
            }
            count += 1;
            if count < SINGLE_READS {
                continue;
            }
            let left = limit - count;
            let mut counting = |raw| {
                count += 1;
                visit(raw);
            };
            if self.failure.is_some() || may_differ_by_node {
                self.read_by_requests(bus, until, &mut counting).await?;
            } else if let Err(error) = self.read_by_consumer(bus, until, left, &mut counting).await {
                tracing::debug!("reading a stream message by message: {}", error.message());
                self.failure = Some((self.next, BATCH));
            }
        }
        Ok(Stop::Limit)
    }

    /// Visits a message and moves past it, unless it is too young.
    fn pass(&mut self, raw: Raw, until: Timestamp, visit: &mut impl FnMut(Raw)) -> bool {
        if raw.time > until {
            return false;
        }
        self.next = raw.sequence + 1;
        if let Some((_, left)) = self.failure.as_mut().filter(|(at, _)| raw.sequence >= *at) {
            *left -= 1;
        }
        self.failure = self.failure.filter(|(_, left)| *left > 0);
        visit(raw);
        true
    }

    async fn read_by_requests(&mut self, bus: &Bus, until: Timestamp, visit: &mut impl FnMut(Raw)) -> Result<()> {
        const WIDTH: u64 = 64;
        let is_needed = self.payloads == Payloads::Needed;
        let trim = |raw: Raw| Some(if is_needed { raw } else { Raw { payload: Default::default(), ..raw } });
        for raw in bus.streams().scan_range(self.kind, ">", self.next..=self.next + WIDTH - 1, trim).await? {
            if !self.pass(raw, until, visit) {
                break;
            }
        }
        Ok(())
    }

    async fn read_by_consumer(
        &mut self,
        bus: &Bus,
        until: Timestamp,
        limit: usize,
        visit: &mut impl FnMut(Raw),
    ) -> Result<()> {
        let name = format!("walk-{}", new_id());
        let config = pull::Config {
            name: Some(name.clone()),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: self.next },
            ack_policy: AckPolicy::None,
            headers_only: self.payloads == Payloads::NotNeeded,
            memory_storage: true,
            num_replicas: 1,
            // The broker removes the consumer of a leader that has died.
            inactive_threshold: Duration::from_secs(10),
            ..pull::Config::default()
        };
        let stream = bus.streams().stream(self.kind).await?;
        stream.create_consumer(config).await.map_err(broker_error)?;
        let pulled = self.pull(bus, &name, until, limit, visit).await;
        let _ = stream.delete_consumer(&name).await;
        pulled
    }

    async fn pull(
        &mut self,
        bus: &Bus,
        consumer: &str,
        until: Timestamp,
        limit: usize,
        visit: &mut impl FnMut(Raw),
    ) -> Result<()> {
        let stream = bus.subjects.stream_name(self.kind);
        let subject = format!("{}.CONSUMER.MSG.NEXT.{stream}.{consumer}", bus.domain.api_prefix());
        let request = json!({"batch": BATCH, "max_bytes": BATCH_BYTES, "no_wait": true}).to_string();
        let reply = bus.client.new_inbox();
        let mut answers = bus.client.subscribe(reply.clone()).await.map_err(broker_error)?;
        let mut received = 0;
        while received < limit {
            let sent = bus.client.publish_with_reply(subject.clone(), reply.clone(), request.clone().into());
            sent.await.map_err(broker_error)?;
            for _ in 0..BATCH {
                let answer = timeout(ANSWER_TIMEOUT, answers.next()).await.ok().flatten();
                let message = answer.ok_or_else(|| broker_error("a pull got no answer"))?;
                // Only a delivery has a reply subject. Anything else is the broker's notice that the batch is over.
                if message.reply.is_none() {
                    return Ok(());
                }
                let message = async_nats::jetstream::Message { message, context: bus.jetstream.clone() };
                let delivery = message.info().map_err(broker_error)?;
                received += 1;
                if delivery.consumer_sequence != received as u64 {
                    return Err(broker_error("a delivery was lost"));
                }
                if !self.pass(Raw::of_delivery(&message, &delivery), until, visit) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_that_repeats_in_one_place_outlasts_a_rewind() {
        let mut walk = Walk::new(StreamKind::Log, Payloads::NotNeeded);
        let is_kept = [500, 900, 900].map(|at| {
            walk.failure = Some((at, BATCH));
            walk.rewind();
            walk.failure.is_some()
        });
        assert_eq!(is_kept, [false, false, true]);
    }
}
