//! `muster check --live`: whether the manifest can be deployed over what is running and queued, whichever process is
//! replaced first.
//!
//! Each method here looks for one kind of finding. A new one is added to `audit_live`. `open_runs` has the findings
//! about what open runs have yet to do, `editions` those about replicas of earlier releases, and `broker` those about
//! the broker's limits.

mod broker;
mod editions;
mod open_runs;

use std::collections::BTreeSet;

use super::Client;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{ContractId, Heartbeat, LEADER, Offer};
use crate::spec::audit::{Finding, Producer, direct_handoffs};

impl Client {
    pub(crate) async fn audit_live(&self) -> Result<Vec<Finding>> {
        let mut findings = self.refused_set_up().await?;
        if !self.bus.provisioning().is_done().await? {
            return Ok(findings);
        }
        let mut live = self.replica_statuses().await?;
        live.retain(|status| status.is_alive(&self.bus));
        let live: Vec<(&str, &Heartbeat)> =
            live.iter().map(|status| (status.name.as_str(), &status.heartbeat)).collect();
        let of_open_work = [self.stranded_work().await?, self.removed_definitions_in_use().await?].concat();
        let of_replicas = [
            self.edited_contracts(&live),
            self.unsafe_deploy_order(&live),
            editions::outdated_replicas(&self.project, &live),
        ];
        for finding in of_replicas.into_iter().flatten().chain(of_open_work) {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
        Ok(findings)
    }

    /// Contract files that differ from what a running replica has under the same version.
    fn edited_contracts(&self, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
        let offers = live.iter().flat_map(|(name, replica)| {
            replica.accepts.iter().chain(&replica.produces).map(move |offer| (name, offer))
        });
        let differs = |offer: &Offer| {
            !offer.digest.is_empty()
                && self.project.system.catalog.get(&offer.contract).is_some_and(|file| file.digest != offer.digest)
        };
        let finding = |(name, offer): (&&str, &Offer)| {
            let message = format!("`{name}` is running with a different schema under this version");
            Finding::error(
                offer.contract.to_string(),
                message,
                "restore the file, and save the change as a new version",
            )
        };
        offers.filter(|(_, offer)| differs(offer)).map(finding).collect()
    }

    /// Handoffs that would break while old and new replicas are both running.
    fn unsafe_deploy_order(&self, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
        let system = &self.project.system;
        let mut findings = Vec::new();
        let replicas = |agent: &str| {
            live.iter().filter(|(name, _)| *name == agent).map(|(_, replica)| *replica).collect::<Vec<_>>()
        };
        let accepted_by = |agent: &str| {
            replicas(agent)
                .iter()
                .flat_map(|replica| &replica.accepts)
                .map(|offer| offer.contract.clone())
                .collect::<BTreeSet<ContractId>>()
        };
        for handoff in direct_handoffs(system) {
            let (producer, consumer) = (handoff.producer.name(), handoff.consumer);
            let running = accepted_by(consumer);
            let accepts = &system.interfaces[consumer].accepts;
            if let Some(next) = handoff.producer.contract(system).map(|contract| &contract.id)
                && running.iter().any(|id| id.name == next.name)
                && running.iter().all(|id| Lane::major(id) != Lane::major(next))
            {
                let message =
                    format!("`{producer}` would produce {next}, which no running replica of `{consumer}` accepts");
                findings.push(Finding::error(
                    &handoff.place,
                    message,
                    format!("first deploy `{consumer}` accepting both versions"),
                ));
            }
            if matches!(handoff.producer, Producer::Outside(_)) {
                continue;
            }
            for sent in replicas(producer).iter().flat_map(|replica| &replica.produces).map(|offer| &offer.contract) {
                if accepts.knows(&sent.name) && accepts.major_of(sent).is_none() {
                    let message = format!(
                        "a running replica of `{producer}` produces {sent}, which `{consumer}` would not accept"
                    );
                    findings.push(Finding::error(
                        &handoff.place,
                        message,
                        format!("keep accepting it until `{producer}` has switched"),
                    ));
                }
            }
        }
        // Templates and clients send what the old manifest accepts, until they are deployed too.
        for name in system.agents.keys() {
            let accepts = &system.interfaces[name].accepts;
            let running = accepted_by(name);
            if running.iter().any(|id| accepts.knows(&id.name))
                && running.iter().all(|id| accepts.major_of(id).is_none())
            {
                let message = "it would accept none of the versions that its running replicas do";
                findings.push(Finding::error(name, message, "accept the old and the new version for one deploy"));
            }
        }
        findings
    }

    /// Queued tasks and waiting payloads that no replica of the new manifest would accept.
    async fn stranded_work(&self) -> Result<Vec<Finding>> {
        let system = &self.project.system;
        let mut findings = Vec::new();
        for ((agent, lane), count) in
            self.bus.inboxes().depths().await?.into_iter().filter(|((agent, _), _)| agent != LEADER)
        {
            let versions = system
                .interfaces
                .get(&agent)
                .map(|interface| interface.accepts.versions().iter().map(|contract| &contract.id));
            let is_served_mail = lane == Lane::mail() && system.is_listener(&agent);
            if !is_served_mail && !versions.is_some_and(|versions| Lane::served_with(versions).contains(&lane.normal()))
            {
                let message = format!("{count} queued in lane {lane}, which the manifest would leave with no replica");
                findings.push(Finding::error(agent, message, "let them finish first, or keep accepting that version"));
            }
        }
        for wait in self.all_waits().await?.iter().map(|wait| wait.outline()) {
            let Some((name, version)) = wait.contract.as_deref().and_then(|contract| contract.split_once('@')) else {
                continue;
            };
            let Ok(version) = version.parse() else { continue };
            let id = ContractId { name: name.to_owned(), version };
            if !wait.mismatches.is_empty() {
                continue;
            }
            for consumer in wait.consumer.iter().flat_map(|names| names.split(", ")) {
                if system
                    .interfaces
                    .get(consumer)
                    .is_some_and(|interface| interface.accepts.knows(name) && interface.accepts.major_of(&id).is_none())
                {
                    let message = format!("{} holds a payload of {id}, which `{consumer}` would not accept", wait.id);
                    findings.push(Finding::error(consumer, message, "settle it first, or keep accepting that version"));
                }
            }
        }
        Ok(findings)
    }
}
