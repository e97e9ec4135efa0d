//! Finds what a value was before its defaults were filled in.

use indexmap::IndexMap;
use serde_json::Value;

use super::Search;
use crate::contract::Schema;

impl Schema {
    /// Takes fields that equal their defaults out of `value`, until `is_original` recognises what is left. Any of them
    /// may have been sent that way, so it tries one combination after another, and gives up after `max_tries`.
    pub(crate) fn without_filled_defaults(
        &self,
        value: &Value,
        max_tries: u64,
        is_original: impl Fn(&Value) -> bool,
    ) -> Option<Value> {
        let mut search =
            Search { all_missing: IndexMap::new(), enclosing: &[], pointer: String::new(), finds_present: true };
        search.visit(self.root(), value);
        let mut fields = Vec::new();
        for found in search.all_missing.values() {
            let has_default = |pointer: &&String| {
                value.pointer(pointer).and_then(|object| object.get(found.name)) == found.default.as_ref()
            };
            fields.extend(found.pointers.iter().filter(has_default).map(|pointer| (pointer, found.name)));
        }
        // Each bit of `kept` says that one field was sent. Most often none was, so that is the first try.
        let combinations = 2_u64.saturating_pow(fields.len().try_into().unwrap_or(u32::MAX));
        (0..combinations.min(max_tries)).find_map(|kept| {
            let mut candidate = value.clone();
            for (bit, (pointer, name)) in fields.iter().enumerate() {
                let is_kept = bit < 64 && (kept >> bit) & 1 == 1;
                if !is_kept && let Some(Value::Object(object)) = candidate.pointer_mut(pointer) {
                    object.shift_remove(*name);
                }
            }
            is_original(&candidate).then_some(candidate)
        })
    }
}
