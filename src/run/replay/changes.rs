//! The fields and the calls in which the result of a replay differs from the recorded one.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::recording::Call;
use crate::protocol::{Changes, File, Outcome};
use crate::text::clip;

/// A longer value is shown as the start of its text.
const MAX_VALUE_CHARS: usize = 200;

/// One place at which two results differ.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct FieldChange {
    /// A path in the output, such as `$.tags[2]`; `confidence`; `status`; `error.code`; or a key of a state, such as
    /// `session_state.cart`.
    pub path: String,
    /// The path with `[*]` for each index, under which changes are counted.
    pub field: String,
    /// The recorded value, shortened. It is absent if the field is new.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub before: Option<Value>,
    /// The new value, shortened. It is absent if the field is gone.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub after: Option<Value>,
}

/// Reads null as a value, and not as a missing one.
fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// A call that only one of the two tasks has made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct CallChange {
    /// `dropped` if the replay no longer makes it, `unrecorded` if it is new and was not made, or `live` if it is new
    /// and was made.
    pub change: String,
    #[serde(flatten)]
    pub call: Call,
}

fn shortened(value: &Value) -> Value {
    let outline = File::without_content(value);
    let text = outline.as_str().map_or_else(|| outline.to_string(), str::to_owned);
    if text.chars().nth(MAX_VALUE_CHARS).is_some() { clip(&text, MAX_VALUE_CHARS).into() } else { outline }
}

