//! Which process reads which variable of the environment.

use std::collections::BTreeMap;

use toml::Value;

use super::TOKEN;
use crate::error::{Error, Result};
use crate::manifest::{Project, env, read_text};
use crate::protocol::OPERATOR;
use crate::spec::{Agent, Kind, System};

/// By name: whether it must be set.
pub(super) type Variables = BTreeMap<String, bool>;

/// A container has its own, and those of the machine that deploys it would break it.
const OF_THE_CONTAINER: [&str; 3] = ["PATH", "HOME", "HOSTNAME"];

/// Paths into the manifest, where `*` is every key or item.
const READ_BY_ALL: [&str; 6] =
    ["name", "limits", "agents.*.timeout", "teams.*.timeout", "teams.*.deadline", "workflows.*.deadline"];
const READ_BY_THE_LEADER: [&str; 4] =
    ["notify", "teams.*.instructions", "workflows.*.steps.*.input", "workflows.*.steps.*.gate.fallback.input"];
const READ_BY_AN_AGENT: [&str; 7] = ["binary", "exec", "worker", "instructions", "on_message", "config", "env"];

/// It reads the manifest as it is written, since loading has replaced some variables by their values.
pub(super) struct Reader<'a> {
    system: &'a System,
    manifest: Value,
}

impl<'a> Reader<'a> {
    pub fn new(project: &'a Project) -> Result<Self> {
        let manifest =
            toml::from_str(&read_text(&project.manifest)?).map_err(|error| Error::usage(error.to_string()))?;
        Ok(Self { system: &project.system, manifest })
    }

    pub fn of(&self, identity: &str) -> Variables {
        let mut found = Variables::new();
        READ_BY_ALL.iter().for_each(|path| self.read(path, &mut found));
        match self.system.agents.get(identity) {
            Some(agent) => self.agent(identity, agent, &mut found),
            None if identity == OPERATOR => found.extend([(TOKEN.to_owned(), true)]),
            None => {
                READ_BY_THE_LEADER.iter().for_each(|path| self.read(path, &mut found));
                self.system.teams.values().for_each(|team| self.model(&team.model, &mut found));
            }
        }
        found.retain(|name, _| !OF_THE_CONTAINER.contains(&name.as_str()));
        found
    }

    fn agent(&self, name: &str, agent: &Agent, found: &mut Variables) {
        READ_BY_AN_AGENT.iter().for_each(|key| self.read(&format!("agents.{name}.{key}"), found));
        agent.model.iter().for_each(|model| self.model(model, found));
        let mut secrets = agent.secrets.clone();
        if let Kind::Model(prompted) = &agent.kind {
            for (name, server) in self.system.mcp.iter().filter(|(name, _)| !prompted.allowed(name).is_empty()) {
                self.read(&format!("mcp.{name}"), found);
                secrets.extend(server.secrets.clone());
            }
        }
        found.extend(secrets.into_iter().map(|name| (name, true)));
    }

    fn model(&self, name: &str, found: &mut Variables) {
        self.read(&format!("models.{name}"), found);
        // A local model server needs no key.
        if let Some(key) = &self.system.models[name].api_key_env {
            found.entry(key.clone()).or_insert(false);
        }
    }

    fn read(&self, path: &str, found: &mut Variables) {
        collect(&self.manifest, &path.split('.').collect::<Vec<_>>(), found);
    }
}

fn collect(value: &Value, path: &[&str], found: &mut Variables) {
    let (wanted, rest) = path.split_first().map_or(("*", path), |(key, rest)| (key, rest));
    match value {
        Value::String(text) if path.is_empty() => {
            env::references(text).into_iter().for_each(|(name, required)| *found.entry(name).or_default() |= required);
        }
        Value::Array(items) => items.iter().for_each(|item| collect(item, rest, found)),
        Value::Table(fields) => {
            let chosen = fields.iter().filter(|(key, _)| wanted == "*" || *key == wanted);
            chosen.for_each(|(_, field)| collect(field, rest, found));
        }
        _ => {}
    }
}
