//! A replica's side of probes. Each replica listens on a subject of its own, so the broker can tell a leader at once
//! that the replica's connection has closed: a message to that subject then has no receiver.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::Subscriber;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::streams::{Raw, broker_error};
use crate::error::Result;
use crate::protocol::{BrokerNode, LEADER, Timestamp};

/// How long a replica waits for the probe that it has sent to itself.
const ECHO_TIMEOUT: Duration = Duration::from_secs(2);

/// Replicas that have lost their messages, each with the time of its last heartbeat. One that sends a later heartbeat
/// is back.
pub(crate) type GoneReplicas = BTreeMap<String, Timestamp>;

/// What a leader may say in a probe. Most probes are empty.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notice {
    pub gone: GoneReplicas,
    /// Asks for a heartbeat that repeats this id, and lists the replica's leases.
    pub roll_call: Option<String>,
}

/// Sends and receives probes.
#[derive(Clone, Copy)]
pub(crate) struct Probes<'a> {
    pub(super) bus: &'a Bus,
}

/// A replica's subscription to its probes. Once it is dropped, the replica looks dead.
pub(crate) struct ProbeListener {
    bus: Bus,
    subject: String,
    probes: Subscriber,
}

impl Bus {
    pub fn probes(&self) -> Probes<'_> {
        Probes { bus: self }
    }
}

impl Probes<'_> {
    pub async fn listen(self, replica: &str) -> Result<ProbeListener> {
        let subject = self.bus.subjects.probe(self.bus.identity(), replica);
        let probes = self.bus.client.subscribe(subject.clone()).await.map_err(broker_error)?;
        Ok(ProbeListener { bus: self.bus.clone(), subject, probes })
    }

    /// The node of the broker to which this process is connected.
    pub fn own_node(self) -> BrokerNode {
        let server = self.bus.client.server_info();
        BrokerNode { id: server.server_id, name: server.server_name }
    }
}

impl ProbeListener {
    /// Whether probes arrive. If the broker's permissions do not allow the subscription, the replica must not offer to
    /// be probed, because it would look dead.
    pub async fn is_reachable(&mut self) -> bool {
        let sent = self.bus.client.publish(self.subject.clone(), Default::default()).await;
        sent.is_ok() && tokio::time::timeout(ECHO_TIMEOUT, self.probes.next()).await.is_ok()
    }

    /// Waits for the next probe with a leader's notice. Safe to cancel.
    pub async fn next_notice(&mut self) -> Notice {
        while let Some(probe) = self.probes.next().await {
            if probe.payload.is_empty() {
                continue;
            }
            let raw = Raw::from(&probe);
            match self.bus.streams().open_record(&raw, &[LEADER]) {
                Ok(notice) => {
                    self.bus.takeover_notices.notify_waiters();
                    return notice;
                }
                Err(refusal) => self.bus.dead_letters().record_pushed_junk(raw, refusal),
            }
        }
        std::future::pending().await
    }
}
