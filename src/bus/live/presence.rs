//! Heartbeats: sending them, and following them to know which replicas are alive.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt};
use indexmap::IndexMap;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Heartbeat, LEADER, Refusal, ReplicaState, Timestamp};
use crate::sync::lock;

/// How long a replica is still listed after its last heartbeat.
pub(in crate::bus) const HEARTBEAT_RETENTION: Duration = Duration::from_secs(600);

/// What is known of one replica from its last heartbeat.
#[derive(Debug, Clone)]
pub(crate) struct ReplicaStatus {
    pub name: String,
    pub heartbeat: Heartbeat,
    pub signed_at: Timestamp,
    /// When this process read the heartbeat. Its own clock measures silence from there, so that the clocks of two
    /// machines need not agree closely.
    received_at: Instant,
    age_when_received: Duration,
}

impl ReplicaStatus {
    /// The time since the last heartbeat.
    pub fn silence(&self) -> Duration {
        self.received_at.elapsed() + self.age_when_received
    }

    pub fn is_alive(&self, bus: &Bus) -> bool {
        self.heartbeat.state != ReplicaState::Stopped && self.silence() < bus.limits.dead_after.0
    }

    /// Whether the replica is alive, and is not draining.
    pub fn is_serving(&self, bus: &Bus) -> bool {
        self.is_alive(bus) && self.heartbeat.state == ReplicaState::Serving
    }

    /// The agent version that was deployed last, among those of these replicas that serve.
    pub fn latest_version<'a>(replicas: impl Iterator<Item = &'a Self>, bus: &Bus) -> Option<String> {
        let serving = replicas.filter(|status| status.is_serving(bus));
        let latest =
            serving.filter_map(|status| status.heartbeat.agent_version.as_ref()).max_by_key(|known| known.since);
        latest.map(|known| known.version.clone())
    }
}

type ReplicaStatuses = Mutex<HashMap<String, ReplicaStatus>>;

/// Keeps the status of each replica up to date, until it is dropped.
pub(crate) struct Monitor {
    bus: Bus,
    statuses: Arc<ReplicaStatuses>,
    _listener: AbortOnDropHandle<()>,
}

/// The heartbeats of all replicas.
#[derive(Clone, Copy)]
pub(crate) struct Presence<'a> {
    pub(super) bus: &'a Bus,
}

impl Bus {
    pub fn presence(&self) -> Presence<'_> {
        Presence { bus: self }
    }
}

impl Presence<'_> {
    pub async fn send_heartbeat(self, heartbeat: Heartbeat) {
        let subject = self.bus.subjects.presence(self.bus.identity(), &heartbeat.replica);
        self.bus.frames().publish(subject, LEADER, &Address::default(), Body::Heartbeat(Box::new(heartbeat))).await;
    }

    /// Stores a heartbeat, and returns the time that the broker's clock gave it.
    pub async fn send_heartbeat_and_read_clock(self, heartbeat: Heartbeat) -> Result<Timestamp> {
        let subject = self.bus.subjects.presence(self.bus.identity(), &heartbeat.replica);
        let frame = self.bus.frames().build(LEADER, &Address::default(), Body::Heartbeat(Box::new(heartbeat)));
        let payload = self.bus.frames().seal(&subject, &frame).await;
        let streams = self.bus.streams();
        let sequence = streams.put(&subject, payload.clone(), None, Default::default()).await?.unwrap_or_default();
        let stored = streams.get(StreamKind::Presence, Query::At(sequence.max(1))).await?;
        let stored = stored.filter(|raw| raw.payload == payload);
        stored.map(|raw| raw.time).ok_or_else(|| broker_error("the next heartbeat has replaced this one"))
    }

    /// The status of each replica of `name`, from the stored heartbeats. The name `*` stands for all identities.
    ///
    /// Each heartbeat moves its replica to the end of the stream, which a reader that is far from the broker would
    /// never reach message by message. So whenever it meets a replica again, it asks for more sequences at a time.
    pub async fn list(self, name: &str) -> Result<Vec<ReplicaStatus>> {
        const MAX_WIDTH: u64 = 1024;
        let filter = self.bus.subjects.presence_of_all(name);
        let read_from = |sequence| self.bus.streams().get(StreamKind::Presence, Query::Next(&filter, sequence));
        let mut statuses = IndexMap::new();
        let mut from = 1;
        let mut width = 1;
        loop {
            let answers = try_join_all((from..from + width).map(read_from)).await?;
            let is_at_end = answers.iter().any(Option::is_none);
            let mut has_met_again = false;
            for raw in answers.into_iter().flatten() {
                if raw.sequence >= from {
                    from = raw.sequence + 1;
                    has_met_again |= statuses.insert(raw.subject.clone(), self.open(&raw).ok()).is_some();
                }
            }
            if is_at_end {
                return Ok(statuses.into_values().flatten().collect());
            }
            if has_met_again {
                width = (width * 2).min(MAX_WIDTH);
            }
        }
    }

    /// The valid heartbeats of the replicas of `name`, from now on.
    pub(super) async fn listen(self, name: &str) -> Result<impl Stream<Item = ReplicaStatus>> {
        let filter = self.bus.subjects.presence_of_all(name);
        let messages = self.bus.client.subscribe(filter).await.map_err(broker_error)?;
        Ok(messages.filter_map(move |message| std::future::ready(self.open(&Raw::from(&message)).ok())))
    }

    /// The next heartbeat of any leader, if one comes in time. This works before the broker stores heartbeats.
    pub async fn next_of_leader(self) -> Option<Heartbeat> {
        let mut heartbeats = self.listen(LEADER).await.ok()?;
        let patience = self.bus.limits.heartbeat.0.min(Duration::from_secs(10)) + Duration::from_secs(1);
        Some(tokio::time::timeout(patience, heartbeats.next()).await.ok()??.heartbeat)
    }

    /// Starts following the replicas of `name`. The name `*` stands for all identities.
    pub async fn monitor(self, name: &str) -> Result<Monitor> {
        let filter = self.bus.subjects.presence_of_all(name);
        let mut heartbeats = self.bus.client.subscribe(filter).await.map_err(broker_error)?;
        let statuses = Arc::new(ReplicaStatuses::default());
        for status in self.list(name).await? {
            record(&statuses, status);
        }
        let (bus, shared) = (self.bus.clone(), statuses.clone());
        // This runs on the connection's runtime, so that a busy process does not miss heartbeats and take other
        // replicas for dead.
        let listener = self.bus.runtime.spawn(async move {
            while let Some(raw) = heartbeats.next().await.as_ref().map(Raw::from) {
                match bus.presence().open(&raw) {
                    Ok(status) => record(&shared, status),
                    Err(refusal) => bus.dead_letters().record_pushed_junk(raw, refusal),
                }
            }
        });
        Ok(Monitor { bus: self.bus.clone(), statuses, _listener: AbortOnDropHandle::new(listener) })
    }

    fn open(self, raw: &Raw) -> Result<ReplicaStatus, Refusal> {
        let frame = self.bus.frames().open(raw)?;
        self.bus.frames().check_fresh(&frame, raw)?;
        match frame.body {
            Body::Heartbeat(heartbeat)
                if self.bus.subjects.presence(&frame.from, &heartbeat.replica) == raw.subject =>
            {
                Ok(ReplicaStatus {
                    name: frame.from,
                    heartbeat: *heartbeat,
                    signed_at: frame.timestamp,
                    received_at: Instant::now(),
                    age_when_received: Timestamp::now().since(raw.time),
                })
            }
            _ => Err(Refusal::new(Cause::NotAllowed, format!("not a heartbeat of this replica of `{}`", frame.from))),
        }
    }
}

