//! Tests of the kind, the verdicts and the words for each change.

use serde_json::{Value, json};

use crate::contract::diff::Verdict::{self, *};
use crate::contract::diff::change::ChangeKind::{self, *};
use crate::contract::diff::{diff, reads};
use crate::contract::schema::fixtures::{DRAFT_7, closed, object, pydantic, schema, versioned, with, zod};

/// Each change as its path, its kind, whether new reads old, and whether old reads new.
#[track_caller]
fn expect(old: Value, new: Value, expected: &[(&str, ChangeKind, Verdict, Verdict)]) {
    let diff = diff(&schema(old), &schema(new));
    let found: Vec<_> =
        diff.changes.iter().map(|c| (c.path.as_str(), c.kind, c.new_reads_old, c.old_reads_new)).collect();
    assert_eq!(found, expected, "{:#?}", diff.changes);
}

fn edit(mut json: Value, pointer: &str, key: &str, value: Value) -> Value {
    json.pointer_mut(pointer).unwrap()[key] = value;
    json
}

fn of(name: &str) -> Value {
    json!({"type": name})
}

#[test]
fn fields_added_removed_and_required() {
    let (one, two) = (json!({"a": of("string")}), json!({"a": of("string"), "b": of("string")}));
    let open = |fields: &Value, required: &[&str]| object(fields.clone(), required);
    expect(open(&one, &[]), open(&two, &[]), &[("$.b", OptionalFieldAdded, SafeIfDeclared, Safe)]);
    expect(closed(one.clone(), &[]), closed(two.clone(), &[]), &[("$.b", OptionalFieldAdded, Safe, Breaks)]);
    expect(open(&one, &[]), open(&two, &["b"]), &[("$.b", RequiredFieldAdded, Breaks, Safe)]);
    expect(open(&two, &[]), open(&one, &[]), &[("$.b", FieldRemoved, Safe, Breaks)]);
    expect(open(&one, &[]), open(&one, &["a"]), &[("$.a", FieldMadeRequired, Breaks, Safe)]);
    expect(open(&one, &["a"]), open(&one, &[]), &[("$.a", FieldMadeOptional, Safe, Breaks)]);
    expect(closed(one.clone(), &[]), open(&one, &[]), &[("$", ObjectOpened, Safe, SafeIfDeclared)]);
    let invites = with(open(&one, &[]), "additionalProperties", json!(true));
    expect(invites, closed(one, &[]), &[("$", ObjectClosed, Breaks, Safe)]);
}

#[test]
fn types_bounds_and_enums() {
    let integer = |key: &str, value: Value| with(of("integer"), key, value);
    expect(of("string"), of("integer"), &[("$", TypeChanged, Breaks, Breaks)]);
    expect(of("integer"), of("number"), &[("$", TypeWidened, Safe, Breaks)]);
    expect(json!({"anyOf": [of("string"), of("null")]}), of("string"), &[("$", TypeNarrowed, Breaks, Safe)]);
    expect(json!({"maxLength": 80}), json!({"maxLength": 40}), &[("$", BoundNarrowed, Breaks, Safe)]);
    expect(json!({"exclusiveMinimum": 0}), json!({"minimum": 0}), &[("$", BoundWidened, Safe, Breaks)]);
    expect(
        integer("maximum", json!(u64::MAX)),
        integer("maximum", json!(u64::MAX - 1)),
        &[("$", BoundNarrowed, Breaks, Safe)],
    );
    expect(integer("multipleOf", json!(2)), integer("multipleOf", json!(4)), &[("$", BoundNarrowed, Breaks, Safe)]);
    expect(json!({"enum": ["a", "b"]}), json!({"const": "a"}), &[("$", EnumNarrowed, Breaks, Safe)]);
    expect(json!({"enum": ["a"]}), of("string"), &[("$", EnumWidened, Safe, Breaks)]);
    expect(of("string"), with(of("string"), "format", json!("uri")), &[("$", FormatChanged, Breaks, Safe)]);
    expect(of("string"), with(of("string"), "pattern", json!("^x")), &[("$", PatternChanged, Breaks, Safe)]);
}

