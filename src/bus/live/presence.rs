//! Heartbeats, and the monitor that answers "is it alive?".

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::Store;
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Heartbeat, LEADER, Refusal, ReplicaState, Timestamp};
use crate::sync::lock;

/// How long a silent replica is still listed.
pub(in crate::bus) const MEMORY: Duration = Duration::from_secs(600);

/// The last that was heard of one replica.
#[derive(Debug, Clone)]
pub(crate) struct ReplicaStatus {
    pub name: String,
    pub heartbeat: Heartbeat,
    pub signed_at: Timestamp,
    /// By this process's own clock, so that no two machines' clocks need agree to the second.
    heard: Instant,
    age_when_heard: Duration,
}

impl ReplicaStatus {
    pub fn silence(&self) -> Duration {
        self.heard.elapsed() + self.age_when_heard
    }

    pub fn is_alive(&self, bus: &Bus) -> bool {
        self.heartbeat.state != ReplicaState::Stopped && self.silence() < bus.limits.dead_after.0
    }

    /// Alive, and not on its way out.
    pub fn is_serving(&self, bus: &Bus) -> bool {
        self.is_alive(bus) && self.heartbeat.state == ReplicaState::Serving
    }
}

type ReplicaStatuses = Mutex<HashMap<String, ReplicaStatus>>;

/// Follows heartbeats for as long as it is kept.
pub(crate) struct Monitor {
    bus: Bus,
    replica_statuses: Arc<ReplicaStatuses>,
    _listener: AbortOnDropHandle<()>,
}

/// The heartbeats of all replicas.
#[derive(Clone, Copy)]
pub(crate) struct Presence<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn presence(&self) -> Presence<'_> {
        Presence { bus: self }
    }
}

impl Presence<'_> {
    pub async fn send_heartbeat(self, heartbeat: Heartbeat) {
        let subject = self.bus.names.presence(self.bus.identity(), &heartbeat.replica);
        self.bus.frames().publish(subject, LEADER, &Address::default(), Body::Heartbeat(Box::new(heartbeat))).await;
    }

    /// Stores a heartbeat, and returns the time by the broker's clock at which it did.
    pub async fn send_heartbeat_and_read_clock(self, heartbeat: Heartbeat) -> Result<Timestamp> {
        let subject = self.bus.names.presence(self.bus.identity(), &heartbeat.replica);
        let frame = self.bus.frames().build(LEADER, &Address::default(), Body::Heartbeat(Box::new(heartbeat)));
        let payload = self.bus.frames().seal(&subject, &frame).await;
        let sequence =
            self.bus.streams().put(&subject, payload.clone(), None, Default::default()).await?.unwrap_or_default();
        let stored = self
            .bus
            .streams()
            .get(Store::Presence, Query::At(sequence.max(1)))
            .await?
            .filter(|raw| raw.payload == payload);
        stored.map(|raw| raw.time).ok_or_else(|| refused("the next heartbeat has replaced this one"))
    }

    /// The stored heartbeats of one identity, or with `*` of all.
    pub async fn list(self, name: &str) -> Result<Vec<ReplicaStatus>> {
        let stored = self
            .bus
            .streams()
            .scan(Store::Presence, &self.bus.names.subject(format!("presence.{name}.*")), 0, usize::MAX)
            .await?;
        Ok(stored.iter().filter_map(|raw| self.open(raw).ok()).collect())
    }

    /// Starts following one identity, or with `*` all.
    pub async fn monitor(self, name: &str) -> Result<Monitor> {
        let mut beats =
            self.bus.client.subscribe(self.bus.names.subject(format!("presence.{name}.*"))).await.map_err(refused)?;
        let replica_statuses = Arc::new(ReplicaStatuses::default());
        self.list(name).await?.into_iter().for_each(|sighting| record(&replica_statuses, sighting));
        let (bus, shared) = (self.bus.clone(), replica_statuses.clone());
        // Beside the connection, so that a busy process does not take the others for dead.
        let listener = self.bus.runtime.spawn(async move {
            while let Some(raw) = beats.next().await.as_ref().map(Raw::from) {
                match bus.presence().open(&raw) {
                    Ok(sighting) => record(&shared, sighting),
                    Err(refusal) => bus.dead_letters().record_pushed_junk(raw, refusal),
                }
            }
        });
        Ok(Monitor { bus: self.bus.clone(), replica_statuses, _listener: AbortOnDropHandle::new(listener) })
    }

    fn open(self, raw: &Raw) -> Result<ReplicaStatus, Refusal> {
        let frame = self.bus.frames().open(raw)?;
        self.bus.frames().check_fresh(&frame, raw)?;
        match frame.body {
            Body::Heartbeat(heartbeat) if self.bus.names.presence(&frame.from, &heartbeat.replica) == raw.subject => {
                Ok(ReplicaStatus {
                    name: frame.from,
                    heartbeat: *heartbeat,
                    signed_at: frame.timestamp,
                    heard: Instant::now(),
                    age_when_heard: Timestamp::now().since(raw.time),
                })
            }
            _ => Err(Refusal::new(Cause::NotAllowed, format!("not a heartbeat of this replica of `{}`", frame.from))),
        }
    }
}

/// A copy of a heartbeat does not bring a replica back to life.
fn record(replica_statuses: &ReplicaStatuses, sighting: ReplicaStatus) {
    let mut replica_statuses = lock(replica_statuses);
    let key = format!("{}.{}", sighting.name, sighting.heartbeat.replica);
    match replica_statuses.get(&key) {
        Some(known) if known.signed_at >= sighting.signed_at => return,
        Some(_) => {}
        None => replica_statuses.retain(|_, known| known.silence() < MEMORY),
    }
    replica_statuses.insert(key, sighting);
}

impl Monitor {
    /// How long after connecting the others may still be finding their way back to the broker.
    pub fn grace(&self) -> Duration {
        self.bus.limits.heartbeat.0 * 2 + Duration::from_millis(500)
    }

    /// The first answer that the last heartbeat of any replica of `name` gives, alive or not.
    pub fn find<T>(&self, name: &str, look: impl Fn(&ReplicaStatus) -> Option<T>) -> Option<T> {
        lock(&self.replica_statuses).values().filter(|seen| seen.name == name).find_map(look)
    }

    /// The version of the live replica of `name` that was deployed last.
    pub fn agent_version(&self, name: &str) -> Option<String> {
        let replica_statuses = lock(&self.replica_statuses);
        let serving = replica_statuses.values().filter(|seen| seen.name == name && seen.is_serving(&self.bus));
        let latest = serving.filter_map(|seen| seen.heartbeat.agent_version.as_ref()).max_by_key(|known| known.since);
        latest.map(|known| known.version.clone())
    }

    /// Whether a live replica of `name` passes a test. While this process cannot have heard from the others, silence
    /// does not count against them.
    pub fn any(&self, name: &str, test: impl Fn(&Heartbeat) -> bool) -> bool {
        let link = self.bus.link();
        let deaf = !link.up || link.since.elapsed() < self.grace();
        let alive =
            |seen: &ReplicaStatus| seen.is_alive(&self.bus) || (deaf && seen.heartbeat.state != ReplicaState::Stopped);
        lock(&self.replica_statuses).values().any(|seen| seen.name == name && alive(seen) && test(&seen.heartbeat))
    }
}