/// Keeps a status if it is newer than the known one, so that a replayed heartbeat cannot make a dead replica look
/// alive.
fn record(statuses: &ReplicaStatuses, status: ReplicaStatus) {
    let mut statuses = lock(statuses);
    let key = format!("{}.{}", status.name, status.heartbeat.replica);
    match statuses.get(&key) {
        Some(known) if known.signed_at >= status.signed_at => return,
        Some(_) => {}
        None => statuses.retain(|_, known| known.silence() < HEARTBEAT_RETENTION),
    }
    statuses.insert(key, status);
}

impl Monitor {
    /// How long other replicas may need to reconnect and send a heartbeat, after this process has connected.
    pub fn grace(&self) -> Duration {
        self.bus.limits.heartbeat.0 * 2 + Duration::from_millis(500)
    }

    /// The first `Some` that `extract` returns for a replica of `name`, whether that replica is alive or not.
    pub fn find<T>(&self, name: &str, extract: impl Fn(&ReplicaStatus) -> Option<T>) -> Option<T> {
        lock(&self.statuses).values().filter(|status| status.name == name).find_map(extract)
    }

    /// Every `Some` that `extract` returns for a replica of any identity, whether that replica is alive or not.
    #[cfg(feature = "cli")]
    pub fn find_all<T>(&self, extract: impl Fn(&ReplicaStatus) -> Option<T>) -> Vec<T> {
        lock(&self.statuses).values().filter_map(extract).collect()
    }

    /// The agent version that was deployed last, among the serving replicas of `name`.
    pub fn agent_version(&self, name: &str) -> Option<String> {
        ReplicaStatus::latest_version(lock(&self.statuses).values().filter(|status| status.name == name), &self.bus)
    }

    /// Whether the heartbeat of a live replica of `name` passes a test.
    pub fn any(&self, name: &str, test: impl Fn(&Heartbeat) -> bool) -> bool {
        self.any_status(name, |status| test(&status.heartbeat))
    }

    /// Whether a live replica of `name` passes a test. While this process is disconnected, or has only just connected,
    /// it may have missed heartbeats, so a silent replica still counts as alive.
    pub fn any_status(&self, name: &str, test: impl Fn(&ReplicaStatus) -> bool) -> bool {
        let link = self.bus.link();
        let may_have_missed_heartbeats = !link.up || link.since.elapsed() < self.grace();
        let alive = |status: &ReplicaStatus| {
            status.is_alive(&self.bus)
                || (may_have_missed_heartbeats && status.heartbeat.state != ReplicaState::Stopped)
        };
        lock(&self.statuses).values().any(|status| status.name == name && alive(status) && test(status))
    }
}