#[test]
fn the_same_meaning_in_other_words_is_no_change() {
    expect(json!({"type": ["string", "null"]}), json!({"anyOf": [of("null"), of("string")]}), &[]);
    expect(json!({"type": "integer", "exclusiveMinimum": 0, "maximum": 2}), json!({"enum": [1, 2.0]}), &[]);
    expect(
        of("string"),
        json!({"allOf": [{"$ref": "#/$defs/s"}], "$defs": {"s": of("string")}, "format": "path"}),
        &[],
    );
    expect(pydantic(), edit(pydantic(), "/$defs/Claim/properties/text", "description", json!("new")), &[]);
    expect(
        json!({"$schema": DRAFT_7, "items": [of("string")], "additionalItems": false}),
        json!({"prefixItems": [of("string")], "maxItems": 1}),
        &[],
    );
    let beside_ref =
        json!({"$schema": DRAFT_7, "$ref": "#/definitions/s", "maxLength": 1, "definitions": {"s": of("string")}});
    expect(beside_ref, of("string"), &[]);
}

#[test]
fn changes_in_definitions_tuples_and_maps_are_listed_at_their_paths() {
    let longer = edit(pydantic(), "/$defs/Claim/properties/line", "minimum", json!(0));
    let paths = ["$.claims[].line", "$.lead.line", "$.lead.support[].line"];
    expect(pydantic(), longer, &paths.map(|path| (path, BoundWidened, Safe, Breaks)));
    let scores = edit(pydantic(), "/properties/scores", "additionalProperties", of("integer"));
    expect(pydantic(), scores, &[("$.scores.*", TypeNarrowed, Breaks, Safe)]);
    let point = edit(zod(), "/definitions/User/properties/point/items/1", "type", json!("null"));
    expect(zod(), point, &[("$.point[1]", TypeChanged, Breaks, Breaks)]);
    let role = edit(zod(), "/definitions/User/properties/role", "default", json!("admin"));
    expect(zod(), role, &[("$.role", DefaultChanged, Safe, Safe)]);
}

#[test]
fn branches_of_unions_are_matched_by_their_tags() {
    expect(versioned()["anyOf"][0].clone(), versioned(), &[("$", VariantAdded, Safe, Breaks)]);
    let typed = edit(versioned(), "/anyOf/1/properties", "body", of("integer"));
    expect(versioned(), typed, &[("$.body", TypeChanged, Breaks, Breaks)]);
    let grown =
        diff(&schema(pydantic()), &schema(edit(pydantic(), "/$defs/Table/properties", "caption", of("string"))));
    assert_eq!((grown.new_reads_old, grown.old_reads_new), (SafeIfDeclared, SafeIfDeclared));
    let added = grown.changes.iter().find(|change| change.kind == OptionalFieldAdded).unwrap();
    assert_eq!(added.path, "$.exhibit.caption");
    assert_eq!(
        added.text,
        r#"where kind is "table": new optional field (a string); safe as long as writers send only declared fields"#
    );
}

#[test]
fn what_cannot_be_decided_is_never_safe() {
    expect(json!({"pattern": "^a"}), json!({"pattern": "^a+"}), &[("$", PatternChanged, Undecided, Undecided)]);
    expect(of("string"), with(of("string"), "not", json!({"const": "x"})), &[("$", RuleChanged, Undecided, Safe)]);
    let branching = |then: &str| json!({"type": "object", "if": {"required": ["a"]}, "then": {"required": [then]}});
    expect(branching("b"), branching("c"), &[("$", RuleChanged, Undecided, Undecided)]);
    let behind_ref = |name: &str| json!({"type": "array", "contains": {"$ref": "#/$defs/x"}, "$defs": {"x": of(name)}});
    expect(behind_ref("string"), behind_ref("null"), &[("$", RuleChanged, Undecided, Undecided)]);
    let overlapping = json!([{"type": "string", "maxLength": 3}, {"type": "string", "minLength": 2}]);
    assert_eq!(
        diff(&schema(json!({"anyOf": overlapping})), &schema(json!({"oneOf": overlapping}))).new_reads_old,
        Undecided
    );
    let dynamic = |name: &str| json!({"$dynamicAnchor": "n", "type": name, "items": {"$dynamicRef": "#n"}});
    expect(dynamic("array"), dynamic("null"), &[("$", RuleChanged, Undecided, Undecided)]);
}

