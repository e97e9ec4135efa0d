//! The three states, and what a session keeps between its runs.

use serde_json::{Value, json};

use crate::support::model::{ScriptedModel, call, text};
use crate::support::peer::Peer;
use crate::support::{System, assert_has, completed, each, eventually};
use crate::teams::desk;

/// `set` makes the changes that are its input. Both answer with their context.
const STATEFUL: &str = r#"
agents.set = { exec = ["sh", "-c", 'cat > "$MUSTER_STATE_FILE"; cat "$MUSTER_CONTEXT_FILE"'], session_state.n = 0 }
agents.look.exec = ["sh", "-c", 'cat "$MUSTER_CONTEXT_FILE"']
agents.hold.binary = "test-agent"
workflows.held.steps = [
  { id = "set", agent = "set", input = { session_state = "{{ input.changes }}" } },
  { id = "hold", agent = "hold", input = "{{ input }}" },
]
"#;

fn run_in(system: &System, session: &str, target: &str, input: Value) -> Value {
    system.muster(&["run", target, "--input", &input.to_string(), "--session", session, "--json"]).json()
}

fn state_of(system: &System, session: &str) -> Value {
    completed(run_in(system, session, "set", json!({})))["session_state"].take()
}

#[test]
fn a_session_keeps_its_state_to_itself_and_beyond_its_runs() {
    let system = System::new(&format!("limits.retention = '1s'\n{STATEFUL}"));
    let _processes = system.start(&["set", "hold"]);
    let large = "x".repeat(40_000);
    let first = run_in(&system, "a.b", "set", json!({"session_state": {"n": 1, "large": large, "gone": true}}));
    assert_eq!(first["output"]["session_state"], json!({"n": 0}));
    assert_has(&first["decisions"].to_string(), &["changed `session_state`: n, large, gone"]);
    run_in(&system, "a.b", "set", json!({"session_state": {"gone": null}}));
    assert_eq!(run_in(&system, "a.b", "held", json!({"changes": {"n": 9}, "fail": true}))["status"], "failed");
    let peer = Peer::new(&system);
    eventually("the runs have expired", || peer.stored("log.>").is_empty().then_some(()));
    peer.put("session.a%2Eb", "junk");
    assert_eq!(state_of(&system, "a.b"), json!({"n": 1, "large": large}));
    assert_eq!(
        [state_of(&system, "a"), system.run("set", json!({}))["output"]["session_state"].take()],
        [json!({"n": 0}), json!({"n": 0})]
    );
}

#[test]
fn two_runs_of_a_session_do_not_overwrite_each_other() {
    let system = System::new(STATEFUL);
    let _processes = system.start(&["set", "hold"]);
    let runs = ["left", "right"].map(|key| {
        let input = json!({"changes": {key: true}, "wait_for": "go"}).to_string();
        system.spawn(&["run", "held", "--input", &input, "--session", "s"])
    });
    system.await_starts("hold", 2);
    system.write("go", "");
    runs.into_iter().for_each(|run| drop(run.finish().expect(0)));
    assert_eq!(state_of(&system, "s"), json!({"n": 0, "left": true, "right": true}));

    // A leader that dies just after it has written to the session writes again, perhaps after a later run.
    let peer = Peer::new(&system);
    let earlier = peer.stored("session.s");
    run_in(&system, "s", "set", json!({"session_state": {"left": false}}));
    for entry in earlier {
        peer.put(&entry.subject, entry.payload);
    }
    assert_eq!(state_of(&system, "s")["left"], false);
}

#[test]
fn each_state_reaches_as_far_as_it_should() {
    let all = |key: &str| json!({"session_state": {key: 1}, "team_session_state": {key: 1}, "workflow_session_state": {key: 1}});
    let model = ScriptedModel::new(move |asked, _| match asked.turn() {
        0 => crate::support::model::Say::Calls(["x", "y"].map(|key| ("change", all(key))).into()),
        1 => call("look", json!({"task": ""})),
        _ => text(asked.messages().last().unwrap()["content"].as_str().unwrap()),
    });
    let manifest = r#"
        agents.change = { exec = ["sh", "-c", 'tee "$MUSTER_STATE_FILE"'], accepts = "any@1" }
        teams.desk = { mode = "coordinate", model = "lead", members = ["change", "look"], team_session_state.t = 0 }
        workflows.flow.workflow_session_state.w = 0
        workflows.flow.output = { inside = "{{ steps.team.output }}", after = "{{ steps.after.output }}", w = "{{ workflow_session_state }}" }
        workflows.flow.steps = [{ id = "team", agent = "desk" }, { id = "after", agent = "set", input = { team_session_state.z = 1 } }]"#;
    let system = System::with_files(
        &format!("{}{STATEFUL}{manifest}", model.tables(&["lead"])),
        &[("contracts/any/1.0.0.json", r#"{"type": "object"}"#)],
    );
    let _processes = system.start(&["change", "look", "set"]);
    let report = run_in(&system, "s", "flow", json!("go"));
    assert_has(&report["decisions"].to_string(), &["did not change z: this run has no `team_session_state`"]);
    let output = completed(report);
    let states = |context: &Value| {
        json!([context["session_state"], context["team_session_state"], context["workflow_session_state"]])
    };
    let inside: Value = serde_json::from_str(output["inside"].as_str().unwrap()).unwrap();
    let with = |key: &str| json!({key: 0, "x": 1, "y": 1});
    assert_eq!((states(&inside), &inside["team"]["name"]), (json!([with("n"), with("t"), with("w")]), &json!("desk")));
    assert_eq!((states(&output["after"]), &output["w"]), (json!([with("n"), {}, with("w")]), &with("w")));
    assert_eq!(states(&completed(run_in(&system, "s", "look", json!({})))), json!([{"x": 1, "y": 1}, {}, {}]));
}

#[test]
fn a_bad_state_file_fails_the_task_with_the_remedy() {
    let system = System::new(STATEFUL);
    let _processes = system.start(&["set"]);
    assert_has(
        &system.run("set", json!({"sesion_state": {}}))["errors"].to_string(),
        &["MUSTER_STATE_FILE", "sesion_state", "such as"],
    );
}

#[test]
fn history_is_that_of_the_session_and_only_when_it_is_asked_for() {
    let cases = [
        ("", json!(["e"])),
        ("add_history_to_messages = true", json!(["b", "re b", "c", "re c", "d", "re d", "e"])),
        ("enable_team_history = true\nnum_history_runs = 1", json!(["d", "re d", "e"])),
    ];
    for (options, expected) in cases {
        let model = ScriptedModel::new(|asked, _| {
            text(format!("re {}", asked.messages().last().unwrap()["content"].as_str().unwrap()))
        });
        let system = desk(
            &model,
            &format!(
                "mode = 'coordinate'\nmembers = ['echo']\n{options}\n[[workflows.around.steps]]\nid = 'x'\nagent = 'desk'"
            ),
        );
        let _leader = system.leader();
        for (session, target, input) in [
            ("s", "desk", "a"),
            ("s", "desk", "b"),
            ("s", "around", "c"),
            ("s", "desk", "d"),
            ("other", "desk", "z"),
            ("s", "around", "e"),
        ] {
            completed(run_in(&system, session, target, json!(input)));
        }
        let sent = |number: usize| each(&json!(model.asked("lead")[number].messages()[1..]), "/content");
        assert_eq!((sent(4), sent(5)), (json!(["z"]), expected));
        let warned = system.muster(&["check"]).expect(0).stderr.contains("`enable_team_history` is deprecated");
        assert_eq!(warned, options.starts_with("enable_"));
    }
}
