//! The `[agents]` tables, and their defaults.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::{attempt_policy, one_or_many};
use crate::spec::{
    self, ApprovalRules, AttemptPolicy, DefinitionError, HumanDuration, Kind, MessagePolicy, ModelAgentSpec,
    check_variable,
};

/// An `[agents.NAME]` table as it is written. It has the keys of all the kinds of agent.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Agent {
    /// What the agent does.
    pub description: String,
    /// The version that each result records. The default is a digest.
    version: Option<String>,
    /// A program of its own, built on the Rust library.
    binary: Option<String>,
    /// A command and its arguments, started once for each task.
    exec: Option<Vec<String>>,
    /// A command and its arguments, which keeps running and takes many tasks, as a Python agent does.
    worker: Option<Vec<String>>,
    /// For `exec`: how to read what the command prints. The default is `"json"`.
    stdout: Option<Stdout>,
    /// For `exec` and `worker`: whether each task gets the input of the whole run. The default is true.
    request: Option<bool>,
    /// The name of a table in `[models]`. Alone it makes a model agent; with `binary`, the program may call it.
    model: Option<String>,
    /// For a model agent: the system message.
    instructions: Option<String>,
    /// For a model agent: further instructions, with which the model is called for each message.
    on_message: Option<String>,
    /// For a model agent: `"SERVER.TOOL"`, `"SERVER.*"`, `"ask"`, `"update_state"` or `"mark_memory"`.
    tools: Option<Vec<String>>,
    /// For a model agent: the tool calls that wait for a person.
    approve: Option<ApprovalRules>,
    /// How many of its earlier turns in the session the agent sees. The default is 0 for a model, and 50 for a worker.
    history: Option<usize>,
    /// For a model agent: how many turns may call tools. The default is 10.
    max_turns: Option<NonZeroU32>,
    /// For a model agent: how many times an invalid answer goes back to the model. The default is 2.
    max_repairs: Option<u32>,
    /// For a model agent: whether the model is shown the states.
    add_state_in_messages: Option<bool>,
    /// The contract of its input, such as `"findings@2"`, or a list of contracts.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(extend("type" = ["string", "array"]))]
    pub accepts: Vec<String>,
    /// The contract of its output, such as `"draft@1"`.
    pub produces: Option<String>,
    /// How many of its runs may have the same key at once.
    pub per_key: Option<crate::spec::PerKey>,
    /// The agents, workflows and teams that its handler or its model may call.
    calls: Vec<String>,
    /// The agents that it may send messages to. `"*"` means every other agent.
    talks_to: Vec<String>,
    /// The agents, workflows and teams that its message handler may start a run of.
    may_start: Vec<String>,
    /// Which messages it keeps: true, false, or a condition such as `"message.sender == 'adam'"`.
    #[schemars(extend("type" = ["boolean", "string"]))]
    remember: Option<Value>,
    /// Settings of your own, which the agent can read.
    config: Map<String, Value>,
    /// The initial values of the session's state.
    pub session_state: Map<String, Value>,
    /// Environment variables for its command.
    env: BTreeMap<String, String>,
    /// The names of the secret variables that it needs, which other agents do not get.
    secrets: Vec<String>,
    /// How many of its processes are started. The default is 1.
    replicas: Option<u32>,
    /// How many tasks one replica works on at once. The default is 8.
    concurrency: Option<NonZeroU32>,
    /// The time allowed for one attempt. The default is `"5m"`.
    timeout: Option<HumanDuration>,
    /// How many attempts a task gets when its errors are retryable. The default is 3.
    max_attempts: Option<NonZeroU32>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Stdout {
    Json,
    Text,
}

impl Agent {
    /// A definition for an agent of which only the name is known. No process is ever started from it.
    pub fn placeholder(name: &str) -> Result<spec::Agent, DefinitionError> {
        Self { binary: Some(name.to_owned()), ..Self::default() }.into_spec(name)
    }

