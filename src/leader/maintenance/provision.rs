//! Setting up the broker, and mending that set-up when it changes under a running leader.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use crate::bus::{Bus, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::protocol::{LEADER, Timestamp};
use crate::spec::System;
use crate::sync::lock;

/// Anybody who may store a message in the leader's inbox can make up a lane.
const MOST_LANES: usize = 4096;

pub(crate) async fn provision(bus: &Bus, system: &System) -> Result<()> {
    let copies = crate::manifest::env::var("MUSTER_BROKER_REPLICAS").map(|text| text.parse::<std::num::NonZeroUsize>());
    let copies = copies.transpose().map_err(|_| Error::usage("MUSTER_BROKER_REPLICAS is not a number from 1"))?;
    bus.provisioning().create_streams(copies.map_or(system.stream_replicas, usize::from)).await?;
    let own = system.leader_lanes().map(|lane| (LEADER, lane));
    let of_agents =
        system.agents.keys().flat_map(|name| system.standing_lanes(name).into_iter().map(|lane| (name.as_str(), lane)));
    for (agent, lane) in of_agents.chain(own).collect::<Vec<_>>() {
        bus.lanes().open(agent, &lane).await?;
    }
    Ok(())
}

fn is_lane_of_runs(lane: &Lane) -> bool {
    lane.depth_of_runs().is_some() || lane.queue_of().is_some()
}

impl Leader {
    /// The broker that comes back may be a new and empty one.
    pub(crate) async fn repair(self: &Arc<Self>) {
        loop {
            let restored = self.bus.restored();
            tokio::select! {
                () = restored => {}
                () = self.tidy_inboxes() => {}
                () = self.watch_set_up() => {}
            }
            if let Err(error) = retry_forever("set up the broker", || provision(&self.bus, &self.project.system)).await
            {
                tracing::error!("{error}");
            }
        }
    }

    /// Never returns. It is done anew for each connection, since the broker may have been killed in between.
    async fn tidy_inboxes(&self) {
        let connected_at = Timestamp::now();
        while !self.bus.inboxes().remove_acknowledged(connected_at).await.unwrap_or(false) {
            sleep(self.bus.limits.lease.0).await;
        }
        std::future::pending().await
    }

    /// Returns if a stream is missing.
    async fn watch_set_up(self: &Arc<Self>) {
        let mut checked_at = Instant::now();
        loop {
            if let Err(error) = self.mend_lanes().await {
                tracing::debug!("cannot look at the lanes now: {}", error.message());
            }
            sleep(self.bus.limits.heartbeat.0).await;
            if checked_at.elapsed() > self.bus.limits.lease.0 {
                checked_at = Instant::now();
                self.registry.forget_old();
                if let Ok(false) = self.bus.provisioning().has_all_streams().await {
                    return tracing::warn!("a stream has been deleted; creating it again");
                }
            }
        }
    }

    /// Creates the consumers that are missing, and serves every lane of the leader's that has one: a queue that
    /// another leader has opened, and a depth that `limits.nesting` no longer allows.
    pub(crate) async fn mend_lanes(self: &Arc<Self>) -> Result<()> {
        let (opened, is_serving) = (self.bus.lanes().opened(), !lock(&self.lanes).is_empty());
        let (consumers, depths) = tokio::try_join!(self.bus.lanes().list(), self.bus.inboxes().depths())?;
        let in_use =
            depths.into_keys().filter(|(agent, lane)| consumers.len() < MOST_LANES && self.may_have_lane(agent, lane));
        let missing: std::collections::BTreeSet<_> =
            opened.into_iter().chain(in_use).filter(|key| !consumers.contains_key(key)).collect();
        for (agent, lane) in &missing {
            tracing::warn!("lane {lane} of `{agent}` has no consumer; creating it");
            self.bus.lanes().reopen(agent, lane).await?;
        }
        for ((_, lane), waiting) in
            consumers.iter().filter(|((agent, lane), _)| agent == LEADER && is_lane_of_runs(lane))
        {
            if lane.queue_of().is_some() {
                self.admission.queue(lane.clone()).set_backlog(*waiting as usize);
            }
            if is_serving && !lock(&self.lanes).contains(lane) {
                // This also gives it the lease of today's manifest.
                self.bus.lanes().open(LEADER, lane).await?;
                self.serve_lane(lane);
            }
        }
        Ok(())
    }

    fn may_have_lane(&self, agent: &str, lane: &Lane) -> bool {
        let system = &self.project.system;
        let of_contracts = || Lane::served_with(system.catalog.all().map(|contract| &contract.id)).contains(lane);
        if agent == LEADER { is_lane_of_runs(lane) } else { system.agents.contains_key(agent) && of_contracts() }
    }
}
