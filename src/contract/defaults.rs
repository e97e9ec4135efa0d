//! Gives absent fields their schema `default`.

#[cfg(test)]
mod tests;
#[cfg(feature = "cli")]
mod undo;

use indexmap::IndexMap;
use serde_json::Value;

use super::schema::{Node, Schema};

/// How deep defaults are filled into other defaults.
const MAX_NESTING: usize = 4;

impl Schema {
    /// Adds the default of each absent field, except where that would make a valid payload invalid.
    /// A payload that is invalid even with its defaults is left as it came.
    pub(crate) fn fill_defaults(&self, value: &mut Value) {
        if self.has_defaults() {
            fill(self.root(), value, &[]);
        }
    }
}

/// One default, and every object that lacks it.
struct MissingDefault<'a> {
    name: &'a str,
    /// `None` when the field's own schema refuses its default, as with Pydantic's `x: str = None`.
    default: Option<Value>,
    /// The JSON pointers of those objects.
    pointers: Vec<String>,
}

impl MissingDefault<'_> {
    /// Inserts the default, and returns the objects that it changed. It skips an object that has the field by now,
    /// because two parts of an `allOf` may each have a default for it.
    fn insert(&self, value: &mut Value) -> Vec<&str> {
        let Some(default) = &self.default else { return Vec::new() };
        let mut changed = Vec::new();
        for pointer in &self.pointers {
            if let Some(Value::Object(fields)) = value.pointer_mut(pointer)
                && !fields.contains_key(self.name)
            {
                fields.insert(self.name.to_owned(), default.clone());
                changed.push(pointer.as_str());
            }
        }
        changed
    }

    /// Undoes [`Self::insert`].
    fn remove(&self, value: &mut Value, changed: &[&str]) {
        for pointer in changed {
            if let Some(Value::Object(fields)) = value.pointer_mut(pointer) {
                fields.shift_remove(self.name);
            }
        }
    }
}

fn fill(node: Node<'_>, value: &mut Value, enclosing: &[usize]) {
    let mut search = Search { all_missing: IndexMap::new(), enclosing, pointer: String::new(), finds_present: false };
    search.visit(node, value);
    let all_missing: Vec<_> = search.all_missing.into_values().filter(|missing| missing.default.is_some()).collect();
    let changed: Vec<_> = all_missing.iter().map(|missing| missing.insert(value)).collect();
    if all_missing.is_empty() || node.accepts(value) {
        return;
    }
    for (missing, changed) in all_missing.iter().zip(changed) {
        missing.remove(value, &changed);
    }
    // A rule over several fields, such as `maxProperties` or `oneOf`, refuses one of the defaults. Each default is now
    // tried in all its places at once, so the number of validations grows with the schema and not with the payload.
    for missing in &all_missing {
        let changed = missing.insert(value);
        if !node.accepts(value) {
            missing.remove(value, &changed);
        }
    }
}

/// A walk over a value and its schema that collects the defaults that the value lacks.
struct Search<'a, 'w> {
    /// By the id of the field's schema.
    all_missing: IndexMap<usize, MissingDefault<'a>>,
    /// The object schemas whose defaults the value is part of. They are not filled again, which ends recursion.
    enclosing: &'w [usize],
    /// The JSON pointer of the value that is being visited.
    pointer: String,
    /// Whether to collect the defaults of the fields that the value has, in place of those that it lacks.
    finds_present: bool,
}

impl<'a> Search<'a, '_> {
    fn visit(&mut self, node: Node<'a>, value: &Value) {
        let parent_length = self.pointer.len();
        let nested = |value: &Value| value.is_object() || value.is_array();
        match value {
            Value::Object(fields) => {
                for (name, property) in node.entries("properties") {
                    if fields.contains_key(name) == self.finds_present {
                        self.record_missing(node, name, property);
                    }
                }
                for (name, field) in fields.iter().filter(|(_, field)| nested(field)) {
                    self.pointer.extend(["/", &name.replace('~', "~0").replace('/', "~1")]);
                    for child in node.field(name) {
                        self.visit(child, field);
                    }
                    self.pointer.truncate(parent_length);
                }
            }
            Value::Array(items) => {
                for (position, item) in items.iter().enumerate().filter(|(_, item)| nested(item)) {
                    let Some(child) = node.item(position) else { break };
                    self.pointer.extend(["/", &position.to_string()]);
                    self.visit(child, item);
                    self.pointer.truncate(parent_length);
                }
            }
            _ => return,
        }
        // The same value is also visited with each subschema that applies to it as a whole.
        let branches = ["anyOf", "oneOf"].map(|keyword| node.list(keyword).find(|branch| branch.accepts(value)));
        let outcome = node.child("if").and_then(|test| node.child(if test.accepts(value) { "then" } else { "else" }));
        let always = node.target().into_iter().chain(node.list("allOf"));
        for part in always.chain(branches.into_iter().flatten()).chain(outcome) {
            self.visit(part, value);
        }
    }

    fn record_missing(&mut self, object: Node<'a>, name: &'a str, property: Node<'a>) {
        if self.enclosing.contains(&object.id()) || self.enclosing.len() > MAX_NESTING {
            return;
        }
        let Some(default) = property.annotation("default") else { return };
        let missing = self.all_missing.entry(property.id()).or_insert_with(|| {
            let mut default = default.clone();
            fill(property, &mut default, &[self.enclosing, &[object.id()]].concat());
            MissingDefault { name, default: property.accepts(&default).then_some(default), pointers: Vec::new() }
        });
        if missing.default.is_some() {
            missing.pointers.push(self.pointer.clone());
        }
    }
}
