//! `muster check` and `muster contracts diff`.

use serde_json::{Value, json};

use crate::support::{System, assert_has, each};

fn article() -> Value {
    json!({"type": "object", "required": ["title"], "$defs": {"tag": {"enum": ["news", "sport"]}}, "properties": {
        "title": {"type": "string", "maxLength": 80}, "body": {"type": "string"}, "tag": {"$ref": "#/$defs/tag"}}})
}

fn edited(edit: impl FnOnce(&mut Value)) -> String {
    let mut schema = article();
    edit(&mut schema);
    schema.to_string()
}

fn project(workflow: &str) -> System {
    let system = System::empty();
    system.write("contracts/article/1.0.0.json", article().to_string());
    system.write("contracts/page/1.0.0.json", edited(|schema| schema["required"] = json!(["title", "body"])));
    system.write_manifest(&format!(
        r#"agents.write = {{ exec = ["cat"], produces = "article@1" }}
        agents.edit = {{ exec = ["cat"], accepts = "article@1", produces = "article@1" }}
        agents.print = {{ exec = ["cat"], accepts = "page@1" }}
        workflows.inner.steps = [{{ id = "write", agent = "write" }}]
        [[workflows.flow.steps]]
        id = "write"
        agent = "inner"
        [[workflows.flow.steps]]
        id = "next"
        {workflow}"#
    ));
    system
}

