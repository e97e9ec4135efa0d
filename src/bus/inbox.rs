//! Putting frames into inboxes, and looking into them without taking anything.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;

use super::Bus;
use super::frames::trace_headers;
use super::names::Store;
use super::store::{Query, Raw, refused};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Address, Body, Frame, Refusal};

/// A message that is in an inbox: waiting, or held by a replica.
pub(crate) struct Queued {
    pub lane: Lane,
    pub raw: Raw,
    pub frame: Result<Frame, Refusal>,
}

impl Bus {
    /// Stores a frame in an inbox and returns its sequence, or refuses at once if the inbox is full.
    ///
    /// The broker drops a second frame with the same `once` within two minutes, and returns the sequence of the
    /// first. That saves work and guarantees nothing: anybody can use up an id.
    pub async fn send(
        &self,
        to: &str,
        lane: &Lane,
        address: &Address,
        body: Body,
        trace: Option<&str>,
        once: Option<&str>,
    ) -> Result<u64> {
        self.spill(&address.root, body.payloads()).await?;
        let (subject, headers) = (self.names.inbox(to, lane), trace_headers(trace));
        let payload = self.seal_frame_with_others(&subject, &self.frame(to, address, body)).await;
        if let Some(id) = once {
            let mut headers = headers.clone();
            headers.insert("Nats-Msg-Id", id);
            if let Some(sequence) = self.put(&subject, payload.clone(), None, headers).await? {
                return Ok(sequence);
            }
            // A cluster also calls it a duplicate of a frame that it has only proposed, and may have lost. If that one
            // was stored after all, whoever has taken it has said so by the end of this pause.
            Box::pin(tokio::time::sleep(self.limits.heartbeat.0 * 2)).await;
        }
        self.put(&subject, payload, None, headers).await?.ok_or_else(|| refused("it has not confirmed a frame"))
    }

    /// The message at a sequence, if nobody has acknowledged it yet.
    pub async fn queued(&self, sequence: u64) -> Result<Option<Queued>> {
        Ok(self.get(Store::Inbox, Query::At(sequence)).await?.map(|raw| self.describe(raw)))
    }

    /// Takes a message out of its inbox. If that fails, a replica finds the task's result and does it instead.
    pub async fn withdraw(&self, sequence: u64) {
        let request = serde_json::json!({"seq": sequence, "no_erase": true});
        let subject = format!("STREAM.MSG.DELETE.{}", self.names.stream(Store::Inbox));
        let _: Result<serde::de::IgnoredAny, _> = self.jetstream.request(subject, &request).await;
    }

    /// The oldest messages of an inbox. It reads the stream, so no consumer notices.
    pub async fn peek(&self, agent: &str, limit: usize) -> Result<Vec<Queued>> {
        let found = self.scan(Store::Inbox, &self.names.every_lane(agent), 0, limit).await?;
        Ok(found.into_iter().map(|raw| self.describe(raw)).collect())
    }

    /// The sequence of the last message that any inbox has had.
    pub async fn inbox_position(&self) -> Result<u64> {
        Ok(self.stream(Store::Inbox).await?.get_info().await.map_err(refused)?.state.last_sequence)
    }

    /// By agent and lane: how many messages there are, held ones included.
    pub async fn inbox_depths(&self) -> Result<BTreeMap<(String, Lane), usize>> {
        let stream = self.stream(Store::Inbox).await?;
        let mut subjects = stream.info_with_subjects(self.names.every_lane("*")).await.map_err(refused)?;
        let mut depths = BTreeMap::new();
        while let Some((subject, count)) = subjects.try_next().await.map_err(refused)? {
            if let [_, _, _, agent, lane] = subject.split('.').collect::<Vec<_>>()[..] {
                depths.insert((agent.to_owned(), Lane::from_token(lane)), count);
            }
        }
        Ok(depths)
    }

    fn describe(&self, raw: Raw) -> Queued {
        let lane = Lane::from_token(raw.subject.rsplit('.').next().unwrap_or_default());
        Queued { lane, frame: self.open(&raw), raw }
    }
}
