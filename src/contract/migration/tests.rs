//! Tests of parsing, running and linting migration files.

use serde_json::{Value, json};

use super::DeclarativeMigration;
use crate::contract::schema::fixtures::{closed, object, pydantic, schema};

fn migration(steps: Value) -> DeclarativeMigration {
    DeclarativeMigration::parse(&json!({"format": 1, "steps": steps})).unwrap()
}

fn apply(step: Value, payload: Value) -> Result<Value, String> {
    migration(json!([step])).apply(payload)
}

#[test]
fn the_five_operations_run_in_order() {
    let steps = json!([
        {"rename": "claims[].src", "to": "source"},
        {"move": "a.b", "to": "c.d"},
        {"set": "schema_version", "value": "2.0"},
        {"default": "lang", "value": "en"},
        {"default": "tone", "value": "dry"},
        {"drop": "a", "description": "empty by now"}
    ]);
    let old = json!({"schema_version": "1.0", "claims": [{"src": 1}, {}, null], "a": {"b": 2}, "tone": null});
    let new = json!({
        "schema_version": "2.0", "claims": [{"source": 1}, {}, null], "c": {"d": 2}, "lang": "en", "tone": null
    });
    assert_eq!(migration(steps).apply(old), Ok(new));
}

#[test]
fn paths_reach_nested_arrays_the_root_and_odd_names() {
    let cases = [
        (json!({"drop": "[][].a"}), json!([[{"a": 1}], []]), json!([[{}], []])),
        (json!({"move": "$.x[].a", "to": "x[].b.c"}), json!({"x": [{"a": 1}]}), json!({"x": [{"b": {"c": 1}}]})),
        (json!({"rename": r#"m["a.b"]"#, "to": r#"["c.d"]"#}), json!({"m": {"a.b": 1}}), json!({"m": {"c.d": 1}})),
        (json!({"drop": "$id"}), json!({"$id": 1}), json!({})),
        (json!({"move": "tags[]", "to": "tags[].name"}), json!({"tags": ["a"]}), json!({"tags": [{"name": "a"}]})),
        (json!({"move": "$", "to": "items"}), json!([1]), json!({"items": [1]})),
        (json!({"move": "items", "to": "$"}), json!({"items": [1]}), json!([1])),
        (json!({"move": "a", "to": "a.b"}), json!({"a": 1}), json!({"a": {"b": 1}})),
        (json!({"move": "a.b.c", "to": "a"}), json!({"a": {"b": {"c": 1}}}), json!({"a": 1})),
        (json!({"set": "a.b", "value": null}), json!({}), json!({"a": {"b": null}})),
        (json!({"rename": "a", "to": "b"}), json!({"a": 1, "b": 1}), json!({"b": 1})),
    ];
    for (step, old, new) in cases {
        assert_eq!(apply(step, old), Ok(new));
    }
}

#[test]
fn an_absent_source_changes_nothing() {
    let steps = json!([
        {"move": "a.b", "to": "c.d"}, {"drop": "a[].b"}, {"default": "a.b", "value": 1}, {"set": "a[].b", "value": 1}
    ]);
    for payload in [json!({}), json!({"a": null})] {
        assert_eq!(migration(steps.clone()).apply(payload.clone()), Ok(payload));
    }
}

#[test]
fn nothing_is_lost_silently() {
    let cases = [
        (
            json!({"rename": "x[].a", "to": "b"}),
            json!({"x": [{}, {"a": 1, "b": 2}]}),
            "step 1 (rename $.x[].a): $.x[1].b already holds 2",
        ),
        (json!({"move": "a.b", "to": "a"}), json!({"a": {"b": 1, "c": 2}}), r#"$.a already holds {"c": 2}"#),
        (json!({"move": "a", "to": "b.c"}), json!({"a": 1, "b": 2}), "needs $.b to be an object, but it is 2"),
        (json!({"drop": "a[].b"}), json!({"a": {}}), "needs $.a to be an array"),
        (json!({"drop": "a.b"}), json!({"a": [{"b": 1}]}), "needs $.a to be an object"),
    ];
    for (step, payload, expected) in cases {
        let error = apply(step, payload).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_bad_file_is_refused_with_the_step_and_a_remedy() {
    let second = |step: Value| json!({"steps": [{"drop": "a"}, step]});
    let cases = [
        (json!([]), "a migration looks like"),
        (json!({"format": 2, "phases": []}), "upgrade Muster"),
        (json!({"format": "1", "steps": []}), "write 1"),
        (json!({"step": []}), "did you mean `steps`?"),
        (json!({}), "needs an array `steps`"),
        (second(json!({"renmae": "a", "to": "b"})), "step 2: unknown key `renmae`; did you mean `rename`?"),
        (second(json!({"drop": "a", "to": "b"})), "step 2: unknown key `to`"),
        (second(json!({"drop": "a", "set": "b"})), "both `set` and `drop`"),
        (second(json!({})), "no operation"),
        (second(json!({"set": "a"})), "`set` needs `value`"),
        (second(json!({"rename": "a", "to": "b.c"})), "use `move`"),
        (second(json!({"rename": "a", "to": "a"})), "would stay"),
        (second(json!({"move": "a[].b", "to": "b"})), "not in the same array item"),
        (second(json!({"drop": "a[]"})), "works on a field"),
    ];
    let paths =
        ["", "a..b", "a[0]", "a[", "a.*.b", "a[]b"].map(|path| (second(json!({"drop": path})), "is not a path"));
    for (file, expected) in cases.into_iter().chain(paths) {
        let error = DeclarativeMigration::parse(&file).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

fn lint(steps: Value) -> Vec<String> {
    let text = json!({"type": "string"});
    let claims = |name: &str| json!({"type": "array", "items": object(json!({name: text}), &[name])});
    let old = object(json!({"claims": claims("origin"), "meta": object(json!({"author": text}), &[])}), &["claims"]);
    let new = object(json!({"claims": claims("source"), "author": text, "lang": text}), &["claims", "lang"]);
    migration(steps).lint(&schema(old), &schema(new))
}

#[test]
fn lint_passes_a_complete_migration() {
    let steps = json!([
        {"rename": "claims", "to": "scratch"},
        {"rename": "scratch[].origin", "to": "source"},
        {"rename": "scratch", "to": "claims"},
        {"move": "meta.author", "to": "author"},
        {"default": "lang", "value": "en"}
    ]);
    assert_eq!(lint(steps), [""; 0]);
    assert_eq!(migration(json!([])).lint(&schema(pydantic()), &schema(pydantic())), [""; 0]);
}

#[test]
fn lint_finds_typos_gaps_and_fields_left_behind() {
    let errors = lint(json!([{"rename": "claims[].orign", "to": "source"}, {"set": "lnag", "value": "en"}]));
    let expected = [
        "step 1 (rename $.claims[].orign): the old schema does not declare that field and no earlier step makes it; \
         did you mean `origin`?",
        "step 2 (set $.lnag): the new schema does not declare $.lnag; did you mean `lang`?",
        "requires $.claims[].source",
        "requires $.lang",
        "does not know the old field $.claims[].origin",
        "does not know the old field $.meta,",
    ];
    assert_eq!(errors.len(), expected.len(), "{errors:#?}");
    assert!(errors.iter().zip(expected).all(|(error, expected)| error.contains(expected)), "{errors:#?}");

    let errors = lint(json!([{"move": "meta.author", "to": "autor"}, {"drop": "meta.author"}])).join("\n");
    assert!(
        errors.contains("ends up at $.autor, which the new schema does not know; did you mean `author`?"),
        "{errors}"
    );
    assert!(errors.contains("step 2 (drop $.meta.author): an earlier step has taken"), "{errors}");
}

#[test]
fn lint_knows_wrappers_and_what_it_cannot_know() {
    let text = json!({"type": "string"});
    let wrapped = schema(object(json!({"a": object(json!({"b": text}), &["b"])}), &["a"]));
    let flat = |name: &str| schema(closed(json!({name: text}), &[name]));
    let moving = |from: &str, to: &str| migration(json!([{"move": from, "to": to}]));
    assert_eq!(moving("a.b", "a").lint(&wrapped, &flat("a")), [""; 0]);
    assert_eq!(moving("a", "a.b").lint(&flat("a"), &wrapped), [""; 0]);
    assert_eq!(moving("any.thing", "b").lint(&schema(json!({"type": "object"})), &flat("b")), [""; 0]);
    let shell = moving("a.b", "b").lint(&wrapped, &flat("b"));
    assert!(shell.len() == 1 && shell[0].contains("old field $.a,"), "{shell:?}");
}

#[test]
fn a_value_for_every_item_is_refused_before_it_fills_the_memory() {
    for operation in ["set", "default"] {
        let migration = migration(json!([{operation: "rows[].note", "value": "x".repeat(10_000)}]));
        let rows = |count| json!({"rows": vec![json!({}); count]});
        assert!(migration.apply_within(rows(100), 1 << 20).is_ok());
        let error = migration.apply_within(rows(200), 1 << 20).unwrap_err();
        assert!(error.contains("step 1") && error.contains("more than 1 MiB"), "{error}");
    }
}

#[test]
fn large_integers_are_kept_and_told_apart() {
    let (large, next) = (u64::MAX - 1, u64::MAX);
    let steps = json!([{"rename": "a", "to": "b"}, {"set": "c", "value": next}, {"default": "d", "value": i64::MIN}]);
    assert_eq!(migration(steps).apply(json!({"a": large})), Ok(json!({"b": large, "c": next, "d": i64::MIN})));
    let error = apply(json!({"rename": "a", "to": "b"}), json!({"a": large, "b": next})).unwrap_err();
    assert!(error.contains(&format!("already holds {next}")), "{error}");
}
