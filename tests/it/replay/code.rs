//! Replays of agents that have code of their own.

use serde_json::json;

use super::{case_of, listed, record, replay, with_workers, workers};
use crate::support::api::Api;
use crate::support::{System, assert_has, completed, each, eventually};

#[test]
fn every_kind_of_operation_is_answered_from_the_recording_and_nothing_is_undone() {
    let agents = "agents.code = { binary = 'test-agent', calls = ['echo', 'cleaner'] }
        agents.echo.binary = 'test-agent'
        agents.cleaner.binary = 'test-agent'";
    let system = System::new(&format!("limits.suspend_after = '10m'\n{agents}"));
    let mut processes = system.start(&["code", "echo", "cleaner"]);
    let echo =
        |name: &str, input| json!({"call": name, "target": "echo", "input": input, "undo": "cleaner", "catch": true});
    let script = json!({"script": [
        echo("a", json!({"output": 1})),
        echo("b", json!({"fail": true})),
        {"ask": "q", "question": "Well?"},
        {"wait_for": "go"},
        {"wait_for": "never", "timeout": "1ms"},
        {"first": "race", "of": [{"wait_for": "late"}, echo("c", json!({"output": 3})), {"sleep": "long", "for": "1d"}]},
        {"sleep": "nap", "for": "1d"},
    ]});
    record(&system, "code", "all", script, &[]);
    system.muster(&["runs", "answer", "all", "--input", "\"fine\""]).expect(0);
    system.muster(&["runs", "signal", "all", "go", "--input", "7"]).expect(0);
    eventually("it sleeps", || (each(&system.show("all")["suspended"], "/name") == json!(["nap"])).then_some(()));
    system.muster(&["runs", "wake", "all"]).expect(0);
    assert_eq!(completed(system.watch("all"))[5], json!(["c", 3]));
    record(&system, "code", "undone", json!({"script": [echo("a", json!({})), {"fail": true}]}), &[]);
    let random = json!({"call": "r", "target": "echo", "input": "$random", "catch": true});
    completed(record(&system, "code", "random", json!({"script": [random]}), &[]));
    let started = ["echo", "cleaner"].map(|agent| system.ran(agent, "start").len());
    assert_eq!(started[1], 1);

    let replayed = replay(&system, "code --yes", 1);
    assert_eq!(case_of(&replayed, "all")["findings"], json!([]), "{replayed:#}");
    let undone = case_of(&replayed, "undone");
    assert_eq!((&undone["findings"], &undone["after"]["status"]), (&json!([]), &json!("failed")));
    assert_eq!(case_of(&replayed, "random")["findings"], json!(["unrecorded"]));

    // The answers also hold for a handler that starts again after each.
    processes.remove(1).stop();
    system.write_manifest(&format!("limits.suspend_after = '0s'\n{agents}"));
    let _code = system.agent("code");
    assert_eq!(case_of(&replay(&system, "code --yes", 1), "all")["findings"], json!([]));
    assert_eq!(["echo", "cleaner"].map(|agent| system.ran(agent, "start").len()), started);

    let run = undone["run_id"].as_str().unwrap();
    assert_has(&system.muster(&["runs", "retry", run]).expect(2).stderr, &["part of a replay"]);
}

const KEEPER: &str = r#"
def keeper(task):
    with open("seen.log", "a") as log:
        print(task.is_replay, task.session_id, task.session_state.get("n", 0), task.history(), file=log)
    while task.input == "hold" and not task.is_replay and not os.path.exists("go"):
        time.sleep(0.02)
    task.session_state["n"] = task.session_state.get("n", 0) + (10 if task.is_replay else 1)
    task.add_turn(task.input)
    task.talk("listener", "hello")
    return {"said": task.input, "at": time.time()}
"#;

