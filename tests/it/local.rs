//! Projects without `NATS_URL`: the system that a command starts for itself, and `muster dev`.

mod env_file;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{NATS_SERVER, System, assert_has, eventually, program};

fn project() -> System {
    let system = System::empty();
    system.write_manifest(&format!(
        r#"agents.echo = {{ binary = {:?}, env = {{ AGENT = "echo" }} }}
        workflows.signed.steps = [{{ id = "a", agent = "echo", approve = "after" }}, {{ id = "b", agent = "echo" }}]
        workflows.brief = {{ deadline = "2s", steps = [{{ id = "a", agent = "echo", approve = "before" }}] }}
        "#,
        program("test-agent")
    ));
    system
}

/// The command lines of the processes that work in the project's folder. It finds none where there is no `/proc`.
fn processes(system: &System) -> Vec<String> {
    let root = system.path("").canonicalize().unwrap();
    let all = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let ours = all.filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(&root)));
    ours.filter_map(|process| std::fs::read_to_string(process.join("cmdline")).ok()).collect()
}

#[track_caller]
fn await_no_process(system: &System) {
    eventually("no process is left", || processes(system).is_empty().then_some(()));
}

#[test]
fn commands_at_once_share_one_system_which_ends_with_the_last() {
    let system = project();
    let runs = [(); 3].map(|()| system.spawn(&["run", "echo", "--input", r#"{"wait_for": "go"}"#]));
    let starts = system.await_starts("echo", 3);
    assert!(starts.iter().all(|start| start["pid"] == starts[0]["pid"]));
    if cfg!(target_os = "linux") {
        assert_eq!(processes(&system).iter().filter(|line| line.contains("nats-server")).count(), 1);
    }
    assert_has(&system.muster(&["run", "echo", "--detach"]).expect(2).stderr, &["muster dev"]);

    system.write("go", "");
    for run in runs {
        run.finish().expect(0);
    }
    await_no_process(&system);
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"].as_array().unwrap().len(), 3);
    assert_eq!(processes(&system), [""; 0]);
}

#[test]
fn a_command_waits_for_a_broker_that_dies_before_it_has_connected() {
    // The first server says where it listens only when it is dead, and its end is seen a second later.
    const DIES_ONCE: &str = r#"#!/bin/sh
        if [ "$1" != --addr ] || [ -e first.log ]; then exec "$REAL_SERVER" "$@"; fi
        "$REAL_SERVER" "$@" 2>first.log &
        until grep -qs "Server is ready" first.log; do sleep 0.05; done
        kill -9 $! && wait
        cat first.log
        sleep 1
    "#;
    let mut system = project();
    system.write("server", DIES_ONCE);
    std::fs::set_permissions(system.path("server"), Permissions::from_mode(0o755)).unwrap();
    system.env.push(("REAL_SERVER".into(), NATS_SERVER.display().to_string()));
    system.env.push(("NATS_SERVER_BIN".into(), system.path("server").display().to_string()));
    assert_eq!(system.muster(&["run", "echo", "hi"]).expect(0).stdout, "hi\n");
    assert_has(&system.read(".muster/local.log"), &["the broker is back"]);
}

#[test]
fn an_interrupted_or_killed_command_leaves_its_run_and_no_process() {
    let system = project();
    for (starts, signal) in [(1, Signal::INT), (2, Signal::KILL)] {
        let run = system.spawn(&["run", "echo", "--input", r#"{"wait_for": "go"}"#, "--id", "kept"]);
        system.await_starts("echo", starts);
        run.signal(signal);
        let ended = run.finish();
        if signal == Signal::INT {
            assert_has(&ended.expect(130).stderr, &["muster runs watch kept"]);
        }
        await_no_process(&system);
    }
    system.write("go", "");
    assert_eq!(system.watch("kept")["status"], "complete");
}

#[test]
fn approve_stays_to_watch_and_cancel_needs_no_running_system() {
    let system = project();
    for id in ["yes", "no"] {
        assert_has(&system.muster(&["run", "signed", "hi", "--id", id]).expect(3).stderr, &["muster runs approve"]);
    }
    assert_eq!(system.muster(&["runs", "approve", "yes"]).expect(0).stdout, "hi\n");
    assert_eq!(system.muster(&["runs", "cancel", "no", "--json"]).expect(0).json()["status"], "cancelled");
    assert_eq!(system.ran("echo", "start").len(), 3);
    assert_eq!(processes(&system), [""; 0]);
}

#[test]
fn an_answer_lets_a_nested_run_finish_that_work_while_it_still_waits_for_another() {
    let system = System::empty();
    system.write_manifest(
        "agents.slow.exec = ['sh', '-c', 'sleep 1; cat >> done.log; echo 1']
        workflows.inner.steps = [
            { id = 'a', agent = 'slow', approve = 'before', input = 'a' },
            { id = 'b', agent = 'slow', approve = 'before', input = 'b', needs = [] },
        ]
        workflows.outer.steps = [{ id = 'inner', agent = 'inner' }]",
    );
    system.muster(&["run", "outer", "--id", "r"]).expect(3);
    system.muster(&["runs", "approve", "r", "--step", "b"]).expect(3);
    assert_eq!(system.read("done.log").trim(), "\"b\"");
}

#[test]
fn watching_a_parked_run_applies_a_deadline_that_passed_while_nothing_ran() {
    let system = project();
    system.muster(&["run", "brief", "--id", "late"]);
    let report = eventually("the run fails", || Some(system.watch("late")).filter(|run| run["status"] == "failed"));
    assert_eq!(report["errors"][0]["code"], "deadline");
}

#[test]
fn an_agent_that_cannot_start_is_named() {
    let system = System::empty();
    system.write_manifest("agents.gone.exec = [\"./gone.sh\"]\nagents.quits.binary = \"false\"\n");
    assert_has(&system.muster(&["run", "gone"]).expect(2).stderr, &["`gone` cannot start", "./gone.sh"]);
    assert_has(&system.muster(&["run", "quits"]).expect(1).stderr, &["`quits` does not start"]);
    await_no_process(&system);
}

#[test]
fn dev_stops_when_its_data_is_removed_or_replaced() {
    for folder in [".muster", ".muster/jetstream"] {
        let system = project();
        let dev = system.spawn(&["dev"]);
        dev.await_log("the replica is ready");
        std::fs::rename(system.path(folder), system.path("moved")).unwrap();
        std::fs::create_dir(system.path(folder)).unwrap();
        dev.await_log("removed or replaced");
        dev.finish().expect(1);
    }
}

#[test]
fn dev_serves_commands_restarts_what_dies_and_follows_edits() {
    let system = project();
    let dev = system.spawn(&["dev"]);
    dev.await_log("the replica is ready");
    assert_eq!(system.watch(&system.submit("echo", json!(1)))["output"], 1);
    assert_has(&system.muster(&["dev"]).stderr, &["already"]);

    let pid = |start: &Value| Pid::from_raw(start["pid"].as_i64().unwrap() as i32).unwrap();
    kill_process(pid(&system.ran("echo", "start")[0]), Signal::KILL).unwrap();
    assert_eq!(system.run("echo", json!(2))["output"], 2);

    system.write("muster.toml", system.read("muster.toml") + "agents.added.exec = [\"cat\"]\n");
    assert_eq!(system.run("added", json!(3))["output"], 3);

    dev.signal(Signal::INT);
    dev.finish().expect(0);
    await_no_process(&system);
}

#[test]
fn each_template_runs_as_it_is_and_overwrites_nothing() {
    for (template, args) in [("exec", ["words", "to be or not to be"]), ("brief", ["brief", "Which nats-server?"])] {
        let system = System::empty();
        system.muster(&["init", "My Project", "--template", template]).expect(0);
        let inside = |args: &[&str]| system.muster(&[args, &["--manifest", "My Project"]].concat());
        assert_eq!(inside(&["check", "--json"]).expect(0).json()["findings"], json!([]));
        assert_has(&inside(&["run", args[0], args[1]]).expect(0).stdout, &[&args[1][6..8]]);

        system.write("My Project/muster.toml", "mine");
        assert_has(&system.muster(&["init", "My Project"]).expect(2).stderr, &["exists already"]);
        assert_eq!(system.read("My Project/muster.toml"), "mine");
    }
    let system = System::empty();
    system.write("count.py", "mine");
    system.muster(&["init", "--template", "exec"]).expect(2);
    assert_eq!((system.read("count.py"), system.path("muster.toml").exists()), ("mine".to_owned(), false));
}
