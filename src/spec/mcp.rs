//! The definition of an MCP server. Its strings still hold `${VAR}`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{DefinitionError, HumanDuration, check_variable};

/// An `[mcp.NAME]` table. The server is either a local `command` with its `env`, or a remote `url` with its `headers`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct McpServer {
    /// The command and the arguments of a server on stdio.
    pub command: Vec<String>,
    /// Environment variables for `command`.
    pub env: BTreeMap<String, String>,
    /// The address of a server on streamable HTTP.
    pub url: Option<String>,
    /// Headers for each request to `url`.
    pub headers: BTreeMap<String, String>,
    /// The names of the secret variables that the server needs.
    pub secrets: Vec<String>,
    /// The time allowed for one call of a tool. Without it, only the attempt's timeout ends a call.
    pub timeout: Option<HumanDuration>,
}

impl McpServer {
    pub fn check(&self) -> Result<(), DefinitionError> {
        let local = !self.command.is_empty();
        let remote = self.url.is_some();
        if local == remote || (local && !self.headers.is_empty()) || (remote && !self.env.is_empty()) {
            let remedy = "give it either `command`, with `env`, or `url`, with `headers`";
            return Err(DefinitionError::new(&[], "an MCP server must be of exactly one kind", remedy));
        }
        if self.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            let remedy = "give a duration such as \"30s\", or remove the key";
            return Err(DefinitionError::new(&["timeout"], "no call can end in no time", remedy));
        }
        self.env.keys().try_for_each(|name| check_variable("env", name))?;
        self.secrets.iter().try_for_each(|name| check_variable("secrets", name))
    }
}
