//! How a task ends other than well: panics, retries, timeouts, cancels and drains.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::peer::Peer;
use crate::support::{Process, System, completed, each, eventually};

const AGENTS: &str = r#"
agents.worker = { binary = "test-agent", concurrency = 1 }
agents.hasty = { binary = "test-agent", concurrency = 1, timeout = "1s", max_attempts = 1 }
workflows.inner.steps = [{ id = "i", agent = "worker" }]
workflows.outer.steps = [{ id = "o", agent = "inner" }]
"#;

fn codes(report: &Value) -> Value {
    each(&report["results"], "/error/code")
}

#[track_caller]
fn cancel(system: &System, run: &str) {
    system.muster(&["runs", "cancel", run]).expect(0);
    assert_eq!(system.watch(run)["status"], "cancelled");
}

#[test]
fn a_panic_fails_one_task_and_the_process_goes_on() {
    let system = System::new(AGENTS);
    let _all = [system.leader(), system.agent("worker")];
    let report = system.run("worker", json!({"panic": true}));
    assert_eq!((&report["status"], codes(&report)), (&json!("failed"), json!(["panic"])));
    assert!(report["errors"][0]["message"].as_str().unwrap().contains("asked to panic"));
    completed(system.run("worker", json!({})));
}

#[test]
fn only_retryable_errors_are_retried_and_the_task_keeps_its_id() {
    let system = System::new(AGENTS);
    let _all = [system.leader(), system.agent("worker")];
    let cases = [
        (json!({"fail_until": 3}), "complete", json!([1, 2, 3])),
        (json!({"fail_until": 9}), "failed", json!([1, 2, 3])),
        (json!({"fail": true}), "failed", json!([1])),
        (json!({"confidence": 7}), "waiting", json!([1])),
    ];
    for (run, status, attempts) in cases.map(|(input, status, n)| (system.submit("worker", input), status, n)) {
        assert_eq!(system.watch(&run)["status"], status);
        let starts: Vec<Value> = system.ran("worker", "start").into_iter().filter(|s| s["run"] == *run).collect();
        assert!(starts.iter().all(|start| start["task"] == starts[0]["task"]));
        assert_eq!(each(&starts.into(), "/attempt"), attempts);
    }
}

#[test]
fn a_stuck_handler_times_out_and_frees_its_slot() {
    let system = System::new(AGENTS);
    let (_leader, agent) = (system.leader(), system.agent("hasty"));
    assert_eq!(codes(&system.run("hasty", json!({"block_ms": 600_000}))), json!(["timeout"]));
    completed(system.run("hasty", json!({})));
    agent.stop().expect(0);
}

#[test]
fn the_leader_times_out_an_attempt_whose_replica_is_frozen() {
    let system = System::new(&AGENTS.replace("\"1s\"", "\"2s\""));
    let (_leader, agent, peer) = (system.leader(), system.agent("hasty"), Peer::new(&system));
    let run = system.submit("hasty", json!({"wait_for": "go"}));
    peer.await_events(&run, "acked", 1);
    agent.signal(Signal::STOP);
    assert_eq!(codes(&system.watch(&run)), json!(["timeout"]));

    system.write("go", "");
    agent.signal(Signal::CONT);
    completed(system.run("hasty", json!({})));
    let slot = peer.await_stored(&format!("result.{run}.>"), 1);
    assert_eq!(slot[0].content()["method"], "CANCEL");
}

#[test]
fn the_leader_times_out_a_frozen_replica_whose_ack_it_missed() {
    let system = System::new(&AGENTS.replace("\"1s\"", "\"6s\""));
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("hasty", json!({"wait_for": "go"}));
    peer.await_events(&run, "queued", 1);
    leader.stop().expect(0);
    let agent = system.agent("hasty");
    system.await_starts("hasty", 1);

    let _leader = system.leader();
    eventually("the run knows that its task has started", || {
        (peer.events(&run, "acked").len() + peer.events(&run, "finished").len() > 0).then_some(())
    });
    agent.signal(Signal::STOP);
    assert_eq!((codes(&system.watch(&run)), peer.events(&run, "acked").len()), (json!(["timeout"]), 1));
}

#[test]
fn a_cancel_stops_a_running_task_and_takes_a_queued_one_out_of_its_inbox() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let running = system.submit("worker", json!({"wait_for": "never"}));
    system.await_starts("worker", 1);
    let queued = system.submit("worker", json!({}));
    peer.await_events(&queued, "queued", 1);

    cancel(&system, &queued);
    assert_eq!(peer.stored("inbox.worker.*").len(), 1);
    cancel(&system, &running);

    let next = system.run("worker", json!({}));
    assert_eq!(each(&system.ran("worker", "start").into(), "/run"), json!([running, next["run_id"]]));
    peer.await_stored("inbox.>", 0);
}

#[test]
fn a_run_that_no_leader_has_a_slot_for_can_be_cancelled() {
    let system = System::new(&format!("leader.concurrency = 1\n{AGENTS}"));
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let [first, pending] = [1, 2].map(|n| system.submit("worker", json!(n)));
    assert_eq!(system.show(&pending)["status"], "pending");
    cancel(&system, &pending);

    let _agent = system.agent("worker");
    completed(system.watch(&first));
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn a_cancel_reaches_down_into_a_nested_run_and_up_from_one() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let nested = |count: usize| system.await_starts("worker", count)[count - 1]["run"].as_str().unwrap().to_owned();

    let outer = system.submit("outer", json!({"wait_for": "never"}));
    let inner = nested(1);
    cancel(&system, &outer);
    eventually("the nested run is listed", || (system.muster(&["runs", "show", &inner]).code == Some(0)).then_some(()));
    assert_eq!(system.watch(&inner)["status"], "cancelled");

    let outer = system.submit("outer", json!({"wait_for": "never"}));
    let inner = nested(2);
    peer.await_stored(&format!("index.nested.{outer}.*"), 1);
    cancel(&system, &inner);
    assert_eq!(codes(&system.watch(&outer)), json!(["cancelled"]));
    peer.await_stored("inbox.>", 0);
}

#[test]
fn sigterm_finishes_the_task_in_hand_and_takes_no_other() {
    let system = System::new(&AGENTS.replacen("concurrency = 1", "concurrency = 4", 1));
    let (_leader, agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let held = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    agent.signal(Signal::TERM);
    eventually("the replica drains", || {
        (peer.stored("presence.worker.*")[0].content()["body"]["state"] == "draining").then_some(())
    });
    let later = system.submit("worker", json!({}));
    peer.await_events(&later, "queued", 1);
    system.write("go", "");

    agent.finish().expect(0);
    completed(system.watch(&held));
    assert_eq!(system.ran("worker", "start").len(), 1);
    let _agent = system.agent("worker");
    completed(system.watch(&later));
}

#[test]
fn a_drain_that_runs_out_hands_the_task_on_and_is_no_crash() {
    let system = System::new(&format!("limits.deliveries = 1\n{AGENTS}"));
    let _leader = system.leader();
    let run = system.submit("worker", json!({"wait_for": "go"}));
    for starts in 1..=3 {
        let mut command = system.command("test-agent");
        let agent = Process::spawn("worker", command.env("AGENT", "worker").env("MUSTER_DRAIN", "50ms"));
        system.await_starts("worker", starts);
        agent.stop().expect(0);
    }
    system.write("go", "");
    let _agent = system.agent("worker");
    assert_eq!(codes(&system.watch(&run)), json!([null]));
}
