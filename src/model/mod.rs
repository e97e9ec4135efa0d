//! The clients of model servers and MCP servers.
//!
//! `metered` is what agents and leaders call. Below it only `client` and `mcp` do I/O: the rest turns a [`Chat`] into
//! a request body, and bytes into a [`Completion`].

mod anthropic;
mod client;
mod draft;
mod emulate;
mod error;
mod joiner;
mod mcp;
mod metered;
mod openai;
mod reader;
mod schema;
mod secrets;
mod sse;
mod strict;
#[cfg(test)]
mod tests;

use client::{Endpoint, Model};
use error::ModelError;
pub(crate) use mcp::{ToolOutput, ToolServer, Toolbox};
pub(crate) use metered::{Answered, Caller, MeteredModel};

use crate::chat::{Chat, Completion, Message, RawJson, Tool, ToolCall, find_json};
use crate::spec::Provider;