    pub fn into_spec(self, name: &str) -> Result<spec::Agent, DefinitionError> {
        let kind = self.kind(name)?;
        self.check_keys(&kind)?;
        self.env.keys().try_for_each(|name| check_variable("env", name))?;
        self.secrets.iter().try_for_each(|name| check_variable("secrets", name))?;
        if let Some(version) = &self.version {
            spec::check_version(version)?;
        }
        let AttemptPolicy { timeout, max_attempts } = attempt_policy(self.timeout, self.max_attempts)?;
        Ok(spec::Agent {
            history: self.history.unwrap_or(if matches!(kind, Kind::Worker(_)) { 50 } else { 0 }),
            kind,
            model: self.model,
            version: self.version,
            message_policy: MessagePolicy {
                talks_to: self.talks_to,
                may_start: self.may_start,
                remember: self.remember.as_ref().map(crate::chat::as_text),
            },
            calls: self.calls,
            config: self.config.into(),
            env: self.env,
            secrets: self.secrets,
            request: self.request.unwrap_or(true),
            replicas: self.replicas.unwrap_or(1),
            concurrency: self.concurrency.map_or(8, NonZeroU32::get) as usize,
            timeout,
            max_attempts,
        })
    }

    /// Chooses the kind from the keys that are set. A `binary` agent may also name a `model`, which its code can call.
    fn kind(&self, name: &str) -> Result<Kind, DefinitionError> {
        match (&self.binary, &self.exec, &self.worker, &self.model) {
            (Some(binary), None, None, _) => Ok(Kind::Binary(binary.clone())),
            (None, Some(command), None, None) if command.is_empty() => {
                Err(DefinitionError::new(&["exec"], "`exec` is empty", "list the program and its arguments"))
            }
            (None, Some(command), None, None) => {
                Ok(Kind::Exec { command: command.clone(), text_output: self.stdout == Some(Stdout::Text) })
            }
            (None, None, Some(command), None) if command.is_empty() => {
                Err(DefinitionError::new(&["worker"], "`worker` is empty", "list the program and its arguments"))
            }
            (None, None, Some(command), None) => Ok(Kind::Worker(command.clone())),
            (None, None, None, Some(_)) => Ok(Kind::Model(ModelAgentSpec {
                instructions: self.instructions.clone().unwrap_or_default(),
                on_message: self.on_message.clone(),
                tools: self.tools.clone().unwrap_or_default(),
                approve: self.approve.clone().unwrap_or_default(),
                max_turns: self.max_turns.map_or(10, NonZeroU32::get),
                max_repairs: self.max_repairs.unwrap_or(2),
                add_state_in_messages: self.add_state_in_messages.unwrap_or(false),
            })),
            _ => {
                let remedy = "give it one of `exec = [\"program\", \"argument\"]`, `worker = [\"program\", \"argument\"]`, `binary = \"program\"` or `model = \"name\"`";
                Err(DefinitionError::new(&[], format!("agent `{name}` must be of exactly one kind"), remedy))
            }
        }
    }

    /// Refuses a key that would have no effect on this kind of agent.
    fn check_keys(&self, kind: &Kind) -> Result<(), DefinitionError> {
        let exec = matches!(kind, Kind::Exec { .. });
        let worker = matches!(kind, Kind::Worker(_));
        let model = matches!(kind, Kind::Model(_));
        // Each entry is a key, the kinds that take it, and whether it is set on another kind.
        let keys = [
            ("stdout", "`exec`", self.stdout.is_some() && !exec),
            ("request", "`exec` and `worker`", self.request.is_some() && !exec && !worker),
            ("calls", "`binary`, `worker` and `model`", !self.calls.is_empty() && exec),
            ("instructions", "`model`", self.instructions.is_some() && !model),
            ("on_message", "`model`", self.on_message.is_some() && !model),
            ("tools", "`model`", self.tools.is_some() && !model),
            ("approve", "`model`", self.approve.is_some() && !model),
            ("history", "`model` and `worker`", self.history.is_some() && !model && !worker),
            ("max_turns", "`model`", self.max_turns.is_some() && !model),
            ("max_repairs", "`model`", self.max_repairs.is_some() && !model),
            ("add_state_in_messages", "`model`", self.add_state_in_messages.is_some() && !model),
        ];
        for (key, kinds, is_misplaced) in keys {
            if is_misplaced {
                return Err(DefinitionError::new(&[key], format!("`{key}` is a key of {kinds} agents"), "remove it"));
            }
        }
        Ok(())
    }
}
