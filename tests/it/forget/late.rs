//! Interruptions, and what arrives after a run is forgotten.

use std::time::Duration;

use muster::Request;
use serde_json::json;

use super::{MARKER, NESTED, assert_nowhere, ended, forget, large_input, submit};
use crate::support::peer::{Identity, Peer, frame};
use crate::support::{System, assert_has, completed, eventually};

#[test]
fn a_leader_and_a_command_that_are_killed_midway_leave_nothing_behind() {
    let system = System::new(NESTED);
    let (mut leader, _echo, peer) = (system.leader(), system.agent("echo"), Peer::new(&system));
    let other = system.run("outer", large_input("another"));
    for stream in ["wait", "result", "blob", "index", "log"] {
        submit(&system, Request::new("outer", large_input(MARKER)).id(stream).label("customer", MARKER));
        completed(ended(&system, stream));
        let (requests, label) = (peer.requests(), format!("customer={MARKER}"));
        let command = system.spawn(&["forget", "--label", &label, "--yes"]);
        let purge = format!("STREAM.PURGE.muster_test_{stream}");
        while requests.recv_timeout(Duration::from_secs(90)).unwrap().0 != purge {}
        drop((leader, command));
        leader = system.leader();
        forget(&system, &["--label", &label]);
        peer.await_stored("inbox.>", 0);
        assert_nowhere(&peer, MARKER);
    }
    assert_eq!(peer.stored("log.log.*").len(), 2, "a tombstone for the run, and one for its nested run");
    assert!(system.show(other["run_id"].as_str().unwrap()) == other);
}

#[test]
fn a_task_that_is_delivered_again_and_a_late_result_do_not_bring_the_run_back() {
    let system = System::new(NESTED);
    let (leaders, _echo) = ([system.leader(), system.leader()], system.agent("echo"));
    let peer = Peer::new(&system);
    let run = system.submit("outer", json!({"name": MARKER, "wait_for": "go"}));
    system.await_starts("echo", 1);
    let tasks = peer.stored("inbox.leader.*");
    assert_eq!(tasks.len(), 2, "the TASKs of the run and of its nested run");
    system.write("go", "");
    completed(ended(&system, &run));
    let results = peer.stored("result.>");
    forget(&system, &[&run]);

    for task in tasks {
        peer.put(&task.subject, task.payload);
    }
    let signal = json!({"send": {"name": "paid", "key": "late", "payload": {"value": MARKER}}});
    let signal = frame("SIGNAL", "operator", "leader", (&run, &run), signal);
    peer.send(&Identity::of(&system, "operator"), "inbox.leader.control", &signal);
    peer.await_stored("inbox.>", 0);
    assert_nowhere(&peer, MARKER);
    assert_eq!((system.ran("echo", "start").len(), system.dead_letters().len()), (1, 0));
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"], json!([]));
    assert_has(&system.muster(&["run", "echo", "x", "--id", &run]).expect(2).stderr, &["forgotten", "another id"]);

    drop(leaders);
    for result in results {
        peer.put(&result.subject, result.payload);
    }
    // A short retention brings the second erasing forward.
    system.write_manifest(&format!("limits.retention = '4s'\n{NESTED}"));
    let _leader = system.leader();
    peer.await_stored("index.receipt.recent.*", 0);
    assert_nowhere(&peer, MARKER);
}

#[test]
fn a_tombstone_expires_and_frees_its_id() {
    let system = System::new(NESTED);
    let mut processes = system.start(&["echo"]);
    let peer = Peer::new(&system);
    system.muster(&["run", "outer", MARKER, "--id", "order-17"]).expect(0);
    forget(&system, &["order-17"]);
    processes.remove(0).stop().expect(0);
    system.write_manifest(&format!("limits.retention = '1s'\n{NESTED}"));
    let leader = system.leader();
    eventually("nothing names the run", || peer.subjects_with("order-17").is_empty().then_some(()));

    leader.stop().expect(0);
    system.write_manifest(NESTED);
    let _leader = system.leader();
    assert_eq!(completed(system.muster(&["run", "outer", "anew", "--id", "order-17", "--json"]).json()), "anew");
}

/// After a kill, nats-server 2.15 can bring back the record that a deleted one had replaced.
#[test]
fn an_earlier_record_that_comes_back_with_the_broker_is_erased_again() {
    let mut system = System::new(NESTED);
    // A short lease brings the second erasing forward, and a short retention of sessions the next round.
    let limits = "limits = { lease = '1s', heartbeat = '200ms', session_retention = '2s' }";
    system.write("muster.toml", format!("name = 'test'\n{limits}\n{NESTED}"));
    let (_leader, _echo, peer) = (system.leader(), system.agent("echo"), Peer::new(&system));
    let run = system.submit("outer", json!({"name": MARKER, "wait_for": "go"}));
    system.await_starts("echo", 1);
    let record = peer.await_stored("index.run.*", 1).remove(0);
    system.write("go", "");
    completed(ended(&system, &run));
    forget(&system, &[&run]);
    peer.await_stored("index.receipt.settled.*", 1);
    peer.await_stored("index.receipt.recent.*", 0);

    peer.put(&record.subject, record.payload);
    system.kill_broker();
    system.start_broker(&[]);
    let peer = Peer::new(&system);
    peer.await_stored("index.run.*", 0);
    assert_nowhere(&peer, MARKER);
}
