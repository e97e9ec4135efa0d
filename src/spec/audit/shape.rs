//! The schema of a payload that a workflow puts together from the contracts of its parts.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::contract::Contract;

/// Collects the contracts that the parts come from, so that their `$ref`s still resolve.
#[derive(Default)]
pub(super) struct Shape {
    definitions: Map<String, Value>,
    /// The paths about which nothing is known before the run.
    pub unknown: Vec<String>,
}

pub(super) enum Field {
    /// The JSON pointer of its schema.
    Declared(String),
    /// The object lists its fields, and these are all of them.
    Undeclared(Vec<String>),
    Unknown,
}

impl Shape {
    /// Stands for the part of a contract at a JSON pointer.
    pub fn part(&mut self, contract: &Contract, pointer: &str) -> Value {
        let name = format!("{}-{}", contract.id.name, contract.id.version);
        let mut schema = rebase(contract.schema.json(), &format!("#/$defs/{name}"));
        schema.as_object_mut().into_iter().for_each(|root| root.retain(|key, _| key != "$id" && key != "$schema"));
        self.definitions.insert(name.clone(), schema);
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
        json!({"$ref": format!("#/$defs/{name}{}", utf8_percent_encode(pointer, ESCAPED))})
    }

    pub fn anything(&mut self, path: &str) -> Value {
        self.unknown.push(path.to_owned());
        json!(true)
    }

    pub fn object(fields: Map<String, Value>) -> Value {
        json!({"type": "object", "required": fields.keys().collect::<Vec<_>>(), "properties": fields, "additionalProperties": false})
    }

    pub fn finish(&self, root: &Value) -> Value {
        json!({"allOf": [root], "$defs": self.definitions})
    }

    pub fn is_unknown(&self, path: &str) -> bool {
        let within = |unknown: &String| {
            path.strip_prefix(unknown.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        self.unknown.iter().any(within)
    }
}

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

/// Follows field names into a contract.
pub(super) fn field(contract: &Contract, names: &[&str]) -> Field {
    let (root, mut pointer) = (contract.schema.json(), String::new());
    for name in names {
        for _ in 0..32 {
            match root.pointer(&pointer).and_then(|schema| schema["$ref"].as_str()?.strip_prefix('#')) {
                Some(target) => pointer = target.to_owned(),
                None => break,
            }
        }
        let Some((schema, Some(fields))) =
            root.pointer(&pointer).map(|schema| (schema, schema["properties"].as_object()))
        else {
            return Field::Unknown;
        };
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
