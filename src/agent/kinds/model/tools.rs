//! The tools that a model agent is offered, and the plan for each call that the model makes.

use serde_json::json;

use super::built_in;
use crate::bus::Descriptions;
pub(super) use crate::chat::checkpoints::{CallPlan, Route};
use crate::chat::{
    Tool, ToolCall, ask_tool, attach_files, describe_targets, offer_names, refer_to_files_by_name, takes_text,
    target_input, target_tool,
};
use crate::contract::Schema;
use crate::model::{McpTool, Toolbox};
use crate::protocol::{File, Payload, Side, TaskError, Violation, code};
use crate::spec::{ASK, ApprovalRules, Hold, System};
use crate::text::{clip, suggest};

/// Where the tools of one job come from.
pub(crate) struct AgentTools<'a> {
    pub system: &'a System,
    pub toolbox: &'a Toolbox,
    /// The names of Muster's own tools that the agent has.
    pub built_in: Vec<&'a str>,
    /// The agents that `talk` may send to.
    pub audience: &'a [String],
    /// The agents, workflows and teams that the model may call.
    pub calls: &'a [String],
    /// What those of them that the manifest does not describe say of themselves.
    pub descriptions: &'a Descriptions,
    pub approve: &'a ApprovalRules,
}

/// The tools of one turn. An MCP server may change its own between turns.
pub(super) struct Offer<'a> {
    pub source: &'a AgentTools<'a>,
    mcp: Vec<McpTool>,
    pub tools: Vec<Tool>,
}

impl AgentTools<'_> {
    pub(super) async fn offer(&self) -> Result<Offer<'_>, TaskError> {
        let reserved: Vec<&str> = self.built_in.iter().copied().chain(self.calls.iter().map(String::as_str)).collect();
        let mcp = self.toolbox.tools(&reserved).await.map_err(|error| error.into_task_error(code::TOOL))?;
        self.check_approvals(&mcp)?;
        let mut tools = Vec::new();
        for McpTool { tool, .. } in &mcp {
            tools.push(Tool { parameters: refer_to_files_by_name(&tool.parameters), ..tool.clone() });
        }
        for name in self.calls {
            tools.extend(self.system.interfaces.get(name).map(|interface| target_tool(name, interface, true)));
        }
        describe_targets(&mut tools, self.descriptions);
        for name in &self.built_in {
            tools.push(if *name == ASK { ask_tool() } else { built_in::define(name, self.audience) });
        }
        Ok(Offer { source: self, mcp, tools })
    }

    /// Under `server.*`, only the server knows whether a name in `approve` is misspelt. Going on would run the tool
    /// that was meant without its approval.
    fn check_approvals(&self, mcp: &[McpTool]) -> Result<(), TaskError> {
        let names = || mcp.iter().map(|tool| &tool.manifest_name);
        for key in self.approve.guarded().filter(|key| key.contains('.') && !key.ends_with(".*")) {
            if !names().any(|name| name == key) {
                let cause = format!("`approve` names `{key}`, and its server has no such tool");
                return Err(TaskError::permanent(code::TOOL, format!("{cause}; {}", suggest(key, names()))));
            }
        }
        Ok(())
    }
}

impl Offer<'_> {
    pub fn mcp_tool(&self, manifest_name: &str) -> Option<&McpTool> {
        self.mcp.iter().find(|tool| tool.manifest_name == manifest_name)
    }

    /// `files` are those of the conversation.
    pub fn plan(&self, call: &ToolCall, files: &[File]) -> CallPlan {
        self.check(call, files).unwrap_or_else(|why| CallPlan::without_approval(Route::Refused(why)))
    }

    /// The error is a message for the model.
    fn check(&self, call: &ToolCall, files: &[File]) -> Result<CallPlan, String> {
        let AgentTools { system, approve, .. } = self.source;
        let Some(tool) = self.tools.iter().find(|tool| tool.name == call.name) else {
            let valid = offer_names(&call.name, self.tools.iter().map(|tool| tool.name.as_str()));
            return Err(format!("there is no tool `{}`; {valid}", clip(&call.name, 64)));
        };
        let arguments = call.arguments.as_ref()?;
        let (route, name) = if let Some(found) = self.mcp.iter().find(|found| found.tool.name == call.name) {
            attach_files(arguments, files)?;
            (Route::Mcp(found.manifest_name.clone()), &found.manifest_name)
        } else if let Some(interface) =
            system.interfaces.get(&call.name).filter(|_| self.source.calls.contains(&call.name))
        {
            let takes_text = takes_text(interface);
            let input = Payload::new(target_input(takes_text, arguments, files)?);
            system.limits.admit(&input).map_err(|why| format!("the input {why}"))?;
            interface.accepts.identify(&input, |_| false).map_err(|violation| violation.to_string())?;
            (Route::Target { takes_text }, &call.name)
        } else {
            return Ok(CallPlan::without_approval(if call.name == ASK { Route::Ask } else { Route::BuiltIn }));
        };
        if !approve.has_rule(name) {
            return Ok(CallPlan::without_approval(route));
        }
        // A server may read "500" as 500, and a condition would not. So a condition sees only arguments that fit.
        let schema = match Schema::compile(tool.parameters.clone()) {
            Ok(schema) => {
                schema.check(arguments).map_err(|wrong| Violation::new(Side::Input, None, wrong).to_string())?;
                tool.parameters.clone()
            }
            Err(_) => json!({"type": "object"}),
        };
        Ok(match approve.hold(name, arguments, &system.limits) {
            Some(Hold { doubt }) => CallPlan { route, approval: Some(schema), doubt },
            None => CallPlan::without_approval(route),
        })
    }
}
