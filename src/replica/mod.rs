//! What a leader and an agent share: heartbeats, the lease loop, and the drain on SIGTERM.

mod lease;
pub(crate) mod probes;
mod thread;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub(crate) use lease::{AckAction, Gate, Hold, Permit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::bus::{Bus, ConnectMode, Delivery, HealthIssue};
use crate::error::{Error, Result};
use crate::manifest::{Project, env};
use crate::protocol::{AgentVersion, EDITION, Heartbeat, LEADER, OPERATOR, ReplicaState, Timestamp};
use crate::spec::HumanDuration;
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
    stopped_at: OnceLock<Instant>,
    profile: Heartbeat,
    handlers: TaskTracker,
    /// Where handlers run.
    runtime: tokio::runtime::Handle,
    /// Set while it cannot work, though it may again.
    suspended: AtomicBool,
    agent_version: Mutex<Option<AgentVersion>>,
    /// Why it has stopped without a signal.
    failure: Mutex<Option<Error>>,
    leases: Mutex<HashMap<u64, Delivery>>,
    next_lease: AtomicU64,
    lanes: Mutex<Vec<crate::contract::Lane>>,
    /// The attempts that heartbeats list, each with the token that stops its handler.
    held: Mutex<HashMap<String, CancellationToken>>,
}

