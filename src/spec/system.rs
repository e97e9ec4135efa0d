//! A whole system: its agents, workflows, contracts and limits.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    DefinitionError, Graph, HumanDuration, Limits, McpServer, MessageLimits, MessagePolicy, Model, Plan, Policy,
    Prompted, Team, Workflow, check_name, graph,
};
use crate::contract::{AcceptedVersions, Catalog, Contract, Lane};
use crate::error::{Error, Result};
use crate::protocol::{LEADER, OPERATOR};
use crate::text::suggest;

#[derive(Default)]
pub(crate) struct System {
    pub name: String,
    pub limits: Limits,
    pub messages: MessageLimits,
    pub leader_replicas: u32,
    /// Runs at once in one leader replica, at each depth of nesting.
    pub leader_concurrency: usize,
    /// Copies of each stream in a NATS cluster.
    pub stream_replicas: usize,
    pub agents: IndexMap<String, Agent>,
    pub workflows: IndexMap<String, Workflow>,
    pub teams: IndexMap<String, Team>,
    pub models: IndexMap<String, Model>,
    pub mcp: IndexMap<String, McpServer>,
    /// The contracts of each agent, workflow and team.
    pub ports: BTreeMap<String, Ports>,
    pub catalog: Catalog,
    pub notify: Notify,
    /// About keys that still work, and should go.
    pub warnings: Vec<String>,
}

/// What a caller knows of an agent, a workflow or a team.
#[derive(Clone, Default)]
pub(crate) struct Ports {
    pub description: String,
    pub accepts: AcceptedVersions,
    pub produces: Option<Arc<Contract>>,
    pub session_state: Map<String, Value>,
}

/// Its strings still hold `${VAR}`: only the process that uses one may read it.
#[derive(Debug, Clone)]
pub(crate) struct Agent {
    pub kind: Kind,
    /// The name of a table in `[models]`.
    pub model: Option<String>,
    /// What its author calls this version of it.
    pub version: Option<String>,
    pub message_policy: MessagePolicy,
    pub config: Value,
    pub env: BTreeMap<String, String>,
    /// The variables that only the agents that list them get.
    pub secrets: Vec<String>,
    /// Whether its tasks are given the input of their run.
    pub request: bool,
    pub replicas: u32,
    pub concurrency: usize,
    pub timeout: HumanDuration,
    pub max_attempts: u32,
}

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    /// A program of its own.
    Binary(String),
    /// A command that `muster-agent` runs once for each task.
    Exec { command: Vec<String>, text_output: bool },
    /// A command that `muster-agent` keeps running, and gives many tasks.
    Worker(Vec<String>),
    /// Instructions that `muster-agent` gives to a model.
    Model(Prompted),
}

/// How to tell a person that a run waits for them.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Notify {
    pub command: Vec<String>,
    pub webhook: Option<String>,
}

impl Notify {
    pub fn is_set(&self) -> bool {
        !self.command.is_empty() || self.webhook.is_some()
    }
}

impl System {
    pub fn check(&self) -> Result<(), DefinitionError> {
        check_name("a system", &self.name).map_err(|problem| problem.within(&["name"]))?;
        self.limits.check().map_err(|problem| problem.within(&["limits"]))?;
        let agents = self.agents.keys().map(|name| ("agents", name));
        // Key files are named after agents, and some file systems ignore case.
        let mut taken = vec![LEADER.to_owned(), OPERATOR.to_owned()];
        for (table, name) in agents.chain(self.composites().map(|(table, name, _)| (table, name))) {
            check_name("an agent, a workflow or a team", name).map_err(|problem| problem.within(&[table, name]))?;
            if taken.contains(&name.to_lowercase()) {
                let remedy = "agents, workflows and teams share one set of names, in which `leader` and `operator` are Muster's own";
                return Err(DefinitionError::new(&[table, name], format!("the name `{name}` is taken"), remedy));
            }
            taken.push(name.to_lowercase());
        }
        for (name, workflow) in &self.workflows {
            let checked = Graph::check(workflow).and_then(|()| self.check_callees(workflow));
            checked.map_err(|problem| problem.within(&["workflows", name]))?;
        }
        for (name, team) in &self.teams {
            self.check_team(team).map_err(|problem| problem.within(&["teams", name]))?;
        }
        self.check_models()?;
        self.check_message_policies()?;
        self.check_nesting()
    }

    /// Each workflow and team: its table, its name, and everyone whom it may call.
    fn composites(&self) -> impl Iterator<Item = (&'static str, &String, Vec<&String>)> {
        let workflows = self.workflows.iter().map(|(name, workflow)| ("workflows", name, workflow.callees().collect()));
        workflows.chain(self.teams.iter().map(|(name, team)| ("teams", name, team.members.iter().collect())))
    }

    fn check_team(&self, team: &Team) -> Result<(), DefinitionError> {
        team.check()?;
        if let Some(name) = team.members.iter().find(|name| !self.ports.contains_key(*name)) {
            let cause = format!("the member `{name}` is not an agent, a workflow or a team");
            return Err(DefinitionError::new(&["members"], cause, suggest(name, self.ports.keys())));
        }
        self.check_model_name(&team.model)
    }

