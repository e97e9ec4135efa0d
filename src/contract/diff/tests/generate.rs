//! Random schemas, edits to them, and payloads. All draw on a tiny vocabulary, so that they often meet.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::contract::schema::fixtures::DRAFT_7;

const NAMES: [&str; 4] = ["a", "b", "ab", "k"];
const TYPES: [&str; 7] = ["object", "array", "string", "integer", "number", "boolean", "null"];

pub(super) struct Generator {
    rng: Rng,
    legacy: bool,
}

impl Generator {
    pub(super) fn new(seed: u64) -> Generator {
        let mut rng = Rng::with_seed(seed);
        Generator { legacy: rng.u8(..5) == 0, rng }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn some_names(&mut self) -> Vec<&'static str> {
        NAMES.into_iter().filter(|_| self.rng.u8(..5) < 2).collect()
    }

    fn number(&mut self) -> Value {
        self.pick(&[json!(-1), json!(0), json!(0.5), json!(1), json!(1.0), json!(2), json!(2.5), json!(3), json!(4)])
    }

    fn string(&mut self) -> Value {
        self.pick(&["", "a", "b", "ab", "abc", "a:b", "a@b.c", "2025-01-02"]).into()
    }

    fn scalar(&mut self) -> Value {
        match self.rng.u8(..8) {
            0 => Value::Null,
            1 => self.rng.bool().into(),
            2..5 => self.number(),
            _ => self.string(),
        }
    }

    pub(super) fn document(&mut self) -> Value {
        let mut root = if self.rng.bool() { self.object(2) } else { self.schema(2) };
        root["definitions"] = json!({"d": self.object(1), "e": self.schema(0)});
        if self.legacy {
            root["$schema"] = DRAFT_7.into();
        }
        root
    }

    fn object(&mut self, depth: u8) -> Value {
        let names = self.some_names();
        let required: Vec<_> = names.iter().filter(|_| self.rng.bool()).collect();
        let fields: Map<_, _> = names.iter().map(|name| (name.to_string(), self.schema(depth - 1))).collect();
        let mut object = json!({"type": "object", "properties": fields, "required": required});
        if self.rng.u8(..3) == 0 {
            object["additionalProperties"] = false.into();
        }
        object
    }

    fn schema(&mut self, depth: u8) -> Value {
        let mut schema = match self.rng.u8(..if depth == 0 { 7 } else { 15 }) {
            0..4 => json!({"type": self.pick(&TYPES[2..])}),
            4 => json!({"enum": [self.string(), self.number()]}),
            5 => json!({}),
            6 => json!({"$ref": self.pick(&["#/definitions/d", "#/definitions/d", "#/definitions/e"])}),
            7..10 => self.object(depth),
            10 => json!({"type": "array", "items": self.schema(depth - 1)}),
            11 => json!({"anyOf": [self.schema(depth - 1), {"type": "null"}]}),
            12 => json!({self.pick(&["anyOf", "oneOf"]): [self.tagged("a", depth), self.tagged("b", depth)]}),
            13 => json!({self.pick(&["anyOf", "oneOf", "allOf"]): [self.object(depth), self.object(depth)]}),
            _ => json!({self.pick(&["anyOf", "oneOf", "allOf"]): [self.schema(depth - 1), self.schema(depth - 1)]}),
        };
        while self.rng.u8(..3) == 0 {
            self.add_keyword(&mut schema, depth.min(1));
        }
        schema
    }

    fn tagged(&mut self, tag: &str, depth: u8) -> Value {
        let mut object = self.object(depth);
        object["properties"]["k"] = json!({"const": tag});
        object["required"] = if self.rng.u8(..4) == 0 { json!([self.pick(&NAMES)]) } else { json!(["k"]) };
        object
    }

