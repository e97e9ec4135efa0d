//! Tests of which defaults are filled in.

use serde_json::{Value, json};

use crate::contract::schema::fixtures::{object, pydantic, schema, versioned, with, zod};

fn filled(json: Value, mut payload: Value) -> Value {
    schema(json).fill_defaults(&mut payload);
    payload
}

#[test]
fn pydantic_defaults_reach_arrays_definitions_and_the_matching_branch() {
    let claim = json!({"text": "a", "line": 1, "level": "high", "support": [{"text": "b", "line": 2}]});
    let result = filled(pydantic(), json!({"title": "t", "body": "b", "claims": [claim], "exhibit": {"rows": 1}}));
    let inner = json!({"text": "b", "line": 2, "source": null, "level": "low", "support": []});
    assert_eq!(
        result["claims"],
        json!([{"text": "a", "line": 1, "level": "high", "source": null, "support": [inner]}])
    );
    assert_eq!(result["exhibit"], json!({"rows": 1, "kind": "table", "header": true}));
    assert_eq!(result["span"], json!([0, 0]));
    assert_eq!(result.get("note"), None, "its default is null, which the field refuses");
}

#[test]
fn only_the_matching_version_gives_defaults() {
    let old = json!({"schema_version": "1.0", "text": "x"});
    assert_eq!(filled(versioned(), old.clone()), old);
    assert_eq!(filled(versioned(), json!({"schema_version": "2.0", "title": "t", "body": "b"}))["lang"], "en");
}

#[test]
fn defaults_are_found_behind_wrappers_and_in_maps() {
    assert_eq!(filled(zod(), json!({"id": "0190a8f0-5d3c-7b1e-9c55-3f1f0d2a6b7c"}))["role"], "guest");
    let entry = json!({"allOf": [{"properties": {"n": {"$ref": "#/$defs/n"}}}]});
    let json = json!({"additionalProperties": entry, "$defs": {"n": {"default": 1}}});
    assert_eq!(filled(json, json!({"a/~b": {}, "c": {"n": null}})), json!({"a/~b": {"n": 1}, "c": {"n": null}}));
}

#[test]
fn a_default_that_would_break_the_payload_is_left_out_and_the_others_are_kept() {
    let json = object(json!({"a": {"default": 1}, "b": {"default": 2}}), &[]);
    assert_eq!(filled(with(json.clone(), "dependentRequired", json!({"a": ["c"]})), json!({})), json!({"b": 2}));
    assert_eq!(filled(with(json, "maxProperties", json!(1)), json!({})), json!({"a": 1}));
}

#[test]
fn an_invalid_payload_changes_only_if_that_makes_it_valid() {
    let json = object(json!({"a": {"default": 1}, "b": {}}), &["a", "b"]);
    assert_eq!(filled(json.clone(), json!({"b": 0})), json!({"a": 1, "b": 0}));
    assert_eq!(filled(json, json!({})), json!({}));
}

#[test]
fn defaults_nest_and_recursion_ends() {
    let options = with(object(json!({"depth": {"default": 3}}), &[]), "default", json!({}));
    assert_eq!(filled(object(json!({"options": options}), &[]), json!({})), json!({"options": {"depth": 3}}));
    assert_eq!(filled(object(json!({"next": {"$ref": "#", "default": {}}}), &[]), json!({})), json!({"next": {}}));
}

#[test]
fn has_defaults_tells_whether_filling_can_matter() {
    assert!(schema(pydantic()).has_defaults());
    assert!(!schema(object(json!({"a": {"type": "string"}}), &[])).has_defaults());
}
