//! The definition of an agent, and the kinds of agent.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{HumanDuration, MessagePolicy, ModelAgentSpec};

/// An agent's table, with its defaults filled in. Its strings still hold `${VAR}`, because only the process that uses a
/// value may read the variable.
#[derive(Debug, Clone)]
pub(crate) struct Agent {
    pub kind: Kind,
    /// The name of a table in `[models]`.
    pub model: Option<String>,
    /// The version that the agent's author has given it.
    pub version: Option<String>,
    pub message_policy: MessagePolicy,
    /// The agents, workflows and teams that its handler may call.
    pub calls: Vec<String>,
    pub config: Value,
    pub env: BTreeMap<String, String>,
    /// The variables that are hidden from every identity that neither lists nor reads them.
    pub secrets: Vec<String>,
    /// Whether its tasks are given the input of their run.
    pub request: bool,
    /// How many of its earlier turns in a session the agent is shown.
    pub history: usize,
    pub replicas: u32,
    pub concurrency: usize,
    pub timeout: HumanDuration,
    pub max_attempts: u32,
}

/// How an agent does its tasks.
#[derive(Debug, Clone)]
pub(crate) enum Kind {
    /// A Rust program that uses this library, and so needs no host.
    Binary(String),
    /// A command that `muster-agent` runs once for each task.
    Exec { command: Vec<String>, text_output: bool },
    /// A command that `muster-agent` keeps running, and gives many tasks.
    Worker(Vec<String>),
    /// Instructions that `muster-agent` gives to a model.
    Model(ModelAgentSpec),
}
