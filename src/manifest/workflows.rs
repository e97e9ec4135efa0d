//! The `[workflows]` tables. Their steps are read straight into [`Step`].

use std::num::NonZeroU64;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::one_or_many;
use crate::spec::{self, HumanDuration, Step};

/// A `[workflows.NAME]` table as it is written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Workflow {
    pub description: String,
    steps: Vec<Step>,
    #[serde(deserialize_with = "one_or_many")]
    pub accepts: Vec<String>,
    pub produces: Option<String>,
    pub per_key: Option<crate::spec::PerKey>,
    output: Option<Value>,
    deadline: Option<HumanDuration>,
    token_budget: Option<NonZeroU64>,
    pub session_state: Map<String, Value>,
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
