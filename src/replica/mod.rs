//! What the processes of the leader and of agents have in common: connecting, heartbeats, leases and the drain.
//!
//! - This file has [`Replica`], with its startup, its shutdown and its background tasks.
//! - `lease` pulls messages from the inbox, and renews their leases while handlers work on them.
//! - `probes` serves the health checks and the metrics over HTTP.
//! - `signals` listens for SIGTERM and SIGINT.
//! - `takeover` lets leaders find out at once that the replica has died.
//! - `thread` is the thread on which the connection and the background tasks run.
//!
//! A background task that every replica needs goes in the list in [`Replica::run`]. One that only the leader needs
//! goes in `leader/maintenance/`.

mod lease;
pub(crate) mod probes;
mod signals;
mod takeover;
mod thread;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::lease::Held;
pub(crate) use self::lease::{AckAction, Gate, HeldAttempt, Permit};
pub(crate) use self::signals::Signals;
use crate::bus::{Bus, ConnectMode, Delivery, HealthIssue};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::manifest::{Project, env};
use crate::protocol::{AgentVersion, EDITION, Heartbeat, LEADER, OPERATOR, ReplicaState, Timestamp};
use crate::spec::HumanDuration;
use crate::sync::lock;
use crate::telemetry::Telemetry;

/// What a replica logs once it has started.
pub(crate) const READY: &str = "the replica is ready";

/// One process of the leader or of an agent.
///
/// [`Replica::run`] is its whole life. It connects to the broker, starts the background tasks, and passes the replica
/// to its caller's function. That function prepares what it needs, calls [`Replica::announce`] once, and then
/// [`Replica::serve`] for its lanes. The replica stops in three stages:
///
/// 1. The first SIGTERM or SIGINT cancels `stopping`. No more messages are pulled, and handlers go on.
/// 2. The end of the drain, or a second signal, cancels `drain_expired`. Handlers hand their messages back.
/// 3. When the last handler has returned, the replica sends a last heartbeat and disconnects.
///
/// If the function fails, or the replica's key is no longer trusted, both tokens are cancelled at once.
pub(crate) struct Replica {
    pub bus: Bus,
    pub id: String,
    /// Cancelled when the replica must take no more work.
    pub stopping: CancellationToken,
    /// Cancelled when the drain is over, and handlers must hand back their messages.
    pub drain_expired: CancellationToken,
    /// When the replica stopped pulling.
    stopped_at: OnceLock<Instant>,
    /// The part of each heartbeat that never changes.
    profile: Heartbeat,
    handlers: TaskTracker,
    /// The process's main runtime, on which handlers run.
    runtime: tokio::runtime::Handle,
    /// Set while the replica cannot work, because of a problem that may pass.
    suspended: AtomicBool,
    agent_version: Mutex<Option<AgentVersion>>,
    description: Mutex<Option<String>>,
    /// Why the replica has stopped, if it was not for a signal.
    fatal_error: Mutex<Option<Error>>,
    /// The messages whose leases are being renewed, each under an id from `next_lease_id`.
    leases: Mutex<HashMap<u64, Delivery>>,
    next_lease_id: AtomicU64,
    /// The lanes that the replica serves, for its metrics.
    lanes: Mutex<Vec<Lane>>,
    /// The attempts that heartbeats list.
    held: Mutex<HashMap<String, Held>>,
    overruns: Mutex<Vec<lease::Overrun>>,
    last_cancel_at: Mutex<Option<Instant>>,
    probe_state: Mutex<takeover::ProbeState>,
}

impl Replica {
    /// Connects, runs `serve` until a signal stops it, and drains. `profile` is what heartbeats say about the replica.
    pub async fn run<F: Future<Output = Result<()>>>(
        project: &Arc<Project>,
        identity: &str,
        profile: Heartbeat,
        serve: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<()> {
        let _telemetry = Telemetry::for_service(&project.system.name, identity)?;
        let mut signals = Signals::listen()?;
        probes::listen().await?;
        let drain = match env::var("MUSTER_DRAIN") {
            Some(text) => {
                HumanDuration::parse(&text).map_err(|cause| Error::usage(format!("MUSTER_DRAIN: {cause}")))?
            }
            None => project.system.limits.drain,
        };
        let project = project.clone();
        let identity = identity.to_owned();
        let connect = async move { Bus::connect(&project, &identity, None, ConnectMode::Wait).await };
        let bus = tokio::select! {
            connected = thread::run(connect) => connected?,
            () = signals.next() => return Ok(()),
        };
        let replica = Arc::new(Self::new(bus, profile));
        let background_tasks = [
            thread::spawn(replica.clone().send_heartbeats()),
            thread::spawn(replica.clone().renew_leases()),
            thread::spawn(replica.clone().answer_probes()),
            thread::spawn(replica.clone().watch_keys()),
            thread::spawn(replica.clone().sync_clock()),
        ];
        let _signal_task = AbortOnDropHandle::new(tokio::spawn(replica.clone().stop_on_signal(signals, drain)));

        let served = serve(replica.clone()).await;
        if served.is_err() {
            replica.stopping.cancel();
            replica.drain_expired.cancel();
        }
        replica.handlers.close();
        replica.handlers.wait().await;
        drop(background_tasks);
        replica.bus.presence().send_heartbeat(Heartbeat { state: ReplicaState::Stopped, ..replica.heartbeat() }).await;
        replica.bus.close().await;
        if let Some(error) = lock(&replica.fatal_error).take() {
            return Err(error);
        }
        served
    }

    fn new(bus: Bus, profile: Heartbeat) -> Self {
        let id = format!("{}-{:08x}", bus.identity(), fastrand::u32(..));
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            description: Mutex::new(profile.description.clone()),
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
            drain_expired: CancellationToken::new(),
            stopped_at: OnceLock::new(),
            handlers: TaskTracker::new(),
            runtime: tokio::runtime::Handle::current(),
            suspended: AtomicBool::new(false),
            agent_version: Mutex::default(),
            fatal_error: Mutex::default(),
            leases: Mutex::default(),
            next_lease_id: AtomicU64::new(0),
            lanes: Mutex::default(),
            held: Mutex::default(),
            overruns: Mutex::default(),
            last_cancel_at: Mutex::default(),
            probe_state: Mutex::default(),
        }
    }

