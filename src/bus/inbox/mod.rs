//! Inboxes: the durable queues of the agents and of the leader.
//!
//! - This file sends frames to an inbox, and inspects an inbox without taking anything. `limit` refuses a send to a
//!   full one.
//! - On the receiving side, `pull` chooses the lane to take work from, `fetch` makes one pull request, and `delivery`
//!   is the leased message that results. `steadiness` tells whether it has reached no replica before.
//! - For priorities, `first_use` notices when their lanes come into use, and `turns` keeps the lower ones moving.
//! - `hand_on` ends the leases of a replica that has died.
//! - `undeliverable` and `leftovers` remove the messages that no replica will ever acknowledge, and `forgotten` gets
//!   back those that the broker no longer delivers.

pub(super) mod delivery;
mod fetch;
mod first_use;
#[cfg(feature = "cli")]
pub(super) mod forgotten;
#[cfg(feature = "cli")]
mod hand_on;
mod leftovers;
pub(super) mod limit;
pub(super) mod pull;
mod steadiness;
pub(super) mod turns;
mod undeliverable;

use std::collections::{BTreeMap, HashSet};

use futures_util::TryStreamExt;
use tokio::sync::oneshot;

use super::Bus;
use super::nats::stream_kind::StreamKind;
use super::nats::streams::{Query, Raw, broker_error};
use super::sign::frames::trace_headers;
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::protocol::{Address, Body, Frame, LEADER, Refusal, TaskBody};

/// A message in an inbox, which either waits or is held by a replica.
pub(crate) struct Queued {
    pub lane: Lane,
    pub raw: Raw,
    pub frame: Result<Frame, Refusal>,
}

/// A position in a series of sends. They are published in order, but none waits for the broker to confirm the previous
/// one.
pub(crate) struct SendOrder {
    /// Resolves when the previous send has been published, or was abandoned.
    previous: Option<oneshot::Receiver<()>>,
    /// Dropping this lets the next send go.
    done: oneshot::Sender<()>,
}

impl SendOrder {
    /// Takes the next position. The caller keeps `last` for the whole series, beginning with `None`.
    pub fn after(last: &mut Option<oneshot::Receiver<()>>) -> Self {
        let (done, next) = oneshot::channel();
        Self { previous: last.replace(next), done }
    }
}

/// The inboxes of all agents and of the leader.
#[derive(Clone, Copy)]
pub(crate) struct Inboxes<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn inboxes(&self) -> Inboxes<'_> {
        Inboxes { bus: self }
    }
}

