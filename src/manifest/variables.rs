//! Which process reads which variable of the environment, and which secrets it must not get.

use std::collections::BTreeMap;

use serde_json::Value;

use super::command::BROKER_SETTINGS;
use super::partial::{entries, strings};
use super::{Project, env};
use crate::protocol::LEADER;
use crate::spec::{Agent, Kind};

/// By name: whether it must be set.
pub(crate) type Variables = BTreeMap<String, bool>;

/// Every process has these, whoever lists them.
const OF_THE_MACHINE: [&str; 3] = ["PATH", "HOME", "HOSTNAME"];

/// Paths into the manifest, where `*` is every key or item.
const READ_BY_ALL: [&str; 6] =
    ["name", "limits", "agents.*.timeout", "teams.*.timeout", "teams.*.deadline", "workflows.*.deadline"];
const READ_BY_THE_LEADER: [&str; 4] =
    ["notify", "teams.*.instructions", "workflows.*.steps.*.input", "workflows.*.steps.*.gate.fallback.input"];
const READ_BY_AN_AGENT: [&str; 7] = ["binary", "exec", "worker", "instructions", "on_message", "config", "env"];

impl Project {
    /// The `secrets` of agents and MCP servers that a deployment would not give to this identity.
    pub fn secrets_hidden_from(&self, identity: &str) -> Vec<String> {
        let own = self.variables_of(identity);
        let tables = entries(&self.written, "agents").chain(entries(&self.written, "mcp"));
        let secrets = tables.flat_map(|(_, table)| strings(table, "secrets"));
        let hidden = secrets.filter(|name| !own.contains_key(*name));
        hidden
            .filter(|name| !OF_THE_MACHINE.contains(name) && !BROKER_SETTINGS.contains(name))
            .map(str::to_owned)
            .collect()
    }

    /// The variables that the manifest has this identity read.
    pub fn variables_of(&self, identity: &str) -> Variables {
        let mut found = Variables::new();
        READ_BY_ALL.iter().for_each(|path| self.add_references(path, &mut found));
        if let Some(agent) = self.system.agents.get(identity) {
            self.add_agent(identity, agent, &mut found);
        } else if identity == LEADER {
            READ_BY_THE_LEADER.iter().for_each(|path| self.add_references(path, &mut found));
            self.system.teams.values().for_each(|team| self.add_model(&team.model, &mut found));
        }
        found.retain(|name, _| !OF_THE_MACHINE.contains(&name.as_str()));
        found
    }

    fn add_agent(&self, name: &str, agent: &Agent, found: &mut Variables) {
        READ_BY_AN_AGENT.iter().for_each(|key| self.add_references(&format!("agents.{name}.{key}"), found));
        agent.model.iter().for_each(|model| self.add_model(model, found));
        let mut secrets = agent.secrets.clone();
        if let Kind::Model(prompted) = &agent.kind {
            for (name, server) in self.system.mcp.iter().filter(|(name, _)| !prompted.allowed(name).is_empty()) {
                self.add_references(&format!("mcp.{name}"), found);
                secrets.extend(server.secrets.clone());
            }
        }
        found.extend(secrets.into_iter().map(|name| (name, true)));
    }

    fn add_model(&self, name: &str, found: &mut Variables) {
        self.add_references(&format!("models.{name}"), found);
        // A local model server needs no key.
        if let Some(key) = &self.system.models[name].api_key_env {
            found.entry(key.clone()).or_insert(false);
        }
    }

    fn add_references(&self, path: &str, found: &mut Variables) {
        collect(&self.written, &path.split('.').collect::<Vec<_>>(), found);
    }
}

fn collect(value: &Value, path: &[&str], found: &mut Variables) {
    let (wanted, rest) = path.split_first().map_or(("*", path), |(key, rest)| (key, rest));
    match value {
        Value::String(text) if path.is_empty() => {
            env::references(text).into_iter().for_each(|(name, required)| *found.entry(name).or_default() |= required);
        }
        Value::Array(items) => items.iter().for_each(|item| collect(item, rest, found)),
        Value::Object(fields) => {
            let chosen = fields.iter().filter(|(key, _)| wanted == "*" || *key == wanted);
            chosen.for_each(|(_, field)| collect(field, rest, found));
        }
        _ => {}
    }
}
