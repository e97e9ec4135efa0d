//! Tests of compiling a schema, and of the mismatches that it reports.

mod values;

use serde_json::{Value, json};

use super::Schema;
use super::fixtures::{DRAFT_7, closed, object, pydantic, schema, versioned, with, zod};

fn mismatches(json: Value, payload: Value) -> Vec<String> {
    let mismatches = schema(json).check(&payload).err().unwrap_or_default();
    mismatches.iter().map(|m| format!("{} | {} | {}", m.path, m.expected, m.actual)).collect()
}

fn findings(key: &str, value: Value) -> Value {
    with(json!({"title": "t", "body": "b", "claims": []}), key, value)
}

#[test]
fn a_missing_field_is_named_by_its_own_path() {
    assert_eq!(mismatches(pydantic(), json!({"title": "t", "claims": []})), ["$.body | a string (required) | nothing"]);
}

#[test]
fn faults_inside_arrays_and_definitions_have_full_paths() {
    let claims = json!([{"text": "a", "line": 1}, {"text": "", "line": 0, "sorce": 1, "level": "mid"}]);
    assert_eq!(
        mismatches(pydantic(), findings("claims", claims)),
        [
            r#"$.claims[1].text | a string of at least 1 character | """#,
            "$.claims[1].line | an integer that is at least 1 | 0",
            "$.claims[1].sorce | no such field (did you mean `source`?) | 1",
            r#"$.claims[1].level | "low" or "high" | "mid""#,
        ]
    );
}

