//! Putting frames into inboxes, and looking into them without taking anything.

pub(super) mod delivery;
mod fetch;
pub(super) mod limit;
pub(super) mod pull;
mod repair;

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use tokio::sync::oneshot;

use super::Bus;
use super::nats::streams::{Query, Raw, refused};
use super::nats::subjects::Store;
use super::sign::frames::trace_headers;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Address, Body, Frame, LEADER, Refusal};

/// A message that is in an inbox: waiting, or held by a replica.
pub(crate) struct Queued {
    pub lane: Lane,
    pub raw: Raw,
    pub frame: Result<Frame, Refusal>,
}

/// A place in a line of sends. They leave in order, and none waits for the broker to confirm the one before.
pub(crate) struct Turn {
    after: Option<oneshot::Receiver<()>>,
    done: oneshot::Sender<()>,
}

impl Turn {
    /// `end` is the end of the line, and is empty at first.
    pub fn after(end: &mut Option<oneshot::Receiver<()>>) -> Self {
        let (done, next) = oneshot::channel();
        Self { after: end.replace(next), done }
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
    /// Stores a frame in an inbox and returns its sequence, or refuses at once if the inbox is full.
    ///
    /// The broker drops a second frame with the same `once` within two minutes, and returns the sequence of the
    /// first. That saves work and guarantees nothing: anybody can use up an id.
    pub async fn send(
        self,
        to: &str,
        lane: &Lane,
        address: &Address,
        body: Body,
        trace: Option<&str>,
        once: Option<&str>,
    ) -> Result<u64> {
        match &body {
            Body::Task(task) if to == LEADER => {
                let queue = Lane::queue(task.depth.unwrap_or(0), task.target.as_deref().unwrap_or_default());
                self.check_room(to, &[lane, &queue]).await?;
            }
            Body::Task(_) | Body::Message(_) => self.check_room(to, &[lane]).await?,
            // What is about a run that was accepted is no new work.
            _ => {}
        }
        self.bus.blobs().store_large(&address.root, body.payloads()).await?;
        let (subject, headers) = (self.bus.names.inbox(to, lane), trace_headers(trace));
        let payload = self.bus.frames().seal(&subject, &self.bus.frames().build(to, address, body)).await;
        if let Some(id) = once {
            let mut headers = headers.clone();
            headers.insert("Nats-Msg-Id", id);
            if let Some(sequence) = self.bus.streams().put(&subject, payload.clone(), None, headers).await? {
                return Ok(sequence);
            }
            // A cluster also calls it a duplicate of a frame that it has only proposed, and may have lost. If that one
            // was stored after all, whoever has taken it has said so by the end of this pause.
            Box::pin(tokio::time::sleep(self.bus.limits.heartbeat.0 * 2)).await;
        }
        self.bus
            .streams()
            .put(&subject, payload, None, headers)
            .await?
            .ok_or_else(|| refused("it has not confirmed a frame"))
    }

    /// Stores a TASK in one of the leader's own lanes, in its turn. Returns its sequence.
    pub async fn send_in_order(
        self,
        lane: &Lane,
        address: &Address,
        body: Body,
        trace: Option<&str>,
        turn: Turn,
    ) -> Result<u64> {
        let subject = self.bus.names.inbox(LEADER, lane);
        let payload = self.bus.frames().seal(&subject, &self.bus.frames().build(LEADER, address, body)).await;
        if let Some(before) = turn.after {
            let _ = before.await;
        }
        let sent = self.bus.jetstream.publish_with_headers(subject.clone(), trace_headers(trace), payload).await;
        drop(turn.done);
        let stored = match async { sent?.await }.await {
            Ok(ack) => Some(ack.sequence),
            Err(error) => self.bus.streams().explain(&subject, error)?,
        };
        stored.ok_or_else(|| refused("it has not confirmed a frame"))
    }

    /// The message at a sequence, if nobody has acknowledged it yet.
    pub async fn get(self, sequence: u64) -> Result<Option<Queued>> {
        Ok(self.bus.streams().get(Store::Inbox, Query::At(sequence)).await?.map(|raw| self.describe(raw)))
    }

    /// Takes a message out of its inbox. If that fails, a replica finds the task's result and does it instead.
    pub async fn withdraw(self, sequence: u64) {
        let _ = self.bus.streams().delete(Store::Inbox, sequence).await;
    }

    /// The oldest messages of an inbox. It reads the stream, so no consumer notices.
    pub async fn peek(self, agent: &str, limit: usize) -> Result<Vec<Queued>> {
        let found = self.bus.streams().scan(Store::Inbox, &self.bus.names.every_lane(agent), 0, limit).await?;
        Ok(found.into_iter().map(|raw| self.describe(raw)).collect())
    }

    /// The oldest message of an inbox from a sequence on, in one lane or in any.
    pub async fn next_queued(self, agent: &str, lane: Option<&Lane>, from: u64) -> Result<Option<Queued>> {
        let filter = lane.map_or_else(|| self.bus.names.every_lane(agent), |lane| self.bus.names.inbox(agent, lane));
        Ok(self.bus.streams().get(Store::Inbox, Query::Next(&filter, from)).await?.map(|raw| self.describe(raw)))
    }

    /// The sequence of the last message that any inbox has had.
    pub async fn last_sequence(self) -> Result<u64> {
        Ok(self.bus.streams().stream(Store::Inbox).await?.get_info().await.map_err(refused)?.state.last_sequence)
    }

    /// By agent and lane: how many messages there are, held ones included.
    pub async fn depths(self) -> Result<BTreeMap<(String, Lane), usize>> {
        self.depths_of("*").await
    }

    pub(super) async fn depths_of(self, agent: &str) -> Result<BTreeMap<(String, Lane), usize>> {
        self.bus.provisioning().require_done().await?;
        let stream = self.bus.streams().stream(Store::Inbox).await?;
        let mut subjects = stream.info_with_subjects(self.bus.names.every_lane(agent)).await.map_err(refused)?;
        let mut depths = BTreeMap::new();
        while let Some((subject, count)) = subjects.try_next().await.map_err(refused)? {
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
