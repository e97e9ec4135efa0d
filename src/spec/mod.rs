//! Checked definitions: what a manifest means. No I/O.

#[cfg(feature = "cli")]
pub(crate) mod audit;
mod graph;
mod limits;
mod mail;
mod model;
mod plan;
mod system;
mod team;
pub(crate) mod template;
mod units;
mod version;
mod workflow;

pub(crate) use graph::Graph;
pub(crate) use limits::Limits;
pub(crate) use mail::{MessageLimits, MessagePolicy, Objection};
pub(crate) use model::{MARK_MEMORY, McpServer, Model, Prompted, Provider, REMEMBER, TALK, UPDATE_STATE};
pub(crate) use plan::{Plan, Policy};
pub(crate) use system::{Agent, Kind, Notify, Ports, System};
pub(crate) use team::{Mode, SET_CONTEXT, Team};
pub(crate) use units::{HumanDuration, Size};
pub(crate) use version::check_version;
pub(crate) use workflow::{Approve, Exhausted, OnError, Step, Workflow};

use crate::error::Error;

/// A fault in a definition, and the keys that lead to it in the manifest.
#[derive(Debug)]
pub(crate) struct DefinitionError {
    pub path: Vec<String>,
    pub error: Error,
}

impl DefinitionError {
    pub fn new(path: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { path: path.iter().map(|key| (*key).to_owned()).collect(), error: Error::usage(cause).help(remedy) }
    }

    pub fn within(mut self, outer: &[&str]) -> Self {
        self.path.splice(0..0, outer.iter().map(|key| (*key).to_owned()));
        self
    }
}

/// Names become tokens of subjects, names of streams and names of key files, so they keep to a safe alphabet.
pub(crate) fn check_name(what: &str, name: &str) -> Result<(), DefinitionError> {
    let safe = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if safe && (1..=48).contains(&name.len()) && !name.starts_with('-') {
        return Ok(());
    }
    let remedy = "use 1 to 48 letters, digits, `_` and `-`, starting with anything but `-`";
    Err(DefinitionError::new(&[], format!("`{name}` cannot be the name of {what}"), remedy))
}

/// The value is not shown, since it may be a secret that was written in the wrong place.
pub(crate) fn check_variable(key: &str, name: &str) -> Result<(), DefinitionError> {
    if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Ok(());
    }
    let remedy = "use only letters, digits and `_`; the value of a secret does not belong in the manifest";
    Err(DefinitionError::new(&[key], format!("`{key}` has an entry that is not a variable's name"), remedy))
}
