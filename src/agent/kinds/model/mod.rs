//! `model` agents, which are instructions for a language model.
//!
//! `agent` builds the first prompt from a job. `conversation` calls the model and its tools until there is an answer,
//! and also serves Rust handlers that ask a model. `tools` has the tools that the model may call.
//!
//! A new built-in tool needs a name in `spec`, a definition and an implementation in `tools`, and a rule in `agent`
//! for when it is offered.

mod agent;
pub(crate) mod conversation;
mod tools;

pub(crate) use agent::ModelAgent;
