//! One target's backlog delays no other, and `leader.concurrency` holds however a run is woken.

use serde_json::json;

use super::{most_at_once, submit_all, system};
use crate::support::peer::Peer;
use crate::support::{assert_has, completed, each, eventually};

#[test]
fn runs_that_nobody_takes_hold_up_no_other_target_and_then_park() {
    let system = system("leader.concurrency = 20");
    let (leader, _other, peer) = (system.leader(), system.agent("other"), Peer::new(&system));
    let runs = submit_all(&system, "worker", (0..30).map(|n| json!(n)));
    assert_eq!(completed(system.run("other", json!("now"))), "now");

    peer.await_stored("index.alarm.>", 30);
    peer.await_stored("inbox.leader.*", 0);
    let parked = system.show(&runs[29]);
    assert_eq!(
        (&parked["status"], &parked["steps"][0]["stalled"]),
        (&json!("running"), &json!("`worker` has no live replica"))
    );

    // The replica comes and goes while no leader is there to see it.
    leader.stop().expect(0);
    let worker = system.agent("worker");
    peer.await_stored("inbox.worker.*", 0);
    worker.stop().expect(0);
    let _leader = system.leader();
    for (n, run) in runs.iter().enumerate() {
        assert_eq!(completed(system.watch(run)), n);
    }
    peer.await_stored("index.alarm.>", 0);
    assert_eq!(system.ran("worker", "start").len(), 30);
}

#[test]
fn a_parent_parks_with_a_child_that_nobody_serves_and_says_why() {
    let system = system("");
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("outer", json!(1));
    system.await_stalled(&run, "`worker` has no live replica");
    peer.await_stored("inbox.leader.*", 0);
    let _agents = [system.agent("worker"), system.agent("other")];
    assert_eq!(completed(system.watch(&run)), 1);
}

#[test]
fn a_backlog_of_working_runs_stays_pending_in_order_and_holds_up_no_other_target() {
    let system = system("leader.concurrency = 1");
    system.leader().stop().expect(0);
    let runs = submit_all(&system, "worker", (0..12).map(|n| json!({"n": n, "wait_for": "go"})));
    let (_replicas, peer) = (system.start(&["worker", "other"]), Peer::new(&system));
    assert_eq!(completed(system.run("other", json!("now"))), "now");

    peer.await_stored("inbox.leader.runs-0", 1);
    let queued = system.show(&runs[5]);
    assert_eq!((&queued["status"], &queued["input"]["n"]), (&json!("pending"), &json!(5)));
    assert_eq!(system.muster(&["runs", "cancel", &runs[5], "--json"]).json()["status"], "cancelled");
    let conflict = system.muster(&["run", "worker", "--id", &runs[6], "--detach"]).expect(2);
    assert_has(&conflict.stderr, &["exists already"]);
    system.write("go", "");
    completed(system.watch(&runs[11]));
    let in_order: Vec<&String> = runs.iter().filter(|run| **run != runs[5]).collect();
    assert_eq!(each(&system.ran("worker", "start").into(), "/run"), json!(in_order));
    assert_eq!(peer.events(&runs[7], "started")[0]["producer"], "operator");
}

#[test]
fn a_target_whose_queue_is_full_refuses_only_its_own_runs() {
    let system = system("leader.concurrency = 1\nlimits.inbox = 4");
    let (_replicas, peer) = (system.start(&["worker", "other"]), Peer::new(&system));
    for held in 0..4 {
        system.submit("worker", json!({"wait_for": "go"}));
        peer.await_stored("inbox.leader.runs-0", 1);
        peer.await_stored("inbox.leader.queue-0-worker", held);
    }
    assert_has(&system.muster(&["run", "worker", "--detach"]).expect(1).stderr, &["is full"]);
    assert_eq!(completed(system.run("other", json!("now"))), "now");
}

#[test]
fn approved_runs_keep_to_the_concurrency() {
    let system = system("leader.concurrency = 2");
    let (_leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let runs = submit_all(&system, "signed", vec![json!({"wait_for": "go", "sleep_ms": 100}); 8]);
    peer.await_stored("wait.>", 8);
    peer.await_stored("inbox.>", 0);
    runs.iter().for_each(|run| drop(system.muster(&["runs", "approve", run]).expect(0)));
    system.await_starts("worker", 2);
    eventually("the last one is queued", || {
        system.show(&runs[7])["summary"].as_str()?.contains("its turn").then_some(())
    });
    assert_eq!(system.ran("worker", "start").len(), 2);

    assert_eq!(system.muster(&["runs", "cancel", &runs[7], "--json"]).json()["status"], "cancelled");
    system.write("go", "");
    runs[..7].iter().for_each(|run| drop(completed(system.watch(run))));
    assert_eq!((most_at_once(&system, "worker"), system.ran("worker", "start").len()), (2, 7));
}

#[test]
fn a_deadline_ends_a_run_that_waits_for_its_turn() {
    let late = "workflows.late = { deadline = '6s', steps = [{ id = 'a', agent = 'worker', approve = 'before' }] }";
    let system = system(&format!("leader.concurrency = 1\n{late}"));
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let queued = system.run("late", json!({}))["run_id"].as_str().unwrap().to_owned();
    // A later run takes the only place, and keeps it past the deadline of the first.
    let later = system.run("late", json!({"wait_for": "go"}))["run_id"].as_str().unwrap().to_owned();
    [&later, &queued].iter().for_each(|run| drop(system.muster(&["runs", "approve", run])));
    assert_eq!(system.watch(&queued)["errors"][0]["code"], "deadline");
    assert!(system.ran("worker", "start").iter().all(|start| start["run"] != *queued));
    peer.await_stored("inbox.leader.*", 0);
}

#[test]
fn a_deadline_and_a_cancel_take_a_pending_run_out_of_its_queue() {
    let late = "workflows.late = { deadline = '${DEADLINE:-1h}', steps = [{ id = 'a', agent = 'worker' }] }";
    let mut system = system(&format!("leader.concurrency = 1\n{late}"));
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let holder = system.submit("late", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let cancelled = system.submit("late", json!(1));
    eventually("it is queued", || {
        (system.show(&cancelled)["summary"] == "pending: it waits for its turn").then_some(())
    });
    system.muster(&["runs", "cancel", &cancelled]).expect(0);
    peer.await_stored("inbox.leader.queue-0-late", 0);

    // The run that holds the only place keeps the deadline that it began with.
    leader.stop().expect(0);
    system.env.push(("DEADLINE".into(), "1s".into()));
    let _leader = system.leader();
    peer.await_events(&holder, "claimed", 2);
    for run in submit_all(&system, "late", vec![json!(2); 5]) {
        assert_eq!(system.watch(&run)["errors"][0]["code"], "deadline");
    }
    system.write("go", "");
    completed(system.watch(&holder));
    assert_eq!(system.ran("worker", "start").len(), 1);
    peer.await_stored("index.alarm.>", 0);
}
