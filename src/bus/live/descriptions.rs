//! The descriptions that workers take from their code and announce in their heartbeats. Each stands in for a
//! `description` that the manifest lacks.

use std::collections::BTreeMap;
use std::time::Duration;

use super::presence::{Presence, ReplicaStatus};
use crate::bus::{Checkpoint, retry_forever};
use crate::error::Result;
use crate::protocol::{Address, Payload, TaskError, code};
use crate::spec::{Kind, System};

/// By the agent's name.
pub(crate) type Descriptions = BTreeMap<String, String>;

/// The processes of a system often start together, and a worker must load its code first. So for this long after it has
/// connected, a process waits for the workers that it has to describe.
const STARTUP_GRACE: Duration = Duration::from_secs(20);

const CHECKPOINT: &str = "descriptions";

/// Whether only the agent's replicas can describe it.
fn describes_itself(system: &System, name: &str) -> bool {
    system.agents.get(name).is_some_and(|agent| matches!(agent.kind, Kind::Worker(_)))
        && system.interfaces.get(name).is_some_and(|interface| interface.description.is_empty())
}

impl Presence<'_> {
    /// The description of every target that has one: the manifest's, or else the one that it announces.
    #[cfg(feature = "cli")]
    pub async fn descriptions(self, system: &System) -> Result<Descriptions> {
        let mut found = Descriptions::new();
        for (name, interface) in &system.interfaces {
            let description = if describes_itself(system, name) && self.bus.provisioning().is_done().await? {
                self.announced(&self.list(name).await?)
            } else {
                Some(interface.description.clone())
            };
            found.extend(description.map(|description| (name.clone(), description)));
        }
        Ok(found)
    }

    /// What those of `names` that the manifest does not describe say of themselves. The first answer for an address is
    /// stored and given again, so that a prompt does not change when a replica comes or goes.
    pub async fn pinned_descriptions(
        self,
        system: &System,
        names: &[String],
        at: &Address,
    ) -> Result<Descriptions, TaskError> {
        let names: Vec<&String> = names.iter().filter(|name| describes_itself(system, name)).collect();
        if names.is_empty() {
            return Ok(Descriptions::new());
        }
        let pinned = Box::pin(retry_forever("read the descriptions of agents", || self.pin(system, &names, at))).await;
        pinned.map_err(|error| TaskError::retryable(code::REFUSED, error.message()))
    }

    async fn pin(self, system: &System, names: &[&String], at: &Address) -> Result<Descriptions> {
        let checkpoints = self.bus.checkpoints();
        if let Some(pinned) = checkpoints.get(at, CHECKPOINT).await? {
            return Ok(pinned.value.parse().unwrap_or_default());
        }
        let mut found = Descriptions::new();
        for &name in names {
            let replicas = self.replicas_once_started(name, system.agents[name].replicas > 0).await?;
            found.extend(self.announced(&replicas).map(|description| (name.clone(), description)));
        }
        let checkpoint =
            Checkpoint { attempt: at.attempt, value: Payload::of(&found), text: None, usage: None, record: None };
        Ok(checkpoints.create(at, CHECKPOINT, &checkpoint).await?.value.parse().unwrap_or_default())
    }

    async fn replicas_once_started(self, name: &str, is_expected: bool) -> Result<Vec<ReplicaStatus>> {
        loop {
            let replicas = self.list(name).await?;
            let may_be_starting = is_expected && self.bus.link().since.elapsed() < STARTUP_GRACE;
            if !may_be_starting || replicas.iter().any(|replica| replica.is_serving(self.bus)) {
                return Ok(replicas);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// The serving replica that was deployed last decides. If none serves, the last of the others does.
    fn announced(self, replicas: &[ReplicaStatus]) -> Option<String> {
        let deployed_at = |replica: &ReplicaStatus| replica.heartbeat.agent_version.as_ref().map(|known| known.since);
        let latest = replicas.iter().max_by_key(|replica| (replica.is_serving(self.bus), deployed_at(replica)))?;
        latest.heartbeat.description.clone()
    }
}
