//! Lists the tool calls of a `model` agent's task.

use serde_json::Value;

use super::checkpoints::StoredConversation;
use crate::chat::ToolOutput;
use crate::chat::checkpoints::Route;
use crate::client::Client;
use crate::error::Result;
use crate::protocol::Address;

/// A call that a model has made.
#[derive(Debug, Clone)]
pub(crate) struct MadeCall {
    pub name: String,
    /// As the model wrote them, before any edit by a person. Null if they could not be parsed.
    pub arguments: Value,
    pub kind: MadeCallKind,
    /// Whether a rule held it for a person. `None` if no plan is stored.
    pub was_held: Option<bool>,
    /// `None` if the call never finished.
    pub output: Option<ToolOutput>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MadeCallKind {
    Mcp,
    BuiltIn,
    Ask,
    Target,
    Refused,
    /// No plan is stored: the release kept none, or the task ended first.
    Unknown,
}

impl MadeCallKind {
    fn of(route: Option<&Route>) -> Self {
        match route {
            Some(Route::Mcp(_)) => Self::Mcp,
            Some(Route::BuiltIn) => Self::BuiltIn,
            Some(Route::Ask) => Self::Ask,
            Some(Route::Target { .. }) => Self::Target,
            Some(Route::Refused(_)) => Self::Refused,
            None => Self::Unknown,
        }
    }
}

impl Client {
    /// Every tool call of a `model` agent's task, in order. Calls that the model wrote when it could call no tools were
    /// never carried out, and are left out.
    pub(crate) async fn tool_calls(&self, address: &Address, agent: &str) -> Result<Vec<MadeCall>> {
        let stored = StoredConversation { bus: &self.bus, address, agent };
        let mut calls = Vec::new();
        for number in 0.. {
            let Some(turn) = stored.turn(number).await? else { break };
            if turn.had_tools == Some(false) {
                continue;
            }
            for (index, call) in turn.completion.calls.into_iter().enumerate() {
                let plan = stored.plan(number, index).await?;
                calls.push(MadeCall {
                    name: call.name,
                    arguments: call.arguments.unwrap_or_default(),
                    kind: MadeCallKind::of(plan.as_ref().map(|plan| &plan.route)),
                    was_held: plan.as_ref().map(|plan| plan.approval.is_some()),
                    output: stored.output(number, index).await?,
                });
            }
        }
        Ok(calls)
    }
}
