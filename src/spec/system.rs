//! A whole system: its agents, workflows, contracts and limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::plan::Policy;
use super::{Graph, Limits, Plan, Problem, Span, Workflow, check_name, graph};
use crate::contract::{Catalog, Contract, Intake};
use crate::error::{Error, Result};
use crate::protocol::{LEADER, OPERATOR};
use crate::text::suggest;

#[derive(Default)]
pub(crate) struct System {
    pub name: String,
    pub limits: Limits,
    pub leader_replicas: u32,
    /// Runs at once in one leader replica, at each depth of nesting.
    pub leader_concurrency: usize,
    /// Copies of each stream in a NATS cluster.
    pub stream_replicas: usize,
    pub agents: IndexMap<String, Agent>,
    pub workflows: IndexMap<String, Workflow>,
    /// The contracts of each agent and workflow.
    pub ports: BTreeMap<String, Ports>,
    pub catalog: Catalog,
    pub notify: Notify,
}

/// What a caller knows of an agent or a workflow.
#[derive(Clone, Default)]
pub(crate) struct Ports {
    pub description: String,
    pub accepts: Intake,
    pub produces: Option<Arc<Contract>>,
}

/// Its strings still hold `${VAR}`: only the process that uses one may read it.
#[derive(Debug, Clone)]
pub(crate) struct Agent {
    pub kind: Kind,
    pub config: Value,
    pub env: BTreeMap<String, String>,
    pub replicas: u32,
    pub concurrency: usize,
    pub timeout: Span,
    pub max_attempts: u32,
}

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    /// A program of its own.
    Binary(String),
    /// A command that `muster-agent` runs once for each task.
    Exec { command: Vec<String>, text_output: bool },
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
    pub fn check(&self) -> Result<(), Problem> {
        check_name("a system", &self.name).map_err(|problem| problem.within(&["name"]))?;
        self.limits.check().map_err(|problem| problem.within(&["limits"]))?;
        let agents = self.agents.keys().map(|name| ("agents", name));
        // Key files are named after agents, and some file systems ignore case.
        let mut taken = vec![LEADER.to_owned(), OPERATOR.to_owned()];
        for (table, name) in agents.chain(self.workflows.keys().map(|name| ("workflows", name))) {
            check_name("an agent or a workflow", name).map_err(|problem| problem.within(&[table, name]))?;
            if taken.contains(&name.to_lowercase()) {
                let remedy =
                    "agents and workflows share one set of names, in which `leader` and `operator` are Muster's own";
                return Err(Problem::new(&[table, name], format!("the name `{name}` is taken"), remedy));
            }
            taken.push(name.to_lowercase());
        }
        for (name, workflow) in &self.workflows {
            let checked = Graph::check(workflow).and_then(|()| self.check_callees(workflow));
            checked.map_err(|problem| problem.within(&["workflows", name]))?;
        }
        self.check_nesting()
    }

    fn check_callees(&self, workflow: &Workflow) -> Result<(), Problem> {
        for (index, step) in workflow.steps.iter().enumerate() {
            if let Some(name) = step.callees().find(|name| !self.ports.contains_key(*name)) {
                let key = if *name == step.agent { "agent" } else { "gate" };
                let cause = format!("step `{}` calls `{name}`, which is neither an agent nor a workflow", step.id);
                return Err(Problem::new(&["steps", &index.to_string(), key], cause, suggest(name, self.ports.keys())));
            }
        }
        Ok(())
    }

    fn check_nesting(&self) -> Result<(), Problem> {
        let calls = |workflow: &Workflow| {
            workflow
                .steps
                .iter()
                .flat_map(|step| step.callees())
                .filter_map(|name| self.workflows.get_index_of(name))
                .collect()
        };
        let edges: Vec<Vec<usize>> = self.workflows.values().map(calls).collect();
        let problem = |index: usize, cause: &str, remedy: &str| {
            let name = self.workflows.keys().nth(index).map_or("", String::as_str);
            Problem::new(&["workflows", name], format!("workflow `{name}` {cause}"), remedy)
        };
        graph::closure(&edges)
            .map_err(|index| problem(index, "runs itself as a step", "to repeat steps, use `revise`"))?;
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
            || Error::usage(format!("the manifest has no agent `{name}`")).help(suggest(name, self.agents.keys()));
        self.agents.get(name).ok_or_else(unknown)
    }

    /// The contracts of something that can be run.
    pub fn target(&self, name: &str) -> Result<&Ports> {
        self.ports.get(name).ok_or_else(|| {
            Error::usage(format!("the manifest has no agent or workflow `{name}`"))
                .help(suggest(name, self.ports.keys()))
        })
    }

    /// The definitions that a run of `target` depends on.
    pub fn plan(&self, target: &str) -> Result<Plan> {
        self.target(target)?;
        let (mut plan, mut names) = (Plan::default(), vec![target]);
        while let Some(name) = names.pop() {
            if let Some(agent) = self.agents.get(name) {
                plan.agents
                    .insert(name.to_owned(), Policy { timeout: agent.timeout, max_attempts: agent.max_attempts });
            } else if let Some(workflow) = self.workflows.get(name).filter(|_| !plan.workflows.contains_key(name)) {
                names.extend(workflow.steps.iter().flat_map(|step| step.callees()).map(String::as_str));
                plan.workflows.insert(name.to_owned(), workflow.clone());
            }
        }
        Ok(plan)
    }

    /// Everyone who needs a key.
    pub fn identities(&self) -> impl Iterator<Item = &str> {
        [LEADER, OPERATOR].into_iter().chain(self.agents.keys().map(String::as_str))
    }
}
