//! The `[workflows]` tables. Their steps are read straight into [`Step`].

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::one_or_many;
use crate::spec::{self, HumanDuration, Step};

/// A `[workflows.NAME]` table as it is written.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Workflow {
    /// What the workflow does.
    pub description: String,
    /// The steps. Each follows the one above it, unless it has `needs`.
    steps: Vec<Step>,
    /// The contract of its input, such as `"findings@2"`, or a list of contracts.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(extend("type" = ["string", "array"]))]
    pub accepts: Vec<String>,
    /// The contract of its output, such as `"draft@1"`.
    pub produces: Option<String>,
    /// How many of its runs may have the same key at once.
    pub per_key: Option<crate::spec::PerKey>,
    /// A template for the run's output. The default is the output of the last step that ran.
    output: Option<Value>,
    /// How long a run may take from its submission, waits for a person included.
    deadline: Option<HumanDuration>,
    /// How many tokens the models of one run may use.
    token_budget: Option<NonZeroU64>,
    /// The initial values of the session's state.
    pub session_state: Map<String, Value>,
    /// The initial values of the state that the steps of one run share.
    workflow_session_state: Map<String, Value>,
}

impl Workflow {
    pub fn into_spec(self) -> spec::Workflow {
        spec::Workflow {
            steps: self.steps,
            output: self.output,
            deadline: self.deadline,
            token_budget: self.token_budget.map(NonZeroU64::get),
            workflow_session_state: self.workflow_session_state,
        }
    }
}
