//! `model` agents, which are instructions for a language model.
//!
//! | File | Does |
//! |---|---|
//! | `agent` | builds the first prompt from a job, and the result from the answer |
//! | `conversation` | calls the model until there is an answer; it also serves Rust handlers that ask a model |
//! | `tools` | lists the tools to offer, and plans each call |
//! | `tool_calls` | carries out the calls of one turn, with their approvals |
//! | `built_in` | defines and runs Muster's own tools |
//!
//! A new built-in tool needs a name in `spec`, a definition and an implementation in `built_in`, and a rule in `agent`
//! for when it is offered.

mod agent;
mod built_in;
pub(crate) mod conversation;
mod tool_calls;
mod tools;

pub(crate) use agent::ModelAgent;
