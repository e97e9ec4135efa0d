//! Who sends and accepts which contract version, read from the stored results.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Client;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Body, ContractId, LEADER, Received, Timestamp};

#[derive(Default, Serialize)]
pub(crate) struct Usage {
    pub contract: String,
    pub sent: BTreeMap<String, Tally>,
    pub accepted: BTreeMap<String, Tally>,
    /// Tasks in inboxes with this major version. Shown with its newest version.
    pub queued: usize,
    pub can_drop: bool,
    pub reason: String,
}

#[derive(Default, Serialize)]
pub(crate) struct Tally {
    pub count: u64,
    pub last: Timestamp,
}

struct Counts(BTreeMap<ContractId, Usage>);

impl Counts {
    fn count(tallies: &mut BTreeMap<String, Tally>, who: &str, at: Timestamp) {
        let tally = tallies.entry(who.to_owned()).or_default();
        *tally = Tally { count: tally.count + 1, last: tally.last.max(at) };
    }

    fn of(&mut self, id: &ContractId) -> &mut Usage {
        self.0.entry(id.clone()).or_default()
    }
}

impl Client {
    pub(crate) async fn usage(&self, window: Duration) -> Result<Vec<Usage>> {
        let system = &self.project.system;
        let mut counts = Counts(system.catalog.all().map(|contract| (contract.id.clone(), Usage::default())).collect());
        let mut depths = BTreeMap::new();
        if self.bus.provisioning().is_done().await? {
            self.count_traffic(
                SystemTime::now().checked_sub(window).map(Timestamp::from).unwrap_or_default(),
                &mut counts,
            )
            .await?;
            depths = self.bus.inboxes().depths().await?;
        }
        let mut replica_statuses = self.replica_statuses().await?;
        replica_statuses.retain(|seen| seen.is_alive(&self.bus));
        let running =
            replica_statuses.iter().filter_map(|seen| Some((&seen.name, &seen.heartbeat.produces.as_ref()?.contract)));
        let declared = system.ports.iter().filter_map(|(name, ports)| Some((name, &ports.produces.as_ref()?.id)));
        let producers: Vec<(&String, &ContractId)> = running.chain(declared).collect();

        let ids: Vec<ContractId> = counts.0.keys().cloned().collect();
        for (id, usage) in &mut counts.0 {
            let newer: Vec<&ContractId> = ids.iter().filter(|other| other.name == id.name && *other > id).collect();
            let is_its_lane = |lane: &Lane| {
                *lane == Lane::exact(id) || (*lane == Lane::major(id) && newer.iter().all(|n| Lane::major(n) != *lane))
            };
            usage.queued = depths.iter().filter(|((_, lane), _)| is_its_lane(lane)).map(|(_, count)| count).sum();
            let last = usage.sent.values().chain(usage.accepted.values()).map(|tally| tally.last).max();
            let obstacle = match (producers.iter().find(|(_, produced)| *produced == id), last) {
                _ if newer.is_empty() => Some("it is the newest version".to_owned()),
                (Some((name, _)), _) => Some(format!("`{name}` still produces it")),
                _ if usage.queued > 0 => Some(format!("{} tasks are queued with it", usage.queued)),
                (_, Some(last)) => Some(format!("it was last used at {last}")),
                (None, None) => None,
            };
            (usage.contract, usage.can_drop) = (id.to_string(), obstacle.is_none());
            usage.reason = obstacle.unwrap_or_else(|| {
                format!("nobody produces it, and it was not used in {}", crate::spec::HumanDuration(window))
            });
        }
        Ok(counts.0.into_values().collect())
    }

    async fn count_traffic(&self, since: Timestamp, counts: &mut Counts) -> Result<()> {
        let ports = &self.project.system.ports;
        let receive = |counts: &mut Counts, consumer: &str, received: &Received, at| {
            let usage = counts.of(&received.contract);
            Counts::count(&mut usage.accepted, consumer, at);
            // What an agent produces is counted from its own results; templates and clients have none.
            let produces_it = |name: &&String| {
                ports
                    .get(*name)
                    .is_some_and(|ports| ports.produces.as_ref().is_some_and(|c| c.id.name == received.contract.name))
            };
            received
                .producer
                .iter()
                .filter(|name| !produces_it(name))
                .for_each(|name| Counts::count(&mut usage.sent, name, at));
        };
        let mut see = |frame: &crate::protocol::Frame, at| {
            let Body::Result(outcome) = &frame.body else { return };
            let who = if frame.from == LEADER { "(nested runs)" } else { &frame.from };
            outcome.contract.iter().for_each(|contract| Counts::count(&mut counts.of(contract).sent, who, at));
            outcome.metadata.received.iter().for_each(|received| receive(counts, who, received, at));
        };
        self.bus.results().for_each_since(since, &mut see).await?;
        let mut before = None;
        loop {
            let page = self.bus.index().list(before, 256, |_| true).await?;
            for (_, run) in page.iter().filter(|(_, run)| run.created_at >= since) {
                run.received.iter().for_each(|received| receive(counts, &run.target, received, run.created_at));
            }
            match page.last().filter(|(_, run)| run.updated_at >= since) {
                Some((cursor, _)) => before = Some(*cursor),
                None => return Ok(()),
            }
        }
    }
}