#[test]
fn a_handler_is_told_and_sees_its_old_session_and_changes_no_session_key_or_memory() {
    let manifest = "agents.keeper.history = 5
        agents.keeper.talks_to = ['listener']
        agents.keeper.per_key = { key = 'session_id', when_full = 'replace' }
        agents.listener.binary = 'test-agent'";
    let system = with_workers(&format!("{}{manifest}", workers(&["keeper"])), KEEPER, &[]);
    let _processes = system.start(&["keeper", "listener"]);
    let whose = ["--session", "s", "--label", "customer=ada"];
    for id in ["one", "two"] {
        completed(record(&system, "keeper", id, json!(id), &whose));
    }
    record(&system, "keeper", "held", json!("hold"), &[&whose[..], &["--detach"]].concat());
    eventually("the third run has the key", || (system.read("seen.log").lines().count() == 3).then_some(()));

    let refused = system.muster(&["replay", "keeper"]).expect(2);
    assert_has(&refused.stdout, &["2 recorded inputs"]);
    assert_has(&refused.stderr, &["cannot stop", "--yes"]);
    assert_eq!(system.read("seen.log").lines().count(), 3);

    let replayed = replay(&system, "keeper --yes --ignore $.at --concurrency 1", 0);
    let change = json!([{"path": "session_state.n", "field": "session_state.n", "before": 2, "after": 11}]);
    assert_eq!(case_of(&replayed, "two")["changes"], change);
    system.write("go", "");
    completed(system.watch("held"));
    completed(record(&system, "keeper", "four", json!("four"), &whose));
    let seen = system.read("seen.log");
    let expected = ["True s 1 ['one']", "True s 0 []", "False s 3 ['one', 'two', 'hold']"];
    assert_eq!(seen.lines().skip(3).collect::<Vec<_>>(), expected);
    assert_eq!(system.muster(&["messages", "--json"]).json()["messages"].as_array().unwrap().len(), 4);
    assert_eq!(listed(&system, &["--label", "customer=ada"]), ["four", "held", "one", "two"]);

    let api = Api::serve(&system);
    let route = format!("replays/{}", replayed["replay_id"].as_str().unwrap());
    assert_eq!(api.get("replays").expect(200)["replays"], json!([api.get(&route).expect(200)]));
    assert_eq!(api.get(&format!("{route}/cases?finding=changed")).expect(200)["cases"], replayed["cases"]);
    assert_eq!(api.get(&format!("{route}/cases?finding=same")).expect(200)["total"], 0);
    api.get(&format!("{route}/cases?finding=chnged")).expect(400);
    let case = format!("{route}/cases/{}", case_of(&replayed, "two")["run_id"].as_str().unwrap());
    let detail = api.get(&case).expect(200);
    assert_eq!((&detail["input"], &detail["before_output"]), (&json!("two"), &system.show("two")["output"]));
    assert!(detail["after_output"]["at"].as_f64() > detail["before_output"]["at"].as_f64());

    let forgotten = system.muster(&["forget", "--label", "customer=ada", "--yes", "--json"]).expect(0).json();
    assert_eq!(forgotten["removed"]["runs"], 6);
    api.get(&case).expect(404);
    assert_eq!(api.get(&format!("{route}/cases")).expect(200)["total"], 0);
}

#[test]
fn a_wrong_command_is_told_why_and_no_input_does_not_pass() {
    let system =
        System::new("agents.echo.binary = 'test-agent'\nworkflows.flow.steps = [{ id = 'a', agent = 'echo' }]");
    let _leader = system.leader();
    for (words, expected) in [
        ("echo --yes", "no recorded input"),
        ("eco --yes", "did you mean `echo`"),
        ("eco --cancel", "did you mean `echo`"),
        ("flow", "with --target flow: echo"),
        ("echo --with flow", "starts no later step"),
        ("echo --judge nobody", "nobody"),
        ("echo --ignore id", "'$.id'"),
        ("echo --ignore-argument reason", "refund.reason"),
        ("echo --since soon", "1d"),
        ("echo --fail-on worse", "unrecorded"),
    ] {
        let args: Vec<&str> = ["replay"].into_iter().chain(words.split(' ')).collect();
        assert_has(&system.muster(&args).expect(2).stderr, &[expected]);
    }
}

const CALLER: &str = r#"
def caller(task):
    if task.input == "fail":
        raise muster.Permanent("broken" if task.is_replay else "out of stock")
    if task.is_replay and task.input == "signal":
        task.wait_for("go")
    return task.call("told", "callee", {}) if task.is_replay else None

def callee(task):
    return task.is_replay
"#;

#[test]
fn a_live_call_is_real_to_its_callee_a_live_wait_ends_the_command_and_another_error_is_a_change() {
    let manifest = format!("{}agents.caller.calls = ['callee']", workers(&["caller", "callee"]));
    let system = with_workers(&manifest, CALLER, &[]);
    let _processes = system.start(&["caller", "callee"]);
    for input in ["call", "signal", "fail"] {
        record(&system, "caller", input, json!(input), &[]);
    }
    let replayed = replay(&system, "caller --yes --live --fail-on failed", 3);
    assert_eq!(each(&case_of(&replayed, "call")["changes"], "/after"), json!([false]));
    assert_eq!(each(&case_of(&replayed, "fail")["changes"], "/path"), json!(["error.message"]));
    assert_eq!(system.show(replayed["waiting"][0].as_str().unwrap())["suspended"][0]["name"], "go");
}

const PAYERS: &str = r#"
def careful(task):
    return task.approve("pay", "pay", {"amount": 30})

def generous(task):
    return task.approve("pay", "pay", {"amount": 31})

def careless(task):
    return {"amount": 30}
"#;

#[test]
fn a_handler_that_drops_an_approval_is_found_and_none_gets_one_for_other_arguments() {
    let names = ["careful", "generous", "careless"];
    let system = with_workers(&workers(&names), PAYERS, &[]);
    let _processes = system.start(&names);
    record(&system, "careful", "paid", json!({}), &[]);
    system.muster(&["runs", "approve", "paid"]).expect(0);
    assert_eq!(completed(system.watch("paid")), json!({"amount": 30}));

    let dropped = system.muster(&["replay", "careful", "--with", "careless", "--yes"]).expect(1);
    assert_has(&dropped.stdout, &[r#"no longer: an approval of pay {"amount":30}"#]);
    let other = replay(&system, "careful --with generous --yes --ignore-argument pay.amount", 0);
    assert_eq!(system.show(other["cases"][0]["run_id"].as_str().unwrap())["output"], json!({"amount": 30}));
}
