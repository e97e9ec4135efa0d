//! The definitions that a run pins when it starts, so that editing the manifest does not change it.
//!
//! Contracts are not pinned: a run that waits on a violation must see the deploy that fixes it. Neither are
//! agents' commands, config and environment, which may hold secrets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Span, Step, Workflow};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Plan {
    /// The target, if it is a workflow, and every workflow that it can reach.
    pub workflows: BTreeMap<String, Workflow>,
    pub agents: BTreeMap<String, Policy>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Policy {
    pub timeout: Span,
    pub max_attempts: u32,
}

impl Plan {
    /// The steps of a run. An agent runs as a workflow of one step.
    pub fn workflow(&self, target: &str) -> Workflow {
        self.workflows.get(target).cloned().unwrap_or_else(|| Workflow {
            steps: vec![Step { id: target.to_owned(), agent: target.to_owned(), ..Step::default() }],
            ..Workflow::default()
        })
    }

    /// Whether a task for this name is a nested run, which goes to the leader.
    pub fn is_nested(&self, name: &str) -> bool {
        !self.agents.contains_key(name)
    }
}
