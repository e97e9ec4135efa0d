//! The definitions that a run pins when it starts, so that editing the manifest does not change it.
//!
//! Contracts are not pinned: a run that waits on a violation must see the deploy that fixes it. Neither are
//! agents' commands, config and environment, which may hold secrets.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{HumanDuration, Step, Team, Workflow};
use crate::protocol::LEADER;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Plan {
    /// The target, if it is a workflow, and every workflow that it can reach.
    pub workflows: BTreeMap<String, Workflow>,
    pub agents: BTreeMap<String, Policy>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub teams: BTreeMap<String, Team>,
    /// The initial values of all of them. Where two have a key, that of the one nearer the target holds.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub session_state: Map<String, Value>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Policy {
    pub timeout: HumanDuration,
    pub max_attempts: u32,
}

impl Plan {
    /// The steps of a run. An agent runs as a workflow of one step, and a team as one that begins with none.
    pub fn workflow(&self, target: &str) -> Workflow {
        if let Some(team) = self.teams.get(target) {
            return Workflow { deadline: team.deadline, token_budget: team.token_budget, ..Workflow::default() };
        }
        self.workflows.get(target).cloned().unwrap_or_else(|| Workflow {
            steps: vec![Step { id: target.to_owned(), agent: target.to_owned(), ..Step::default() }],
            ..Workflow::default()
        })
    }

    /// Every agent that works for any of these.
    pub fn agents_under<'a>(&'a self, names: &'a [String]) -> BTreeSet<&'a String> {
        let (mut seen, mut names) = (BTreeSet::new(), names.iter().collect::<Vec<_>>());
        while let Some(name) = names.pop() {
            if seen.insert(name) {
                names.extend(self.workflows.get(name).into_iter().flat_map(Workflow::callees));
                names.extend(self.teams.get(name).into_iter().flat_map(|team| &team.members));
            }
        }
        seen.into_iter().filter(|name| self.agents.contains_key(*name)).collect()
    }

    /// Whether a task for this name is a nested run, which goes to the leader.
    pub fn is_nested(&self, name: &str) -> bool {
        name != LEADER && !self.agents.contains_key(name)
    }
}