    async fn stop_on_signal(self: Arc<Self>, mut signals: Signals, drain: HumanDuration) {
        signals.next().await;
        tracing::info!("stopping; work in hand has {drain} to finish");
        self.stopped_at.get_or_init(Instant::now);
        self.stopping.cancel();
        // A second signal ends the drain early.
        let _ = tokio::time::timeout(drain.0, signals.next()).await;
        self.drain_expired.cancel();
    }

    /// Sends a heartbeat at each interval, and after each reconnect. The same timer expires the cache of blobs.
    async fn send_heartbeats(self: Arc<Self>) {
        loop {
            self.bus.presence().send_heartbeat(self.heartbeat()).await;
            self.bus.blobs().evict_idle_texts();
            tokio::select! {
                () = sleep(self.bus.limits.heartbeat.0) => {}
                () = self.bus.restored() => {}
            }
        }
    }

    /// Reloads the keys, and stops the replica once its own key is no longer trusted, since nobody would accept what it
    /// stores. It takes two failures in a row, because one reload may fall between the writes of `identities.toml` and
    /// of the key file.
    async fn watch_keys(self: Arc<Self>) {
        let mut was_refused = false;
        loop {
            sleep(self.bus.limits.heartbeat.0).await;
            match self.bus.refresh_keys() {
                Err(error) if was_refused => {
                    *lock(&self.fatal_error) = Some(error);
                    self.stopping.cancel();
                    self.drain_expired.cancel();
                    return;
                }
                refreshed => was_refused = refreshed.is_err(),
            }
        }
    }

    async fn sync_clock(self: Arc<Self>) {
        loop {
            sleep(self.bus.limits.lease.0).await;
            if self.bus.link().up {
                let _ = self.broker_time().await;
            }
        }
    }

    /// Reads the broker's clock. Ages and deadlines count from times that the broker has given, so if this machine's
    /// clock is far from the broker's, the process uses the broker's from here on.
    pub async fn broker_time(&self) -> Result<Timestamp> {
        const TOLERANCE: Duration = Duration::from_secs(2);
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _guard = ONE_AT_A_TIME.lock().await;
        let before = Timestamp::now();
        let broker_now = self.bus.presence().send_heartbeat_and_read_clock(self.heartbeat()).await?;
        let after = Timestamp::now();
        let skew = before.since(broker_now).max(broker_now.since(after));
        let round_trip = after.since(before);
        if skew > TOLERANCE && round_trip < TOLERANCE {
            tracing::warn!("this machine's clock says {after}, and the broker's {broker_now}; going by the broker's");
            Timestamp::correct_clock(after, broker_now);
        }
        Ok(broker_now)
    }

    /// Marks the replica as ready, and sends a heartbeat at once. The broker stores heartbeats only once the streams
    /// exist, so earlier ones may have been lost.
    pub async fn announce(self: &Arc<Self>) {
        self.stopping.run_until_cancelled(self.broker_time()).await;
        probes::set_ready(self);
        self.bus.presence().send_heartbeat(self.heartbeat()).await;
        tracing::info!("{READY}, as {}", self.id);
    }

    /// Given a problem, the replica stops the attempts that it holds and takes no more. Given `None`, it resumes.
    pub fn set_suspended(&self, problem: Option<&str>) {
        self.suspended.store(problem.is_some(), Ordering::Relaxed);
        match problem {
            Some(problem) => {
                self.bus.health.report(HealthIssue::Worker, problem, None);
                for held in lock(&self.held).values() {
                    held.cancelled.cancel();
                }
            }
            None => self.bus.health.clear(HealthIssue::Worker),
        }
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended.load(Ordering::Relaxed)
    }

    pub fn set_agent_version(&self, version: &str) {
        let mut known = lock(&self.agent_version);
        if known.as_ref().is_none_or(|known| known.version != version) {
            *known = Some(AgentVersion { version: version.to_owned(), since: Timestamp::now() });
        }
    }

    pub fn set_description(&self, description: Option<String>) {
        *lock(&self.description) = description;
    }

    pub fn agent_version(&self) -> Option<AgentVersion> {
        lock(&self.agent_version).clone()
    }

    fn heartbeat(&self) -> Heartbeat {
        let (held, delays) = self.list_held();
        Heartbeat {
            state: if self.stopping.is_cancelled() { ReplicaState::Draining } else { ReplicaState::Serving },
            held,
            delays,
            running: lock(&self.leases).len() as u32,
            problem: self.bus.problem(),
            agent_version: self.agent_version(),
            description: lock(&self.description).clone(),
            trusts: if self.bus.identity() == LEADER { self.bus.keyring().keys_of(OPERATOR) } else { Vec::new() },
            probe: self.probe_offer(),
            ..self.profile.clone()
        }
    }
}
