//! Which agents send and accept each contract version, and whether the version can be dropped. The counts come from the
//! stored results and the run index.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::Client;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Body, ContractId, Frame, LEADER, Received, Timestamp};
use crate::spec::{HumanDuration, System, resolve_contract};

#[derive(Default, Serialize)]
pub(crate) struct Usage {
    pub contract: String,
    pub sent: BTreeMap<String, Tally>,
    pub accepted: BTreeMap<String, Tally>,
    /// The tasks in inboxes that have this version. A lane for a whole major version is counted for that major's newest
    /// version.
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
    fn of(&mut self, id: &ContractId) -> &mut Usage {
        self.0.entry(id.clone()).or_default()
    }

    /// Counts a payload that `consumer` has accepted.
    fn add_received(&mut self, system: &System, consumer: &str, received: &Received, at: Timestamp) {
        let usage = self.of(&received.contract);
        add_to_tally(&mut usage.accepted, consumer, at);
        // An agent that produces the contract is counted from its own results. Templates and clients have no results,
        // so they are counted here.
        if let Some(producer) = &received.producer {
            let produced = system.interfaces.get(producer).and_then(|interface| interface.produces.as_ref());
            if produced.is_none_or(|contract| contract.id.name != received.contract.name) {
                add_to_tally(&mut usage.sent, producer, at);
            }
        }
    }
}

fn add_to_tally(tallies: &mut BTreeMap<String, Tally>, name: &str, at: Timestamp) {
    let tally = tallies.entry(name.to_owned()).or_default();
    tally.count += 1;
    tally.last = tally.last.max(at);
}

impl Client {
    /// How each contract version has been used during the last `window`.
    pub(crate) async fn usage(&self, window: Duration) -> Result<Vec<Usage>> {
        let system = &self.project.system;
        let mut counts = Counts(system.catalog.all().map(|contract| (contract.id.clone(), Usage::default())).collect());
        let mut depths = BTreeMap::new();
        if self.bus.provisioning().is_done().await? {
            let since = SystemTime::now().checked_sub(window).map(Timestamp::from).unwrap_or_default();
            self.count_traffic(since, &mut counts).await?;
            depths = self.bus.inboxes().depths().await?;
        }
        let mut replica_statuses = self.replica_statuses().await?;
        replica_statuses.retain(|status| status.is_alive(&self.bus));
        let running = replica_statuses
            .iter()
            .filter_map(|status| Some((&status.name, &status.heartbeat.produces.as_ref()?.contract)));
        let declared =
            system.interfaces.iter().filter_map(|(name, interface)| Some((name, &interface.produces.as_ref()?.id)));
        let steps =
            system.workflows.iter().flat_map(|(name, workflow)| workflow.steps.iter().map(move |step| (name, step)));
        let of_waits = steps.filter_map(|(name, step)| {
            Some((name, &resolve_contract(&system.catalog, "produces", step.produces.as_ref()?).ok()?.id))
        });
        let producers: Vec<(&String, &ContractId)> = running.chain(declared).chain(of_waits).collect();

        let ids: Vec<ContractId> = counts.0.keys().cloned().collect();
        for (id, usage) in &mut counts.0 {
            let newer: Vec<&ContractId> = ids.iter().filter(|other| other.name == id.name && *other > id).collect();
            let is_its_lane = |lane: &Lane| {
                *lane == Lane::exact(id) || (*lane == Lane::major(id) && newer.iter().all(|n| Lane::major(n) != *lane))
            };
            usage.queued =
                depths.iter().filter(|((_, lane), _)| is_its_lane(&lane.normal())).map(|(_, count)| count).sum();
            let last = usage.sent.values().chain(usage.accepted.values()).map(|tally| tally.last).max();
            let obstacle = if newer.is_empty() {
                Some("it is the newest version".to_owned())
            } else if let Some((name, _)) = producers.iter().find(|(_, produced)| *produced == id) {
                Some(format!("`{name}` still produces it"))
            } else if usage.queued > 0 {
                Some(format!("{} tasks are queued with it", usage.queued))
            } else {
                last.map(|last| format!("it was last used at {last}"))
            };
            usage.contract = id.to_string();
            usage.can_drop = obstacle.is_none();
            usage.reason = obstacle
                .unwrap_or_else(|| format!("nobody produces it, and it was not used in {}", HumanDuration(window)));
        }
        Ok(counts.0.into_values().collect())
    }

    async fn count_traffic(&self, since: Timestamp, counts: &mut Counts) -> Result<()> {
        let system = &self.project.system;
        let count_result = |frame: &Frame, at| {
            let Body::Result(outcome) = &frame.body else { return };
            let name = if frame.from == LEADER { "(nested runs)" } else { &frame.from };
            if let Some(contract) = &outcome.contract {
                add_to_tally(&mut counts.of(contract).sent, name, at);
            }
            if let Some(received) = &outcome.metadata.received {
                counts.add_received(system, name, received, at);
            }
        };
        self.bus.results().for_each_since(since, count_result).await?;
        // The version with which a workflow accepted its input is in the index.
        let mut before = None;
        loop {
            let page = self.bus.index().list(before, Timestamp::default(), 256, |_| true).await?;
            for (_, run) in page.iter().filter(|(_, run)| run.created_at >= since) {
                if let Some(received) = &run.received {
                    counts.add_received(system, &run.target, received, run.created_at);
                }
            }
            match page.last().filter(|(_, run)| run.updated_at >= since) {
                Some((cursor, _)) => before = Some(*cursor),
                None => return Ok(()),
            }
        }
    }
}