#[test]
fn densely_recursive_definitions_are_compared_in_bounded_time() {
    let clique = |leaf: &str| {
        let links: Value = (0..12).map(|n| (format!("f{n}"), json!({"$ref": format!("#/$defs/d{n}")}))).collect();
        let definitions: Value = (0..12).map(|n| (format!("d{n}"), object(links.clone(), &[]))).collect();
        schema(edit(json!({"$ref": "#/$defs/d0", "$defs": definitions}), "/$defs/d11/properties", "leaf", of(leaf)))
    };
    let diff = diff(&clique("integer"), &clique("number"));
    assert_eq!((diff.new_reads_old, diff.old_reads_new), (Safe, Breaks));
}

#[test]
fn removal_without_deprecation_is_warned_of() {
    let old = object(json!({"a": {"deprecated": true}, "b": {}, "c": {}}), &[]);
    let warnings = diff(&schema(old), &schema(object(json!({"c": {}}), &[]))).warnings;
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].starts_with("$.b was removed without first being deprecated"));
}

#[test]
fn a_handoff_lists_only_what_stops_its_reader() {
    let writer = object(json!({"title": of("string"), "tone": {"enum": ["dry", "warm"]}, "extra": {}}), &[]);
    let fields = json!({"title": of("string"), "tone": {"const": "dry"}, "body": of("string"), "lang": of("string")});
    let changes = reads(&schema(object(fields, &["title", "body"])), &schema(writer));
    assert_eq!(
        changes.iter().map(|change| format!("{}: {}", change.path, change.text)).collect::<Vec<_>>(),
        [
            "$.title: the reader requires this field, the writer may omit it",
            r#"$.tone: the reader takes "dry", the writer may send "warm""#,
            "$.body: the reader requires this field (a string), the writer does not declare it",
        ]
    );
    assert_eq!(reads(&schema(json!(true)), &schema(pydantic())), []);
}

#[test]
fn a_diff_serialises_in_snake_case() {
    let diff = diff(&schema(json!({"enum": [1, 2]})), &schema(json!({"enum": [1]})));
    assert_eq!(
        json!(diff.changes),
        json!([{
            "path": "$", "kind": "enum_narrowed", "text": "was 1 or 2, now 1; new readers refuse 2",
            "new_reads_old": "breaks", "old_reads_new": "safe"
        }])
    );
}

#[test]
fn large_integers_and_decimal_steps_are_compared_exactly() {
    let integer = |key: &str, value: u64| with(of("integer"), key, json!(value));
    let is_safe = |reader: Value, writer: Value| reads(&schema(reader), &schema(writer)).is_empty();
    for large in [1 << 53, u64::MAX - 1] {
        expect(integer("maximum", large + 1), integer("maximum", large), &[("$", BoundNarrowed, Breaks, Safe)]);
        assert!(is_safe(integer("maximum", large), integer("exclusiveMaximum", large + 1)));
        assert!(!is_safe(integer("const", large), integer("const", large + 1)));
        let range = with(integer("minimum", large), "maximum", json!(large + 1));
        assert!(is_safe(json!({"enum": [large, large + 1]}), range.clone()));
        assert!(!is_safe(json!({"enum": [large, large - 1]}), range));
    }
    let step = |step: f64| with(of("number"), "multipleOf", json!(step));
    assert!(is_safe(step(0.01), step(0.07)) && is_safe(step(0.01), of("integer")));
    assert!(!is_safe(step(0.02), step(0.07)));
}
