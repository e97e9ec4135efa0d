//! [`System`], which holds all the definitions of a manifest, and the checks that span several of its tables.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::graph::{at_step, transitive_closure};
use super::{
    Agent, AttemptPolicy, DefinitionError, Graph, Kind, Limits, McpServer, MessageLimits, Model, Plan, Team, Workflow,
    check_name,
};
use crate::contract::{AcceptedVersions, Catalog, Contract, Lane, Reference};
use crate::error::{Error, Result};
use crate::protocol::{LEADER, OPERATOR};
use crate::text::suggest;

/// Everything that one manifest defines.
///
/// The manifest's loader builds it and calls [`System::check`], and from then on it is only read. A run does not follow
/// later edits of its steps: it stores the [`Plan`] that [`System::plan`] gave at its start, and reads only such things
/// as contracts and limits from here.
#[derive(Default)]
pub(crate) struct System {
    pub name: String,
    /// The folder of a Python virtual environment, relative to the manifest. It need not exist.
    pub venv: Option<String>,
    pub limits: Limits,
    pub messages: MessageLimits,
    pub leader_replicas: u32,
    /// How many runs of one target a leader replica drives at once, at each depth of nesting.
    pub leader_concurrency: usize,
    /// How many copies of each stream a NATS cluster keeps.
    pub stream_replicas: usize,
    pub stream_sizes: super::StreamSizes,
    pub agents: IndexMap<String, Agent>,
    pub workflows: IndexMap<String, Workflow>,
    pub teams: IndexMap<String, Team>,
    #[cfg(feature = "cli")]
    pub schedules: IndexMap<String, super::Schedule>,
    pub models: IndexMap<String, Model>,
    pub mcp: IndexMap<String, McpServer>,
    /// The interface of each agent, workflow and team. Its keys are therefore all the targets that can be run.
    pub interfaces: BTreeMap<String, Interface>,
    pub catalog: Catalog,
    pub notify: Notify,
    /// Warnings about keys that are deprecated or ignored.
    pub warnings: Vec<String>,
}

/// What a caller needs to know about an agent, a workflow or a team: above all, the contracts of its input and output.
#[derive(Clone, Default)]
pub(crate) struct Interface {
    pub description: String,
    pub accepts: AcceptedVersions,
    pub produces: Option<Arc<Contract>>,
    pub session_state: Map<String, Value>,
    pub per_key: Option<super::PerKey>,
}

/// The `[notify]` table, which says how to tell a person that a run waits for them.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Notify {
    /// A command and its arguments, which is run for each notification.
    pub command: Vec<String>,
    /// A URL to which each notification is posted.
    pub webhook: Option<String>,
}

impl Notify {
    pub fn is_set(&self) -> bool {
        !self.command.is_empty() || self.webhook.is_some()
    }
}

/// A workflow or a team, either of which calls other targets.
struct Composite<'a> {
    /// `workflows` or `teams`.
    table: &'static str,
    name: &'a String,
    callees: Vec<&'a String>,
}

/// Looks up the contract that the manifest names under `key`, such as `choice@1`.
pub(crate) fn resolve_contract<'a>(
    catalog: &'a Catalog,
    key: &str,
    text: &str,
) -> Result<&'a Arc<Contract>, DefinitionError> {
    let reference: Reference =
        text.parse().map_err(|cause| DefinitionError::new(&[key], cause, "write it as name@major"))?;
    catalog.resolve(&reference).map_err(|(cause, remedy)| DefinitionError::new(&[key], cause, remedy))
}

impl System {
    /// Applies every rule for definitions, and returns the first error.
    pub fn check(&self) -> Result<(), DefinitionError> {
        check_name("a system", &self.name).map_err(|error| error.within(&["name"]))?;
        self.limits.check().map_err(|error| error.within(&["limits"]))?;
        self.check_target_names()?;
        for (name, workflow) in &self.workflows {
            let within = |error: DefinitionError| error.within(&["workflows", name]);
            Graph::check(workflow).map_err(within)?;
            self.check_callees(workflow).map_err(within)?;
            self.check_step_contracts(workflow).map_err(within)?;
        }
        for (name, agent) in &self.agents {
            self.check_calls(agent).map_err(|error| error.within(&["agents", name]))?;
        }
        for (name, team) in &self.teams {
            self.check_team(team).map_err(|error| error.within(&["teams", name]))?;
        }
        self.check_keys()?;
        #[cfg(feature = "cli")]
        for (name, schedule) in &self.schedules {
            schedule.check(name, self).map_err(|error| error.within(&["schedules", name]))?;
        }
        self.check_models()?;
        self.check_message_policies()?;
        self.check_nesting()
    }

