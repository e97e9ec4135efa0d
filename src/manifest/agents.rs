//! The `[agents]` tables, and their defaults.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::tables::{one_or_many, policy};
use crate::spec::{self, DefinitionError, HumanDuration, Kind, MessagePolicy, Prompted, check_variable};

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
    max_turns: Option<NonZeroU32>,
    max_repairs: Option<u32>,
    add_state_in_messages: Option<bool>,
    #[serde(deserialize_with = "one_or_many")]
    pub accepts: Vec<String>,
    pub produces: Option<String>,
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
    /// An agent of which nothing is known but its name. Nobody starts it from this definition.
    pub fn unread(name: &str) -> Result<spec::Agent, DefinitionError> {
        Self { binary: Some(name.to_owned()), ..Self::default() }.into_spec(name)
    }

    pub fn into_spec(self, name: &str) -> Result<spec::Agent, DefinitionError> {
        let kind = self.kind(name)?;
        self.check_keys(&kind)?;
        self.env.keys().try_for_each(|name| check_variable("env", name))?;
        self.secrets.iter().try_for_each(|name| check_variable("secrets", name))?;
        self.version.as_deref().map_or(Ok(()), spec::check_version)?;
        let spec::Policy { timeout, max_attempts } = policy(self.timeout, self.max_attempts)?;
        Ok(spec::Agent {
            kind,
            model: self.model,
            version: self.version,
            message_policy: MessagePolicy {
                talks_to: self.talks_to,
                may_start: self.may_start,
                remember: self.remember.as_ref().map(crate::chat::as_text),
            },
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
            (None, None, None, Some(_)) => Ok(Kind::Model(Prompted {
                instructions: self.instructions.clone().unwrap_or_default(),
                on_message: self.on_message.clone(),
                tools: self.tools.clone().unwrap_or_default(),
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

    /// A key that would have no effect is a mistake.
    fn check_keys(&self, kind: &Kind) -> Result<(), DefinitionError> {
        let (exec, model) = (matches!(kind, Kind::Exec { .. }), matches!(kind, Kind::Model(_)));
        let worker = matches!(kind, Kind::Worker(_));
        let misplaced = [
            ("stdout", "`exec`", self.stdout.is_some() && !exec),
            ("request", "`exec` and `worker`", self.request.is_some() && !exec && !worker),
            ("instructions", "`model`", self.instructions.is_some() && !model),
            ("on_message", "`model`", self.on_message.is_some() && !model),
            ("tools", "`model`", self.tools.is_some() && !model),
            ("max_turns", "`model`", self.max_turns.is_some() && !model),
            ("max_repairs", "`model`", self.max_repairs.is_some() && !model),
            ("add_state_in_messages", "`model`", self.add_state_in_messages.is_some() && !model),
        ];
        match misplaced.into_iter().find(|(.., misplaced)| *misplaced) {
            Some((key, kind, _)) => {
                Err(DefinitionError::new(&[key], format!("`{key}` is a key of {kind} agents"), "remove it"))
            }
            None => Ok(()),
        }
    }
}
