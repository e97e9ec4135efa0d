//! The top level of `muster.toml`, and its conversion into a [`System`].

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::agents::Agent;
use super::document::Document;
#[cfg(feature = "cli")]
use super::schedules::Schedule;
use super::shared_keys::resolve_interface;
use super::teams::Team;
use super::workflows::Workflow;
use crate::contract::Catalog;
use crate::error::Result;
use crate::spec::{
    DefinitionError, Interface, Limits, McpServer, MessageLimits, Model, Notify, Size, StreamSizes, System,
};

/// A program that only uses the library has no code for schedules, and skips their tables.
#[cfg(not(feature = "cli"))]
type Schedule = serde::de::IgnoredAny;

/// Reads and checks a whole manifest.
pub(super) fn parse(document: &Document, catalog: Catalog) -> Result<System> {
    let manifest: Manifest = document.parse()?;
    let system = manifest.into_system(catalog).map_err(|error| document.locate(error))?;
    system.check().map_err(|error| document.locate(error))?;
    Ok(system)
}

/// `muster.toml` as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    /// The system's name. Systems with different names can share a broker.
    name: String,
    /// A Python virtual environment, such as `".venv"`. If the folder exists, commands are looked for there first.
    venv: Option<String>,
    /// The agents, by name.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Agent>")]
    agents: IndexMap<String, Agent>,
    /// The workflows, by name.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Workflow>")]
    workflows: IndexMap<String, Workflow>,
    /// The teams, by name.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Team>")]
    teams: IndexMap<String, Team>,
    /// Runs at set times, by name.
    #[serde(default)]
    #[cfg_attr(feature = "cli", schemars(with = "BTreeMap<String, Schedule>"))]
    #[cfg_attr(not(feature = "cli"), schemars(skip))]
    schedules: IndexMap<String, Schedule>,
    /// The models that agents and teams may call, by name.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Model>")]
    models: IndexMap<String, Model>,
    /// The MCP servers whose tools model agents may call, by name.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, McpServer>")]
    mcp: IndexMap<String, McpServer>,
    /// Sizes and times for the whole system.
    #[serde(default)]
    limits: Limits,
    /// The limits on messages between agents.
    #[serde(default)]
    messages: MessageLimits,
    /// The processes that drive runs.
    #[serde(default)]
    leader: Leader,
    /// How the broker stores the system's data.
    #[serde(default)]
    broker: Broker,
    /// How a person is told that a run needs them.
    #[serde(default)]
    notify: Notify,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Leader {
    /// How many leader processes are started. The default is 1.
    replicas: Option<u32>,
    /// How many runs of one target one replica drives at once. The default is 1024.
    concurrency: Option<NonZeroU32>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Broker {
    /// How many copies of each stream a NATS cluster keeps. The default is 1.
    replicas: Option<NonZeroU32>,
    /// The size of all streams together, which is divided among them. By default, most have no limit.
    storage: Option<Size>,
    /// The sizes of single streams, such as `log = "4GiB"`, in place of their shares of `storage`.
    #[serde(default)]
    max_bytes: BTreeMap<String, Size>,
}

impl Manifest {
    /// Fills in the defaults and resolves the contracts. The caller must still run [`System::check`].
    pub fn into_system(self, catalog: Catalog) -> Result<System, DefinitionError> {
        let mut system = System {
            name: self.name,
            venv: self.venv.filter(|folder| !folder.is_empty()),
            limits: self.limits,
            messages: self.messages,
            leader_replicas: self.leader.replicas.unwrap_or(1),
            leader_concurrency: self.leader.concurrency.map_or(1024, NonZeroU32::get) as usize,
            stream_replicas: self.broker.replicas.map_or(1, NonZeroU32::get) as usize,
            stream_sizes: StreamSizes { storage: self.broker.storage, max_bytes: self.broker.max_bytes },
            notify: self.notify,
            models: self.models,
            mcp: self.mcp,
            ..System::default()
        };
        system.stream_sizes.check()?;
        for (name, agent) in self.agents {
            let within = |error: DefinitionError| error.within(&["agents", &name]);
            let interface = resolve_interface(&catalog, &agent.description, &agent.accepts, agent.produces.as_deref())
                .map_err(within)?;
            system.interfaces.insert(
                name.clone(),
                Interface { session_state: agent.session_state.clone(), per_key: agent.per_key.clone(), ..interface },
            );
            system.agents.insert(name.clone(), agent.into_spec(&name).map_err(within)?);
        }
        for (name, workflow) in self.workflows {
            let interface =
                resolve_interface(&catalog, &workflow.description, &workflow.accepts, workflow.produces.as_deref())
                    .map_err(|error| error.within(&["workflows", &name]))?;
            system.interfaces.insert(
                name.clone(),
                Interface {
                    session_state: workflow.session_state.clone(),
                    per_key: workflow.per_key.clone(),
                    ..interface
                },
            );
            system.workflows.insert(name, workflow.into_spec());
        }
        for (name, team) in self.teams {
            let within = |error: DefinitionError| error.within(&["teams", &name]);
            if team.enable_team_history.is_some() {
                system.warnings.push(format!(
                    "team `{name}`: `enable_team_history` is deprecated; write `add_history_to_messages`"
                ));
            }
            let interface = resolve_interface(&catalog, &team.description, &team.accepts, team.produces.as_deref())
                .map_err(within)?;
            system.interfaces.insert(
                name.clone(),
                Interface { session_state: team.session_state.clone(), per_key: team.per_key.clone(), ..interface },
            );
            system.teams.insert(name.clone(), team.into_spec().map_err(within)?);
        }
        #[cfg(feature = "cli")]
        for (name, schedule) in self.schedules {
            let schedule = schedule.into_spec().map_err(|error| error.within(&["schedules", &name]))?;
            system.schedules.insert(name, schedule);
        }
        Ok(System { catalog, ..system })
    }
}
