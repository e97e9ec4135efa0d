//! Builds the schema of a payload that a workflow puts together, from the contracts of its parts.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::contract::Contract;

/// A schema under construction. [`Self::part`], [`Self::anything`] and [`Self::object`] each return a fragment, and
/// [`Self::finish`] makes the outermost fragment into a whole schema.
#[derive(Default)]
pub(super) struct ComposedSchema {
    /// The contracts that the parts come from, which the whole schema includes so that their `$ref`s still resolve.
    definitions: Map<String, Value>,
    /// The paths about which nothing is known before the run.
    unknown: Vec<String>,
}

/// What a contract says about a field.
pub(super) enum Field {
    /// The contract declares the field, and its schema is at this JSON pointer.
    Declared(String),
    /// The contract does not declare the field. These are the fields that the object has instead.
    Undeclared(Vec<String>),
    /// The contract leaves open whether the field is there.
    Unknown,
}

impl ComposedSchema {
    /// Returns a reference to the part of `contract` at a JSON pointer.
    pub fn part(&mut self, contract: &Contract, pointer: &str) -> Value {
        let name = format!("{}-{}", contract.id.name, contract.id.version);
        let mut schema = rebase(contract.schema.json(), &format!("#/$defs/{name}"));
        if let Some(root) = schema.as_object_mut() {
            root.retain(|key, _| key != "$id" && key != "$schema");
        }
        self.definitions.insert(name.clone(), schema);
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
        json!({"$ref": format!("#/$defs/{name}{}", utf8_percent_encode(pointer, ESCAPED))})
    }

    /// Returns a schema that allows any value, and records that nothing is known about `path`.
    pub fn anything(&mut self, path: &str) -> Value {
        self.unknown.push(path.to_owned());
        json!(true)
    }

    /// Returns the schema of an object that has exactly these fields.
    pub fn object(fields: Map<String, Value>) -> Value {
        json!({"type": "object", "required": fields.keys().collect::<Vec<_>>(), "properties": fields, "additionalProperties": false})
    }

    pub fn finish(&self, root: &Value) -> Value {
        json!({"allOf": [root], "$defs": self.definitions})
    }

    /// Whether `path` is at or below a path about which nothing is known.
    pub fn is_unknown(&self, path: &str) -> bool {
        let within = |unknown: &String| {
            path.strip_prefix(unknown.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        self.unknown.iter().any(within)
    }
}

/// Copies a schema, and rewrites its local `$ref`s for its new place at `base`.
fn rebase(schema: &Value, base: &str) -> Value {
    match schema {
        Value::Array(items) => items.iter().map(|item| rebase(item, base)).collect(),
        Value::Object(fields) => {
            let field =
                |(key, value): (&String, &Value)| match value.as_str().and_then(|target| target.strip_prefix('#')) {
                    Some(pointer) if key == "$ref" => (key.clone(), format!("{base}{pointer}").into()),
                    _ => (key.clone(), rebase(value, base)),
                };
            Value::Object(fields.iter().map(field).collect())
        }
        other => other.clone(),
    }
}

/// Looks up a path of field names in a contract.
pub(super) fn find_field(contract: &Contract, names: &[&str]) -> Field {
    /// References may form a cycle, so only this many are followed in a row.
    const MAX_REFERENCES: usize = 32;
    let root = contract.schema.json();
    let mut pointer = String::new();
    for name in names {
        for _ in 0..MAX_REFERENCES {
            match root.pointer(&pointer).and_then(|schema| schema["$ref"].as_str()?.strip_prefix('#')) {
                Some(target) => pointer = target.to_owned(),
                None => break,
            }
        }
        let Some(schema) = root.pointer(&pointer) else { return Field::Unknown };
        let Some(fields) = schema["properties"].as_object() else { return Field::Unknown };
        if !fields.contains_key(*name) {
            let may_hold_more =
                ["allOf", "anyOf", "oneOf", "if", "patternProperties"].iter().any(|key| schema.get(key).is_some())
                    || schema.get("additionalProperties").is_some_and(|more| *more != json!(false));
            return if may_hold_more { Field::Unknown } else { Field::Undeclared(fields.keys().cloned().collect()) };
        }
        pointer = format!("{pointer}/properties/{}", name.replace('~', "~0").replace('/', "~1"));
    }
    Field::Declared(pointer)
}

/// Returns the names of a contract's top-level fields, or `None` if the contract leaves open which fields there are.
pub(super) fn top_level_fields(contract: &Contract) -> Option<Vec<String>> {
    // Looking up a name that no contract has gives the list of those that it does have.
    match find_field(contract, &["\0"]) {
        Field::Undeclared(declared) => Some(declared),
        Field::Declared(_) | Field::Unknown => None,
    }
}