/// Whether one of the `ignored` paths is this change's, or that of something around it.
pub(crate) fn is_ignored(change: &FieldChange, ignored: &[String]) -> bool {
    let is_within = |path: &str, outer: &str| {
        path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    ignored.iter().any(|outer| is_within(&change.path, outer) || is_within(&change.field, outer))
}

/// Compares the outputs of two successes, and then their statuses, confidences and changes to states. Of two failures
/// it compares the errors.
pub(crate) fn changed_fields(before: &Outcome, after: &Outcome) -> Vec<FieldChange> {
    let states = |outcome: &Outcome| {
        let changes: Changes = outcome.changes.as_ref().and_then(|changes| changes.parse().ok()).unwrap_or_default();
        changes.states.0
    };
    let mut found = Vec::new();
    let mut compare_as = |name: &str, before: &Value, after: &Value| {
        compare(&Place { path: name.to_owned(), field: name.to_owned() }, Some(before), Some(after), &mut found);
    };
    if let (Some(before), Some(after)) = (before.task_error(), after.task_error()) {
        compare_as("error.code", &before.code.into(), &after.code.into());
        compare_as("error.message", &before.message.into(), &after.message.into());
        return found;
    }
    compare_as("$", &before.output.value(), &after.output.value());
    compare_as("status", &json!(before.status), &json!(after.status));
    compare_as("confidence", &json!(before.confidence), &json!(after.confidence));
    let mut earlier = states(before);
    for (state, changed) in states(after) {
        compare_as(&state.to_string(), &earlier.remove(&state).unwrap_or_default().into(), &changed.into());
    }
    for (state, changed) in earlier {
        compare_as(&state.to_string(), &changed.into(), &json!({}));
    }
    found
}

struct Place {
    path: String,
    field: String,
}

impl Place {
    fn key(&self, key: &str) -> Self {
        let is_plain = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
        let step = if is_plain { format!(".{key}") } else { format!("[{}]", json!(key)) };
        Self { path: format!("{}{step}", self.path), field: format!("{}{step}", self.field) }
    }

    fn index(&self, index: usize) -> Self {
        Self { path: format!("{}[{index}]", self.path), field: format!("{}[*]", self.field) }
    }
}

fn compare(place: &Place, before: Option<&Value>, after: Option<&Value>, found: &mut Vec<FieldChange>) {
    match (before, after) {
        _ if before == after => {}
        (Some(Value::Object(before)), Some(Value::Object(after))) => {
            for key in before.keys().chain(after.keys().filter(|key| !before.contains_key(*key))) {
                compare(&place.key(key), before.get(key), after.get(key), found);
            }
        }
        (Some(Value::Array(before)), Some(Value::Array(after))) => {
            for index in 0..before.len().max(after.len()) {
                compare(&place.index(index), before.get(index), after.get(index), found);
            }
        }
        _ => found.push(FieldChange {
            path: clip(&place.path, MAX_VALUE_CHARS),
            field: clip(&place.field, MAX_VALUE_CHARS),
            before: before.map(shortened),
            after: after.map(shortened),
        }),
    }
}

/// The calls that are new, and then those that are dropped. Their order does not count, nor do sleeps.
pub(crate) fn changed_calls(before: &[Call], after: &[Call], ignored: &[String], is_live: bool) -> Vec<CallChange> {
    let surplus = |these: &[Call], others: &[Call]| {
        let mut left = HashMap::<String, usize>::new();
        for other in others {
            *left.entry(other.digest(ignored)).or_default() += 1;
        }
        let is_surplus = |call: &&Call| match left.get_mut(&call.digest(ignored)) {
            Some(count @ 1..) => {
                *count -= 1;
                false
            }
            _ => call.kind != "sleep",
        };
        these.iter().filter(is_surplus).cloned().collect::<Vec<_>>()
    };
    let change = |change: &str, call: Call| CallChange {
        change: change.to_owned(),
        call: Call { input: shortened(&call.input), ..call },
    };
    let new = surplus(after, before).into_iter().map(|call| change(if is_live { "live" } else { "unrecorded" }, call));
    let dropped = surplus(before, after).into_iter();
    new.chain(dropped.map(|call| change("dropped", call))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Payload;

    fn changes(before: Value, after: Value) -> Vec<FieldChange> {
        changed_fields(&Outcome::complete(Payload::new(before)), &Outcome::complete(Payload::new(after)))
    }

    #[test]
    fn a_null_differs_from_a_missing_field_also_once_it_is_stored() {
        let found = changes(json!({"a": null, "b": [1, 2], "c d": 1}), json!({"b": [1, 3, 4], "c d": 2}));
        let stored: Vec<FieldChange> = serde_json::from_value(json!(found)).unwrap();
        assert_eq!(
            json!(stored),
            json!([
                {"path": "$.a", "field": "$.a", "before": null},
                {"path": "$.b[1]", "field": "$.b[*]", "before": 2, "after": 3},
                {"path": "$.b[2]", "field": "$.b[*]", "after": 4},
                {"path": "$[\"c d\"]", "field": "$[\"c d\"]", "before": 1, "after": 2},
            ])
        );
    }

    #[test]
    fn an_ignored_path_covers_what_is_inside_it_and_no_longer_name() {
        let found = changes(json!({"id": 1, "idea": 1, "l": [{"t": 1}]}), json!({"id": 2, "idea": 2, "l": [{"t": 2}]}));
        let ignored = ["$.id".to_owned(), "$.l[*]".to_owned()];
        let left: Vec<_> = found.iter().filter(|change| !is_ignored(change, &ignored)).map(|c| &c.path).collect();
        assert_eq!(left, ["$.idea"]);
    }

    #[test]
    fn a_call_that_is_made_once_more_is_new() {
        let pay = |arguments| Call::of_tool("pay", arguments);
        let before = [pay(json!({"a": 1, "b": 2})), pay(json!({"a": 9}))];
        let after = [pay(json!({"b": 2, "a": 1})), pay(json!({"a": 1, "b": 2}))];
        let found: Vec<_> =
            changed_calls(&before, &after, &[], false).into_iter().map(|c| (c.change, c.call.input)).collect();
        assert_eq!(found, [("unrecorded".into(), json!({"a": 1, "b": 2})), ("dropped".into(), json!({"a": 9}))]);
    }
}