#[test]
fn a_union_reports_the_branch_that_was_meant() {
    assert_eq!(
        mismatches(versioned(), json!({"schema_version": "2.0", "text": "x"})),
        [
            "$.title | a string (required) | nothing",
            "$.body | a string (required) | nothing",
            r#"$.text | no such field | "x""#
        ]
    );
    assert_eq!(
        mismatches(versioned(), json!({"schema_version": "3.0"})),
        [r#"$.schema_version | "1.0" or "2.0" | "3.0""#]
    );
    assert_eq!(
        mismatches(versioned(), json!({"title": "t", "body": "b"})),
        [r#"$.schema_version | "2.0" (required) | nothing"#]
    );
    assert_eq!(
        mismatches(pydantic(), findings("lead", json!({"text": "a"}))),
        ["$.lead.line | an integer that is at least 1 (required) | nothing"]
    );
    assert_eq!(mismatches(pydantic(), findings("lead", json!(3))), ["$.lead | an object or null | 3"]);
    assert_eq!(
        mismatches(pydantic(), findings("exhibit", json!({"kind": "table", "rows": 0}))),
        ["$.exhibit.rows | an integer that is above 0 | 0"]
    );
    let twice = mismatches(pydantic(), findings("exhibit", json!({"speaker": "s", "rows": 1})));
    assert!(twice[0].starts_with("$.exhibit | a value that matches exactly one"), "{twice:?}");
}

#[test]
fn known_formats_are_enforced_in_every_draft_and_unknown_ones_ignored() {
    let cases = [
        ("uri", "https://example.com/a"),
        ("date-time", "2025-01-02T03:04:05Z"),
        ("email", "a@example.com"),
        ("uuid", "0190a8f0-5d3c-7b1e-9c55-3f1f0d2a6b7c"),
        ("duration", "PT5M"),
    ];
    for draft in [DRAFT_7, "https://json-schema.org/draft/2020-12/schema"] {
        for (format, good) in cases {
            let json = json!({"$schema": draft, "type": "string", "format": format});
            assert!(mismatches(json.clone(), json!(good)).is_empty(), "{format}");
            assert_eq!(mismatches(json, json!("no pe")), [format!(r#"$ | a string in the format {format} | "no pe""#)]);
        }
    }
    assert!(mismatches(json!({"format": "uint32"}), json!("x")).is_empty());
}

#[test]
fn zod_schemas_work_as_they_are() {
    let user = json!({"id": "0190a8f0-5d3c-7b1e-9c55-3f1f0d2a6b7c", "backup": "a@b.c", "point": [1, "x"]});
    assert!(mismatches(zod(), user.clone()).is_empty());
    let friend = with(with(user.clone(), "backup", json!(".a@b.c")), "point", json!([1, 2]));
    let found = mismatches(zod(), with(user, "friends", json!([friend])));
    assert!(found[0].starts_with("$.friends[0].backup | a string matching /^(?!"), "{found:?}");
    assert_eq!(found[1..], ["$.friends[0].point[1] | a string | 2"]);
}

#[test]
fn rarer_keywords_are_explained_too() {
    let cases = [
        (json!({"uniqueItems": true}), json!([1, 1]), "$ | an array without duplicates | [1, 1]"),
        (json!({"minItems": 2}), json!([1]), "$ | an array of at least 2 items | [1]"),
        (json!({"dependentRequired": {"a": ["b"]}}), json!({"a": 1}), "$.b | a value (required) | nothing"),
        (
            json!({"if": {"required": ["a"]}, "then": {"required": ["b"]}}),
            json!({"a": 1}),
            "$.b | any value (required) | nothing",
        ),
        (json!({"unevaluatedProperties": false}), json!({"a": 1}), "$.a | no such field | 1"),
        (json!({"additionalProperties": {"type": "null"}}), json!({"a.b": 1}), r#"$["a.b"] | null | 1"#),
        (json!({"properties": {"0": {"type": "null"}}}), json!({"0": 1}), "$.0 | null | 1"),
        (json!({"properties": {"a b/%é": {"type": "null"}}}), json!({"a b/%é": 1}), r#"$["a b/%é"] | null | 1"#),
        (
            json!({"items": {"$ref": "#n"}, "$defs": {"x": {"$anchor": "n", "type": "null"}}}),
            json!([1]),
            "$[0] | null | 1",
        ),
        (
            json!({"$id": "https://example.com/s", "items": {"$ref": "#/$defs/x"}, "$defs": {"x": {"type": "null"}}}),
            json!([1]),
            "$[0] | null | 1",
        ),
        (json!(false), json!(1), "$ | nothing | 1"),
    ];
    for (json, payload, expected) in cases {
        assert_eq!(mismatches(json, payload), [expected]);
    }
}

#[test]
fn the_report_stays_small_however_large_the_payload() {
    let items = json!({"items": object(json!({"a": {"type": "integer"}}), &["a"])});
    assert_eq!(mismatches(items, json!(vec![json!({}); 50_000])).len(), 10);
    let long = "é".repeat(15 << 20);
    let nested = json!({"list": vec![0; 100_000]});
    let payload = json!({"a": long, "b": nested, long.as_str(): 1});
    let mismatches =
        schema(closed(json!({"a": {"type": "null"}, "b": {"type": "null"}}), &[])).check(&payload).unwrap_err();
    assert_eq!(mismatches.len(), 3);
    assert!(mismatches[0].actual.ends_with("… (15728640 characters)"));
    assert!(mismatches.iter().all(|m| m.actual.chars().count() <= 120 && m.path.chars().count() <= 120));
}

#[test]
fn nested_untagged_unions_are_explained_without_trying_every_combination() {
    let branch = |name: &str| object(json!({name: {"type": "null"}, "next": {"$ref": "#"}}), &[]);
    let payload = (0..40).fold(json!(1), |inner, _| json!({"next": inner}));
    let json = json!({"oneOf": [branch("a"), with(branch("b"), "minProperties", json!(2))]});
    assert_eq!(
        mismatches(json, payload),
        [format!("${} | an object or an object of at least 2 fields | 1", ".next".repeat(40))]
    );
}

#[test]
fn a_bad_schema_is_refused_with_cause_and_remedy() {
    let cases = [
        (json!([]), "is an object"),
        (json!({"properties": {"a": {"type": "strin"}}}), "#/properties/a/type"),
        (json!({"pattern": "("}), "not a valid JSON Schema"),
        (json!({"$ref": "#/$defs/Gone"}), "under `$defs`"),
        (json!({"$ref": "other.json"}), "never read"),
        (json!({"$schema": "urn:mine"}), "unknown draft"),
        (json!({"anyOf": [{"$ref": "#"}]}), "defined as itself"),
    ];
    for (json, expected) in cases {
        let error = Schema::compile(json).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
