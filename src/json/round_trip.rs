//! Whether a Rust value comes back from JSON as it was.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{field_path, find_misread_by_serde, to_value};

/// Writes the value, reads it and writes it again, which shows up a field that has one name for writing and another for
/// reading. The error is the rest of a sentence that starts with "the value".
pub(crate) fn check_round_trip<T: Serialize + DeserializeOwned>(value: &T) -> Result<(), String> {
    let write = |value: &T| to_value(value).map_err(|error| format!("is not JSON: {error}"));
    let written = write(value)?;
    let read = serde_path_to_error::deserialize(&written).map_err(|error| format!("cannot be read back: {error}"))?;
    match find_misread_by_serde(&written).or(difference(&written, &write(&read)?, "$")) {
        None => Ok(()),
        Some(path) => Err(format!("would come back changed at {path}; make its type read what it writes")),
    }
}

/// The path of the first difference. The order of a list does not count, since a `HashSet` has none.
fn difference(before: &Value, after: &Value, path: &str) -> Option<String> {
    match (before, after) {
        _ if before == after || unordered(before) == unordered(after) => None,
        (Value::Object(before), Value::Object(after)) => before.keys().chain(after.keys()).find_map(|name| {
            let path = field_path(path, name);
            match (before.get(name), after.get(name)) {
                (Some(before), Some(after)) => difference(before, after, &path),
                _ => Some(path),
            }
        }),
        (Value::Array(before), Value::Array(after)) if before.len() == after.len() => {
            let mut pairs = before.iter().zip(after).enumerate();
            pairs.find_map(|(index, (a, b))| difference(a, b, &format!("{path}[{index}]")))
        }
        _ => Some(path.to_owned()),
    }
}

/// A text that is the same for any order of items and fields.
fn unordered(value: &Value) -> String {
    let mut parts: Vec<String> = match value {
        Value::Array(items) => items.iter().map(unordered).collect(),
        Value::Object(fields) => fields.iter().map(|(name, field)| format!("{name:?}:{}", unordered(field))).collect(),
        plain => return plain.to_string(),
    };
    parts.sort_unstable();
    format!("[{}]", parts.join(","))
}
