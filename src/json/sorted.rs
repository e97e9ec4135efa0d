//! A form of JSON that does not depend on the order of keys, for digests.

use serde::{Serialize, Serializer};
use serde_json::Value;

/// Writes a value with the keys of its objects in order, and makes no copy of it.
pub(crate) struct Sorted<'a>(pub &'a Value);

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Sorted)),
            Value::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().map(|(key, value)| (key, Sorted(value))).collect();
                fields.sort_unstable_by_key(|(key, _)| *key);
                serializer.collect_map(fields)
            }
            plain => plain.serialize(serializer),
        }
    }
}
