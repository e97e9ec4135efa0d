//! What is worked out once for a schema: where each subschema is, and where each `$ref` leads.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::OnceLock;

use jsonschema::{Draft, Registry, Validator};
use serde_json::{Value, json};

/// The name under which a schema is registered, so that the validator of a subschema can refer into it. It is never
/// fetched.
const BASE: &str = "https://contract.invalid/schema";

pub(super) struct Index {
    pub(super) draft: Draft,
    pub(super) has_defaults: bool,
    pub(super) has_patterns: bool,
    /// See [`super::Schema::unsupported_feature`].
    pub(super) unsupported_feature: Option<String>,
    /// Every object in the document, by its [`address`].
    places: HashMap<usize, Place>,
    /// From the text of a `$ref` to a JSON pointer.
    targets: HashMap<String, String>,
    /// The keys of every `patternProperties`.
    patterns: HashMap<String, OnceLock<Option<Validator>>>,
    registry: OnceLock<Option<Registry<'static>>>,
}

struct Place {
    pointer: String,
    /// Compiled on first use: most subschemas are never asked about on their own.
    validator: OnceLock<Option<Validator>>,
}

/// Identifies a subschema by where it is in memory.
pub(super) fn address(value: &Value) -> usize {
    std::ptr::from_ref(value).addr()
}

impl Index {
    pub(super) fn build(root: &Value, draft: Draft) -> Result<Index, String> {
        let mut index = Index {
            draft,
            has_defaults: false,
            has_patterns: false,
            unsupported_feature: (draft < Draft::Draft7).then(|| "a draft older than 07".to_owned()),
            places: HashMap::new(),
            targets: HashMap::new(),
            patterns: HashMap::new(),
            registry: OnceLock::new(),
        };
        let mut all = Vec::new();
        index.scan(root, String::new(), &mut all);
        index.resolve(root, &all);
        let mut finished = HashSet::new();
        for value in all {
            index.refuse_loop(root, value, &mut Vec::new(), &mut finished)?;
        }
        Ok(index)
    }

    /// Records every object as a subschema, since a `$ref` may point anywhere in the document.
    fn scan<'a>(&mut self, value: &'a Value, pointer: String, all: &mut Vec<&'a Value>) {
        match value {
            Value::Object(map) => {
                all.push(value);
                self.has_defaults |= map.contains_key("default");
                self.has_patterns |= map.contains_key("pattern") || map.contains_key("patternProperties");
                if let Some(Value::Object(patterns)) = map.get("patternProperties") {
                    self.patterns.extend(patterns.keys().map(|pattern| (pattern.clone(), OnceLock::new())));
                }
                for (key, child) in map {
                    self.scan(child, format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), all);
                }
                self.places.insert(address(value), Place { pointer, validator: OnceLock::new() });
            }
            Value::Array(items) => {
                for (position, child) in items.iter().enumerate() {
                    self.scan(child, format!("{pointer}/{position}"), all);
                }
            }
            _ => {}
        }
    }

    /// Finds the target of each `$ref`, and notes any feature that the walks over a schema do not support.
    fn resolve(&mut self, root: &Value, all: &[&Value]) {
        let id = if self.draft == Draft::Draft4 { "id" } else { "$id" };
        for value in all {
            if value["$dynamicRef"].is_string() || value["$recursiveRef"].is_string() {
                self.unsupported_feature = Some("a dynamic `$ref`".to_owned());
            }
            if value["$schema"].is_string() && Draft::default().detect(value) != self.draft {
                self.unsupported_feature = Some("more than one draft".to_owned());
            }
        }
        let references = || all.iter().filter_map(|value| value["$ref"].as_str());
        // Below a nested id, the same `$ref` text leads somewhere else.
        if all.iter().skip(1).any(|value| value[id].is_string()) && references().next().is_some() {
            self.unsupported_feature = Some(format!("`$ref` together with a nested `{id}`"));
            return;
        }
        for reference in references() {
            let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
            let local = document.is_empty() || root[id].as_str().is_some_and(|id| id.trim_end_matches('#') == document);
            let pointer = if fragment.is_empty() || fragment.starts_with('/') {
                percent_decode(fragment)
            } else {
                let anchor = all.iter().find(|value| value["$anchor"] == fragment);
                anchor.map(|value| self.places[&address(value)].pointer.clone())
            };
            match pointer.filter(|pointer| local && root.pointer(pointer).is_some()) {
                Some(pointer) => {
                    self.targets.insert(reference.to_owned(), pointer);
                }
                None => self.unsupported_feature = Some(format!("the `$ref` \"{reference}\"")),
            }
        }
    }

    /// Refuses a cycle of subschemas that does not pass through a field or an item. Every walk over a schema relies on
    /// this check to terminate.
    fn refuse_loop(
        &self,
        root: &Value,
        value: &Value,
        trail: &mut Vec<usize>,
        finished: &mut HashSet<usize>,
    ) -> Result<(), String> {
        let id = address(value);
        if !value.is_object() || finished.contains(&id) {
            return Ok(());
        }
        if trail.contains(&id) {
            return Err(format!(
                "the schema at #{} is defined as itself; let the `$ref` recur inside `properties` or `items`",
                self.places[&id].pointer
            ));
        }
        trail.push(id);
        let branches = ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| value[key].as_array()).flatten();
        let conditions = ["not", "if", "then", "else"].iter().filter_map(|key| value.get(key));
        for next in branches.chain(conditions).chain(self.target(root, value)) {
            self.refuse_loop(root, next, trail, finished)?;
        }
        trail.pop();
        finished.insert(id);
        Ok(())
    }

    pub(super) fn target<'a>(&self, root: &'a Value, value: &Value) -> Option<&'a Value> {
        root.pointer(self.targets.get(value.get("$ref")?.as_str()?)?)
    }

    /// The validator of one subschema, or `None` if it does not compile on its own.
    pub(super) fn validator(&self, root: &Value, value: &Value) -> Option<&Validator> {
        let place = self.places.get(&address(value))?;
        let compile = || {
            let prepare = || Registry::new().draft(self.draft).add(BASE, root.clone()).ok()?.prepare().ok();
            let registry = self.registry.get_or_init(prepare).as_ref()?;
            let entry = json!({ "$ref": format!("{BASE}#{}", percent_encode(&place.pointer)) });
            super::options(self.draft).with_registry(registry).build(&entry).ok()
        };
        place.validator.get_or_init(compile).as_ref()
    }

    /// The validator of a key of `patternProperties`, for names.
    pub(super) fn pattern(&self, pattern: &str) -> Option<&Validator> {
        let compile = || super::options(self.draft).build(&json!({ "pattern": pattern })).ok();
        self.patterns.get(pattern)?.get_or_init(compile).as_ref()
    }
}

fn percent_encode(pointer: &str) -> String {
    let mut encoded = String::new();
    for byte in pointer.bytes() {
        if byte.is_ascii_alphanumeric() || b"/~$_-.".contains(&byte) {
            encoded.push(char::from(byte));
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    encoded
}

fn percent_decode(fragment: &str) -> Option<String> {
    let mut pieces = fragment.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
