//! The definition of a `model` agent. Its strings still hold `${VAR}`.

use super::{ASK, ApprovalRules, DefinitionError};
use crate::text::suggest;

// The names of Muster's own tools. An agent has the first two if it lists them in `tools`. It has `talk` if it may talk
// to any agent, and `remember` while it handles a message.
pub(crate) const UPDATE_STATE: &str = "update_state";
pub(crate) const MARK_MEMORY: &str = "mark_memory";
pub(crate) const TALK: &str = "talk";
pub(crate) const REMEMBER: &str = "remember";

/// The settings of a `model` agent, which is defined by instructions and has no code.
#[derive(Debug, Clone)]
pub(crate) struct ModelAgentSpec {
    pub instructions: String,
    /// The instructions for handling a message. Without them, the model is not called for a message.
    pub on_message: Option<String>,
    /// Each is `<server>.<tool>`, `<server>.*` or one of Muster's own.
    pub tools: Vec<String>,
    pub approve: ApprovalRules,
    pub max_turns: u32,
    pub max_repairs: u32,
    pub add_state_in_messages: bool,
}

impl ModelAgentSpec {
    /// The names of the tools that the agent may use on `server`. A name may be `*`.
    pub fn allowed(&self, server: &str) -> Vec<String> {
        self.tools.iter().filter_map(|tool| Some(tool.strip_prefix(server)?.strip_prefix('.')?.to_owned())).collect()
    }

    /// `servers` are the manifest's MCP servers, and `calls` the agent's own key.
    pub fn check<'a>(
        &self,
        servers: impl Iterator<Item = &'a String> + Clone,
        calls: &[String],
    ) -> Result<(), DefinitionError> {
        self.check_tools(servers)?;
        for (index, name) in calls.iter().enumerate() {
            if [UPDATE_STATE, MARK_MEMORY, ASK, TALK, REMEMBER].contains(&name.as_str()) {
                let cause = format!("`{name}` is the name of one of Muster's own tools, so a model cannot call it");
                return Err(DefinitionError::new(&["calls"], cause, "rename that agent, workflow or team"));
            }
            if calls[..index].contains(name) {
                return Err(DefinitionError::new(&["calls"], format!("`{name}` is listed twice"), "list it once"));
            }
        }
        self.approve.check(|key| match key.split_once('.') {
            Some((_, tool)) if tool.contains('*') && tool != "*" => false,
            Some((server, tool)) => self.allowed(server).iter().any(|name| name == "*" || tool == "*" || name == tool),
            None => calls.iter().any(|name| name == key),
        })
    }

    /// Checks that each entry of `tools` is one of Muster's own, or belongs to one of `servers`.
    fn check_tools<'a>(&self, servers: impl Iterator<Item = &'a String> + Clone) -> Result<(), DefinitionError> {
        for tool in self.tools.iter().filter(|tool| ![UPDATE_STATE, MARK_MEMORY, ASK].contains(&tool.as_str())) {
            let remedy = match tool.split_once('.').filter(|(_, name)| !name.is_empty()) {
                Some((server, _)) if servers.clone().any(|known| known == server) => continue,
                Some((server, _)) if servers.clone().next().is_none() => format!("add a table [mcp.{server}]"),
                Some((server, _)) => suggest(server, servers.clone()),
                None if tool == TALK => "list whom it may talk to in `talks_to`, which gives it that tool".to_owned(),
                None => format!(
                    "write `<server>.<tool>`, `<server>.*`, `{ASK}`, `{UPDATE_STATE}` or `{MARK_MEMORY}`; \
                     an agent or a workflow goes in `calls`"
                ),
            };
            let cause = format!("`{tool}` names no tool of an MCP server in the manifest");
            return Err(DefinitionError::new(&["tools"], cause, remedy));
        }
        Ok(())
    }
}
