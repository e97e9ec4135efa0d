//! `muster check --live`: whether the manifest can be deployed, in any order, over what is running and queued.

use std::collections::{BTreeMap, BTreeSet};

use super::Client;
use crate::bus::{AlarmCursor, Log};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Body, ContractId, Frame, Heartbeat, LEADER};
use crate::spec::audit::{Finding, direct_handoffs};

impl Client {
    pub(crate) async fn audit_live(&self) -> Result<Vec<Finding>> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(Vec::new());
        }
        let mut live = self.replica_statuses().await?;
        live.retain(|seen| seen.is_alive(&self.bus));
        let live: Vec<(&str, &Heartbeat)> = live.iter().map(|seen| (seen.name.as_str(), &seen.heartbeat)).collect();
        let mut findings = Vec::new();
        let of_open_work = [self.stranded().await?, self.left_without_an_agent().await?].concat();
        for finding in [self.edited(&live), self.out_of_order(&live), self.too_old(&live), of_open_work].concat() {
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
            self.bus.inboxes().depths().await?.into_iter().filter(|((agent, _), _)| agent != LEADER)
        {
            let versions =
                system.ports.get(&agent).map(|ports| ports.accepts.versions().iter().map(|contract| &contract.id));
            let is_heard = lane == Lane::mail() && system.is_listener(&agent);
            if !is_heard && !versions.is_some_and(|versions| Lane::served_with(versions).contains(&lane)) {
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

    /// Open runs keep the definitions that they began with, so they may call an agent that the manifest no longer has.
    async fn left_without_an_agent(&self) -> Result<Vec<Finding>> {
        let (system, mut missing) = (&self.project.system, BTreeMap::<String, BTreeSet<String>>::new());
        // An open run has a message in the leader's inbox, or an alarm, or has asked a person.
        let mut runs: BTreeSet<(String, String)> = BTreeSet::new();
        runs.extend(self.bus.waits().needing_attention().await?.into_iter().map(|mark| (mark.root.clone(), mark.root)));
        let alarms = self.bus.alarms().read_new(&mut AlarmCursor::default()).await?.alarms;
        runs.extend(alarms.into_iter().map(|(_, alarm)| (alarm.root_id, alarm.run_id)));
        let (mut from, mut asked_for) = (0, BTreeMap::new());
        while let Some(queued) = self.bus.inboxes().next_queued(LEADER, None, from).await? {
            from = queued.raw.sequence + 1;
            let Ok(Frame { address, body, .. }) = queued.frame else { continue };
            let run = if let Body::Task(task) = body {
                asked_for
                    .extend(task.target.filter(|_| task.plan.is_none()).map(|target| (address.task.clone(), target)));
                address.task
            } else {
                address.run
            };
            runs.insert((address.root, run));
        }
        let mut to_read: Vec<_> = runs.iter().cloned().collect();
        while let Some((root, run_id)) = to_read.pop() {
            let needed = match Log::read(&self.bus, &root, &run_id).await {
                Ok((_, Some(run))) if run.finished.is_none() => {
                    let nested = run.nested_runs().into_iter().map(|(_, child)| (root.clone(), child));
                    to_read.extend(nested.filter(|child| runs.insert(child.clone())));
                    run.agents_ahead().into_iter().filter(|agent| !system.agents.contains_key(agent)).collect()
                }
                Ok((_, None)) => {
                    asked_for.remove(&run_id).filter(|target| !system.ports.contains_key(target)).into_iter().collect()
                }
                Err(error) if error.is_retryable() => return Err(error),
                Ok(_) | Err(_) => Vec::new(),
            };
            needed.into_iter().for_each(|name| _ = missing.entry(name).or_default().insert(root.clone()));
        }
        let finding = |(name, runs): (String, BTreeSet<String>)| {
            let (first, others) = (runs.first().cloned().unwrap_or_default(), runs.len() - 1);
            let others = if others > 0 { format!(" and {others} more") } else { String::new() };
            let message =
                format!("the manifest no longer has `{name}`, which is still needed by open run {first}{others}");
            Finding::error(name, message, "keep it until those runs have ended, or cancel them")
        };
        Ok(missing.into_iter().map(finding).collect())
    }

    /// Programs of the first release refuse a manifest with a key that they do not know.
    fn too_old(&self, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
        let written = &self.project.written;
        let of_limits = ["memory", "memory_cap"]
            .into_iter()
            .filter(|key| !written["limits"][key].is_null())
            .map(|key| format!("limits.{key}"));
        let agents = self.project.system.agents.keys();
        let of_agents = agents
            .filter(|name| !written["agents"][name]["request"].is_null())
            .map(|name| format!("agents.{name}.request"));
        let Some(key) = of_limits.chain(of_agents).next() else { return Vec::new() };
        let finding = |(name, _): &(&str, &Heartbeat)| {
            let message =
                format!("a running replica is of a release that does not know `{key}`, and would not start again");
            Finding::error(*name, message, "rebuild it with this release and deploy that first, then add the key")
        };
        live.iter().filter(|(_, replica)| replica.edition == 0).map(finding).collect()
    }
}
