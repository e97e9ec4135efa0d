//! The tables of `muster.toml`, and their defaults.

use std::num::{NonZeroU32, NonZeroU64};

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::agents::Agent;
use super::teams::Team;
use crate::contract::{AcceptedVersions, Catalog, Reference};
use crate::spec::{
    self, DefinitionError, HumanDuration, Limits, McpServer, MessageLimits, Model, Notify, Policy, Ports, Step, System,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    name: String,
    #[serde(default)]
    agents: IndexMap<String, Agent>,
    #[serde(default)]
    workflows: IndexMap<String, Workflow>,
    #[serde(default)]
    teams: IndexMap<String, Team>,
    #[serde(default)]
    models: IndexMap<String, Model>,
    #[serde(default)]
    mcp: IndexMap<String, McpServer>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    messages: MessageLimits,
    #[serde(default)]
    leader: Leader,
    #[serde(default)]
    broker: Broker,
    #[serde(default)]
    notify: Notify,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Leader {
    replicas: Option<u32>,
    concurrency: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Broker {
    replicas: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Workflow {
    description: String,
    steps: Vec<Step>,
    #[serde(deserialize_with = "one_or_many")]
    accepts: Vec<String>,
    produces: Option<String>,
    output: Option<Value>,
    deadline: Option<HumanDuration>,
    token_budget: Option<NonZeroU64>,
    session_state: Map<String, Value>,
    workflow_session_state: Map<String, Value>,
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(|_| serde::de::Error::custom("expected a string, or a list of strings")),
    }
}

impl Manifest {
    pub fn into_system(self, catalog: Catalog) -> Result<System, DefinitionError> {
        let mut system = System {
            name: self.name,
            limits: self.limits,
            messages: self.messages,
            leader_replicas: self.leader.replicas.unwrap_or(1),
            leader_concurrency: self.leader.concurrency.map_or(1024, NonZeroU32::get) as usize,
            stream_replicas: self.broker.replicas.map_or(1, NonZeroU32::get) as usize,
            notify: self.notify,
            models: self.models,
            mcp: self.mcp,
            ..System::default()
        };
        for (name, agent) in self.agents {
            let within = |problem: DefinitionError| problem.within(&["agents", &name]);
            let ports =
                ports(&catalog, &agent.description, &agent.accepts, agent.produces.as_deref()).map_err(within)?;
            system.ports.insert(name.clone(), Ports { session_state: agent.session_state.clone(), ..ports });
            system.agents.insert(name.clone(), agent.into_spec(&name).map_err(within)?);
        }
        for (name, workflow) in self.workflows {
            let Workflow { steps, output, deadline, token_budget, session_state, workflow_session_state, .. } =
                workflow;
            let ports = ports(&catalog, &workflow.description, &workflow.accepts, workflow.produces.as_deref());
            let ports = ports.map_err(|problem| problem.within(&["workflows", &name]))?;
            system.ports.insert(name.clone(), Ports { session_state, ..ports });
            let token_budget = token_budget.map(NonZeroU64::get);
            system
                .workflows
                .insert(name, spec::Workflow { steps, output, deadline, token_budget, workflow_session_state });
        }
        for (name, team) in self.teams {
            let within = |problem: DefinitionError| problem.within(&["teams", &name]);
            if team.enable_team_history.is_some() {
                system.warnings.push(format!(
                    "team `{name}`: `enable_team_history` is deprecated; write `add_history_to_messages`"
                ));
            }
            let ports = ports(&catalog, &team.description, &team.accepts, team.produces.as_deref()).map_err(within)?;
            system.ports.insert(name.clone(), Ports { session_state: team.session_state.clone(), ..ports });
            system.teams.insert(name.clone(), team.into_spec().map_err(within)?);
        }
        Ok(System { catalog, ..system })
    }
}

pub(super) fn policy(
    timeout: Option<HumanDuration>,
    max_attempts: Option<NonZeroU32>,
) -> Result<Policy, DefinitionError> {
    match timeout.unwrap_or(HumanDuration::secs(300)) {
        none if none.0.is_zero() => {
            Err(DefinitionError::new(&["timeout"], "no task can finish in no time", "set a `timeout` such as \"5m\""))
        }
        timeout => Ok(Policy { timeout, max_attempts: max_attempts.map_or(3, NonZeroU32::get) }),
    }
}

pub(super) fn ports(
    catalog: &Catalog,
    description: &str,
    accepts: &[String],
    produces: Option<&str>,
) -> Result<Ports, DefinitionError> {
    let resolve = |key: &str, text: &str| {
        let reference: Reference =
            text.parse().map_err(|cause| DefinitionError::new(&[key], cause, "write it as name@major"))?;
        catalog.resolve(&reference).cloned().map_err(|(cause, remedy)| DefinitionError::new(&[key], cause, remedy))
    };
    let accepted = accepts.iter().map(|text| resolve("accepts", text)).collect::<Result<Vec<_>, _>>()?;
    Ok(Ports {
        description: description.to_owned(),
        accepts: AcceptedVersions::new(catalog, &accepted),
        produces: produces.map(|text| resolve("produces", text)).transpose()?,
        session_state: Map::new(),
    })
}
