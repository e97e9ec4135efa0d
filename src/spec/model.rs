//! The definitions of models, of MCP servers and of `model` agents. Their strings still hold `${VAR}`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;

use super::{DefinitionError, HumanDuration, check_variable};
use crate::text::suggest;

// The names of Muster's own tools. An agent has the first two if it lists them in `tools`. It has `talk` if it may talk
// to any agent, and `remember` while it handles a message.
pub(crate) const UPDATE_STATE: &str = "update_state";
pub(crate) const MARK_MEMORY: &str = "mark_memory";
pub(crate) const TALK: &str = "talk";
pub(crate) const REMEMBER: &str = "remember";

/// The API that a model's server speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Provider {
    /// Any server that speaks Chat Completions.
    OpenAi,
    Anthropic,
}

impl Provider {
    pub fn parse(name: &str) -> Result<Self, DefinitionError> {
        match name {
            "openai" => Ok(Self::OpenAi),
            "anthropic" => Ok(Self::Anthropic),
            _ => Err(DefinitionError::new(
                &["provider"],
                format!("unknown provider `{name}`"),
                "write `anthropic`, or `openai` for any OpenAI-compatible server, such as Ollama",
            )),
        }
    }
}

/// A `[models.NAME]` table.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    pub provider: String,
    pub base_url: Option<String>,
    /// The provider's name for the model. If this expands to an empty string, no model is set.
    pub model: String,
    pub api_key_env: Option<String>,
    pub requests_per_minute: Option<NonZeroU32>,
    pub max_tokens: Option<NonZeroU32>,
    pub temperature: Option<f64>,
    pub stall_timeout: Option<HumanDuration>,
    pub tool_calling: Option<bool>,
    /// The price of a million tokens, as is `output_price`.
    pub input_price: Option<f64>,
    pub output_price: Option<f64>,
}

impl Model {
    pub fn check(&self) -> Result<(), DefinitionError> {
        // A provider that comes from a variable is checked later, by the process that expands it.
        if !self.provider.contains("${") {
            Provider::parse(&self.provider)?;
        }
        if let Some(name) = &self.api_key_env {
            check_variable("api_key_env", name)?;
        }
        let numbers =
            [("temperature", self.temperature), ("input_price", self.input_price), ("output_price", self.output_price)];
        for (key, number) in numbers {
            if number.is_some_and(|number| !(0.0..f64::INFINITY).contains(&number)) {
                return Err(DefinitionError::new(&[key], format!("`{key}` is out of range"), "make it 0 or more"));
            }
        }
        Ok(())
    }
}

/// An `[mcp.NAME]` table. The server is either a local `command` with its `env`, or a remote `url` with its `headers`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct McpServer {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub secrets: Vec<String>,
}

impl McpServer {
    pub fn check(&self) -> Result<(), DefinitionError> {
        let local = !self.command.is_empty();
        let remote = self.url.is_some();
        if local == remote || (local && !self.headers.is_empty()) || (remote && !self.env.is_empty()) {
            let remedy = "give it either `command`, with `env`, or `url`, with `headers`";
            return Err(DefinitionError::new(&[], "an MCP server must be of exactly one kind", remedy));
        }
        self.env.keys().try_for_each(|name| check_variable("env", name))?;
        self.secrets.iter().try_for_each(|name| check_variable("secrets", name))
    }
}

/// The settings of a `model` agent, which is defined by instructions and has no code.
#[derive(Debug, Clone)]
pub(crate) struct ModelAgentSpec {
    pub instructions: String,
    /// The instructions for handling a message. Without them, the model is not called for a message.
    pub on_message: Option<String>,
    /// Each is `<server>.<tool>`, `<server>.*` or one of Muster's own.
    pub tools: Vec<String>,
    pub max_turns: u32,
    pub max_repairs: u32,
    pub add_state_in_messages: bool,
}

impl ModelAgentSpec {
    /// The names of the tools that the agent may use on `server`. A name may be `*`.
    pub fn allowed(&self, server: &str) -> Vec<String> {
        self.tools.iter().filter_map(|tool| Some(tool.strip_prefix(server)?.strip_prefix('.')?.to_owned())).collect()
    }

    /// Checks that each entry of `tools` is one of Muster's own, or belongs to one of `servers`.
    pub fn check<'a>(&self, servers: impl Iterator<Item = &'a String> + Clone) -> Result<(), DefinitionError> {
        for tool in self.tools.iter().filter(|tool| *tool != UPDATE_STATE && *tool != MARK_MEMORY) {
            let remedy = match tool.split_once('.').filter(|(_, name)| !name.is_empty()) {
                Some((server, _)) if servers.clone().any(|known| known == server) => continue,
                Some((server, _)) if servers.clone().next().is_none() => format!("add a table [mcp.{server}]"),
                Some((server, _)) => suggest(server, servers.clone()),
                None if tool == TALK => "list whom it may talk to in `talks_to`, which gives it that tool".to_owned(),
                None => format!("write `<server>.<tool>`, `<server>.*`, `{UPDATE_STATE}` or `{MARK_MEMORY}`"),
            };
            let cause = format!("`{tool}` names no tool of an MCP server in the manifest");
            return Err(DefinitionError::new(&["tools"], cause, remedy));
        }
        Ok(())
    }
}
