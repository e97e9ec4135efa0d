//! Tests of comparing Rust types with contract files.

#![expect(dead_code, reason = "the types exist for their schemas")]

use std::collections::HashMap;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::contract::diff::{Side, disagreements};
use crate::contract::schema::Schema;
use crate::contract::schema::fixtures::{closed, object, pydantic, schema, with};

#[derive(JsonSchema)]
struct Report {
    title: String,
    line: u32,
    note: Option<String>,
    level: Level,
    scores: HashMap<String, f64>,
    raw: Value,
    parts: Vec<Report>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Level {
    /// A comment makes schemars write `oneOf`.
    Low,
    High,
}

#[derive(JsonSchema)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Exhibit {
    Quote { speaker: String },
    Table { rows: u32 },
}

fn of<T: JsonSchema>() -> Schema {
    schema(schemars::schema_for!(T).to_value())
}

fn file() -> Value {
    let fields = json!({
        "title": {"type": "string", "maxLength": 80, "format": "uri", "pattern": "^h"},
        "line": {"type": "integer", "maximum": 9},
        "note": {"type": "string"},
        "level": {"enum": ["low", "high"]},
        "scores": {"type": "object", "additionalProperties": {"type": "number"}},
        "raw": closed(json!({"x": {}}), &["x"]),
        "parts": {"type": "array", "items": {"$ref": "#"}}
    });
    closed(fields, &["title", "line", "level", "scores", "raw", "parts"])
}

fn with_field(name: &str, field: Value) -> Value {
    let mut file = file();
    file["properties"][name] = field;
    file
}

#[track_caller]
fn expect(rust: &Schema, file: Value, input: &[&str], output: &[&str]) {
    let file = schema(file);
    for (side, expected) in [(Side::Input, input), (Side::Output, output)] {
        let found = disagreements(rust, &file, side);
        let matches =
            found.len() == expected.len() && found.iter().zip(expected).all(|(found, part)| found.contains(part));
        assert!(matches, "{side:?}: {found:#?}");
    }
}

#[test]
fn what_a_type_cannot_express_is_no_disagreement() {
    expect(&of::<Report>(), file(), &[], &[]);
    expect(&of::<Report>(), with_field("title", json!({"enum": ["a"]})), &[], &[]);
    expect(&of::<Report>(), with_field("unused", json!({"type": "string"})), &[], &[]);
    expect(&of::<Report>(), json!({"type": "object"}), &[], &[]);
    expect(&of::<Value>(), pydantic(), &[], &[]);
    expect(&of::<HashMap<String, Value>>(), pydantic(), &[], &[]);
}

#[test]
fn a_misspelt_field_is_found_on_both_sides() {
    let mut file = with_field("notes", json!({"type": "string"}));
    file["properties"].as_object_mut().unwrap().remove("note");
    expect(&of::<Report>(), file, &["$.note: the type reads this field"], &["(the contract has `notes`)"]);
}

#[test]
fn types_and_enums_matter_in_the_direction_of_the_data() {
    let report = of::<Report>();
    expect(
        &report,
        with_field("line", json!({"type": "number"})),
        &["$.line: the type reads an integer, but the contract has a number"],
        &[],
    );
    expect(&report, with_field("level", json!({"enum": ["low", "mid"]})), &[r#"allows "mid""#], &[r#"writes "high""#]);
    expect(&report, with_field("level", json!({"type": "string"})), &["allows any string"], &[]);
    let quote = object(json!({"kind": {"const": "quote"}, "speaker": {"type": "string"}}), &["kind", "speaker"]);
    expect(&of::<Exhibit>(), quote, &[], &[r#"writes an object whose kind is "table""#]);
}

#[test]
fn requiredness_matters_in_the_direction_of_the_data() {
    let required = json!(["line", "note", "level", "scores", "raw", "parts", "body"]);
    expect(
        &of::<Report>(),
        with(with_field("body", json!({})), "required", required),
        &["$.title: the type requires this field"],
        &["$.note: the contract requires this field", "$.body: the contract requires this field"],
    );
}

#[test]
fn a_schema_made_for_serialising_shows_a_null_that_is_always_written() {
    let written = SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<Report>();
    let found = disagreements(&schema(written.to_value()), &schema(file()), Side::Output);
    assert_eq!(found, ["$.note: the type writes a string or null, but the contract has a string; change one of them"]);
}
