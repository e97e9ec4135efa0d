//! Checks that every payload of a composed schema is one that its reader accepts.

use std::sync::Arc;

use serde_json::Value;

use super::Finding;
use super::composed::ComposedSchema;
use crate::contract::diff::reads;
use crate::contract::{Contract, Schema};

/// Returns an error unless one of `readers` accepts every payload of the composed schema. The error lists the
/// mismatches with the reader that comes closest.
pub(super) fn check_fit(
    place: &str,
    what: &str,
    readers: &[&Arc<Contract>],
    schema: &ComposedSchema,
    root: &Value,
) -> Vec<Finding> {
    if schema.is_unknown("$") || readers.is_empty() {
        return Vec::new();
    }
    let writer = match Schema::compile(schema.finish(root)) {
        Ok(writer) => writer,
        Err(why) => {
            return vec![Finding::error(
                place,
                format!("the handoff cannot be judged: {why}"),
                "simplify the contracts' references",
            )];
        }
    };
    let mismatches = |reader: &Arc<Contract>| {
        let known = reads(&reader.schema, &writer).into_iter().filter(|change| !schema.is_unknown(&change.path));
        known.map(|change| format!("\n  {}: {}", change.path, change.text)).collect::<Vec<_>>()
    };
    let nearest =
        readers.iter().map(|reader| (mismatches(reader), &reader.id)).min_by_key(|(mismatches, _)| mismatches.len());
    match nearest {
        Some((mismatches, id)) if !mismatches.is_empty() => {
            let remedy = "change a contract, or shape the payload with a template";
            vec![Finding::error(place, format!("{what} ({id}):{}", mismatches.concat()), remedy)]
        }
        _ => Vec::new(),
    }
}
