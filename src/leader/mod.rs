//! The leader: an agent whose tasks are runs. It feeds inputs to the run logic of `run/`, logs the events that come
//! out, and performs their effects through `bus/`.
//!
//! A message in the leader's inbox passes through these modules, in this order:
//!
//! 1. `intake` checks the message and turns it into a request about one run. `submission` reads a TASK that asks for
//!    a new run.
//! 2. `admission` decides whether the run may go on now. If not, `enqueue` puts it in the queue of its target.
//! 3. `claim` decides whether the message makes this replica the run's owner, and logs the claim.
//! 4. `owner` drives the run until it ends, parks or is claimed by another replica.
//! 5. `effects` does what the run's state calls for, such as sending a task, and reports back to the owner.
//!
//! The other modules support those:
//!
//! | Module | Does |
//! |---|---|
//! | `claim_guard` | wakes a run whose owner has died after the message of its claim was removed |
//! | `crash_loop` | finds a run that kills leaders |
//! | `fleet` | answers questions about replicas from their heartbeats |
//! | `keys` | finds whose turn it is at a key, and tells that run |
//! | `forget` | erases finished runs and sessions, when the operator asks for it |
//! | `maintenance` | runs the background jobs that belong to no single run |
//! | `priority` | chooses the lane for a task of a high or a low priority |
//! | `registry` | tracks the runs that this replica works on, and caches the state of released ones |
//! | `replay` | rebuilds a run's state from its log |
//! | `notice` | passes cancels, wake-ups and signals between a parent and its nested runs |
//! | `signal_order` | keeps the order of signals that have waited for a leader |
//! | `telemetry` | turns logged events into metrics and spans |
//! | `wait_index` | writes open waits to their index |
//!
//! What a run does next is never decided here. A new kind of step goes in `spec/` and `run/`, and needs a change in
//! `effects` only if it does something new outside the run.
//!
//! A lease belongs to a message, and several messages can concern one run, so a lease cannot say who owns a run. The
//! log does: an owner first appends a claim, which makes the next append of every earlier owner fail. A message is
//! acknowledged only once the log shows that the run is finished, parked, or claimed under another message.

mod admission;
mod claim;
mod claim_guard;
mod crash_loop;
mod effects;
mod enqueue;
mod fleet;
mod forget;
mod intake;
mod keys;
mod maintenance;
mod notice;
mod owner;
mod priority;
mod registry;
mod replay;
mod signal_order;
mod submission;
mod telemetry;
mod wait_index;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::effects::model_call::{Models, load_models};
use self::effects::notify::Notifier;
use self::maintenance::provision::provision;
use self::registry::Registry;
use crate::bus::{Bus, LiveRouter, Monitor, retry_forever};
use crate::contract::Lane;
use crate::error::Result;
use crate::manifest::Project;
use crate::protocol::{Heartbeat, LEADER, Payload, Timestamp};
use crate::replica::Replica;

/// How long the checks at startup may delay serving. The maintenance jobs finish whatever the checks leave undone.
const STARTUP_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// The state that all runs and background jobs of one leader replica share.
///
/// [`serve`] creates the one `Leader` of a process, after the broker has been set up. It then runs the startup checks,
/// announces the replica, calls [`Leader::serve_lane`] for each lane of the inbox, and runs the maintenance jobs. Each
/// message that arrives gets a [`Claimant`](claim::Claimant), which may produce an [`Owner`](owner::Owner). On SIGTERM
/// the jobs stop, the lanes are no longer pulled, and each owner logs its pending events and hands its message back.
/// A `Leader` holds nothing that must survive a crash.
struct Leader {
    replica: Arc<Replica>,
    bus: Bus,
    project: Arc<Project>,
    started_at: Timestamp,
    queued_signals: tokio::sync::Mutex<signal_order::QueuedSignals>,
    /// The latest heartbeat of every replica in the system.
    fleet: Monitor,
    live_router: LiveRouter,
    admission: Admission,
    registry: Registry,
    /// A suspect run holds this while it decides: exclusively if it has a strike, and shared otherwise. See
    /// [`crash_loop`].
    suspect_lock: tokio::sync::RwLock<()>,
    served_lanes: Mutex<HashSet<Lane>>,
    /// One loop for each of `served_lanes`.
    lane_loops: TaskTracker,
    notifier: Notifier,
    models: Models,
    /// The pinned definitions of each target that has had a run.
    plans: Mutex<HashMap<String, Payload>>,
}

/// Drives runs until SIGTERM.
pub(crate) async fn serve(project: Project) -> Result<()> {
    let project = Arc::new(project);
    let system = &project.system;
    let notifier = Notifier::new(&project)?;
    maintenance::schedules::are_enabled()?;
    let profile = Heartbeat { slots: system.leader_concurrency as u32, ..Heartbeat::default() };
    Replica::run(&project, LEADER, profile, async |replica| {
        let bus = replica.bus.clone();
        let set_up = retry_forever("set up the broker", || async {
            provision(&bus, system).await?;
            Ok((bus.presence().monitor("*").await?, LiveRouter::open(&bus).await?))
        });
        let (fleet, live_router) = match replica.stopping.run_until_cancelled(set_up).await {
            Some(subscriptions) => subscriptions?,
            None => return Ok(()),
        };
        let leader = Arc::new(Leader {
            replica: replica.clone(),
            admission: Admission::new(system.leader_concurrency, bus.memory_limits.budget / 2),
            registry: Registry::new(bus.memory_limits.budget / 16),
            bus,
            project: project.clone(),
            started_at: Timestamp::now(),
            queued_signals: Default::default(),
            fleet,
            live_router,
            suspect_lock: tokio::sync::RwLock::with_max_readers((), crash_loop::SUSPECTS_AT_ONCE),
            served_lanes: Mutex::default(),
            lane_loops: TaskTracker::new(),
            notifier,
            models: load_models(system),
            plans: Mutex::default(),
        });
        for warning in &system.warnings {
            tracing::warn!("{warning}");
        }
        let startup_checks = tokio::time::timeout(STARTUP_CHECK_TIMEOUT, maintenance::run_startup_checks(&leader));
        replica.stopping.run_until_cancelled(startup_checks).await;
        replica.announce().await;
        maintenance::provision::serve_initial_lanes(&leader);

        replica.stopping.run_until_cancelled(maintenance::run_jobs(&leader)).await;
        leader.lane_loops.close();
        leader.lane_loops.wait().await;
        Ok(())
    })
    .await
}