#[test]
fn diff_names_each_change_by_its_path() {
    let system = project("agent = 'edit'");
    let cases = [
        (edited(|s| s["required"] = json!(["title", "body"])), "$.body", 1, "producers"),
        (edited(|s| s["properties"]["body"]["type"] = json!("integer")), "$.body", 1, "migration"),
        (edited(|s| s["properties"]["title"]["maxLength"] = json!(40)), "$.title", 1, "producers"),
        (edited(|s| s["$defs"]["tag"]["enum"] = json!(["news", "sport", "art"])), "$.tag", 1, "consumers"),
        (edited(|s| s["properties"]["lead"] = json!({"type": "string"})), "$.lead", 0, "either"),
    ];
    for (schema, path, code, first) in cases {
        system.write("new.json", schema);
        let diff = system.muster(&["contracts", "diff", "article@1", "new.json", "--json"]).expect(code).json();
        assert_eq!((each(&diff["changes"], "/path"), &diff["deploy_first"]), (json!([path]), &json!(first)));
    }
    let diff = |old: &str, new: &str, code| {
        system.write("old.json", old);
        system.write("new.json", new);
        let output = system.muster(&["contracts", "diff", "old.json", "new.json"]).expect(code);
        output.stdout + &output.stderr
    };
    let closed = r#"{"type": "object", "additionalProperties": false, "properties": {}}"#;
    assert_has(&diff(closed, &closed.replace("{}", r#"{"lead": {}}"#), 1), &["$.lead", "old consumers"]);
    assert_has(&diff(r#"{"pattern": "^a+$"}"#, r#"{"pattern": "^a*$"}"#, 1), &["undecided"]);
    let shorter = edited(|s| drop(s["properties"].as_object_mut().unwrap().remove("body")));
    assert_has(&diff(&article().to_string(), &shorter, 1), &["$.body", "warning", "deprecated"]);
    assert_has(&diff("{}", "{", 2), &["new.json is not valid JSON"]);
    assert_has(&diff("{}", r#"{"type": "text"}"#, 2), &["new.json"]);
    assert_has(&system.muster(&["contracts", "diff", "article@1", "article@2"]).expect(2).stderr, &["1.0.0"]);
}

#[test]
fn a_breaking_change_needs_a_major_version() {
    let system = project("agent = 'edit'");
    system.write("contracts/article/1.1.0.json", edited(|schema| schema["required"] = json!(["title", "body"])));
    assert_has(&system.muster(&["check"]).expect(1).stdout, &["article@1.1.0", "call it 2.0.0", "$.body"]);
    std::fs::rename(system.path("contracts/article/1.1.0.json"), system.path("contracts/article/2.0.0.json")).unwrap();
    system.muster(&["check"]).expect(0);
    system.muster(&["contracts", "diff", "article@1", "article@2"]).expect(0);

    system.write("contracts/article/1-to-2.json", r#"{"steps": [{"rename": "text", "to": "body"}]}"#);
    assert_has(&system.muster(&["check"]).expect(1).stdout, &["1-to-2.json", "text"]);
}

#[test]
fn a_live_check_of_nothing_says_so() {
    assert_has(&project("agent = 'edit'").muster(&["check", "--live"]).expect(0).stdout, &["no replica is running"]);
}

#[test]
fn a_handoff_that_could_break_is_found() {
    let broken = [
        ("agent = 'print'", "$.body"),
        ("agent = 'print'\ninput.title = '{{ steps.write.output.title }}'", "$.body"),
        ("agent = 'print'\ninput = { title = 7, body = 'b' }", "$.title"),
        ("agent = 'edit'\ninput.title = '{{ steps.write.output.body }}'", "$.title"),
        ("agent = 'edit'\ninput.title = 'Re: {{ steps.write.output.titel }}'", "did you mean `title`"),
        ("agent = 'edit'\nwhen = 'steps.write.output.urgent'", "`steps.write.output.urgent`"),
        ("agent = 'edit'\nrevise.while = 'output.verdict'", "`output.verdict`"),
        ("agent = 'edit'\ngate = { retry_below = 0.5, fallback = 'print' }", "`print`"),
        ("agent = 'edit'\n[workflows.flow]\nproduces = 'page@1'", "$.body"),
    ];
    for (step, cause) in broken {
        assert_has(&project(step).muster(&["check"]).expect(1).stdout, &["error: flow.", cause]);
    }
    let fitting = project("agent = 'print'\ninput = { title = '{{ steps.write.output.title }}', body = 'b' }");
    assert_eq!(fitting.muster(&["check", "--json"]).expect(0).json()["findings"], json!([]));
}

/// The keys of `next`, followed by a step `last` with its own.
fn then(next: &str, last: &str) -> System {
    project(&format!("{next}\n[[workflows.flow.steps]]\nid = 'last'\n{last}"))
}

#[test]
fn a_handoff_is_followed_through_and_out_of_a_step_that_waits() {
    let question = "ask = 'Which?'\nproduces = 'article@1'";
    let broken = [
        ("sleep = '1h'", "agent = 'print'", "$.body"),
        ("sleep = '1h'", "agent = 'edit'\ninput.title = '{{ steps.next.output.titel }}'", "did you mean `title`"),
        ("sleep = '{{ steps.write.output.pause }}'", "agent = 'edit'", "`steps.write.output.pause`"),
        ("wait_for = 'paid'\nproduces = 'article@1'", "agent = 'print'", "from `next` does not fit `print`"),
        (question, "agent = 'edit'\nwhen = 'steps.next.output.urgent'", "`steps.next.output.urgent`"),
        (question, "sleep = '1h'\n[workflows.flow]\nproduces = 'page@1'", "$.body"),
        ("agent = 'edit'\napprove = 'after'\napprove_when = 'output.urgent'", "sleep = '1h'", "`output.urgent`"),
    ];
    for (next, last, cause) in broken {
        assert_has(&then(next, last).muster(&["check"]).expect(1).stdout, &["error: flow.", cause]);
    }
    let timed = format!("{question}\ntimeout = '1h'");
    for last in [
        "agent = 'edit'",
        "agent = 'edit'\ninput.title = '{{ steps.next.output.title }}'",
        "sleep = '1h'\n[workflows.flow]\nproduces = 'article@1'",
    ] {
        assert_has(
            &then(&timed, last).muster(&["check"]).expect(0).stdout,
            &["warning: ", "`next` reaches its timeout"],
        );
    }
    let fitting = [
        ("sleep = '1h'", "agent = 'edit'"),
        (question, "agent = 'edit'"),
        (&timed, "agent = 'edit'\nwhen = 'steps.next.output'"),
    ];
    for (next, last) in fitting {
        assert_eq!(then(next, last).muster(&["check", "--json"]).expect(0).json()["findings"], json!([]));
    }
}

#[test]
fn an_undo_must_accept_the_input_and_the_output_of_its_step() {
    let check = |output: Value, code| {
        let system = project("agent = 'edit'");
        let fields = json!({"input": {"type": "object", "required": ["title"]}, "output": output});
        let schema = json!({"type": "object", "required": ["input", "output"], "properties": fields});
        system.write("contracts/undo/1.0.0.json", schema.to_string());
        let undo = "\nundo = 'retract'\n[agents.retract]\nexec = ['cat']\naccepts = 'undo@1'";
        system.write("muster.toml", system.read("muster.toml") + undo);
        system.muster(&["check"]).expect(code).stdout
    };
    check(json!({"type": "object", "required": ["title"]}), 0);
    assert_has(&check(json!({"type": "object", "required": ["body"]}), 1), &["its undo `retract`", "$.output.body"]);
    assert_has(&project("agent = 'edit'\nundo = 'print'").muster(&["check"]).expect(1).stdout, &["$.title"]);
}

#[test]
fn a_contract_that_is_edited_in_place_is_noticed() {
    let system = project("agent = 'edit'");
    system.muster(&["check"]).expect(0);
    system.write("contracts/article/1.0.0.json", edited(|schema| schema["description"] = json!("A story")));
    system.muster(&["check"]).expect(0);

    system.write("contracts/article/1.0.0.json", edited(|s| s["properties"]["title"]["maxLength"] = json!(9)));
    for _ in 0..2 {
        assert_has(&system.muster(&["check"]).expect(1).stdout, &["article/1.0.0.json was edited"]);
    }
    system.muster(&["check", "--accept-edits"]).expect(0);
    system.muster(&["check"]).expect(0);

    system.write("contracts/article/1.0.0.json", "{");
    assert_has(&system.muster(&["check"]).expect(2).stderr, &["article/1.0.0.json is not valid JSON"]);
}

#[test]
fn a_retention_of_zero_gets_a_warning() {
    let system = System::empty();
    system.write_manifest("limits.retention = '0s'\nagents.echo.exec = ['cat']");
    assert_has(&system.muster(&["check"]).expect(0).stdout, &["warning", "limits.retention", "3650d"]);
}
