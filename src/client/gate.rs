//! `muster check --live`: whether the manifest can be deployed, in any order, over what is running and queued.

use std::collections::BTreeSet;

use super::Client;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{ContractId, Heartbeat, LEADER};
use crate::run::Waiting;
use crate::spec::audit::{Finding, direct_handoffs};

impl Client {
    pub(crate) async fn audit_live(&self) -> Result<Vec<Finding>> {
        if !self.bus.is_provisioned().await? {
            return Ok(Vec::new());
        }
        let mut live = self.sightings().await?;
        live.retain(|seen| seen.is_alive(&self.bus));
        let live: Vec<(&str, &Heartbeat)> = live.iter().map(|seen| (seen.name.as_str(), &seen.heartbeat)).collect();
        let mut findings = Vec::new();
        for finding in [self.edited(&live), self.out_of_order(&live), self.stranded().await?].concat() {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
        Ok(findings)
    }

    fn edited(&self, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
        let offers = live.iter().flat_map(|(name, replica)| {
            replica.accepts.iter().chain(&replica.produces).map(move |offer| (name, offer))
        });
        let differs = |offer: &crate::protocol::Offer| {
            !offer.digest.is_empty()
                && self.project.system.catalog.get(&offer.contract).is_some_and(|file| file.digest != offer.digest)
        };
        let finding = |(name, offer): (&&str, &crate::protocol::Offer)| {
            let message = format!("`{name}` is running with a different schema under this version");
            Finding::error(
                offer.contract.to_string(),
                message,
                "restore the file, and save the change as a new version",
            )
        };
        offers.filter(|(_, offer)| differs(offer)).map(finding).collect()
    }

    fn out_of_order(&self, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
        let (system, mut findings) = (&self.project.system, Vec::new());
        let replicas = |agent: &str| {
            live.iter().filter(|(name, _)| *name == agent).map(|(_, replica)| *replica).collect::<Vec<_>>()
        };
        let taken_by = |agent: &str| {
            replicas(agent)
                .iter()
                .flat_map(|r| &r.accepts)
                .map(|o| o.contract.clone())
                .collect::<BTreeSet<ContractId>>()
        };
        for handoff in direct_handoffs(system) {
            let (producer, consumer, running) = (handoff.producer, handoff.consumer, taken_by(handoff.consumer));
            let intake = &system.ports[consumer].accepts;
            if let Some(next) = system.ports[producer].produces.as_ref().map(|contract| &contract.id)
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
            for sent in replicas(producer).iter().flat_map(|replica| &replica.produces).map(|offer| &offer.contract) {
                if intake.knows(&sent.name) && intake.major_of(sent).is_none() {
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
            let (intake, running) = (&system.ports[name].accepts, taken_by(name));
            if running.iter().any(|id| intake.knows(&id.name)) && running.iter().all(|id| intake.major_of(id).is_none())
            {
                let message = "it would accept none of the versions that its running replicas do";
                findings.push(Finding::error(name, message, "accept the old and the new version for one deploy"));
            }
        }
        findings
    }

    /// Work that exists already, and that nobody would take.
    async fn stranded(&self) -> Result<Vec<Finding>> {
        let (system, mut findings) = (&self.project.system, Vec::new());
        for ((agent, lane), count) in
            self.bus.inbox_depths().await?.into_iter().filter(|((agent, _), _)| agent != LEADER)
        {
            let versions =
                system.ports.get(&agent).map(|ports| ports.accepts.versions().iter().map(|contract| &contract.id));
            let is_heard = lane == Lane::mail() && system.is_listener(&agent);
            if !is_heard && !versions.is_some_and(|versions| Lane::served_with(versions).contains(&lane)) {
                let message = format!("{count} queued in lane {lane}, which the manifest would leave with no replica");
                findings.push(Finding::error(agent, message, "let them finish first, or keep accepting that version"));
            }
        }
        for wait in self.open_waits().await? {
            let Some((name, version)) = wait.contract.as_deref().and_then(|contract| contract.split_once('@')) else {
                continue;
            };
            let Ok(version) = version.parse() else { continue };
            let id = ContractId { name: name.to_owned(), version };
            for consumer in
                wait.consumer.iter().flat_map(|names| names.split(", ")).filter(|_| wait.mismatches.is_empty())
            {
                if system
                    .ports
                    .get(consumer)
                    .is_some_and(|ports| ports.accepts.knows(name) && ports.accepts.major_of(&id).is_none())
                {
                    let message = format!("{} holds a payload of {id}, which `{consumer}` would not accept", wait.id);
                    findings.push(Finding::error(consumer, message, "settle it first, or keep accepting that version"));
                }
            }
        }
        Ok(findings)
    }

    /// Every open approval and escalation, oldest first.
    pub(crate) async fn open_waits(&self) -> Result<Vec<Waiting>> {
        let mut waits = Vec::new();
        for root in if self.bus.is_provisioned().await? { self.bus.needing_attention().await? } else { Vec::new() } {
            match crate::bus::Log::read(&self.bus, &root, &root).await {
                Ok((_, Some(run))) => waits.extend(self.waits_of(&run).await?),
                Ok((_, None)) => {}
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => tracing::warn!("{}", error.message()),
            }
        }
        waits.sort_by(|a, b| a.since.cmp(&b.since));
        Ok(waits)
    }
}