    fn check_models(&self) -> Result<(), DefinitionError> {
        for (name, model) in &self.models {
            check_name("a model", name)
                .and_then(|()| model.check())
                .map_err(|problem| problem.within(&["models", name]))?;
        }
        for (name, server) in &self.mcp {
            check_name("an MCP server", name)
                .and_then(|()| server.check())
                .map_err(|problem| problem.within(&["mcp", name]))?;
        }
        for (name, agent) in &self.agents {
            let within = |problem: DefinitionError| problem.within(&["agents", name]);
            agent.model.iter().try_for_each(|model| self.check_model_name(model)).map_err(within)?;
            if let Kind::Model(prompted) = &agent.kind {
                prompted.check(self.mcp.keys()).map_err(within)?;
            }
        }
        Ok(())
    }

    fn check_model_name(&self, name: &str) -> Result<(), DefinitionError> {
        let remedy = match self.models.len() {
            _ if self.models.contains_key(name) => return Ok(()),
            0 => format!("add a table [models.{name}] with `provider`, `base_url` and `model`"),
            _ => suggest(name, self.models.keys()),
        };
        Err(DefinitionError::new(&["model"], format!("the manifest has no model `{name}`"), remedy))
    }

    fn check_callees(&self, workflow: &Workflow) -> Result<(), DefinitionError> {
        for (index, step) in workflow.steps.iter().enumerate() {
            if let Some(name) = step.callees().find(|name| !self.ports.contains_key(*name)) {
                let key = if *name == step.agent { "agent" } else { "gate" };
                let cause = format!("step `{}` calls `{name}`, which is not an agent, a workflow or a team", step.id);
                return Err(DefinitionError::new(
                    &["steps", &index.to_string(), key],
                    cause,
                    suggest(name, self.ports.keys()),
                ));
            }
        }
        Ok(())
    }

    fn check_nesting(&self) -> Result<(), DefinitionError> {
        let composites: Vec<_> = self.composites().collect();
        let position = |callee: &&String| composites.iter().position(|(_, name, _)| name == callee);
        let edges: Vec<Vec<usize>> =
            composites.iter().map(|(.., callees)| callees.iter().filter_map(position).collect()).collect();
        let problem = |index: usize, cause: &str, remedy: &str| {
            let (table, name, _) = composites[index];
            DefinitionError::new(&[table, name], format!("`{name}` {cause}"), remedy)
        };
        graph::closure(&edges).map_err(|index| {
            problem(index, "runs itself, as a step or a member", "break the cycle; to repeat steps, use `revise`")
        })?;
        let mut depths = vec![0; edges.len()];
        for _ in 0..=self.limits.nesting {
            depths = edges
                .iter()
                .map(|callees| callees.iter().map(|callee| depths[*callee] + 1).max().unwrap_or(0))
                .collect();
        }
        match depths.iter().position(|depth| *depth > self.limits.nesting) {
            Some(index) => {
                Err(problem(index, "nests runs deeper than `limits.nesting`", "flatten it, or raise the limit"))
            }
            None => Ok(()),
        }
    }

    pub fn agent(&self, name: &str) -> Result<&Agent> {
        let unknown =
            || Error::not_found(format!("the manifest has no agent `{name}`")).help(suggest(name, self.agents.keys()));
        self.agents.get(name).ok_or_else(unknown)
    }

    /// The contracts of something that can be run.
    pub fn target(&self, name: &str) -> Result<&Ports> {
        self.ports.get(name).ok_or_else(|| {
            Error::not_found(format!("the manifest has no agent, workflow or team `{name}`"))
                .help(suggest(name, self.ports.keys()))
        })
    }

    /// The definitions that a run of `target` depends on.
    pub fn plan(&self, target: &str) -> Result<Plan> {
        self.target(target)?;
        let (mut plan, mut names) = (Plan::default(), VecDeque::from([target]));
        while let Some(name) = names.pop_front() {
            for (key, value) in self.ports.get(name).iter().flat_map(|ports| &ports.session_state) {
                plan.session_state.entry(key).or_insert_with(|| value.clone());
            }
            if let Some(agent) = self.agents.get(name) {
                plan.agents
                    .insert(name.to_owned(), Policy { timeout: agent.timeout, max_attempts: agent.max_attempts });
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
    pub fn standing_lanes(&self, agent: &str) -> Vec<Lane> {
        let majors: Vec<Lane> = self.ports[agent].accepts.majors().map(|contract| Lane::major(&contract.id)).collect();
        let lanes = if majors.is_empty() { vec![Lane::any()] } else { majors };
        lanes.into_iter().chain(self.is_listener(agent).then(Lane::mail)).collect()
    }

    /// The leader's lanes.
    pub fn leader_lanes(&self) -> impl Iterator<Item = Lane> {
        (0..=self.limits.nesting).map(Lane::runs).chain([Lane::control()])
    }

    /// Everyone who needs a key.
    pub fn identities(&self) -> impl Iterator<Item = &str> {
        [LEADER, OPERATOR].into_iter().chain(self.agents.keys().map(String::as_str))
    }
}
