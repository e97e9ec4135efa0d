//! The leader: an agent whose tasks are runs. It drives `run/` over `bus/`.
//!
//! A lease belongs to a message, not to a run, so it cannot say who owns a run. The log does: an owner first
//! appends a claim, which makes every earlier owner's next append fail. A message is acknowledged only once the log
//! shows that the run is finished, parked, or claimed under another message.

mod account;
mod attempt;
mod claim;
mod drive;
mod notify;
mod opening;
mod spans;
mod sweep;
mod think;

use std::sync::Arc;

use futures_util::future::join_all;

use crate::bus::{Bus, Monitor, Switchboard, persist};
use crate::contract::Lane;
use crate::error::Result;
use crate::manifest::Project;
use crate::protocol::{Address, Body, ContractId, Heartbeat, LEADER, Progress};
use crate::replica::Replica;
use crate::spec::System;

/// Cancels, answers and wake-ups in hand at once. Each needs its slot only until it is logged.
const CONTROL_SLOTS: usize = 32;

struct Leader {
    replica: Arc<Replica>,
    bus: Bus,
    project: Arc<Project>,
    fleet: Monitor,
    switchboard: Switchboard,
    notifier: notify::Notifier,
    models: think::Models,
}

/// Drives runs until SIGTERM.
pub(crate) async fn serve(project: Project) -> Result<()> {
    let project = Arc::new(project);
    let (system, notifier) = (&project.system, notify::Notifier::new(&project)?);
    let profile = Heartbeat { slots: system.leader_concurrency as u32, ..Heartbeat::default() };
    Replica::host(&project, LEADER, profile, async |replica| {
        let bus = replica.bus.clone();
        let ready = persist("set up the broker", || async {
            provision(&bus, system).await?;
            Ok((bus.monitor("*").await?, Switchboard::open(&bus).await?))
        });
        let Some((fleet, switchboard)) = replica.stopping.run_until_cancelled(ready).await.transpose()? else {
            return Ok(());
        };
        let leader = Arc::new(Leader {
            replica: replica.clone(),
            bus,
            project: project.clone(),
            fleet,
            switchboard,
            notifier,
            models: think::models(system),
        });
        system.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        replica.announce().await;
        let runs = (0..=system.limits.nesting).map(|depth| {
            let leader = &leader;
            replica.serve(vec![Lane::runs(depth)], system.leader_concurrency, move |delivery, slot| {
                leader.clone().take_run(delivery, slot)
            })
        });
        let control = replica
            .serve(vec![Lane::control()], CONTROL_SLOTS, |delivery, slot| leader.clone().take_control(delivery, slot));
        tokio::join!(join_all(runs), control, replica.stopping.run_until_cancelled(leader.sweep()));
        Ok(())
    })
    .await
}

async fn provision(bus: &Bus, system: &System) -> Result<()> {
    let copies = crate::manifest::env::var("MUSTER_BROKER_REPLICAS").map(|text| text.parse::<std::num::NonZeroUsize>());
    let copies =
        copies.transpose().map_err(|_| crate::Error::usage("MUSTER_BROKER_REPLICAS is not a number from 1"))?;
    bus.provision(copies.map_or(system.stream_replicas, usize::from)).await?;
    let own = system.leader_lanes().map(|lane| (LEADER, lane));
    let of_agents =
        system.agents.keys().flat_map(|name| system.standing_lanes(name).into_iter().map(|lane| (name.as_str(), lane)));
    for (agent, lane) in of_agents.chain(own).collect::<Vec<_>>() {
        bus.open_lane(agent, &lane).await?;
    }
    Ok(())
}

impl Leader {
    /// Whether a live replica of an agent takes the major version of a contract.
    fn serves(&self, agent: &str, id: &ContractId) -> bool {
        let takes = |known: &ContractId| known.name == id.name && known.version.major == id.version.major;
        self.fleet.any(agent, |replica| replica.accepts.iter().any(|offer| takes(&offer.contract)))
    }

    /// Puts a frame for a run into the control lane.
    async fn control(&self, root: &str, run: &str, body: Body) -> Result<()> {
        let (lane, address) = (Lane::control(), Address::of_run(root, run));
        persist("reach a run", || self.bus.send(LEADER, &lane, &address, body.clone(), None, None)).await.map(drop)
    }

    /// Has some replica claim a run and look at it again.
    async fn wake(&self, root: &str, run: &str, why: &str) -> Result<()> {
        self.control(root, run, Body::Progress(Progress { note: Some(why.to_owned()), ..Progress::default() })).await
    }
}
