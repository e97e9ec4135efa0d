//! Measures the values of a template, checks that JSON can hold them, and converts them to JSON.

use std::collections::HashSet;
use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::TemplateError;
use crate::json::{field_path, quote};

/// Iterates over the items of a list or the keys of a map. A value that cannot be iterated has none.
pub(super) fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

pub(super) fn fields(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    map.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// Visits a value and then everything in it, including keys. `visit` gets the number of lists and maps around each
/// value, counting the value itself. `visit` must fail at some depth and size, since a value may contain itself.
pub(super) fn walk(
    value: &Value,
    depth: usize,
    visit: &mut impl FnMut(&Value, usize) -> Result<(), TemplateError>,
) -> Result<(), TemplateError> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            visit(value, depth + 1)?;
            for item in items(value) {
                walk(&item, depth + 1, visit)?;
            }
        }
        ValueKind::Map => {
            visit(value, depth + 1)?;
            for (key, field) in fields(value) {
                walk(&key, depth + 1, visit)?;
                walk(&field, depth + 1, visit)?;
            }
        }
        _ => visit(value, depth)?,
    }
    Ok(())
}

/// The size of a value as JSON.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Footprint {
    /// A lower bound for the length of its text.
    pub bytes: u64,
    /// An estimate of the bytes that it takes when it is parsed.
    pub memory: u64,
}

impl Footprint {
    /// Counts one value that [`walk`] visits.
    pub fn add(&mut self, value: &Value) {
        /// The bytes of a small object's hash table.
        const TABLE: u64 = 128;
        let (bytes, heap) = match value.as_str() {
            Some(text) => (text.len() as u64 + 2, (text.len() as u64).next_multiple_of(16)),
            None if value.kind() == ValueKind::Map => (2, TABLE),
            None => (1, 0),
        };
        self.bytes += bytes;
        self.memory += size_of::<serde_json::Value>() as u64 + heap;
    }
}

/// Converts a value that has been measured, and that goes to `path` in the result.
pub(super) fn convert(value: &Value, path: &str) -> Result<serde_json::Value, TemplateError> {
    check(value, path, Destination::Json)?;
    build(value)
}

fn build(value: &Value) -> Result<serde_json::Value, TemplateError> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = items(value);
            let mut list = Vec::with_capacity(value.len().unwrap_or(0));
            for item in items {
                list.push(build(&item)?);
            }
            Ok(list.into())
        }
        ValueKind::Map => {
            let mut object = serde_json::Map::with_capacity(value.len().unwrap_or(0));
            for (key, field) in fields(value) {
                object.insert(key.to_string(), build(&field)?);
            }
            Ok(object.into())
        }
        _ => serde_json::to_value(value).map_err(|error| TemplateError::Invalid(format!("is not JSON: {error}"))),
    }
}

/// What a value is about to become.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    Json,
    /// The string that `tojson` makes, which keeps every digit of an integer.
    JsonText,
}

/// Refuses anything in a value that serialising would turn into null or leave out. The value must have been measured,
/// because this recurses without a limit.
pub(super) fn check(value: &Value, path: &str, to: Destination) -> Result<(), TemplateError> {
    check_at(value, &Path::Root(path), to)
}

fn check_at(value: &Value, path: &Path<'_>, to: Destination) -> Result<(), TemplateError> {
    let refuse = |what: &str, remedy: &str| Err(TemplateError::Invalid(format!("gives, at {path}, {what}; {remedy}")));
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            items(value).enumerate().try_for_each(|(position, item)| check_at(&item, &Path::Item(path, position), to))
        }
        ValueKind::Map => {
            let mut has_non_string_key = false;
            for (key, field) in fields(value) {
                if key.is_undefined() {
                    return refuse("a key that is undefined", "correct its name, or give it a `default`");
                }
                has_non_string_key |= key.as_str().is_none();
                check_at(&field, &Path::Field(path, &key), to)?;
            }
            if has_non_string_key && let Some(key) = repeated_key(value, to) {
                return refuse(&format!("two keys that are both {} in JSON", quote(&key)), "rename one of them");
            }
            Ok(())
        }
        ValueKind::Number if value.is_integer() => {
            let fits = i128::try_from(value.clone()).is_ok_and(|it| (i64::MIN.into()..=u64::MAX.into()).contains(&it));
            if fits || to == Destination::JsonText {
                return Ok(());
            }
            refuse(&format!("the integer {value}, which does not fit 64 bits"), "pass it on with `| string`")
        }
        ValueKind::Number if f64::try_from(value.clone()).is_ok_and(|float| !float.is_finite()) => {
            refuse(&format!("{value}, which is not a number that JSON has"), "give null or a string in that case")
        }
        ValueKind::Undefined => refuse("a value that is undefined", "correct its name, or give it a `default`"),
        ValueKind::Bytes => refuse("bytes, which JSON does not have", "pass them on with `| string`"),
        ValueKind::Invalid => refuse(&value.to_string(), "correct the template"),
        _ => Ok(()),
    }
}

/// Finds a key that would occur twice in JSON. JSON's keys are strings, so `1` and `"1"` become the same key.
fn repeated_key(map: &Value, to: Destination) -> Option<String> {
    let text = |key: Value| match (key.kind(), to) {
        (ValueKind::Bool | ValueKind::Number, Destination::JsonText) => {
            serde_json::to_string(&key).unwrap_or_else(|_| key.to_string())
        }
        _ => key.to_string(),
    };
    let mut seen = HashSet::new();
    items(map).map(text).find(|key| !seen.insert(key.clone()))
}

/// A place in a value, which is written out only for an error.
enum Path<'a> {
    Root(&'a str),
    Item(&'a Path<'a>, usize),
    Field(&'a Path<'a>, &'a Value),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root(root) => f.write_str(root),
            Self::Item(list, position) => write!(f, "{list}[{position}]"),
            Self::Field(map, key) => f.write_str(&field_path(map, &key.to_string())),
        }
    }
}
