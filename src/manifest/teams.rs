//! The `[teams]` tables, and their defaults.

use std::num::{NonZeroU32, NonZeroU64};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::{attempt_policy, one_or_many};
use crate::spec::{self, ApprovalRules, DefinitionError, HumanDuration, Mode};

/// A `[teams.NAME]` table as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Team {
    /// Whether the model picks one member, or delegates over several rounds and then answers.
    mode: Mode,
    /// The name of a table in `[models]`.
    model: String,
    /// The agents, workflows and teams that the model may delegate to.
    members: Vec<String>,
    /// `["ask"]` lets the model ask a person.
    #[serde(default)]
    tools: Vec<String>,
    /// The members whose delegations wait for a person.
    #[serde(default)]
    approve: ApprovalRules,
    /// What the team does.
    #[serde(default)]
    pub description: String,
    /// Instructions for the team's model.
    #[serde(default)]
    instructions: String,
    /// The contract of its input, such as `"findings@2"`, or a list of contracts.
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(extend("type" = ["string", "array"]))]
    pub accepts: Vec<String>,
    /// The contract of its output, such as `"draft@1"`.
    pub produces: Option<String>,
    /// How many of its runs may have the same key at once.
    pub per_key: Option<crate::spec::PerKey>,
    /// How long a run may take from its submission, waits for a person included.
    deadline: Option<HumanDuration>,
    /// How many tokens the models of one run may use.
    token_budget: Option<NonZeroU64>,
    /// The time allowed for one call to the team's model. The default is `"5m"`.
    timeout: Option<HumanDuration>,
    /// How many attempts a call to the team's model gets. The default is 3.
    max_attempts: Option<NonZeroU32>,
    /// The most rounds of delegation. The default is 8.
    max_rounds: Option<NonZeroU32>,
    /// The most delegations in one run. The default is 32.
    max_delegations: Option<NonZeroU32>,
    /// How many times an invalid answer goes back to the model. The default is 2.
    max_repairs: Option<u32>,
    /// Whether the run's printed output and stream include the members' answers.
    show_members_responses: Option<bool>,
    /// Whether members get the tasks and answers of earlier rounds.
    share_member_interactions: Option<bool>,
    /// Whether the model may write a context that the members get.
    enable_agentic_context: Option<bool>,
    /// Whether the team's model and its model members are shown the states.
    add_state_in_messages: Option<bool>,
    /// Whether the model sees the team's earlier requests and answers in the session.
    add_history_to_messages: Option<bool>,
    /// The deprecated name of `add_history_to_messages`.
    pub enable_team_history: Option<bool>,
    /// How many earlier runs the model sees. The default is 3.
    num_history_runs: Option<usize>,
    /// The initial values of the session's state.
    #[serde(default)]
    pub session_state: Map<String, Value>,
    /// The initial values of the state that the model and the members of one run share.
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
