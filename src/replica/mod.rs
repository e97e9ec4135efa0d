//! What a leader and an agent share: heartbeats, the lease loop, and the drain on SIGTERM.

mod lease;
pub(crate) mod probes;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use lease::{Disposal, Hold, Slot};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::bus::{Bus, Delivery, Patience};
use crate::error::{Error, Result};
use crate::manifest::{Project, env};
use crate::protocol::{Heartbeat, ReplicaState};
use crate::spec::Span;
use crate::sync::lock;
use crate::telemetry::Telemetry;

/// One process of a leader or an agent.
pub(crate) struct Replica {
    pub bus: Bus,
    pub id: String,
    /// Take no more work.
    pub stopping: CancellationToken,
    /// The drain is over: hand back what is still in hand.
    pub abandoning: CancellationToken,
    profile: Heartbeat,
    handlers: TaskTracker,
    leases: Mutex<HashMap<u64, Delivery>>,
    next_lease: AtomicU64,
    lanes: Mutex<Vec<crate::contract::Lane>>,
    /// The attempts that heartbeats list, each with the token that stops its handler.
    held: Mutex<HashMap<String, CancellationToken>>,
}

impl Replica {
    /// Connects, runs `serve` until a signal stops it, and drains. `profile` is what heartbeats say of the replica.
    pub async fn host<F: Future<Output = Result<()>>>(
        project: &Project,
        identity: &str,
        profile: Heartbeat,
        serve: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<()> {
        let _telemetry = Telemetry::for_service(&project.system.name, identity);
        let mut signals = Signals::listen()?;
        probes::listen().await?;
        let drain = env::var("MUSTER_DRAIN").map_or(Ok(project.system.limits.drain), |text| Span::parse(&text));
        let drain = drain.map_err(|cause| Error::usage(format!("MUSTER_DRAIN: {cause}")))?;
        let bus = tokio::select! {
            connected = Bus::connect(project, identity, None, Patience::Wait) => connected?,
            () = signals.next() => return Ok(()),
        };
        let replica = Arc::new(Self::new(bus, profile));
        let chores = [tokio::spawn(replica.clone().keep_beating()), tokio::spawn(replica.clone().keep_leases())]
            .map(AbortOnDropHandle::new);

        let watcher = replica.clone();
        let _signals = AbortOnDropHandle::new(tokio::spawn(async move {
            signals.next().await;
            tracing::info!("stopping; work in hand has {drain} to finish");
            watcher.stopping.cancel();
            let _ = tokio::time::timeout(drain.0, signals.next()).await;
            watcher.abandoning.cancel();
        }));
        let served = serve(replica.clone()).await;
        if served.is_err() {
            replica.stopping.cancel();
            replica.abandoning.cancel();
        }
        replica.handlers.close();
        replica.handlers.wait().await;
        drop(chores);
        replica.bus.beat(replica.heartbeat(ReplicaState::Stopped)).await;
        replica.bus.close().await;
        served
    }

    fn new(bus: Bus, profile: Heartbeat) -> Self {
        let id = format!("{}-{:08x}", bus.identity(), fastrand::u32(..));
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            profile: Heartbeat { replica: id.clone(), host, pid: std::process::id(), version, ..profile },
            bus,
            id,
            stopping: CancellationToken::new(),
            abandoning: CancellationToken::new(),
            handlers: TaskTracker::new(),
            leases: Mutex::default(),
            next_lease: AtomicU64::new(0),
            lanes: Mutex::default(),
            held: Mutex::default(),
        }
    }

    /// A task of its own, so that it does not depend on any handler yielding.
    async fn keep_beating(self: Arc<Self>) {
        loop {
            let state = if self.stopping.is_cancelled() { ReplicaState::Draining } else { ReplicaState::Serving };
            self.bus.beat(self.heartbeat(state)).await;
            tokio::select! {
                () = sleep(self.bus.limits.heartbeat.0) => {}
                () = self.bus.restored() => {}
            }
        }
    }

    /// Says at once that the replica is there. The broker keeps heartbeats only once the streams exist.
    pub async fn announce(self: &Arc<Self>) {
        probes::ready(self);
        self.bus.beat(self.heartbeat(ReplicaState::Serving)).await;
        tracing::info!("{READY}, as {}", self.id);
    }

    fn heartbeat(&self, state: ReplicaState) -> Heartbeat {
        let held = lock(&self.held).keys().cloned().collect();
        Heartbeat { state, held, running: lock(&self.leases).len() as u32, ..self.profile.clone() }
    }
}

/// What a replica logs once it has started.
pub(crate) const READY: &str = "the replica is ready";

/// How long a handler has to hand its work back, before it is cut off.
const LAST_WORD: Duration = Duration::from_secs(2);

/// SIGTERM and SIGINT.
pub(crate) struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).map_err(|error| Error::system(format!("cannot listen for signals: {error}")));
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
