//! Sleeps, `muster runs wake`, and all three kinds of waiting step across restarts.

use std::time::Duration;

use serde_json::json;

use super::{await_entries, ended, signal, system, time};
use crate::support::peer::Peer;
use crate::support::{System, assert_has, completed, each};

#[test]
fn a_sleep_passes_its_input_on_with_its_contract_and_never_ends_early() {
    let mut system = system(
        "agents.pick = { exec = ['cat'], produces = 'choice@1' }
        workflows.flow.steps = [
          { id = 'pick', agent = 'pick' },
          { id = 'seconds', sleep = '{{ input.item }}' },
          { id = 'text', sleep = '${PAUSE}' },
          { id = 'use', agent = 'echo' },
        ]
        workflows.wrong.steps = [{ id = 'nap', sleep = '{{ input }}' }]",
    );
    system.env.push(("PAUSE".into(), "200ms".into()));
    let _replicas = system.start(&["pick", "echo"]);
    let report = system.run("flow", json!({"item": 1}));
    assert_eq!(each(&report["steps"], "/kind"), json!(["agent", "sleep", "sleep", "agent"]));
    assert_eq!(each(&report["results"], "/contract"), json!(["choice@1.0.0", "choice@1.0.0", "choice@1.0.0", null]));
    let times = each(&report["results"], "/timestamp");
    assert!(time(&times[2]) >= time(&times[0]) + Duration::from_millis(1200));
    assert_eq!(completed(report), json!({"item": 1}));

    for duration in [json!("soon"), json!(-1), json!(null)] {
        let refused = system.muster(&["run", "wrong", "--input", &duration.to_string()]).expect(2);
        assert_has(&refused.stderr, &["`sleep`", "is not a duration"]);
    }
}

#[test]
fn a_wake_ends_the_sleeps_of_nested_runs_and_no_other_wait() {
    let system = system(
        "workflows.inner.steps = [{ id = 'nap', sleep = '1d' }]
        workflows.flow.steps = [
          { id = 'own', sleep = '1d' },
          { id = 'each', agent = 'inner', for_each = '[1, 2]', needs = [] },
          { id = 'paid', wait_for = 'paid', timeout = '1d', needs = [] },
        ]",
    );
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("flow", json!({}));
    let suspended = await_entries(&system, &run, "suspended", 4);
    assert_eq!(each(&suspended, "/step"), json!(["own", "paid", "each/nap", "each/nap"]));
    assert_eq!(each(&suspended, "/kind"), json!(["sleep", "signal", "sleep", "sleep"]));
    // A run that only waits holds no message, and so no lease.
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.show(&run)["status"], "running");

    system.muster(&["runs", "wake", &run]).expect(0);
    assert_eq!(await_entries(&system, &run, "suspended", 1)[0]["name"], "paid");
    assert_has(&system.muster(&["runs", "wake", &run]).expect(2).stderr, &["sleep"]);
    signal(&system, &run, "paid", json!(5)).expect(0);
    assert_eq!(completed(ended(&system, &run)), 5);
    system.muster(&["runs", "wake", &run]).expect(2);
}

#[test]
fn waiting_steps_in_nested_runs_and_lists_outlive_a_killed_leader_and_a_restart_of_the_broker() {
    let mut system = system(
        r#"workflows.inner.steps = [
          { id = "paid", wait_for = "paid-{{ input }}" },
          { id = "ask", ask = "Ship {{ input }}?" },
          { id = "naps", sleep = "{{ item }}", for_each = "['1s', '2s']" },
        ]
        workflows.inner.output = ["{{ steps.paid.output }}", "{{ steps.ask.output }}", "{{ steps.naps.output }}"]
        workflows.flow.steps = [{ id = "each", agent = "inner", for_each = "input" }]"#,
    );
    let mut leader = system.leader();
    let run = system.submit("flow", json!(["a", "b"]));
    let mut restart = |system: &mut System| {
        leader.signal(rustix::process::Signal::KILL);
        system.kill_broker();
        system.start_broker(&[]);
        leader = system.leader();
    };
    await_entries(&system, &run, "suspended", 2);
    restart(&mut system);
    signal(&system, &run, "paid-b", json!(2)).expect(0);
    signal(&system, &run, "paid-a", json!(1)).expect(0);

    let questions = await_entries(&system, &run, "waiting", 2);
    assert_eq!(each(&questions, "/reason"), json!(["Ship a?", "Ship b?"]));
    restart(&mut system);
    system.muster(&["runs", "answer", &run, "--item", "1", "no"]).expect(0);
    system.muster(&["runs", "answer", &run, "--item", "0", "yes"]).expect(0);
    restart(&mut system);
    assert_eq!(completed(ended(&system, &run)), json!([[1, "yes", ["1s", "2s"]], [2, "no", ["1s", "2s"]]]));
}

#[test]
fn a_deadline_and_a_cancel_end_a_run_that_sleeps() {
    let system = system(
        "workflows.nap.steps = [{ id = 'nap', sleep = '1d' }]
        workflows.late = { deadline = '2s', steps = [{ id = 'inner', agent = 'nap' }] }",
    );
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let (late, unwanted) = (system.submit("late", json!(1)), system.submit("nap", json!(1)));
    await_entries(&system, &unwanted, "suspended", 1);
    let report = system.muster(&["runs", "cancel", &unwanted, "--json"]).expect(0).json();
    assert_eq!((&report["status"], &report["suspended"]), (&json!("cancelled"), &json!([])));
    assert_has(&each(&ended(&system, &late)["errors"], "/code").to_string(), &["deadline"]);
    peer.await_stored("index.alarm.>", 0);
}
