//! The leader: an agent whose tasks are runs. It drives `run/` over `bus/`.
//!
//! A lease belongs to a message, not to a run, so it cannot say who owns a run. The log does: an owner first
//! appends a claim, which makes every earlier owner's next append fail. A message is acknowledged only once the log
//! shows that the run is finished, parked, or claimed under another message.

mod admission;
mod claim;
mod crash_loop;
mod effects;
mod fleet;
mod intake;
mod maintenance;
mod owner;
mod registry;
mod submission;
mod telemetry;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::registry::Registry;
use crate::bus::{Bus, LiveRouter, Monitor, retry_forever};
use crate::contract::Lane;
use crate::error::Result;
use crate::manifest::Project;
use crate::protocol::{Body, Heartbeat, LEADER, Progress, Wake};
use crate::replica::Replica;

struct Leader {
    replica: Arc<Replica>,
    bus: Bus,
    project: Arc<Project>,
    fleet: Monitor,
    live_router: LiveRouter,
    admission: Admission,
    registry: Registry,
    /// Taken whole by a run that may be killing leaders, and shared by the other suspects.
    suspects: tokio::sync::RwLock<()>,
    /// The lanes of its inbox that it serves, and the loops that do.
    lanes: Mutex<HashSet<Lane>>,
    lane_loops: TaskTracker,
    notifier: effects::notify::Notifier,
    models: effects::model_call::Models,
}

/// Drives runs until SIGTERM.
pub(crate) async fn serve(project: Project) -> Result<()> {
    let project = Arc::new(project);
    let (system, notifier) = (&project.system, effects::notify::Notifier::new(&project)?);
    let profile = Heartbeat { slots: system.leader_concurrency as u32, ..Heartbeat::default() };
    Replica::host(&project, LEADER, profile, async |replica| {
        let bus = replica.bus.clone();
        let ready = retry_forever("set up the broker", || async {
            maintenance::provision::provision(&bus, system).await?;
            Ok((bus.presence().monitor("*").await?, LiveRouter::open(&bus).await?))
        });
        let Some((fleet, live_router)) = replica.stopping.run_until_cancelled(ready).await.transpose()? else {
            return Ok(());
        };
        let leader = Arc::new(Leader {
            replica: replica.clone(),
            admission: Admission::new(system.leader_concurrency, bus.memory_limits.budget / 2),
            registry: Registry::new(bus.memory_limits.budget / 16),
            bus,
            project: project.clone(),
            fleet,
            live_router,
            suspects: Default::default(),
            lanes: Mutex::default(),
            lane_loops: TaskTracker::new(),
            notifier,
            models: effects::model_call::models(system),
        });
        system.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        // The backlogs are found first, so that new runs do not pass them. What this leaves undone is done later.
        let first_look = async { tokio::join!(leader.mend_lanes(), leader.index_unindexed_waits()) };
        replica.stopping.run_until_cancelled(tokio::time::timeout(Duration::from_secs(3), first_look)).await;
        replica.announce().await;
        system.leader_lanes().for_each(|lane| leader.serve_lane(&lane));

        // What no message would ever start. Every replica does all of it: each step is safe to repeat.
        let maintenance = async {
            tokio::join!(leader.ring_alarms(), leader.expire_runs(), leader.repair(), leader.mend_wait_index())
        };
        replica.stopping.run_until_cancelled(maintenance).await;
        leader.lane_loops.close();
        leader.lane_loops.wait().await;
        Ok(())
    })
    .await
}

/// A frame that has some replica claim a parked run and look at it again.
fn wake_up(why: &str, wake: Wake) -> Body {
    Body::Progress(Progress { note: Some(why.to_owned()), wake: Some(wake), ..Progress::default() })
}
