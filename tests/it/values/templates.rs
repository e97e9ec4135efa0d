//! Values and names in templates, and the values of the manifest.

use serde_json::json;

use crate::support::{System, assert_has, completed};

/// Step `next`, with these keys, comes after `fetch` and `fetch-data`.
fn manifest(keys: &str) -> String {
    format!(
        r#"agents.echo.exec = ["cat"]
        agents.typed = {{ exec = ["cat"], accepts = "user@1", produces = "user@1" }}
        [[workflows.flow.steps]]
        id = "fetch"
        agent = "echo"
        [[workflows.flow.steps]]
        id = "fetch-data"
        agent = "typed"
        [[workflows.flow.steps]]
        id = "next"
        {keys}"#
    )
}

fn write_unchecked(system: &System, manifest: &str) {
    system.write("muster.toml", format!("name = 'test'\n{manifest}"));
}

const USER: (&str, &str) = (
    "contracts/user/1.0.0.json",
    r#"{"type": "object", "required": ["user-id"], "properties": {"user-id": {"type": "integer"}, "a b/c": {"type": "string"}}}"#,
);

#[test]
fn check_suggests_brackets_and_reads_them() {
    let system = System::empty();
    system.write(USER.0, USER.1);
    let step = r#"steps["fetch-data"].output"#;
    for (keys, code, words) in [
        ("input = '{{ steps.fetch-data.output }}'", 2, step),
        ("when = 'steps.fetch-data.output'", 2, step),
        ("for_each = 'input.line-items'", 2, r#"input["line-items"]"#),
        ("when = \"steps['fetch-data'].output.user-id > 1\"", 2, r#"steps["fetch-data"].output["user-id"]"#),
        ("input = \"{{ steps['fetch-dta'].output }}\"", 2, "[fetch, fetch-data]"),
        ("input = \"{{ steps['fetch-data'].outpt }}\"", 2, "did you mean `output`"),
        ("input = \"{{ steps['fetch-data'].output['user-di'] }}\"", 0, "did you mean `user-id`"),
        ("input = '{{ 0.123456789012345678901 }}'", 2, "does not fit a 64-bit float"),
    ] {
        write_unchecked(&system, &manifest(&format!("agent = 'echo'\n{keys}")));
        let output = system.muster(&["check"]).expect(code);
        assert_has(&format!("{}{}", output.stdout, output.stderr), &[words]);
    }
    for (field, code) in [("user-id", 0), ("a b/c", 1)] {
        let input = format!("input.user-id = \"{{{{ steps['fetch-data'].output['{field}'] }}}}\"");
        write_unchecked(&system, &manifest(&format!("agent = 'typed'\n{input}")));
        let output = system.muster(&["check"]).expect(code);
        assert_eq!(format!("{}{}", output.stdout, output.stderr).contains("does not fit `typed`"), code == 1);
    }
}

#[test]
fn a_number_of_the_manifest_that_json_would_change_is_refused() {
    let system = System::empty();
    system.write(USER.0, USER.1);
    for number in ["nan", "-inf", "0.123456789012345678901", "1e999", "18446744073709551616"] {
        for (keys, path) in [
            ("input.a = [1, NUMBER]", "steps[2].input.a[1]"),
            ("gate = { retry_below = 0.5, fallback.input = NUMBER }", "gate.fallback.input"),
            ("[agents.other]\nexec = ['cat']\nconfig.rate = NUMBER", "agents.other.config.rate"),
        ] {
            write_unchecked(&system, &manifest(&format!("agent = 'echo'\n{}", keys.replace("NUMBER", number))));
            assert_has(&system.muster(&["check"]).expect(2).stderr, &["muster.toml:", path, number, "in quotes"]);
        }
    }
}

#[test]
fn values_of_the_manifest_and_of_a_step_in_brackets_arrive() {
    let keys = r#"agent = "echo"
        when = "steps['fetch-data'].output['user-id'] > 18446744073709551614"
        gate.caveat_below = 0.333333333333333333333333
        input.id = "{{ steps['fetch-data'].output['user-id'] }}"
        input.numbers = [9007199254740993, 0xff, +1_000.5, -0.0, 1e21]
        input.times = [2025-01-02 03:04:05Z, 2025-01-02, 03:04:05.5, 2025-01-02 03:04:05.123456789123+02:00]"#;
    let system = System::with_files(&manifest(keys), &[USER]);
    let _processes = system.start(&["echo", "typed"]);
    let times = ["2025-01-02T03:04:05Z", "2025-01-02", "03:04:05.5", "2025-01-02T03:04:05.123456789123+02:00"];
    let expected = json!({"id": u64::MAX, "numbers": [9007199254740993_u64, 255, 1000.5, -0.0, 1e21], "times": times});
    assert_eq!(completed(system.run("flow", json!({"user-id": u64::MAX}))).to_string(), expected.to_string());
}

#[test]
fn a_missing_field_is_not_left_out_of_a_sum() {
    let system = System::new(
        r#"agents.cat.exec = ["cat"]
        workflows.sum = { steps = [{ id = "s", agent = "cat" }], output = "{{ input | map(attribute='x') | sum }}" }
        workflows.join = { steps = [{ id = "s", agent = "cat" }], output = "{{ input | map(attribute='x') | join }}" }
        workflows.default = { steps = [{ id = "s", agent = "cat" }], output = "{{ input | map(attribute='x', default=5) | sum }}" }"#,
    );
    let _all = system.start(&["cat"]);
    for workflow in ["sum", "join"] {
        let report = system.run(workflow, json!([{"x": 1}, {"y": 2}]));
        assert_has(&report["errors"].to_string(), &["item 1", "undefined"]);
    }
    assert_eq!(system.run("default", json!([{"x": 1}, {"y": 2}]))["output"], 6);
}