    fn check_target_names(&self) -> Result<(), DefinitionError> {
        let agents = self.agents.keys().map(|name| ("agents", name));
        let composites = self.composites().map(|composite| (composite.table, composite.name));
        // Names are compared in lower case, because key files are named after agents and some file systems ignore case.
        let mut taken = vec![LEADER.to_owned(), OPERATOR.to_owned()];
        for (table, name) in agents.chain(composites) {
            check_name("an agent, a workflow or a team", name).map_err(|error| error.within(&[table, name]))?;
            if taken.contains(&name.to_lowercase()) {
                let remedy = "agents, workflows and teams share one set of names, in which `leader` and `operator` are Muster's own";
                return Err(DefinitionError::new(&[table, name], format!("the name `{name}` is taken"), remedy));
            }
            taken.push(name.to_lowercase());
        }
        Ok(())
    }

    fn check_keys(&self) -> Result<(), DefinitionError> {
        let agents = self.agents.keys().map(|name| ("agents", name));
        for (table, name) in agents.chain(self.composites().map(|composite| (composite.table, composite.name))) {
            if let Some(per_key) = self.per_key(name) {
                per_key.check().map_err(|error| error.within(&[table, name]))?;
            }
        }
        Ok(())
    }

    fn composites(&self) -> impl Iterator<Item = Composite<'_>> {
        let workflows = self.workflows.iter().map(|(name, workflow)| Composite {
            table: "workflows",
            name,
            callees: workflow.callees().collect(),
        });
        let teams = self.teams.iter().map(|(name, team)| Composite {
            table: "teams",
            name,
            callees: team.members.iter().collect(),
        });
        workflows.chain(teams)
    }

    fn check_team(&self, team: &Team) -> Result<(), DefinitionError> {
        team.check()?;
        if let Some(name) = team.members.iter().find(|name| !self.interfaces.contains_key(*name)) {
            let cause = format!("the member `{name}` is not an agent, a workflow or a team");
            return Err(DefinitionError::new(&["members"], cause, suggest(name, self.interfaces.keys())));
        }
        self.check_model_name(&team.model)
    }

    fn check_models(&self) -> Result<(), DefinitionError> {
        for (name, model) in &self.models {
            let within = |error: DefinitionError| error.within(&["models", name]);
            check_name("a model", name).map_err(within)?;
            model.check(name, self).map_err(within)?;
        }
        for (name, server) in &self.mcp {
            let within = |error: DefinitionError| error.within(&["mcp", name]);
            check_name("an MCP server", name).map_err(within)?;
            server.check().map_err(within)?;
        }
        for (name, agent) in &self.agents {
            let within = |error: DefinitionError| error.within(&["agents", name]);
            if let Some(model) = &agent.model {
                self.check_model_name(model).map_err(within)?;
            }
            if let Kind::Model(model_agent) = &agent.kind {
                model_agent.check(self.mcp.keys(), &agent.calls).map_err(within)?;
            }
        }
        Ok(())
    }

    fn check_model_name(&self, name: &str) -> Result<(), DefinitionError> {
        if self.models.contains_key(name) {
            return Ok(());
        }
        let remedy = if self.models.is_empty() {
            format!("add a table [models.{name}] with `provider`, `base_url` and `model`")
        } else {
            suggest(name, self.models.keys())
        };
        Err(DefinitionError::new(&["model"], format!("the manifest has no model `{name}`"), remedy))
    }

    fn check_callees(&self, workflow: &Workflow) -> Result<(), DefinitionError> {
        for (index, step) in workflow.steps.iter().enumerate() {
            if let Some(name) = step.callees().find(|name| !self.interfaces.contains_key(*name)) {
                let key = if *name == step.agent {
                    "agent"
                } else if step.undo.as_ref() == Some(name) {
                    "undo"
                } else {
                    "gate"
                };
                let cause = format!("step `{}` calls `{name}`, which is not an agent, a workflow or a team", step.id);
                return Err(DefinitionError::new(
                    &["steps", &index.to_string(), key],
                    cause,
                    suggest(name, self.interfaces.keys()),
                ));
            }
        }
        Ok(())
    }

    fn check_step_contracts(&self, workflow: &Workflow) -> Result<(), DefinitionError> {
        for (index, step) in workflow.steps.iter().enumerate() {
            if let Some(reference) = &step.produces {
                resolve_contract(&self.catalog, "produces", reference).map_err(|error| at_step(index, error))?;
            }
        }
        Ok(())
    }

    /// Cycles are allowed here, because a handler decides when to stop. `limits.nesting` applies when the call is made.
    fn check_calls(&self, agent: &Agent) -> Result<(), DefinitionError> {
        match agent.calls.iter().find(|name| !self.interfaces.contains_key(*name)) {
            Some(name) => {
                let cause = format!("`calls` has `{name}`, which is not an agent, a workflow or a team");
                Err(DefinitionError::new(&["calls"], cause, suggest(name, self.interfaces.keys())))
            }
            None => Ok(()),
        }
    }

    /// Refuses a workflow or a team that calls itself, or that nests runs deeper than `limits.nesting`.
    fn check_nesting(&self) -> Result<(), DefinitionError> {
        let composites: Vec<_> = self.composites().collect();
        let position = |callee: &&String| composites.iter().position(|composite| composite.name == *callee);
        let edges: Vec<Vec<usize>> =
            composites.iter().map(|composite| composite.callees.iter().filter_map(position).collect()).collect();
        let error_at = |index: usize, cause: &str, remedy: &str| {
            let Composite { table, name, .. } = composites[index];
            DefinitionError::new(&[table, name], format!("`{name}` {cause}"), remedy)
        };
        transitive_closure(&edges).map_err(|index| {
            error_at(index, "runs itself, as a step or a member", "break the cycle; to repeat steps, use `revise`")
        })?;
        // Each round follows the calls one level further, so one round more than the limit finds any excess.
        let mut depths = vec![0; edges.len()];
        for _ in 0..=self.limits.nesting {
            depths = edges
                .iter()
                .map(|callees| callees.iter().map(|callee| depths[*callee] + 1).max().unwrap_or(0))
                .collect();
        }
        match depths.iter().position(|depth| *depth > self.limits.nesting) {
            Some(index) => {
                Err(error_at(index, "nests runs deeper than `limits.nesting`", "flatten it, or raise the limit"))
            }
            None => Ok(()),
        }
    }

    pub fn agent(&self, name: &str) -> Result<&Agent> {
        let unknown =
            || Error::not_found(format!("the manifest has no agent `{name}`")).help(suggest(name, self.agents.keys()));
        self.agents.get(name).ok_or_else(unknown)
    }

    /// Returns the interface of an agent, a workflow or a team.
    pub fn target(&self, name: &str) -> Result<&Interface> {
        self.interfaces.get(name).ok_or_else(|| {
            Error::not_found(format!("the manifest has no agent, workflow or team `{name}`"))
                .help(suggest(name, self.interfaces.keys()))
        })
    }

    /// Collects the definitions that a run of `target` depends on, nearest first.
    pub fn plan(&self, target: &str) -> Result<Plan> {
        self.target(target)?;
        let mut plan = Plan::default();
        let mut names = VecDeque::from([target]);
        while let Some(name) = names.pop_front() {
            if let Some(interface) = self.interfaces.get(name) {
                for (key, value) in &interface.session_state {
                    plan.session_state.entry(key).or_insert_with(|| value.clone());
                }
            }
            if let Some(agent) = self.agents.get(name) {
                let policy = AttemptPolicy { timeout: agent.timeout, max_attempts: agent.max_attempts };
                if plan.agents.insert(name.to_owned(), policy).is_none() {
                    names.extend(agent.calls.iter().map(String::as_str));
                }
            } else if let Some(workflow) = self.workflows.get(name).filter(|_| !plan.workflows.contains_key(name)) {
                names.extend(workflow.callees().map(String::as_str));
                plan.workflows.insert(name.to_owned(), workflow.clone());
            } else if let Some(team) = self.teams.get(name).filter(|_| !plan.teams.contains_key(name)) {
                names.extend(team.members.iter().map(String::as_str));
                plan.teams.insert(name.to_owned(), team.clone());
            }
        }
        Ok(plan)
    }

    /// The lanes of an agent that the leader opens when it starts.
    pub fn initial_lanes(&self, agent: &str) -> Vec<Lane> {
        let mut lanes: Vec<Lane> =
            self.interfaces[agent].accepts.majors().map(|contract| Lane::major(&contract.id)).collect();
        if lanes.is_empty() {
            lanes.push(Lane::any());
        }
        if self.is_listener(agent) {
            lanes.push(Lane::mail());
        }
        lanes
    }

    /// Every lane that a replica of an agent pulls, including those that get a consumer only when they are first used.
    pub fn pulled_lanes(&self, agent: &str) -> Vec<Lane> {
        let versions = self.interfaces[agent].accepts.versions().iter().map(|contract| &contract.id);
        let mut lanes = Lane::at_every_priority(Lane::served_with(versions));
        if self.is_listener(agent) {
            lanes.push(Lane::mail());
        }
        lanes
    }

    /// The lanes of the leader's inbox: one for the runs at each depth of nesting, and the control lane.
    pub fn leader_lanes(&self) -> impl Iterator<Item = Lane> {
        (0..=self.limits.nesting).map(Lane::runs).chain([Lane::control()])
    }

    /// The lanes that a leader opens when it starts, each with its agent or with the leader.
    pub fn lanes_to_set_up(&self, at_every_priority: bool) -> Vec<(&str, Lane)> {
        let lanes_of = |name| {
            if at_every_priority { self.pulled_lanes(name) } else { self.initial_lanes(name) }
        };
        let of_agents =
            self.agents.keys().flat_map(|name| lanes_of(name).into_iter().map(|lane| (name.as_str(), lane)));
        of_agents.chain(self.leader_lanes().map(|lane| (LEADER, lane))).collect()
    }

    /// The names of all the identities, each of which needs a key.
    pub fn identities(&self) -> impl Iterator<Item = &str> {
        [LEADER, OPERATOR].into_iter().chain(self.agents.keys().map(String::as_str))
    }
}
