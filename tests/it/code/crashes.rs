//! Processes that die or freeze in the middle of a handler. No recorded call is made twice.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{
    KINDS, NEVER_SUSPEND, RUST, WORKER, await_status, call, calls_made, gated, gives, project, script, started,
};
use crate::support::{System, completed, eventually};

/// Starts a handler, and waits until it is in its second call.
fn begin(system: &System) -> String {
    let run = system.submit("code", script(json!([gives("a", 1), gated("b", 2), gives("a", 1)])));
    system.await_starts("echo", 2);
    run
}

#[track_caller]
fn finish(system: &System, run: &str) {
    system.write("b", "");
    assert_eq!((completed(system.watch(run)), calls_made(system)), (json!([1, 2, 1]), 3));
}

#[test]
fn an_agent_is_killed() {
    for kind in KINDS {
        let system = project(kind, NEVER_SUSPEND);
        let (_others, victim) = (system.start(&["echo"]), system.agent("code"));
        let run = begin(&system);
        drop(victim);
        let _next = system.agent("code");
        system.await_starts("code", 2);
        finish(&system, &run);
    }
}

#[test]
fn a_worker_is_killed() {
    let (_all, system) = started(WORKER, NEVER_SUSPEND);
    let run = begin(&system);
    let pid = system.ran("code", "start")[0]["pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    system.await_starts("code", 2);
    finish(&system, &run);
}

#[test]
fn the_leader_is_killed_and_the_handler_goes_on_without_a_replay() {
    for kind in KINDS {
        let (mut all, system) = started(kind, NEVER_SUSPEND);
        let run = begin(&system);
        drop(all.remove(0));
        system.write("b", "");
        let _next = system.leader();
        finish(&system, &run);
        assert_eq!(system.ran("code", "start").len(), 1);
    }
}

#[test]
fn what_is_asked_while_no_leader_runs_is_asked_again() {
    for (kind, limit) in KINDS.into_iter().flat_map(|kind| [(kind, NEVER_SUSPEND), (kind, "")]) {
        let (mut all, system) = started(kind, limit);
        let run = system.submit("code", script(json!([{"until": "go"}, {"mark": "asks"}, gives("a", 1)])));
        system.await_starts("code", 1);
        drop(all.remove(0));
        system.write("go", "");
        eventually("it asks", || system.ran("code", "asks").pop());
        let _next = system.leader();
        assert_eq!((completed(system.watch(&run))[2].take(), calls_made(&system)), (json!(1), 1));
    }
}

#[test]
fn the_broker_is_restarted() {
    let (_all, mut system) = started(RUST, NEVER_SUSPEND);
    let run = begin(&system);
    system.kill_broker();
    system.start_broker(&[]);
    finish(&system, &run);
}

#[test]
fn a_second_live_copy_joins_the_operations_of_the_first() {
    for kind in KINDS {
        let system = project(kind, NEVER_SUSPEND);
        let (_others, frozen) = (system.start(&["echo"]), system.agent("code"));
        let rounds = json!({"repeat": 20, "do": [call("step", json!("$n"))]});
        let steps = json!([gives("a", 1), {"until": "go"}, rounds, {"mark": "looped"}, gated("last", 2)]);
        let run = system.submit("code", script(steps));
        await_status(&system, &run, "a", "complete");
        frozen.signal(Signal::STOP);
        let _second = system.agent("code");
        system.await_starts("code", 2);
        frozen.signal(Signal::CONT);
        system.write("go", "");
        eventually("both copies are through the loop", || (system.ran("code", "looped").len() == 2).then_some(()));
        system.write("last", "");
        let output = completed(system.watch(&run));
        assert_eq!(output[2], (0..20).map(|n| json!([{"n": n}])).collect::<Value>());
        assert_eq!(calls_made(&system), 22);
    }
}
