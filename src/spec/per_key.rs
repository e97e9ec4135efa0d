//! The `per_key` table of an agent, a workflow or a team, which limits how many of its runs have one key at once.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::template::{Scope, names_in_expression};
use super::{DefinitionError, System};
use crate::json::Sorted;
use crate::protocol::{ContractId, Labels, Payload, TaskError, code, digest};
use crate::text::clip;

/// The variables that a `key` can read.
const VARIABLES: [&str; 3] = ["input", "session_id", "labels"];
/// Each look at a key reads as many records as `max`.
const LARGEST_MAX: usize = 1000;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct PerKey {
    /// An expression over `input`, `session_id` and `labels`, such as `"input.customer"`.
    pub key: String,
    /// How many runs may have one key at once.
    #[serde(default = "one")]
    pub max: usize,
    /// What happens to one more run.
    #[serde(default)]
    pub when_full: WhenFull,
}

fn one() -> usize {
    1
}

/// What happens to a run whose key has as many runs as it may.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WhenFull {
    #[default]
    Queue,
    Reject,
    Replace,
}

/// The key of one run or task. It is a stored format, as a part of an event.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Key {
    /// Covers the target and the whole value. Only this is stored outside the run's log.
    pub digest: String,
    /// The value as reports show it, which may be shortened.
    pub text: String,
}

/// The values of [`VARIABLES`].
pub(crate) struct KeySource<'a> {
    pub input: &'a Payload,
    /// The version that `input` is sent as.
    pub contract: Option<&'a ContractId>,
    pub session: Option<&'a str>,
    pub labels: &'a Labels,
}

impl PerKey {
    /// The path of the error starts with `per_key`.
    pub(super) fn check(&self) -> Result<(), DefinitionError> {
        if !(1..=LARGEST_MAX).contains(&self.max) {
            let remedy = format!("use a number from 1 to {LARGEST_MAX}");
            return Err(DefinitionError::new(&["per_key", "max"], format!("`max` is {}", self.max), remedy));
        }
        let invalid = |cause: String, remedy: &str| DefinitionError::new(&["per_key", "key"], cause, remedy);
        let names = names_in_expression(&self.key)
            .map_err(|why| invalid(why, "write a Jinja expression, such as \"input.customer\""))?;
        match names.iter().find(|name| VARIABLES.iter().all(|variable| name.keys()[0] != *variable)) {
            Some(name) => {
                let remedy = name.remedy(format!("here it can read: {}", VARIABLES.join(", ")));
                Err(invalid(format!("the key reads `{name}`, which is not there"), &remedy))
            }
            None => Ok(()),
        }
    }

    fn remedy_for_missing_value(&self) -> &'static str {
        match self.key.trim() {
            "session_id" => "submit the run in a session, as with --session",
            key if key.starts_with("labels") => "give the run that label, as with --label",
            _ => "correct the input, or the `key` in the manifest",
        }
    }
}

impl System {
    pub fn per_key(&self, target: &str) -> Option<&PerKey> {
        self.interfaces.get(target)?.per_key.as_ref()
    }

    /// The key of a run or a task of `target`, or `None` if the target has no `per_key`. The key reads the input as the
    /// target will see it, after any migration.
    pub fn key_of(&self, target: &str, source: &KeySource<'_>) -> Result<Option<Key>, TaskError> {
        let Some(per_key) = self.per_key(target) else { return Ok(None) };
        // An input that breaks the contract is refused elsewhere, with a better message.
        let admitted = self.interfaces[target].accepts.admit(&self.catalog, source.contract, source.input);
        let input = admitted.map_or_else(|_| source.input.clone(), |admitted| admitted.payload);
        let scope = Scope::default()
            .with("input", &input.value())
            .with("session_id", &json!(source.session))
            .with("labels", &json!(source.labels));
        let missing = |why: String| {
            let remedy = per_key.remedy_for_missing_value();
            TaskError::permanent(code::NO_KEY, format!("the `per_key` of `{target}` has no key: {why}; {remedy}"))
        };
        let value = scope.value_of(&per_key.key, &self.limits).map_err(|why| missing(why.to_string()))?;
        if lacks_a_value(&value) {
            return Err(missing(format!("`{}` is {}", per_key.key, clip(&value.to_string(), 80))));
        }
        let text = match with_numbers_as_text(value) {
            Value::String(text) => text,
            other => serde_json::to_string(&Sorted(&other)).expect("a value can be written as JSON"),
        };
        let digest = digest(format!("{target}\0{text}").as_bytes())[..32].to_owned();
        Ok(Some(Key { digest, text: clip(&text, 200) }))
    }
}

/// Runs without a value would all share one key, and so wait for each other by mistake.
fn lacks_a_value(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(parts) => parts.iter().all(lacks_a_value) || parts.iter().any(Value::is_null),
        Value::Object(fields) => fields.values().all(lacks_a_value) || fields.values().any(Value::is_null),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// One sender writes a customer as `7`, and another as `"7"` or `7.0`.
fn with_numbers_as_text(value: Value) -> Value {
    match value {
        Value::Number(number) => number.to_string().trim_end_matches(".0").into(),
        Value::Array(parts) => parts.into_iter().map(with_numbers_as_text).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, part)| (name, with_numbers_as_text(part))).collect(),
        other => other,
    }
}
