//! A team, as a run pins it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::plan::Policy;
use super::{DefinitionError, HumanDuration};

/// The tool with which a team's leader keeps its context.
pub(crate) const SET_CONTEXT: &str = "set_team_context";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Route,
    Coordinate,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Team {
    pub mode: Mode,
    /// The name of a table in `[models]`. What that table says is not pinned, since it may hold a secret.
    pub model: String,
    pub members: Vec<String>,
    pub instructions: String,
    /// For each call to the leader's model.
    pub policy: Policy,
    pub max_rounds: u32,
    pub max_delegations: u32,
    pub max_repairs: u32,
    pub deadline: Option<HumanDuration>,
    pub token_budget: Option<u64>,
    pub show_members_responses: bool,
    pub share_member_interactions: bool,
    pub enable_agentic_context: bool,
    pub add_state_in_messages: bool,
    /// How many earlier runs of the session the leader sees.
    pub history_runs: usize,
    pub team_session_state: Map<String, Value>,
}

impl Team {
    pub fn check(&self) -> Result<(), DefinitionError> {
        let twice = self.members.iter().enumerate().find(|(index, name)| self.members[..*index].contains(name));
        let (cause, remedy) = match twice {
            _ if self.members.is_empty() => ("the team has no members".to_owned(), "list agents, workflows or teams"),
            Some((_, name)) => (format!("`{name}` is listed twice"), "list it once; the leader may ask it many times"),
            None if self.members.iter().any(|name| name == SET_CONTEXT) => {
                (format!("`{SET_CONTEXT}` is the name of one of the leader's tools"), "rename that member")
            }
            None => return Ok(()),
        };
        Err(DefinitionError::new(&["members"], cause, remedy))
    }
}
