//! Works out which environment variables each identity reads, and which secrets must be hidden from it.

use std::collections::BTreeMap;

use serde_json::Value;

use super::env::{self, VariableUse};
use super::project::Project;
use super::untyped::{entries, strings};
use crate::protocol::{LEADER, OPERATOR};
use crate::spec::{Agent, Kind};

/// The names of variables, each with whether it must be set.
pub(crate) type Variables = BTreeMap<String, bool>;

/// Every process gets these from its machine, so they are neither passed on nor hidden, even if the manifest lists
/// them.
const MACHINE_VARIABLES: [&str; 3] = ["PATH", "HOME", "HOSTNAME"];

/// The address and the credentials of the broker. Every replica needs them, and no user's command inherits them.
pub(super) const BROKER_SETTINGS: [&str; 8] =
    ["NATS_URL", "NATS_CREDS", "NATS_NKEY", "NATS_USER", "NATS_PASSWORD", "NATS_TOKEN", "NATS_CERT", "NATS_KEY"];

/// The paths in the manifest that every process expands. `*` stands for every key or item.
const READ_BY_ALL: [&str; 7] =
    ["name", "venv", "limits", "agents.*.timeout", "teams.*.timeout", "teams.*.deadline", "workflows.*.deadline"];
/// The paths that only the leader expands.
const READ_BY_THE_LEADER: [&str; 8] = [
    "notify",
    "teams.*.instructions",
    "workflows.*.steps.*.input",
    "workflows.*.steps.*.gate.fallback.input",
    "workflows.*.steps.*.sleep",
    "workflows.*.steps.*.wait_for",
    "workflows.*.steps.*.ask",
    "workflows.*.steps.*.timeout",
];
/// The keys of its own table that an agent expands.
const READ_BY_AN_AGENT: [&str; 7] = ["binary", "exec", "worker", "instructions", "on_message", "config", "env"];

impl Project {
    /// Returns the `secrets` of agents and MCP servers that a deployment would not give to this identity.
    pub fn secrets_hidden_from(&self, identity: &str) -> Vec<String> {
        let own = self.variables_of(identity);
        let tables = entries(&self.written, "agents").chain(entries(&self.written, "mcp"));
        let secrets = tables.flat_map(|(_, table)| strings(table, "secrets"));
        let hidden = secrets.filter(|name| !own.contains_key(*name));
        hidden
            .filter(|name| !MACHINE_VARIABLES.contains(name) && !BROKER_SETTINGS.contains(name))
            .map(str::to_owned)
            .collect()
    }

    /// Returns the variables that this identity reads because of the manifest.
    pub fn variables_of(&self, identity: &str) -> Variables {
        let mut found = Variables::new();
        for path in READ_BY_ALL {
            self.add_references(path, &mut found);
        }
        if let Some(agent) = self.system.agents.get(identity) {
            self.add_agent(identity, agent, &mut found);
        } else if identity == LEADER {
            for path in READ_BY_THE_LEADER {
                self.add_references(path, &mut found);
            }
            for team in self.system.teams.values() {
                self.add_model(&team.model, &mut found);
            }
        }
        // The operator builds a schedule's input too, to run it by hand.
        if [LEADER, OPERATOR].contains(&identity) {
            self.add_references("schedules.*.input", &mut found);
        }
        found.retain(|name, _| !MACHINE_VARIABLES.contains(&name.as_str()));
        found
    }

    fn add_agent(&self, name: &str, agent: &Agent, found: &mut Variables) {
        for key in READ_BY_AN_AGENT {
            self.add_references(&format!("agents.{name}.{key}"), found);
        }
        if let Some(model) = &agent.model {
            self.add_model(model, found);
        }
        let mut secrets = agent.secrets.clone();
        if let Kind::Model(model_agent) = &agent.kind {
            for (name, server) in self.system.mcp.iter().filter(|(name, _)| !model_agent.allowed(name).is_empty()) {
                self.add_references(&format!("mcp.{name}"), found);
                secrets.extend(server.secrets.clone());
            }
        }
        found.extend(secrets.into_iter().map(|name| (name, true)));
    }

    fn add_model(&self, name: &str, found: &mut Variables) {
        for (name, model) in self.system.with_fallbacks(name) {
            self.add_references(&format!("models.{name}"), found);
            // The key is optional, because a local model server needs none.
            if let Some(key) = &model.api_key_env {
                found.entry(key.clone()).or_insert(false);
            }
        }
    }

    fn add_references(&self, path: &str, found: &mut Variables) {
        collect(&self.written, &path.split('.').collect::<Vec<_>>(), found);
    }
}

/// Adds the variables that are read by the strings at or below `path`.
fn collect(value: &Value, path: &[&str], found: &mut Variables) {
    let (wanted, rest) = match path.split_first() {
        Some((key, rest)) => (*key, rest),
        None => ("*", path),
    };
    match value {
        Value::String(text) if path.is_empty() => {
            for VariableUse { name, is_required } in env::variables_in(text) {
                *found.entry(name).or_default() |= is_required;
            }
        }
        Value::Array(items) => {
            for item in items {
                collect(item, rest, found);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                if wanted == "*" || key == wanted {
                    collect(field, rest, found);
                }
            }
        }
        _ => {}
    }
}
