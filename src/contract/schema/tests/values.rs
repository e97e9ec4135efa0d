//! Tests that valid values pass, and that a value which cannot be checked is not reported as invalid.

use serde_json::{Value, json};

use super::{DRAFT_7, Schema, mismatches, schema};

#[test]
fn formats_take_what_libraries_write() {
    let cases: [(&str, &[&str], &[&str]); 5] = [
        (
            "duration",
            &["PT1.5S", "-PT1S", "P1DT1S", "PT1H5S", "P1Y35DT0.000001S", "PT-1,5S", "P1W2D", "P0.5D", "P1MT1M"],
            &["", "P", "PT", "P1DT", "P1S", "PT1D", "P1D1Y", "PT1.5H1S", "P1.5DT1S", "PT.5S", "PT1S1S", "1S", "PT1"],
        ),
        ("uri", &["https://a.b/c[1]?tags[]=a|b", "urn:a:b"], &["note: to self", "a.b/c", "https://a.b/c d"]),
        ("email", &["zoë@bücher.de", "a@b.c"], &["zoë", "zoë@", "a\u{a0}b@c.de"]),
        ("ipv6", &["fe80::1%eth0", "::1"], &["::1%", "1.2.3.4", "::1%a/64"]),
        ("regex", &[r"(?i)\A(?P<a>x{,3})\-\_\Z", r"(?<a>\d)"], &["(", "(?P<a>", "[b-a]"]),
    ];
    for draft in [DRAFT_7, "https://json-schema.org/draft/2020-12/schema"] {
        for (format, good, bad) in cases {
            let schema = schema(json!({"$schema": draft, "format": format}));
            good.iter().for_each(|text| assert!(schema.accepts(&json!(text)), "{format} refuses {text}"));
            bad.iter().for_each(|text| assert!(!schema.accepts(&json!(text)), "{format} accepts {text}"));
        }
    }
}

#[test]
fn a_time_that_lacks_only_a_zone_is_told_so() {
    for (format, naive) in [("date-time", "2025-01-02T03:04:05.000006"), ("time", "03:04:05")] {
        let optional = json!({"items": {"anyOf": [{"type": "string", "format": format}, {"type": "null"}]}});
        let found = mismatches(optional, json!([naive, naive.replace("03", "33")]));
        assert!(found[0].starts_with(&format!("$[0] | a {format} with a time zone")), "{found:?}");
        assert!(found[0].contains("lacks a time zone") && found[0].contains("+02:00"), "{found:?}");
        assert!(!found[1].contains("zone"), "{found:?}");
    }
}

#[test]
fn a_match_that_the_engine_gives_up_on_is_neither_a_pass_nor_a_mismatch() {
    let (pattern, text) = (r"^(?!\s*$)(?:(?!<script).)*$", "a".repeat(1_200_000));
    let string = json!({"type": "string", "pattern": pattern});
    let holder = json!({"properties": {"a": string}});
    let (field, name) = (json!({"a": text}), json!({text.as_str(): 1}));
    let cases = [
        (holder.clone(), &field, "$.a"),
        (json!({"properties": {"a": {"anyOf": [string, {"type": "null"}]}}}), &field, "$.a"),
        (json!({"properties": {"a": {"oneOf": [string, {"type": "string"}]}}}), &field, "$.a"),
        (json!({"properties": {"a": {"not": string}}}), &field, "$.a"),
        (json!({"anyOf": [{"additionalProperties": string}, {"required": ["a", "b"]}]}), &field, "$.a"),
        (json!({"if": holder, "else": {"required": ["b"]}}), &field, "$.a"),
        (json!({"not": holder}), &field, "$"),
        (json!({"patternProperties": {pattern: true}, "additionalProperties": false}), &name, "$[\"aaa"),
        (json!({"patternProperties": {pattern: false}}), &name, "$[\"aaa"),
        (json!({"propertyNames": string}), &name, "$[\"aaa"),
    ];
    // Each match takes a while in a debug build.
    std::thread::scope(|threads| {
        for (json, payload, path) in cases {
            threads.spawn(move || {
                let found = mismatches(json.clone(), payload.clone());
                assert!(found.len() == 1 && found[0].starts_with(path), "{json}: {found:?}");
                assert!(found[0].contains("reached its limit") && found[0].contains(pattern), "{json}: {found:?}");
            });
        }
    });
    assert_eq!(mismatches(string, json!("<script")), [format!("$ | a string matching /{pattern}/ | \"<script\"")]);
}

#[test]
fn a_pattern_that_is_too_large_is_not_called_invalid() {
    let error = Schema::compile(json!({"pattern": r"^(\p{L}{1,900} ){1,900}$"})).unwrap_err();
    assert!(error.contains("#/pattern is valid, but beyond"), "{error}");
}

#[test]
fn numbers_are_not_compared_as_floats() {
    let mut cases: Vec<(Value, Value, Value)> = vec![
        (json!({"multipleOf": 0.01}), json!(19.99), json!(19.995)),
        (json!({"minimum": i64::MIN + 1}), json!(i64::MIN + 1), json!(i64::MIN)),
        (json!({"maximum": 9007199254740992.0}), json!(1_u64 << 53), json!((1_u64 << 53) + 1)),
    ];
    for even in [1 << 53, u64::MAX - 1] {
        let odd = even + 1;
        cases.extend([
            (json!({"maximum": even}), json!(even), json!(odd)),
            (json!({"minimum": odd}), json!(odd), json!(even)),
            (json!({"exclusiveMinimum": even}), json!(odd), json!(even)),
            (json!({"const": odd}), json!(odd), json!(even)),
            (json!({"enum": [odd, 1]}), json!(odd), json!(even)),
            (json!({"multipleOf": 2}), json!(even), json!(odd)),
            (json!({"multipleOf": odd}), json!(odd), json!(even)),
            (json!({"uniqueItems": true}), json!([even, odd]), json!([odd, odd])),
            (json!({"uniqueItems": true}), (odd - 99..=odd).collect(), (odd - 99..=odd).chain([odd]).collect()),
        ]);
    }
    for (json, good, bad) in cases {
        let schema = schema(json.clone());
        assert!(schema.accepts(&good) && !schema.accepts(&bad), "{json}");
    }
    let mut payload = json!({});
    schema(json!({"properties": {"id": {"default": u64::MAX}}})).fill_defaults(&mut payload);
    assert_eq!(payload, json!({"id": u64::MAX}));
}
