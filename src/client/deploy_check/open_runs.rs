//! What open runs still need and the manifest no longer has. A run keeps the steps that it began with, but it reads
//! agents, contracts and `calls` from the current manifest.

use std::collections::{BTreeMap, BTreeSet};

use crate::bus::{AlarmCursor, Log};
use crate::client::Client;
use crate::error::Result;
use crate::protocol::{Body, Frame, LEADER};
use crate::run::{Run, RunStatus, StepReport};
use crate::spec::audit::Finding;
use crate::spec::{Plan, System, resolve_contract};

struct OpenRuns {
    /// The id of each run's root, and its own.
    runs: BTreeSet<(String, String)>,
    /// By run id, the target of each request that carries no plan, and so will be looked up in the new manifest.
    requested_targets: BTreeMap<String, String>,
}

impl Client {
    /// Finds the runs that may be open: each has a message in the leader's inbox, or an alarm, or has asked a person. A
    /// run that only waits for a signal has none of these, so the run index is read too.
    async fn open_runs(&self) -> Result<OpenRuns> {
        let mut runs = BTreeSet::new();
        runs.extend(self.bus.waits().needing_attention().await?.into_iter().map(|mark| (mark.root.clone(), mark.root)));
        let alarms = self.bus.alarms().read_new(&mut AlarmCursor::default()).await?.alarms;
        runs.extend(alarms.into_iter().map(|(_, alarm)| (alarm.root_id, alarm.run_id)));
        let mut from = 0;
        while let Some((raw, record)) = self.bus.index().next_from(from).await? {
            from = raw.sequence + 1;
            let open = record.filter(|record| matches!(record.status, RunStatus::Running | RunStatus::Waiting));
            runs.extend(open.map(|record| (record.root_id, record.run_id)));
        }
        let mut requested_targets = BTreeMap::new();
        let mut from = 0;
        while let Some(queued) = self.bus.inboxes().next_queued(LEADER, None, from).await? {
            from = queued.raw.sequence + 1;
            let Ok(Frame { address, body, .. }) = queued.frame else { continue };
            let run = if let Body::Task(task) = body {
                if let Some(target) = task.target
                    && task.plan.is_none()
                {
                    requested_targets.insert(address.task.clone(), target);
                }
                address.task
            } else {
                address.run
            };
            runs.insert((address.root, run));
        }
        Ok(OpenRuns { runs, requested_targets })
    }

    pub(super) async fn removed_definitions_in_use(&self) -> Result<Vec<Finding>> {
        let system = &self.project.system;
        let OpenRuns { mut runs, mut requested_targets } = self.open_runs().await?;
        // For each missing name, the root runs that need it.
        let mut missing = BTreeMap::<String, BTreeSet<String>>::new();
        let mut uncallable = BTreeMap::<String, BTreeSet<String>>::new();
        let mut to_read: Vec<_> = runs.iter().cloned().collect();
        while let Some((root, run_id)) = to_read.pop() {
            let needed = match Log::read(&self.bus, &root, &run_id).await {
                Ok((_, Some(run))) if run.finished.is_none() => {
                    let nested = run.nested_runs().into_iter().map(|(_, child)| (root.clone(), child));
                    for child in nested {
                        if runs.insert(child.clone()) {
                            to_read.push(child);
                        }
                    }
                    for name in self.removed_from_calls(&run).await? {
                        uncallable.entry(name).or_default().insert(root.clone());
                    }
                    missing_for(&run, system)
                }
                Ok((_, None)) => requested_targets
                    .remove(&run_id)
                    .filter(|target| !system.interfaces.contains_key(target))
                    .into_iter()
                    .collect(),
                Err(error) if error.is_retryable() => return Err(error),
                Ok(_) | Err(_) => Vec::new(),
            };
            for name in needed {
                missing.entry(name).or_default().insert(root.clone());
            }
        }
        let error = |(name, runs): (&String, &BTreeSet<String>)| {
            let message = format!("the manifest no longer has `{name}`, which is still needed by {}", describe(runs));
            Finding::error(name, message, "keep it until those runs have ended, or cancel them")
        };
        // This is only a warning, because the handler's code may have dropped the call too.
        let warning = |(name, runs): (&String, &BTreeSet<String>)| {
            let message = format!(
                "the manifest no longer has `{name}`, which a suspended handler could call in {}",
                describe(runs)
            );
            Finding::warning(name, message, "a new call of it fails, so deploy code that no longer makes one first")
        };
        uncallable.retain(|name, _| !missing.contains_key(name));
        Ok(missing.iter().map(error).chain(uncallable.iter().map(warning)).collect())
    }

    /// If a handler of the run is suspended: the targets that were in `calls` when the run began, and are gone.
    async fn removed_from_calls(&self, run: &Run) -> Result<Vec<String>> {
        let steps = run.step_reports();
        let parents: BTreeSet<&String> = steps.iter().flat_map(|step| &step.parent).collect();
        let is_open = |step: &&StepReport| matches!(step.status, "suspended" | "waiting" | "running" | "queued");
        if !steps.iter().filter(is_open).any(|step| parents.contains(&step.id)) {
            return Ok(Vec::new());
        }
        self.bus.blobs().load(&run.start.root_id, vec![&run.start.plan]).await?;
        let Ok(plan) = run.start.plan.parse::<Plan>() else { return Ok(Vec::new()) };
        // A plan does not say which agent calls what. But it has a target that no step reaches only because of `calls`.
        let target = [run.start.target.clone()];
        let of_steps = plan.reachable(&target);
        let names = plan.agents.keys().chain(plan.workflows.keys()).chain(plan.teams.keys());
        let is_gone = |name: &&String| !of_steps.contains(name) && !self.project.system.interfaces.contains_key(*name);
        Ok(names.filter(is_gone).cloned().collect())
    }
}

fn describe(runs: &BTreeSet<String>) -> String {
    let first = runs.first().cloned().unwrap_or_default();
    match runs.len() {
        0 | 1 => format!("open run {first}"),
        count => format!("open run {first} and {} more", count - 1),
    }
}

/// The agents and the contracts that a run has yet to use, and that `system` lacks.
fn missing_for(run: &Run, system: &System) -> Vec<String> {
    let agents = run.agents_ahead().into_iter().filter(|agent| !system.agents.contains_key(agent));
    let is_gone = |reference: &String| resolve_contract(&system.catalog, "produces", reference).is_err();
    agents.chain(run.contracts_ahead().into_iter().filter(is_gone)).collect()
}
