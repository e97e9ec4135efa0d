//! The clients of model servers and MCP servers.
//!
//! Agents and the leader call `MeteredModel` for a model's answer, and `Toolbox` for the tools of MCP servers. Only
//! `candidate`, `caller`, `client` and `mcp` do I/O. A call to a model passes through these files:
//!
//! | File | Does |
//! |---|---|
//! | `metered`, `caller` | apply the token budget, turn to a fallback, and wait when a server asks for it |
//! | `candidate`, `endpoint` | call one model within its rate limit, on the API that the task began on |
//! | `files`, `adapt`, `emulate` | rewrite the chat for the files, tools and schemas that the server takes |
//! | `client`, `adjustments` | make the HTTP request, and repeat it without what the server rejects |
//! | `schema`, `strict` | adapt JSON Schemas to what the providers accept |
//! | `request`, `replay` | build the body, with each earlier turn as it came wherever that is valid |
//! | `file_body` | puts the files' content into the body as it is sent |
//! | `openai`, `responses`, `anthropic` | write the body of one API, and read each event of its reply |
//! | `reader`, `sse` | split the bytes of the reply into events |
//! | `draft`, `answer_text`, `merge`, `surrogates` | put the answer and its native turn together from their pieces |
//! | `usage`, `span` | count, price and trace the request |
//! | `error`, `server_error`, `secrets` | classify a server's errors, and keep credentials out of them |
//!
//! A new API needs a variant of `spec::Api`, and a file like `responses` with `body`, `read` and `assemble`. The
//! compiler then shows each place that tests the API.

mod adapt;
mod adjustments;
mod answer_text;
mod anthropic;
mod caller;
mod candidate;
mod client;
mod draft;
mod emulate;
mod endpoint;
mod error;
mod file_body;
mod files;
mod mcp;
mod merge;
mod metered;
mod openai;
mod reader;
mod replay;
mod request;
mod responses;
mod schema;
mod secrets;
mod server_error;
mod span;
mod sse;
mod strict;
mod surrogates;
#[cfg(test)]
mod tests;
mod usage;

pub(crate) use caller::Caller;
pub(crate) use mcp::{CallContext, McpTool, ToolServer, Toolbox};
pub(crate) use metered::{Answered, MeteredModel};
