//! The `[teams]` tables, and their defaults.

use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::{attempt_policy, one_or_many};
use crate::spec::{self, ApprovalRules, DefinitionError, HumanDuration, Mode};

/// A `[teams.NAME]` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Team {
    mode: Mode,
    model: String,
    members: Vec<String>,
    #[serde(default)]
    tools: Vec<String>,
    #[serde(default)]
    approve: ApprovalRules,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    instructions: String,
    #[serde(default, deserialize_with = "one_or_many")]
    pub accepts: Vec<String>,
    pub produces: Option<String>,
    pub per_key: Option<crate::spec::PerKey>,
    deadline: Option<HumanDuration>,
    token_budget: Option<NonZeroU64>,
    timeout: Option<HumanDuration>,
    max_attempts: Option<NonZeroU32>,
    max_rounds: Option<NonZeroU32>,
    max_delegations: Option<NonZeroU32>,
    max_repairs: Option<u32>,
    show_members_responses: Option<bool>,
    share_member_interactions: Option<bool>,
    enable_agentic_context: Option<bool>,
    add_state_in_messages: Option<bool>,
    add_history_to_messages: Option<bool>,
    /// The deprecated name of `add_history_to_messages`.
    pub enable_team_history: Option<bool>,
    num_history_runs: Option<usize>,
    #[serde(default)]
    pub session_state: Map<String, Value>,
    #[serde(default)]
    team_session_state: Map<String, Value>,
}

impl Team {
    pub fn into_spec(self) -> Result<spec::Team, DefinitionError> {
        let history = match (self.add_history_to_messages, self.enable_team_history) {
            (Some(new), Some(old)) if new != old => {
                let cause = "`enable_team_history` contradicts `add_history_to_messages`, whose older name it is";
                return Err(DefinitionError::new(&["enable_team_history"], cause, "remove it"));
            }
            (new, old) => new.or(old).unwrap_or(false),
        };
        Ok(spec::Team {
            mode: self.mode,
            model: self.model,
            members: self.members,
            instructions: self.instructions,
            policy: attempt_policy(self.timeout, self.max_attempts)?,
            max_rounds: self.max_rounds.map_or(8, NonZeroU32::get),
            max_delegations: self.max_delegations.map_or(32, NonZeroU32::get),
            max_repairs: self.max_repairs.unwrap_or(2),
            deadline: self.deadline,
            token_budget: self.token_budget.map(NonZeroU64::get),
            show_members_responses: self.show_members_responses.unwrap_or(false),
            share_member_interactions: self.share_member_interactions.unwrap_or(false),
            enable_agentic_context: self.enable_agentic_context.unwrap_or(false),
            add_state_in_messages: self.add_state_in_messages.unwrap_or(false),
            history_runs: if history { self.num_history_runs.unwrap_or(3) } else { 0 },
            team_session_state: self.team_session_state,
            tools: self.tools,
            approve: self.approve,
        })
    }
}
