//! The definition of a team. A run stores it in its plan, so its fields are a stored format.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ApprovalRules, AttemptPolicy, DefinitionError, HumanDuration};

/// The name of the tool with which a team's model sets the team's context.
pub(crate) const SET_CONTEXT: &str = "set_team_context";

/// The name of the tool with which the model of a team or of an agent puts a question to a person.
pub(crate) const ASK: &str = "ask";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Route,
    Coordinate,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Team {
    pub mode: Mode,
    /// The name of a table in `[models]`. The table itself is not stored with the run, since it may hold a secret.
    pub model: String,
    pub members: Vec<String>,
    pub instructions: String,
    /// The timeout and the attempts of each call to the team's model.
    pub policy: AttemptPolicy,
    pub max_rounds: u32,
    pub max_delegations: u32,
    pub max_repairs: u32,
    pub deadline: Option<HumanDuration>,
    pub token_budget: Option<u64>,
    pub show_members_responses: bool,
    pub share_member_interactions: bool,
    pub enable_agentic_context: bool,
    pub add_state_in_messages: bool,
    /// How many earlier runs of the session the team's model is shown.
    pub history_runs: usize,
    pub team_session_state: Map<String, Value>,
    // Earlier releases refuse a plan with one of these two keys, so they are left out when they are empty.
    /// The model's tools besides the members. Only [`ASK`] is allowed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<String>,
    #[serde(default, skip_serializing_if = "ApprovalRules::is_empty")]
    pub approve: ApprovalRules,
}

impl Team {
    pub fn may_ask(&self) -> bool {
        self.tools.iter().any(|tool| tool == ASK)
    }

    /// Whether the team may stop for a person's answer or approval, which leaders of earlier editions cannot do.
    pub fn involves_people(&self) -> bool {
        self.may_ask() || !self.approve.is_empty()
    }

    pub fn check(&self) -> Result<(), DefinitionError> {
        let invalid = |cause: String, remedy| Err(DefinitionError::new(&["members"], cause, remedy));
        if self.members.is_empty() {
            return invalid("the team has no members".to_owned(), "list agents, workflows or teams");
        }
        for (index, name) in self.members.iter().enumerate() {
            if self.members[..index].contains(name) {
                return invalid(format!("`{name}` is listed twice"), "list it once; the leader may ask it many times");
            }
        }
        if let Some(name) = self.members.iter().find(|name| *name == SET_CONTEXT || (*name == ASK && self.may_ask())) {
            return invalid(format!("`{name}` is the name of one of the leader's tools"), "rename that member");
        }
        if let Some(tool) = self.tools.iter().find(|tool| *tool != ASK) {
            let remedy =
                format!("a team has only the tool `{ASK}`; give any other to a model agent, and make that a member");
            return Err(DefinitionError::new(&["tools"], format!("a team cannot have the tool `{tool}`"), remedy));
        }
        self.approve.check(|name| self.members.iter().any(|member| member == name))
    }
}
