//! The workflow keys, through real processes. The run's logic has its own, finer tests.

use serde_json::json;

use crate::support::{System, assert_has, each};

#[test]
fn branches_items_and_a_nested_workflow_join_once() {
    let system = System::new(
        r#"agents.echo.binary = "test-agent"
        agents.join.binary = "test-agent"
        workflows.wrap = { output = "<{{ steps.a.output }}>", steps = [{ id = "a", agent = "echo" }] }
        workflows.flow.steps = [
          { id = "words", agent = "wrap", for_each = "input.words", when = "item != 'skip'", max_parallel = 2 },
          { id = "never", agent = "echo", needs = [], when = "input.extra is defined" },
          { id = "count", agent = "echo", needs = [], input = "{{ input.words | length }}" },
          { id = "join", agent = "join", needs = ["words", "never", "count"] },
        ]"#,
    );
    let _processes = system.start(&["echo", "join"]);
    let report = system.run("flow", json!({"words": ["a", "skip", "{{ 1 + 1 }}"]}));
    assert_eq!(report["output"], json!({"words": ["<a>", null, "<{{ 1 + 1 }}>"], "never": null, "count": 3}));
    assert_eq!((&report["status"], system.ran("join", "start").len()), (&json!("complete"), 1));
}

#[test]
fn a_gate_passes_adds_a_caveat_falls_back_or_halts() {
    let system = System::new(
        r#"agents.quick.binary = "test-agent"
        agents.careful.binary = "test-agent"
        [[workflows.flow.steps]]
        id = "ask"
        agent = "quick"
        input = { confidence = "{{ input[0] }}", output = "quick" }
        gate.retry_below = 0.6
        gate.caveat_below = 0.8
        gate.fallback = { agent = "careful", input = { confidence = "{{ input[1] }}", output = "careful" } }"#,
    );
    let _processes = system.start(&["quick", "careful"]);
    let cases = [
        ([0.8, 0.0], json!(["complete", "quick", 0.8, []]), "passes the gate"),
        ([0.6, 0.0], json!(["complete", "quick", 0.6, ["ask: confidence 0.6 is below 0.8"]]), "with a caveat"),
        ([0.5, 0.9], json!(["complete", "careful", 0.9, []]), "trying again with `careful`"),
        ([0.5, 0.4], json!(["failed", null, null, []]), "halting"),
    ];
    for (confidences, ending, decision) in cases {
        let report = system.run("flow", json!(confidences));
        assert_eq!(json!([report["status"], report["output"], report["confidence"], report["caveats"]]), ending);
        assert_has(&report["decisions"].to_string(), &[decision]);
    }
}

#[test]
fn an_exhausted_loop_escalates_and_a_person_may_ask_for_more_or_accept() {
    let system = System::new(
        r#"agents.echo.binary = "test-agent"
        workflows.flow.steps = [
          { id = "write", agent = "echo", input = "{{ revision.round }}" },
          { id = "review", agent = "echo", revise = { from = "write", while = "output < 9", max = 2, exhausted = "escalate" } },
        ]"#,
    );
    let _processes = system.start(&["echo"]);
    let report = system.muster(&["run", "flow", "--id", "r", "--json"]).expect(3).json();
    assert_eq!(each(&report["waiting"], "/payload"), json!([2]));
    system.muster(&["escalations", "resolve", "r", "--retry"]).expect(0);
    assert_eq!(each(&system.watch("r")["waiting"], "/payload"), json!([3]));
    system.muster(&["escalations", "resolve", "r", "--accept"]).expect(0);
    assert_eq!(system.watch("r")["output"], 3);
}

#[test]
fn retry_reuses_finished_steps_and_items() {
    let system = System::new(
        r#"agents.first.binary = "test-agent"
        agents.picky.exec = ["sh", "-c", "read -r n; echo $n >> seen; [ $n != 2 -o -e mended ] || exit 65; echo $n"]
        workflows.inner.steps = [{ id = "each", agent = "picky", for_each = "input", max_parallel = 1 }]
        workflows.flow.steps = [{ id = "list", agent = "first" }, { id = "work", agent = "inner" }]"#,
    );
    let _processes = system.start(&["first", "picky"]);
    system.muster(&["run", "flow", "--input", "[1, 2, 3]", "--id", "r"]).expect(1);
    system.write("mended", "");
    let again = system.muster(&["runs", "retry", "r", "--json"]).expect(0).json();
    assert_eq!((&again["output"], system.read("seen").as_str()), (&json!([1, 2, 3]), "1\n2\n2\n3\n"));
    assert_eq!(system.show("r")["status"], "failed");

    let again = again["run_id"].as_str().unwrap();
    assert_has(&system.muster(&["runs", "retry", again, "--from", "wrok"]).expect(2).stderr, &["did you mean `work`"]);
    system.write("seen", "");
    system.muster(&["runs", "retry", again, "--from", "work"]).expect(0);
    assert_eq!((system.read("seen").as_str(), system.ran("first", "start").len()), ("1\n2\n3\n", 1));
}
