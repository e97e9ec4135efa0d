//! A leader's side of probes: finding the replicas that no longer listen, and asking the others what they hold.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::probe::{GoneReplicas, Notice, Probes};
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::broker_error;
use crate::error::Result;
use crate::protocol::{LEADER, new_id};

/// How long the broker may take to answer a round of probes.
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);

/// The name of a replica that does not exist.
const NOBODY: &str = "nobody";

/// A probe for one replica.
pub(crate) struct Probe<'a> {
    pub agent: &'a str,
    pub replica: &'a str,
    /// The other replicas of the agent that are known to be gone.
    pub gone: Option<&'a GoneReplicas>,
}

/// Sends rounds of probes. A replica never answers one: only the broker does, and only if nobody listens.
pub(crate) struct Prober {
    bus: Bus,
    /// The answer to a probe arrives on `PREFIX.ID`, where the id is random and only that probe's receiver sees it.
    prefix: String,
    answers: Subscriber,
}

impl Prober {
    pub async fn new(bus: &Bus) -> Result<Self> {
        let prefix = bus.client.new_inbox();
        let answers = bus.client.subscribe(format!("{prefix}.*")).await.map_err(broker_error)?;
        Ok(Self { bus: bus.clone(), prefix, answers })
    }

    /// Returns, for each probe, whether nobody listens for it.
    ///
    /// The round ends with a probe that has no receiver. The broker answers in order, so that answer is the last. It
    /// does not come while a client listens to all subjects, and then no replica can be seen to be missing.
    pub async fn find_missing(&mut self, probes: &[Probe<'_>]) -> Result<Vec<bool>> {
        let last = Probe { agent: LEADER, replica: NOBODY, gone: None };
        let mut replies = Vec::new();
        for probe in probes.iter().chain([&last]) {
            let subject = self.bus.subjects.probe(probe.agent, probe.replica);
            let payload = match probe.gone {
                Some(gone) => self.bus.probes().seal(&subject, &Notice { gone: gone.clone(), roll_call: None }),
                None => Bytes::new(),
            };
            let reply = format!("{}.{}", self.prefix, new_id());
            self.bus.client.publish_with_reply(subject, reply.clone(), payload).await.map_err(broker_error)?;
            replies.push(reply);
        }
        let mut is_missing = vec![false; probes.len()];
        let collect = async {
            while let Some(answer) = self.answers.next().await {
                let number = replies.iter().position(|reply| *reply == *answer.subject);
                match number.filter(|_| answer.status == Some(StatusCode::NO_RESPONDERS)) {
                    Some(number) if number == probes.len() => return true,
                    Some(number) => is_missing[number] = true,
                    None => {}
                }
            }
            false
        };
        match timeout(ROUND_TIMEOUT, collect).await {
            Ok(true) => Ok(is_missing),
            Ok(false) | Err(_) => Err(broker_error("a round of probes got no answer")),
        }
    }
}

impl Probes<'_> {
    /// Tells replicas of an agent who is gone, and returns the sequences of all the messages that they hold. Returns
    /// `None` unless each of them answers within `limit`.
    pub async fn call_roll(
        self,
        agent: &str,
        replicas: &BTreeSet<String>,
        gone: &GoneReplicas,
        limit: Duration,
    ) -> Result<Option<HashSet<u64>>> {
        let mut heartbeats = self.bus.presence().listen(agent).await?;
        let id = new_id();
        self.send_notice(agent, replicas, &Notice { gone: gone.clone(), roll_call: Some(id.clone()) }).await?;
        let collect = async {
            let mut silent = replicas.clone();
            let mut held = HashSet::new();
            while !silent.is_empty() {
                let heartbeat = heartbeats.next().await?.heartbeat;
                if let Some(answer) = heartbeat.roll_call.filter(|answer| answer.id == id) {
                    silent.remove(&heartbeat.replica);
                    held.extend(answer.leases);
                }
            }
            Some(held)
        };
        Ok(timeout(limit, collect).await.ok().flatten())
    }

    pub async fn send_notice(self, agent: &str, replicas: &BTreeSet<String>, notice: &Notice) -> Result<()> {
        for replica in replicas {
            let subject = self.bus.subjects.probe(agent, replica);
            let payload = self.seal(&subject, notice);
            self.bus.client.publish(subject, payload).await.map_err(broker_error)?;
        }
        Ok(())
    }

    /// Whether a node of the cluster has been heard from lately. That is known only of the nodes that hold the stream
    /// of heartbeats, which answer each write to it.
    pub async fn has_heard_from(self, node_name: &str, within: Duration) -> Result<bool> {
        let Some(cluster) = self.bus.streams().info(StreamKind::Presence).await?.cluster else { return Ok(false) };
        let mut followers = cluster.replicas.iter().filter(|node| node.current && !node.offline);
        let leads = cluster.leader.as_deref() == Some(node_name) && !cluster.replicas.is_empty();
        Ok(leads || followers.any(|node| node.name == node_name && node.active < within))
    }

    fn seal(self, subject: &str, notice: &Notice) -> Bytes {
        self.bus.streams().seal_record(subject, notice).into()
    }
}