impl Inboxes<'_> {
    /// Stores a frame in an inbox and returns its sequence, or fails at once if the inbox is full.
    ///
    /// The broker drops a second frame with the same `dedup_id` within two minutes, and returns the sequence of the
    /// first. That only saves work, and nothing may rely on it, because anybody can publish with any id.
    pub async fn send(
        self,
        to: &str,
        lane: &Lane,
        address: &Address,
        body: Body,
        trace: Option<&str>,
        dedup_id: Option<&str>,
    ) -> Result<u64> {
        match &body {
            Body::Task(task) if to == LEADER => self.check_room_for_run(lane, task).await?,
            Body::Task(_) | Body::Message(_) => self.check_room(to, &[lane]).await?,
            // Other frames concern a run that was accepted already, so they are not limited here.
            _ => {}
        }
        self.bus.blobs().store_large(&address.root, body.payloads()).await?;
        let subject = self.bus.subjects.inbox(to, lane);
        let headers = trace_headers(trace);
        let payload = self.bus.frames().seal(&subject, &self.bus.frames().build(to, address, body)).await;
        if let Some(id) = dedup_id {
            let mut headers = headers.clone();
            headers.insert("Nats-Msg-Id", id);
            if let Some(sequence) = self.bus.streams().put(&subject, payload.clone(), None, headers).await? {
                return Ok(sequence);
            }
            // A cluster also reports a duplicate if the first frame was only proposed, and may have been lost. So the
            // frame is sent again without its id. If the first was stored after all, the replica that took it will
            // have listed it in a heartbeat by the end of this pause.
            Box::pin(tokio::time::sleep(self.bus.limits.heartbeat.0 * 2)).await;
        }
        let stored = self.bus.streams().put(&subject, payload, None, headers).await?;
        stored.ok_or_else(unconfirmed_error)
    }

    /// Does the parts of sending a TASK to the leader that may take long or be refused, so that the send is quick.
    pub async fn prepare_task(self, lane: &Lane, address: &Address, task: &TaskBody) -> Result<()> {
        self.check_room_for_run(lane, task).await?;
        self.bus.blobs().store_large(&address.root, vec![&task.input]).await
    }

    async fn check_room_for_run(self, lane: &Lane, task: &TaskBody) -> Result<()> {
        let queue = Lane::queue(task.depth.unwrap_or(0), task.run_target().unwrap_or_default());
        self.check_room(LEADER, &[lane, &queue.with_priority(task.priority)]).await
    }

    /// Stores a TASK in one of the leader's own lanes, after the sends with an earlier `turn`. Returns its sequence.
    pub async fn send_in_order(
        self,
        lane: &Lane,
        address: &Address,
        body: Body,
        trace: Option<&str>,
        turn: SendOrder,
    ) -> Result<u64> {
        let subject = self.bus.subjects.inbox(LEADER, lane);
        let payload = self.bus.frames().seal(&subject, &self.bus.frames().build(LEADER, address, body)).await;
        if let Some(previous) = turn.previous {
            let _ = previous.await;
        }
        let sent = self.bus.jetstream.publish_with_headers(subject.clone(), trace_headers(trace), payload).await;
        drop(turn.done);
        match async { sent?.await }.await {
            Ok(ack) => Ok(ack.sequence),
            Err(error) => {
                self.bus.streams().check_publish_error(&subject, error)?;
                Err(unconfirmed_error())
            }
        }
    }

    /// The message at a sequence, if nobody has acknowledged it yet.
    pub async fn get(self, sequence: u64) -> Result<Option<Queued>> {
        Ok(self.bus.streams().get(StreamKind::Inbox, Query::At(sequence)).await?.map(|raw| self.describe(raw)))
    }

    /// Removes a message from its inbox. A failure is ignored, because a replica that receives the message then finds
    /// the task's result, and acknowledges it.
    pub async fn withdraw(self, sequence: u64) {
        let _ = self.bus.streams().delete(StreamKind::Inbox, sequence).await;
    }

    /// The oldest messages of an inbox. This reads the stream directly, so it does not count as a delivery.
    pub async fn peek(self, agent: &str, limit: usize) -> Result<Vec<Queued>> {
        let found = self.bus.streams().scan(StreamKind::Inbox, &self.bus.subjects.every_lane(agent), 0, limit).await?;
        Ok(found.into_iter().map(|raw| self.describe(raw)).collect())
    }

    /// The oldest message of an inbox from a sequence on, in one lane or in any.
    pub async fn next_queued(self, agent: &str, lane: Option<&Lane>, from: u64) -> Result<Option<Queued>> {
        let filter =
            lane.map_or_else(|| self.bus.subjects.every_lane(agent), |lane| self.bus.subjects.inbox(agent, lane));
        Ok(self.bus.streams().get(StreamKind::Inbox, Query::Next(&filter, from)).await?.map(|raw| self.describe(raw)))
    }

    /// The ids of the root runs whose TASKs are in the leader's lanes of submits. This reads every inbox, because
    /// nats-server 2.9 may miss a message in a search of one lane.
    pub async fn submitted_runs(self) -> Result<HashSet<String>> {
        let lanes = Lane::at_every_priority([Lane::runs(0)]);
        let subjects: Vec<String> = lanes.iter().map(|lane| self.bus.subjects.inbox(LEADER, lane)).collect();
        let end = self.last_sequence().await?;
        let mut runs = HashSet::new();
        let mut from = 0;
        while from <= end
            && let Some(raw) = self.bus.streams().get(StreamKind::Inbox, Query::Next(">", from)).await?
        {
            from = raw.sequence + 1;
            if subjects.contains(&raw.subject) {
                runs.extend(self.bus.frames().open(&raw).ok().map(|frame| frame.address.task));
            }
        }
        Ok(runs)
    }

    /// The sequence of the last message that any inbox has had.
    pub async fn last_sequence(self) -> Result<u64> {
        Ok(self.bus.streams().info(StreamKind::Inbox).await?.state.last_sequence)
    }

    /// The number of messages in each lane of each agent, including those that replicas hold.
    pub async fn depths(self) -> Result<BTreeMap<(String, Lane), usize>> {
        self.depths_of("*").await
    }

    pub(super) async fn depths_of(self, agent: &str) -> Result<BTreeMap<(String, Lane), usize>> {
        self.bus.provisioning().require_done().await?;
        let stream = self.bus.streams().stream(StreamKind::Inbox).await?;
        let mut subjects =
            stream.info_with_subjects(self.bus.subjects.every_lane(agent)).await.map_err(broker_error)?;
        let mut depths = BTreeMap::new();
        while let Some((subject, count)) = subjects.try_next().await.map_err(broker_error)? {
            if let [_, _, _, agent, lane] = subject.split('.').collect::<Vec<_>>()[..] {
                depths.insert((agent.to_owned(), Lane::from_token(lane)), count);
            }
        }
        Ok(depths)
    }

    fn describe(self, raw: Raw) -> Queued {
        let lane = Lane::from_token(raw.subject.rsplit('.').next().unwrap_or_default());
        Queued { lane, frame: self.bus.frames().open(&raw), raw }
    }
}

/// The subject on which to acknowledge or hand back a message that another process has received. The broker ignores the
/// reply unless the subject has a delivery number that is still open, which the consumer's latest always is.
fn ack_subject(consumer: &async_nats::jetstream::consumer::Info, sequence: u64) -> String {
    let delivery = consumer.delivered.consumer_sequence;
    format!("$JS.ACK.{}.{}.1.{sequence}.{delivery}.0.0", consumer.stream_name, consumer.name)
}

fn unconfirmed_error() -> Error {
    broker_error("it has not confirmed a frame")
}
