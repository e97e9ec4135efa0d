//! One subschema, read the way that its draft reads it.

use jsonschema::{Draft, Validator};
use serde_json::Value;

use super::Compiled;
use super::index::address;

/// A view of one subschema. A slice of nodes stands for "all of these", so an empty slice allows any value.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    schema: &'a Compiled,
    json: &'a Value,
}

impl<'a> Node<'a> {
    pub(super) fn new(schema: &'a Compiled, json: &'a Value) -> Self {
        Node { schema, json }
    }

    pub(crate) fn id(self) -> usize {
        address(self.json)
    }

    pub(crate) fn json(self) -> &'a Value {
        self.json
    }

    pub(crate) fn draft(self) -> Draft {
        self.schema.index.draft
    }

    /// The node for `json`, which must be a part of the same document.
    pub(crate) fn at(self, json: &'a Value) -> Self {
        Node { json, ..self }
    }

    /// A keyword's value, unless this draft ignores it here.
    pub(crate) fn get(self, keyword: &str) -> Option<&'a Value> {
        let value = self.json.get(keyword)?;
        let draft = self.draft();
        let ignored = match keyword {
            "$ref" => false,
            _ if draft <= Draft::Draft7 && self.json.get("$ref").is_some() => true,
            "prefixItems" => draft < Draft::Draft202012,
            "contentEncoding" | "contentMediaType" => draft > Draft::Draft7,
            _ => false,
        };
        (!ignored).then_some(value)
    }

    pub(crate) fn child(self, keyword: &str) -> Option<Self> {
        self.get(keyword).filter(|json| json.is_object() || json.is_boolean()).map(|json| self.at(json))
    }

    pub(crate) fn list(self, keyword: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(keyword).and_then(Value::as_array).into_iter().flatten().map(move |json| self.at(json))
    }

    pub(crate) fn entries(self, keyword: &str) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let entries = self.get(keyword).and_then(Value::as_object).into_iter().flatten();
        entries.map(move |(name, json)| (name.as_str(), self.at(json)))
    }

    /// The subschema that this node's `$ref` points to.
    pub(crate) fn target(self) -> Option<Self> {
        self.schema.index.target(&self.schema.json, self.json).map(|json| self.at(json))
    }

    /// An annotation such as `default`, on this node or behind its `$ref` or `allOf`. It is read even beside a `$ref`
    /// in a draft that ignores it there, because schema generators put it there in every draft.
    pub(crate) fn annotation(self, keyword: &str) -> Option<&'a Value> {
        let mut wrapped = self.target().into_iter().chain(self.list("allOf"));
        self.json.get(keyword).or_else(|| wrapped.find_map(|node| node.annotation(keyword)))
    }

    pub(crate) fn property(self, name: &str) -> Option<Self> {
        self.get("properties")?.get(name).map(|json| self.at(json))
    }

    /// What this node's own keywords ask of the field `name`.
    pub(crate) fn field(self, name: &str) -> Vec<Self> {
        let matches = |pattern| self.schema.index.pattern(pattern).is_some_and(|it| it.is_valid(&name.into()));
        let matching = self.entries("patternProperties").filter(|(pattern, _)| matches(pattern));
        let mut nodes: Vec<_> = self.property(name).into_iter().chain(matching.map(|(_, node)| node)).collect();
        if nodes.is_empty() {
            nodes.extend(self.child("additionalProperties"));
        }
        nodes
    }

    /// The keys of `patternProperties`, each with its validator for names.
    pub(super) fn name_patterns(self) -> impl Iterator<Item = (&'a str, &'a Validator)> {
        let patterns = self.entries("patternProperties");
        patterns.filter_map(move |(pattern, _)| Some((pattern, self.schema.index.pattern(pattern)?)))
    }

    /// The positions of a tuple.
    pub(crate) fn prefix(self) -> &'a [Value] {
        let prefix = self.get("prefixItems").or_else(|| self.get("items"));
        prefix.and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// What this node's own keywords ask of the item at `position`.
    pub(crate) fn item(self, position: usize) -> Option<Self> {
        match self.prefix().get(position) {
            Some(json) => Some(self.at(json)),
            None if self.get("items").is_some_and(Value::is_array) => self.child("additionalItems"),
            None => self.child("items"),
        }
    }

    pub(crate) fn accepts(self, value: &Value) -> bool {
        self.verdict(value) == Some(true)
    }

    /// Not quite the opposite of `accepts`: both are false for a subschema that does not compile on its own.
    ///
    /// A value is also refused when the verdict depends on a match that the regex engine could not finish.
    pub(crate) fn refuses(self, value: &Value) -> bool {
        self.verdict(value) == Some(false)
    }

    fn verdict(self, value: &Value) -> Option<bool> {
        self.json.as_bool().or_else(|| Some(self.validator()?.is_valid(value)))
    }

    pub(super) fn validator(self) -> Option<&'a Validator> {
        if self.id() == address(&self.schema.json) {
            return Some(&self.schema.validator);
        }
        self.schema.index.validator(&self.schema.json, self.json)
    }
}