impl Replica {
    /// Connects, runs `serve` until a signal stops it, and drains. `profile` is what heartbeats say of the replica.
    pub async fn host<F: Future<Output = Result<()>>>(
        project: &Arc<Project>,
        identity: &str,
        profile: Heartbeat,
        serve: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<()> {
        let _telemetry = Telemetry::for_service(&project.system.name, identity);
        let mut signals = Signals::listen()?;
        probes::listen().await?;
        let drain =
            env::var("MUSTER_DRAIN").map_or(Ok(project.system.limits.drain), |text| HumanDuration::parse(&text));
        let drain = drain.map_err(|cause| Error::usage(format!("MUSTER_DRAIN: {cause}")))?;
        let (project, identity) = (project.clone(), identity.to_owned());
        let bus = tokio::select! {
            connected = thread::run(async move { Bus::connect(&project, &identity, None, ConnectMode::Wait).await }) => connected?,
            () = signals.next() => return Ok(()),
        };
        let replica = Arc::new(Self::new(bus, profile));
        let chores = [
            thread::spawn(replica.clone().keep_beating()),
            thread::spawn(replica.clone().keep_leases()),
            thread::spawn(replica.clone().follow_keys()),
            thread::spawn(replica.clone().follow_broker_clock()),
        ];

        let watcher = replica.clone();
        let _signals = AbortOnDropHandle::new(tokio::spawn(async move {
            signals.next().await;
            tracing::info!("stopping; work in hand has {drain} to finish");
            watcher.stopped_at.get_or_init(Instant::now);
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
        replica.bus.presence().send_heartbeat(Heartbeat { state: ReplicaState::Stopped, ..replica.heartbeat() }).await;
        replica.bus.close().await;
        lock(&replica.failure).take().map_or(served, Err)
    }

    fn new(bus: Bus, profile: Heartbeat) -> Self {
        let id = format!("{}-{:08x}", bus.identity(), fastrand::u32(..));
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            profile: Heartbeat {
                replica: id.clone(),
                host,
                pid: std::process::id(),
                version,
                edition: EDITION,
                ..profile
            },
            bus,
            id,
            stopping: CancellationToken::new(),
            abandoning: CancellationToken::new(),
            stopped_at: OnceLock::new(),
            handlers: TaskTracker::new(),
            runtime: tokio::runtime::Handle::current(),
            suspended: AtomicBool::new(false),
            agent_version: Mutex::default(),
            failure: Mutex::default(),
            leases: Mutex::default(),
            next_lease: AtomicU64::new(0),
            lanes: Mutex::default(),
            held: Mutex::default(),
        }
    }

    async fn keep_beating(self: Arc<Self>) {
        loop {
            self.bus.presence().send_heartbeat(self.heartbeat()).await;
            self.bus.blobs().forget_old_texts();
            tokio::select! {
                () = sleep(self.bus.limits.heartbeat.0) => {}
                () = self.bus.restored() => {}
            }
        }
    }

    /// A replica whose key is no longer trusted stops, since nobody would believe what it stores. It looks twice, in
    /// case it has caught `identities.toml` and its key file between two writes.
    async fn follow_keys(self: Arc<Self>) {
        let mut was_refused = false;
        loop {
            sleep(self.bus.limits.heartbeat.0).await;
            match self.bus.refresh_keys() {
                Err(error) if was_refused => {
                    *lock(&self.failure) = Some(error);
                    self.stopping.cancel();
                    return self.abandoning.cancel();
                }
                refreshed => was_refused = refreshed.is_err(),
            }
        }
    }

    async fn follow_broker_clock(self: Arc<Self>) {
        loop {
            sleep(self.bus.limits.lease.0).await;
            if self.bus.link().up {
                let _ = self.broker_time().await;
            }
        }
    }

    /// What the broker's clock says. Ages and deadlines count from times that it has given, so if this machine's clock
    /// is far from it, the process goes by the broker's from here on.
    pub async fn broker_time(&self) -> Result<Timestamp> {
        const TOLERANCE: Duration = Duration::from_secs(2);
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _turn = ONE_AT_A_TIME.lock().await;
        let before = Timestamp::now();
        let right = self.bus.presence().send_heartbeat_and_read_clock(self.heartbeat()).await?;
        let after = Timestamp::now();
        if before.since(right).max(right.since(after)) > TOLERANCE && after.since(before) < TOLERANCE {
            tracing::warn!("this machine's clock says {after}, and the broker's {right}; going by the broker's");
            Timestamp::correct_clock(after, right);
        }
        Ok(right)
    }

    /// Says at once that the replica is there. The broker keeps heartbeats only once the streams exist.
    pub async fn announce(self: &Arc<Self>) {
        self.stopping.run_until_cancelled(self.broker_time()).await;
        probes::ready(self);
        self.bus.presence().send_heartbeat(self.heartbeat()).await;
        tracing::info!("{READY}, as {}", self.id);
    }

    /// With a problem, hands back what it holds and takes nothing. Without one, goes on.
    pub fn set_suspended(&self, problem: Option<&str>) {
        self.suspended.store(problem.is_some(), Ordering::Relaxed);
        match problem {
            Some(problem) => {
                self.bus.health.report(HealthIssue::Worker, problem, None);
                lock(&self.held).values().for_each(CancellationToken::cancel);
            }
            None => self.bus.health.clear(HealthIssue::Worker),
        }
    }

    pub fn set_agent_version(&self, version: &str) {
        let mut known = lock(&self.agent_version);
        if known.as_ref().is_none_or(|known| known.version != version) {
            *known = Some(AgentVersion { version: version.to_owned(), since: Timestamp::now() });
        }
    }

    pub fn agent_version(&self) -> Option<AgentVersion> {
        lock(&self.agent_version).clone()
    }

    fn heartbeat(&self) -> Heartbeat {
        let held = lock(&self.held).keys().cloned().collect();
        Heartbeat {
            state: if self.stopping.is_cancelled() { ReplicaState::Draining } else { ReplicaState::Serving },
            held,
            running: lock(&self.leases).len() as u32,
            problem: self.bus.problem(),
            agent_version: self.agent_version(),
            trusts: if self.bus.identity() == LEADER { self.bus.keyring().keys_of(OPERATOR) } else { Vec::new() },
            ..self.profile.clone()
        }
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
        let listen = |kind| {
            signal(kind).map_err(|error| Error::system(format!("cannot listen for signals: {error}")).caused_by(error))
        };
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
