//! Handlers and contracts that change while their runs wait.

use serde_json::{Value, json};

use super::{
    KINDS, await_status, call, calls_made, gated, gives, manifest, project, script, signal, started, status_of, with,
};
use crate::support::{System, assert_has, completed, each, eventually};

/// Starts a run whose script is in a file, and waits until its handler is suspended at the signal `go`.
fn begin(system: &System, steps: Value) -> String {
    deploy(system, steps);
    let run = system.submit("code", script(json!("script.json")));
    eventually("it is suspended at `go`", || {
        let report = system.show(&run);
        let is_at_go = each(&report["suspended"], "/name").as_array().unwrap().contains(&json!("go"));
        (is_at_go && status_of(&report, "code") == "suspended").then_some(())
    });
    run
}

fn deploy(system: &System, steps: Value) {
    system.write("script.json", steps.to_string());
}

fn go() -> Value {
    json!({"wait_for": "go"})
}

fn resolve(system: &System, run: &str, ruling: &str) -> Value {
    system.muster(&["escalations", "resolve", run, ruling]).expect(0);
    system.watch(run)
}

#[test]
fn calls_are_added_and_removed_and_a_duration_changes() {
    for kind in KINDS {
        let (mut all, system) = started(kind, "");
        let nap = |time: &str| json!({"sleep": "nap", "for": time});
        let beside = json!({"all": [[gated("open", 0)], [go()]]});
        deploy(&system, json!([gives("removed", 1), gives("kept", 2), nap("10ms"), beside]));
        let run = system.submit("code", script(json!("script.json")));
        system.await_starts("echo", 3);
        all.swap_remove(1).stop().expect(0);
        let _new = system.agent("code");
        deploy(&system, json!([gives("added", 3), gives("kept", 2), nap("1h"), with(go(), "timeout", "1h")]));
        signal(&system, &run, "go", json!(4));
        let report = system.watch(&run);
        assert_eq!(status_of(&report, "open"), "cancelled");
        assert_eq!((completed(report), calls_made(&system)), (json!([3, 2, null, 4]), 4));
    }
}

#[test]
fn a_replay_that_is_never_idle_gets_past_a_removed_call() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let run = begin(&system, json!([gives("removed", 1), gives("kept", 2), go()]));
        deploy(&system, json!([{"all": [[gives("kept", 2), go(), {"mark": "past"}], [{"until": "done"}]]}]));
        signal(&system, &run, "go", json!(3));
        eventually("the replay has its results", || system.ran("code", "past").pop());
        system.write("done", "");
        assert_eq!(completed(system.watch(&run))[0][0], json!([2, 3, null]));
    }
}

#[test]
fn branches_that_wait_for_one_name_keep_their_signals_in_a_replay() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let branch = |gate: &str| json!([{"wait_for": gate}, {"wait_for": "same"}]);
        let run = begin(&system, json!([{"all": [branch("late"), branch("go")]}, {"wait_for": "end"}]));
        for (gate, payload, next) in [("go", "A", "late"), ("late", "B", "end")] {
            signal(&system, &run, "same", json!(payload));
            signal(&system, &run, gate, json!(gate));
            await_status(&system, &run, if gate == "go" { "same" } else { "same.2" }, "complete");
            let is_at_next = || (each(&system.show(&run)["suspended"], "/name") == json!([next])).then_some(());
            eventually("only the next wait is open", is_at_next);
        }
        signal(&system, &run, "end", json!(0));
        assert_eq!(completed(system.watch(&run))[0], json!([["late", "B"], ["go", "A"]]));
    }
}

#[test]
fn another_input_under_a_recorded_name_goes_to_a_person() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let run = begin(&system, json!([gives("pay", "old"), go()]));
        deploy(&system, json!([gives("pay", "new"), go()]));
        signal(&system, &run, "go", json!(0));
        let wait = system.watch(&run)["waiting"][0].take();
        assert_eq!(wait["cause"], "changed_operation");
        assert_has(&wait["payload"].to_string(), &["\"old\"", "\"new\""]);
        assert_eq!(resolve(&system, &run, "--retry")["waiting"][0]["cause"], "changed_operation");
        deploy(&system, json!([gives("pay", "old"), go()]));
        assert_eq!(completed(resolve(&system, &run, "--retry")), json!(["old", 0]));
        assert_eq!(calls_made(&system), 1);
    }
}

#[test]
fn a_person_accepts_the_recorded_call_for_an_input_that_differs_in_every_replay() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let run = begin(&system, json!([call("pay", json!("$random")), go(), {"sleep": "replay", "for": "1s"}]));
        signal(&system, &run, "go", json!(0));
        let report = system.watch(&run);
        assert_eq!(report["waiting"][0]["cause"], "changed_operation");
        let output = completed(resolve(&system, &run, "--accept"));
        assert_eq!((&output[0], calls_made(&system)), (&report["results"][0]["output"], 1));
    }
}

#[test]
fn a_result_of_the_wrong_type_goes_to_a_person_and_a_retry_keeps_the_call() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        deploy(&system, json!([with(gives("count", "seven"), "number", true)]));
        let report = system.run("code", script(json!("script.json")));
        let wait = &report["waiting"][0];
        assert_eq!(wait["cause"], "unreadable_result", "{report:#}");
        let supplied = system.muster(&["escalations", "resolve", wait["id"].as_str().unwrap(), "--payload", "7"]);
        assert_has(&supplied.expect(2).stderr, &["--retry or --fail"]);
        assert_has(wait["reason"].as_str().unwrap(), &["`count`"]);
        deploy(&system, json!([gives("count", "seven")]));
        assert_eq!(completed(resolve(&system, report["run_id"].as_str().unwrap(), "--retry")), json!(["seven"]));
        assert_eq!(calls_made(&system), 1);
    }
}

#[test]
fn a_stored_result_is_read_through_its_contract_and_migrations() {
    const V1: &str = r#"{"type": "object", "required": ["text"], "properties": {"text": {"type": "string"}}}"#;
    const V2: &str = r#"{"type": "object", "required": ["body"],
        "properties": {"body": {"type": "string"}, "lang": {"type": "string", "default": "en"}}}"#;
    for kind in KINDS {
        let system = project(kind, "");
        system.write("contracts/note/1.0.0.json", V1);
        system.write_manifest(&manifest(kind, "agents.echo.produces = 'note@1'"));
        let (_others, old) = (system.start(&["echo"]), system.agent("code"));
        let run = begin(&system, json!([gives("write", json!({"text": "hi"})), go()]));
        old.stop().expect(0);

        system.write("contracts/note/2.0.0.json", V2);
        system.write_manifest(&manifest(kind, "agents.echo.produces = 'note@2'"));
        let unprepared = system.agent("code");
        signal(&system, &run, "go", json!(0));
        await_status(&system, &run, "code", "waiting");
        let wait = system.show(&run)["waiting"][0].take();
        assert_eq!(wait["cause"], "unreadable_result");
        assert_eq!(each(&wait["mismatches"], "/path"), json!(["$.body"]));
        assert_has(wait["reason"].as_str().unwrap(), &["`write`"]);
        unprepared.stop().expect(0);

        system.write("contracts/note/1-to-2.json", r#"{"steps": [{"rename": "text", "to": "body"}]}"#);
        let _new = system.agent("code");
        assert_eq!(completed(resolve(&system, &run, "--retry"))[0], json!({"body": "hi", "lang": "en"}));
        assert_eq!(calls_made(&system), 1);
    }
}
