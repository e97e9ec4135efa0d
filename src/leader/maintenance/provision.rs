//! The job that keeps the broker set up. It creates the streams and consumers again when they go missing under a
//! running leader, and follows the lanes that other leaders open, or that come into use for a priority.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::share::Share;
use crate::bus::{Bus, ForgottenMessages, HealthIssue, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::manifest::env;
use crate::protocol::{LEADER, Priority};
use crate::spec::System;
use crate::sync::lock;

/// With this many consumers, a lane no longer gets one just for having messages. The limit is needed because anybody
/// who may store a message in the leader's inbox can make up a lane.
const MAX_LANES: usize = 4096;

/// Provisions the broker again when a stream is missing, and after each reconnect, since the broker that comes back may
/// be a new and empty one.
pub(super) async fn run(leader: &Arc<Leader>) {
    loop {
        let reconnected = leader.bus.restored();
        tokio::select! {
            () = reconnected => {}
            () = repair_lanes(leader) => {}
            () = serve_priorities_on_first_use(leader) => {}
            () = watch_until_stream_missing(leader) => {}
        }
        if let Err(error) = retry_forever("set up the broker", || provision(&leader.bus, &leader.project.system)).await
        {
            tracing::error!("{error}");
        }
    }
}

/// Creates the streams, and the consumers of all the lanes that the manifest implies.
pub(in crate::leader) async fn provision(bus: &Bus, system: &System) -> Result<()> {
    let stream_replicas = match env::var("MUSTER_BROKER_REPLICAS") {
        Some(text) => text
            .parse::<NonZeroUsize>()
            .map_err(|_| Error::usage("MUSTER_BROKER_REPLICAS is not a number from 1"))?
            .get(),
        None => system.stream_replicas,
    };
    let opens_priority_lanes = match env::var("MUSTER_OPEN_PRIORITY_LANES").as_deref() {
        None | Some("0") => false,
        Some("1") => true,
        Some(_) => return Err(Error::usage("MUSTER_OPEN_PRIORITY_LANES is neither 0 nor 1")),
    };
    bus.provisioning().create_streams(stream_replicas, &system.stream_sizes).await?;
    bus.lanes().open_all(&system.lanes_to_set_up(opens_priority_lanes)).await?;
    bus.health.clear(HealthIssue::SetUp);
    Ok(())
}

/// Starts serving the leader's own lanes. The high ones that the startup checks have found come first, so that a
/// backlog of normal runs gets no head start.
pub(in crate::leader) fn serve_initial_lanes(leader: &Arc<Leader>) {
    let opened = leader.bus.lanes().opened().into_iter();
    let high = opened.filter(|(agent, lane)| agent == LEADER && lane.priority() == Priority::High);
    for lane in high.map(|(_, lane)| lane).chain(leader.project.system.leader_lanes()) {
        leader.serve_lane(&lane);
    }
}

/// Serves each lane for new runs of a high or a low priority as soon as something is sent to it. That is only sooner
/// than [`sync_lanes`] would, so errors are ignored. It never returns.
async fn serve_priorities_on_first_use(leader: &Arc<Leader>) {
    let serve = |lane: Lane| async move {
        leader.bus.inboxes().next_publish(&lane).await?.await;
        leader.bus.lanes().open(LEADER, &lane).await?;
        leader.serve_lane(&lane);
        Ok::<_, Error>(())
    };
    let mut lanes = Lane::at_every_priority((0..=leader.project.system.limits.nesting).map(Lane::runs));
    lanes.retain(|lane| !lane.priority().is_normal());
    join_all(lanes.into_iter().map(serve)).await;
    std::future::pending().await
}

/// Mends what a fault of the broker has done to the lanes. It never returns, and starts again with each connection.
async fn repair_lanes(leader: &Leader) {
    let inboxes = leader.bus.inboxes();
    let mut forgotten = ForgottenMessages::default();
    loop {
        let repair = async {
            if inboxes.may_have_leftovers().await? {
                inboxes.remove_leftovers().await?;
                // Only a restart of the broker brings any back.
                return std::future::pending().await;
            }
            if Share::of(leader).includes("lanes") { inboxes.recover_forgotten(&mut forgotten).await } else { Ok(()) }
        };
        if let Err(error) = repair.await {
            tracing::debug!("cannot repair the lanes now: {}", error.message());
        }
        sleep(leader.bus.limits.lease.0).await;
    }
}

/// Checks the lanes once in each heartbeat interval, and the streams once in each lease. The slower of the two timers
/// also expires the registry's cache.
async fn watch_until_stream_missing(leader: &Arc<Leader>) {
    let bus = &leader.bus;
    let mut streams_checked_at = Instant::now();
    loop {
        if let Err(error) = sync_lanes(leader).await {
            tracing::debug!("cannot look at the lanes now: {}", error.message());
        }
        sleep(bus.limits.heartbeat.0).await;
        if streams_checked_at.elapsed() > bus.limits.lease.0 {
            streams_checked_at = Instant::now();
            leader.registry.evict_expired();
            if let Ok(false) = bus.provisioning().has_all_streams().await {
                tracing::warn!("a stream has been deleted; creating it again");
                return;
            }
        }
    }
}

/// Creates the consumers that are missing, and updates the backlog of each queue. Once the replica is serving, it also
/// serves every lane of runs that has a consumer: for example a queue that another leader has opened, or a depth that
/// `limits.nesting` no longer allows.
pub(super) async fn sync_lanes(leader: &Arc<Leader>) -> Result<()> {
    let bus = &leader.bus;
    let opened = bus.lanes().opened();
    let is_serving = !lock(&leader.served_lanes).is_empty();
    let (mut consumers, depths) = tokio::try_join!(bus.lanes().list(), bus.inboxes().depths())?;
    let in_use = depths
        .into_keys()
        .filter(|(agent, lane)| consumers.len() < MAX_LANES && is_valid_lane(&leader.project.system, agent, lane));
    let missing: BTreeSet<_> = opened.into_iter().chain(in_use).filter(|key| !consumers.contains_key(key)).collect();
    for (agent, lane) in missing {
        // A client cannot create a consumer, so the first submit of a priority always finds none.
        if lane.priority().is_normal() || lane.depth_of_runs().is_none() {
            tracing::warn!("lane {lane} of `{agent}` has no consumer; creating it");
        }
        bus.lanes().reopen(&agent, &lane).await?;
        if lane.depth_of_runs().is_some() {
            consumers.insert((agent, lane), 0);
        }
    }
    for ((agent, lane), waiting) in &consumers {
        if agent != LEADER || !is_lane_of_runs(lane) {
            continue;
        }
        if lane.queue_of().is_some() {
            leader.admission.queue(lane.clone()).set_backlog(*waiting as usize);
        }
        if lock(&leader.served_lanes).contains(lane) {
            continue;
        }
        if is_serving || lane.priority() == Priority::High {
            // The consumer exists, but opening the lane also gives it the lease of the current manifest.
            bus.lanes().open(LEADER, lane).await?;
        }
        if is_serving {
            leader.serve_lane(lane);
        }
    }
    Ok(())
}

/// Whether the inbox of `agent` can have such a lane in this system.
fn is_valid_lane(system: &System, agent: &str, lane: &Lane) -> bool {
    if agent == LEADER {
        return is_lane_of_runs(lane);
    }
    system.agents.contains_key(agent)
        && Lane::served_with(system.catalog.all().map(|contract| &contract.id)).contains(&lane.normal())
}

fn is_lane_of_runs(lane: &Lane) -> bool {
    lane.depth_of_runs().is_some() || lane.queue_of().is_some()
}