    fn add_keyword(&mut self, schema: &mut Value, depth: u8) {
        let size = json!(self.rng.u8(..4));
        let child =
            |this: &mut Self| if depth == 0 || this.rng.u8(..5) == 0 { this.rng.bool().into() } else { this.schema(0) };
        let kind = schema["type"].as_str().filter(|_| self.rng.u8(..5) > 0);
        let (keyword, value) = match (kind, self.rng.u8(..10)) {
            (Some("string"), 0..5) => (self.pick(&["minLength", "maxLength"]), size),
            (Some("string"), 5..=7) => ("pattern", self.pick(&["^a", "b$", ".*"]).into()),
            (Some("string"), _) => ("format", self.pick(&["uri", "email", "date", "custom"]).into()),
            (Some("integer" | "number"), 0..8) => {
                (self.pick(&["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]), self.number())
            }
            (Some("integer" | "number"), _) => ("multipleOf", self.pick(&[json!(1), json!(2), json!(4), json!(0.5)])),
            (Some("array"), 0..3) => (self.pick(&["minItems", "maxItems"]), size),
            (Some("array"), 3) => ("uniqueItems", true.into()),
            (Some("array"), 4..=6) => (if self.legacy { "items" } else { "prefixItems" }, json!([child(self)])),
            (Some("array"), _) => {
                (self.pick(&["items", "additionalItems", "contains", "unevaluatedItems"]), child(self))
            }
            (Some("object"), 0 | 1) => ("required", self.some_names().into()),
            (Some("object"), 2..5) => ("additionalProperties", child(self)),
            (Some("object"), 5) => (self.pick(&["minProperties", "maxProperties"]), size),
            (Some("object"), 6 | 7) => ("patternProperties", json!({self.pick(&["^a", "b$"]): child(self)})),
            (Some("object"), 8) => {
                ("propertyNames", self.pick(&[json!({"maxLength": 1}), json!({"enum": ["a", "k"]})]))
            }
            (Some("object"), _) if self.rng.bool() => ("dependentRequired", json!({"a": ["b"]})),
            (Some("object"), _) => ("unevaluatedProperties", false.into()),
            (_, roll) if roll < 3 => ("type", self.pick(&TYPES).into()),
            (_, 3) => ("type", json!([self.pick(&TYPES[..6]), "null"])),
            (_, 4) => ("const", self.scalar()),
            (_, 5) => ("enum", json!([self.scalar(), {"a": 1}])),
            (_, 6) => ("not", child(self)),
            (_, 7) => {
                schema["if"] = child(self);
                (self.pick(&["then", "else"]), child(self))
            }
            _ => ("default", self.scalar()),
        };
        schema[keyword] = value;
    }

    /// One small edit somewhere in the document.
    pub(super) fn mutate(&mut self, document: &mut Value) {
        let mut places = Vec::new();
        subschemas(document, String::new(), &mut places);
        let schema = document.pointer_mut(&self.pick(&places)).unwrap();
        let keywords: Vec<_> =
            schema.as_object().unwrap().keys().filter(|key| *key != "definitions").cloned().collect();
        let union = ["anyOf", "oneOf", "allOf"].into_iter().find(|keyword| schema[keyword].is_array());
        match (self.rng.u8(..10), union) {
            (0..2, _) if !keywords.is_empty() => drop(schema.as_object_mut().unwrap().remove(&self.pick(&keywords))),
            (2..5, _) if schema["properties"].is_object() => schema["properties"][self.pick(&NAMES)] = self.schema(1),
            (5, _) if schema["properties"].is_object() => {
                schema["properties"].as_object_mut().unwrap().remove(self.pick(&NAMES));
            }
            (2 | 3, Some(union)) => schema[union].as_array_mut().unwrap().push(self.schema(1)),
            (4 | 5, Some(union)) => {
                let branches = schema.as_object_mut().unwrap().remove(union).unwrap();
                schema[self.pick(&["anyOf", "oneOf", "allOf"])] = branches;
            }
            _ => self.add_keyword(schema, 1),
        }
    }

    /// A payload that stands a fair chance of being valid. Only the validator decides whether it is.
    pub(super) fn payload(&mut self, root: &Value, schema: &Value, depth: u8) -> Value {
        if depth == 0 {
            return self.scalar();
        }
        if let Some(target) = schema["$ref"].as_str().and_then(|reference| root.pointer(&reference[1..])) {
            return self.payload(root, target, depth - 1);
        }
        let choose = |this: &mut Self, list: &Value| list.as_array().map(|list| this.pick(list));
        if let Some(value) = schema.get("const").cloned().or_else(|| choose(self, &schema["enum"])) {
            return value;
        }
        if let Some(branch) = ["anyOf", "oneOf", "allOf"].iter().find_map(|keyword| choose(self, &schema[keyword])) {
            return self.payload(root, &branch, depth - 1);
        }
        let kind = choose(self, &schema["type"]).unwrap_or_else(|| schema["type"].clone());
        match kind.as_str().unwrap_or_else(|| self.pick(&TYPES)) {
            "object" => {
                let mut fields = Map::new();
                for name in NAMES.into_iter().chain(["az", "z"]) {
                    let required = schema["required"].as_array().is_some_and(|names| names.contains(&name.into()));
                    let declared = schema["properties"].get(name);
                    if required || self.rng.u8(..if declared.is_some() { 2 } else { 8 }) == 0 {
                        let field = declared.unwrap_or(&schema["additionalProperties"]);
                        fields.insert(name.to_owned(), self.payload(root, field, depth - 1));
                    }
                }
                fields.into()
            }
            "array" => {
                let item = |at| schema["prefixItems"].get(at).or(schema["items"].get(at)).unwrap_or(&schema["items"]);
                (0..self.rng.usize(..5)).map(|at| self.payload(root, item(at), depth - 1)).collect()
            }
            "string" => self.string(),
            "integer" | "number" => self.number(),
            "boolean" => self.rng.bool().into(),
            _ => Value::Null,
        }
    }
}

fn subschemas(schema: &Value, pointer: String, found: &mut Vec<String>) {
    let Some(keywords) = schema.as_object() else { return };
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "definitions", Value::Object(named)) => {
                named.iter().for_each(|(name, child)| subschemas(child, format!("{pointer}/{keyword}/{name}"), found));
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter()
                    .enumerate()
                    .for_each(|(at, child)| subschemas(child, format!("{pointer}/{keyword}/{at}"), found));
            }
            ("items" | "additionalProperties" | "not" | "if" | "then" | "contains", child) => {
                subschemas(child, format!("{pointer}/{keyword}"), found);
            }
            _ => {}
        }
    }
    found.push(pointer);
}
