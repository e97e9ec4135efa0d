//! The checkpoints of a conversation: their names, and what each holds. An agent writes them to go on after a crash,
//! and a client reads them to show what has happened. All are stored formats.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Completion;
use crate::protocol::Usage;

/// Names a turn among all those of a task. A `model` agent has one conversation, whose name is empty.
pub(crate) fn turn_name(conversation: &str, turn: u32) -> String {
    format!("{conversation}/{turn}")
}

/// The name of the checkpoint that holds a [`ModelTurn`].
pub(crate) fn model_checkpoint(turn_name: &str) -> String {
    format!("chat/{turn_name}")
}

/// The name of the checkpoint that holds a call's [`ToolOutput`](super::ToolOutput).
pub(crate) fn output_checkpoint(turn_name: &str, call: usize) -> String {
    format!("tool/{turn_name}/{call}")
}

/// The name of the checkpoint that holds a [`CallPlan`].
pub(crate) fn plan_checkpoint(output_checkpoint: &str) -> String {
    format!("plan/{output_checkpoint}")
}

/// One call to the model.
#[derive(Serialize, Deserialize)]
pub(crate) struct ModelTurn {
    pub completion: Completion,
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<String>,
    /// Whether the model could call tools, which a deploy may have changed since. The first release did not keep this.
    #[serde(default)]
    pub had_tools: Option<bool>,
}

/// How a call is carried out. It is stored before anything is done, so a deploy cannot take a call past the approval
/// that it waits for, or make the agent forget a call that it has begun.
#[derive(Serialize, Deserialize)]
pub(crate) struct CallPlan {
    pub route: Route,
    /// Set if a person must approve the call: the schema that an edit must fit.
    pub approval: Option<Value>,
    /// Why the tool's rule could not be decided, if that is why it needs approval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
}

impl CallPlan {
    pub fn without_approval(route: Route) -> Self {
        Self { route, approval: None, doubt: None }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Route {
    /// The call is not made, and the model is told why.
    Refused(String),
    BuiltIn,
    Ask,
    /// The tool's name in the manifest.
    Mcp(String),
    /// An agent, a workflow or a team, which has the call's name.
    Target {
        takes_text: bool,
    },
}
