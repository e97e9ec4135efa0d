//! The `[agents]` tables, and their defaults.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::shared_keys::{attempt_policy, one_or_many};
use crate::spec::{
    self, ApprovalRules, AttemptPolicy, DefinitionError, HumanDuration, Kind, MessagePolicy, ModelAgentSpec,
    check_variable,
};

/// An `[agents.NAME]` table as it is written. It has the keys of all the kinds of agent.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Agent {
    pub description: String,
    version: Option<String>,
    binary: Option<String>,
    exec: Option<Vec<String>>,
    worker: Option<Vec<String>>,
    stdout: Option<Stdout>,
    request: Option<bool>,
    model: Option<String>,
    instructions: Option<String>,
    on_message: Option<String>,
    tools: Option<Vec<String>>,
    approve: Option<ApprovalRules>,
    history: Option<usize>,
    max_turns: Option<NonZeroU32>,
    max_repairs: Option<u32>,
    add_state_in_messages: Option<bool>,
    #[serde(deserialize_with = "one_or_many")]
    pub accepts: Vec<String>,
    pub produces: Option<String>,
    pub per_key: Option<crate::spec::PerKey>,
    calls: Vec<String>,
    talks_to: Vec<String>,
    may_start: Vec<String>,
    remember: Option<Value>,
    config: Map<String, Value>,
    pub session_state: Map<String, Value>,
    env: BTreeMap<String, String>,
    secrets: Vec<String>,
    replicas: Option<u32>,
    concurrency: Option<NonZeroU32>,
    timeout: Option<HumanDuration>,
    max_attempts: Option<NonZeroU32>,
}

#[derive(PartialEq, Deserialize)]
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
                history: self.history.unwrap_or(0),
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
            ("history", "`model`", self.history.is_some() && !model),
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
