//! Gives absent fields their schema `default`.

#[cfg(test)]
mod tests;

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
struct Gap<'a> {
    name: &'a str,
    /// `None` when the field's own schema refuses its default, as with Pydantic's `x: str = None`.
    default: Option<Value>,
    pointers: Vec<String>,
}

impl Gap<'_> {
    /// Returns the objects that it changed. Two parts of an `allOf` may offer a default for the same field.
    fn close(&self, value: &mut Value) -> Vec<&str> {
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

    fn reopen(&self, value: &mut Value, changed: &[&str]) {
        for pointer in changed {
            if let Some(Value::Object(fields)) = value.pointer_mut(pointer) {
                fields.shift_remove(self.name);
            }
        }
    }
}

fn fill(node: Node<'_>, value: &mut Value, within: &[usize]) {
    let mut search = Search { gaps: IndexMap::new(), within, pointer: String::new() };
    search.visit(node, value);
    let gaps: Vec<_> = search.gaps.into_values().filter(|gap| gap.default.is_some()).collect();
    let changed: Vec<_> = gaps.iter().map(|gap| gap.close(value)).collect();
    if gaps.is_empty() || node.accepts(value) {
        return;
    }
    for (gap, changed) in gaps.iter().zip(changed) {
        gap.reopen(value, &changed);
    }
    // A rule over several fields, such as `maxProperties` or `oneOf`, objects to some default. Trying each default
    // everywhere at once keeps the number of validations down to the size of the schema, not of the payload.
    for gap in &gaps {
        let changed = gap.close(value);
        if !node.accepts(value) {
            gap.reopen(value, &changed);
        }
    }
}

struct Search<'a, 'w> {
    gaps: IndexMap<usize, Gap<'a>>,
    /// The object schemas whose defaults the value is part of. They are not filled again, which ends recursion.
    within: &'w [usize],
    pointer: String,
}

impl<'a> Search<'a, '_> {
    fn visit(&mut self, node: Node<'a>, value: &Value) {
        let parent = self.pointer.len();
        let nested = |value: &Value| value.is_object() || value.is_array();
        match value {
            Value::Object(fields) => {
                for (name, property) in node.entries("properties").filter(|(name, _)| !fields.contains_key(*name)) {
                    self.note(node, name, property);
                }
                for (name, field) in fields.iter().filter(|(_, field)| nested(field)) {
                    self.pointer.extend(["/", &name.replace('~', "~0").replace('/', "~1")]);
                    node.field(name).into_iter().for_each(|child| self.visit(child, field));
                    self.pointer.truncate(parent);
                }
            }
            Value::Array(items) => {
                for (position, item) in items.iter().enumerate().filter(|(_, item)| nested(item)) {
                    let Some(child) = node.item(position) else { break };
                    self.pointer.extend(["/", &position.to_string()]);
                    self.visit(child, item);
                    self.pointer.truncate(parent);
                }
            }
            _ => return,
        }
        let branches = ["anyOf", "oneOf"].map(|keyword| node.list(keyword).find(|branch| branch.accepts(value)));
        let outcome = node.child("if").and_then(|test| node.child(if test.accepts(value) { "then" } else { "else" }));
        for part in
            node.target().into_iter().chain(node.list("allOf")).chain(branches.into_iter().flatten()).chain(outcome)
        {
            self.visit(part, value);
        }
    }

    fn note(&mut self, object: Node<'a>, name: &'a str, property: Node<'a>) {
        if self.within.contains(&object.id()) || self.within.len() > MAX_NESTING {
            return;
        }
        let Some(default) = property.annotation("default") else { return };
        let gap = self.gaps.entry(property.id()).or_insert_with(|| {
            let mut default = default.clone();
            fill(property, &mut default, &[self.within, &[object.id()]].concat());
            Gap { name, default: property.accepts(&default).then_some(default), pointers: Vec::new() }
        });
        if gap.default.is_some() {
            gap.pointers.push(self.pointer.clone());
        }
    }
}
