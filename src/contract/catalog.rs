//! Every contract version and migration that a process knows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::{Reference, Schema};
use crate::protocol::{ContractId, Offer, Side, Violation, digest};
use crate::text::suggest;

/// One version of a contract.
pub(crate) struct Contract {
    pub id: ContractId,
    pub schema: Schema,
    /// A hash of what the schema means. Key order, white space and descriptions do not change it.
    pub digest: String,
}

impl Contract {
    pub fn new(id: ContractId, schema: Schema) -> Self {
        let digest = digest(canonical_form(schema.json(), true).to_string().as_bytes())[..32].to_owned();
        Self { id, schema, digest }
    }

    pub fn check(&self, side: Side, payload: &Value) -> Result<(), Violation> {
        self.schema.check(payload).map_err(|mismatches| Violation::new(side, Some(&self.id), mismatches))
    }

    pub fn offer(&self) -> Offer {
        Offer { contract: self.id.clone(), digest: self.digest.clone() }
    }
}

/// Sorts keys and drops annotations. `keys_are_keywords` is false inside a map of names such as `properties`, where
/// `title` is a field like any other.
fn canonical_form(value: &Value, keys_are_keywords: bool) -> Value {
    const ANNOTATIONS: [&str; 5] = ["title", "description", "examples", "$comment", "deprecated"];
    const DATA: [&str; 3] = ["const", "enum", "default"];
    const NAMES: [&str; 5] = ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas"];
    match value {
        Value::Array(items) => items.iter().map(|item| canonical_form(item, true)).collect(),
        Value::Object(fields) => {
            let sorted: BTreeMap<&str, &Value> = fields.iter().map(|(key, value)| (key.as_str(), value)).collect();
            let kept = sorted.into_iter().filter(|(key, _)| !(keys_are_keywords && ANNOTATIONS.contains(key)));
            let child = |key: &str, value: &Value| {
                if keys_are_keywords && DATA.contains(&key) {
                    value.clone()
                } else {
                    canonical_form(value, !(keys_are_keywords && NAMES.contains(&key)))
                }
            };
            Value::Object(kept.map(|(key, value)| (key.to_owned(), child(key, value))).collect())
        }
        other => other.clone(),
    }
}

/// Converts a payload from one major version to a later one, by a migration file or by a function of a Rust agent.
#[derive(Clone)]
pub(crate) struct Migration {
    /// The major version of the result.
    pub to: u64,
    pub apply: Arc<dyn Fn(Value) -> Result<Value, String> + Send + Sync>,
}

/// All the contracts and migrations of a system. It is filled when the manifest is loaded, and a Rust agent adds its
/// own migrations before it starts to serve. After that it is only read.
#[derive(Default, Clone)]
pub(crate) struct Catalog {
    contracts: BTreeMap<ContractId, Arc<Contract>>,
    /// By contract name and the major version that they start from.
    migrations: BTreeMap<(String, u64), Migration>,
}

impl Catalog {
    pub fn add(&mut self, contract: Contract) {
        self.contracts.insert(contract.id.clone(), Arc::new(contract));
    }

    /// Returns the migration that this one replaces.
    pub fn add_migration(&mut self, name: &str, from: u64, migration: Migration) -> Option<Migration> {
        self.migrations.insert((name.to_owned(), from), migration)
    }

    /// The migration that starts from the major version of `id`.
    pub fn migration_from(&self, id: &ContractId) -> Option<&Migration> {
        self.migrations.get(&(id.name.clone(), id.version.major))
    }

    /// Every contract, sorted by name and then from the oldest version to the newest.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Arc<Contract>> {
        self.contracts.values()
    }

    pub fn get(&self, id: &ContractId) -> Option<&Arc<Contract>> {
        self.contracts.get(id)
    }

    pub fn newest_of(&self, name: &str, major: u64) -> Option<&Arc<Contract>> {
        self.all().rfind(|contract| contract.id.name == name && contract.id.version.major == major)
    }

    /// The newest version that a reference matches, or the cause and the remedy.
    pub fn resolve(&self, reference: &Reference) -> Result<&Arc<Contract>, (String, String)> {
        self.all().rfind(|contract| reference.matches(&contract.id)).ok_or_else(|| {
            let name = &reference.name;
            let versions: Vec<String> =
                self.all().filter(|c| c.id.name == *name).map(|c| c.id.version.to_string()).collect();
            let names: BTreeSet<&str> = self.all().map(|contract| contract.id.name.as_str()).collect();
            let others = if !versions.is_empty() {
                format!(", or use a version that exists: {}", versions.join(", "))
            } else if !names.is_empty() {
                format!("; or {}", suggest(name, names))
            } else {
                String::new()
            };
            (format!("no contract matches `{reference}`"), format!("add contracts/{name}/<x.y.z>.json{others}"))
        })
    }
}
