//! Sessions: their states, histories and snapshots, and `limits.session_retention`.

use serde_json::{Value, json};

use super::{MARKER, assert_nowhere, assert_stored_in, ended, filled_with, forget};
use crate::support::model::{ScriptedModel, text};
use crate::support::peer::Peer;
use crate::support::{System, assert_has, completed, eventually};

/// `bot` has a history, and `doomed` fails after a turn of `bot`. `set` changes the state, and gives its context.
fn project(model: &ScriptedModel, limits: &str) -> System {
    System::new(&format!(
        r#"{limits}
        {}
        agents.bot = {{ model = "m", history = 20 }}
        agents.echo.binary = "test-agent"
        agents.set.exec = ["sh", "-c", 'cat > "$MUSTER_STATE_FILE"; cat "$MUSTER_CONTEXT_FILE"']
        workflows.doomed.steps = [{{ id = "bot", agent = "bot" }}, {{ id = "fail", agent = "echo", input.fail = true }}]
        "#,
        model.tables(&["m"])
    ))
}

fn run_in(system: &System, session: &str, target: &str, input: Value) -> Value {
    system.muster(&["run", target, "--input", &input.to_string(), "--session", session, "--json"]).json()
}

#[test]
fn a_session_loses_its_state_its_history_and_the_turns_of_failed_runs() {
    let model = ScriptedModel::new(|_, _| text("noted"));
    let system = project(&model, "");
    let _processes = system.start(&["bot", "echo", "set"]);
    let peer = Peer::new(&system);
    completed(run_in(&system, "s.t", "bot", json!("of another session")));
    completed(run_in(&system, "s", "set", json!({"session_state": {"notes": filled_with(MARKER, 20_000)}})));
    for _ in 0..10 {
        completed(run_in(&system, "s", "bot", json!(MARKER)));
    }
    assert_eq!(run_in(&system, "s", "doomed", json!(format!("{MARKER} again")))["status"], "failed");
    assert_stored_in(&peer, MARKER, &["blob", "log"]);
    assert_eq!(peer.stored("index.session.s").len(), 1);

    let held = ["run", "echo", "--input", r#"{"wait_for": "go"}"#, "--session", "s", "--id", "held", "--detach"];
    system.muster(&held).expect(0);
    assert_has(&system.muster(&["forget", "--session", "s", "--yes"]).expect(2).stderr, &["`held` has not ended"]);
    system.write("go", "");
    ended(&system, "held");
    assert_eq!(forget(&system, &["--session", "s"])["removed"]["runs"], 13);
    assert_nowhere(&peer, MARKER);
    assert!(peer.stored("index.session.s").is_empty());

    for (session, seen) in [("s", "now"), ("s", "now\nnow"), ("s.t", "of another session\nnow")] {
        completed(run_in(&system, session, "bot", json!("now")));
        assert_eq!(model.asked("m").pop().unwrap().said_by("user"), seen);
    }
}

#[test]
fn an_idle_session_expires_and_one_with_an_unfinished_run_stays() {
    let model = ScriptedModel::new(|_, _| text("noted"));
    let system = project(&model, "limits.retention = '3s'\nlimits.session_retention = '1s'");
    let _processes = system.start(&["bot", "echo", "set"]);
    let peer = Peer::new(&system);
    system.muster(&["run", "echo", "--input", r#"{"wait_for": "go"}"#, "--session", "busy", "--detach"]).expect(0);
    completed(run_in(&system, "busy", "set", json!({"session_state": {"name": "still here"}})));
    completed(run_in(&system, "idle", "bot", json!(MARKER)));
    assert_eq!(run_in(&system, "failed", "doomed", json!(MARKER))["status"], "failed");

    eventually("the sessions have expired", || peer.subjects_with(MARKER).is_empty().then_some(()));
    assert!(peer.stored("session.idle").is_empty());
    assert_eq!(completed(run_in(&system, "busy", "set", json!({})))["session_state"]["name"], "still here");
    system.write("go", "");
    peer.await_stored("session.>", 0);
}

#[test]
fn erasing_by_label_names_every_session_that_stays() {
    let model = ScriptedModel::new(|_, _| text("noted"));
    let system = project(&model, "");
    let _processes = system.start(&["echo"]);
    for number in 0..12 {
        system.muster(&["run", "echo", "--session", &format!("s{number}"), "--label", "customer=c"]).expect(0);
    }
    let erased = system.muster(&["forget", "--label", "customer=c", "--yes"]).expect(0).stdout;
    assert_eq!(erased.matches("muster forget --session s").count(), 12, "{erased}");
}
