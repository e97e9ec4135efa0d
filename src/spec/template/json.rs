//! Walks over the values of a template, and turns them into JSON.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::TemplateError;

/// The items of a list or the keys of a map, and nothing for what cannot be iterated.
pub(super) fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

pub(super) fn fields(map: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    map.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

/// Visits a value and then all that is in it, keys included. `visit` gets the number of lists and maps around the
/// value, counting the value itself. It must end the walk at some depth and size, since a value may contain itself.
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

/// What a value takes as JSON.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Footprint {
    /// Its text has at least this many bytes.
    pub bytes: u64,
    /// Parsed, it takes about this many.
    pub memory: u64,
}

impl Footprint {
    /// Counts one value that [`walk`] visits.
    pub fn add(&mut self, value: &Value) {
        /// The hash table of a small object.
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

/// Converts a value that has been measured.
pub(super) fn convert(value: &Value) -> Result<serde_json::Value, TemplateError> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = items(value);
            let mut list = Vec::with_capacity(value.len().unwrap_or(0));
            for item in items {
                list.push(convert(&item)?);
            }
            Ok(list.into())
        }
        ValueKind::Map => {
            let mut object = serde_json::Map::with_capacity(value.len().unwrap_or(0));
            for (key, field) in fields(value) {
                object.insert(key.to_string(), convert(&field)?);
            }
            Ok(object.into())
        }
        _ => {
            check(value)?;
            serde_json::to_value(value).map_err(|error| TemplateError::Invalid(format!("is not JSON: {error}")))
        }
    }
}

/// Serialising would turn an undefined value inside a list or a map into null, which is the silent emptiness that
/// strict templates exist to prevent.
pub(super) fn check(value: &Value) -> Result<(), TemplateError> {
    match value.kind() {
        ValueKind::Undefined => Err(TemplateError::Invalid("is undefined".to_owned())),
        ValueKind::Invalid => Err(TemplateError::Invalid(format!("is not JSON: {value}"))),
        _ => Ok(()),
    }
}
