//! A dead replica's work is handed on without waiting for its lease, and a living replica's never is. The lease here
//! is longer than a test may wait, so only a takeover can start a task again.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer, frame};
use crate::support::relay::Relay;
use crate::support::{Process, System, assert_has, completed, each, eventually};

const MANIFEST: &str = r#"
name = "test"
limits.lease = "9m"
limits.dead_after = "5m"
limits.heartbeat = "250ms"
limits.takeover_after = "${TAKEOVER_AFTER:-300ms}"
agents.worker = { binary = "test-agent", concurrency = 3 }
workflows.two.steps = [{ id = "a", agent = "worker" }, { id = "b", agent = "worker" }]
"#;

/// Many times `limits.takeover_after`.
const LONG_ENOUGH: Duration = Duration::from_secs(3);

fn system() -> System {
    let system = System::new("agents.worker.binary = 'test-agent'");
    system.write("muster.toml", MANIFEST);
    system
}

/// Submits runs whose tasks wait for the file `go`, and waits until so many tasks have started in all.
fn hold(system: &System, target: &str, count: usize, starts: usize) -> Vec<String> {
    let runs = (0..count).map(|_| system.submit(target, json!({"wait_for": "go"}))).collect();
    system.await_starts("worker", starts);
    runs
}

fn finish(system: &System, runs: &[String]) -> Vec<Value> {
    system.write("go", "");
    runs.iter().map(|run| system.watch(run)).inspect(|report| _ = completed(report.clone())).collect()
}

fn worker_behind(system: &System, relay: &Relay) -> Process {
    Process::spawn("worker", system.command("test-agent").env("AGENT", "worker").env("NATS_URL", &relay.url)).ready()
}

fn hold_behind_relay_beside_spare(system: &System, relay: &Relay) -> (Vec<String>, [Process; 2]) {
    let holder = worker_behind(system, relay);
    let runs = hold(system, "worker", 1, 1);
    let spare = system.agent("worker");
    await_offers(system, "worker", 2);
    (runs, [holder, spare])
}

fn await_offers(system: &System, name: &str, count: usize) {
    let peer = Peer::new(system);
    eventually("the replicas offer to be probed", || {
        let beats = peer.stored(&format!("presence.{name}.*"));
        (beats.iter().filter(|beat| beat.content()["body"]["probe"].is_object()).count() >= count).then_some(())
    });
}

#[test]
fn only_the_tasks_of_a_killed_replica_start_again() {
    let system = system();
    let (_leaders, killed) = ([system.leader(), system.leader()], system.agent("worker"));
    let mut runs = hold(&system, "worker", 3, 3);
    let busy = system.agent("worker");
    runs.extend(hold(&system, "worker", 3, 6));
    let spare = [system.agent("worker"), system.agent("worker")];
    await_offers(&system, "worker", 4);

    drop(killed);
    system.await_starts("worker", 9);
    sleep(LONG_ENOUGH);
    let reports = finish(&system, &runs);

    let starts = system.ran("worker", "start");
    assert_eq!(starts.len(), 9);
    assert!(starts[6..].iter().all(|start| spare.iter().any(|replica| start["pid"] == replica.pid())), "{starts:?}");
    assert!(starts[6..].iter().all(|start| runs[..3].iter().any(|run| start["run"] == *run)), "{starts:?}");
    assert!(reports.iter().all(|report| each(&report["results"], "/attempt") == json!([1])));
    drop(busy);
}

#[test]
fn the_replacement_of_an_only_replica_does_not_wait_for_its_last_heartbeat_to_grow_old() {
    let system = system();
    let (leader, mut replica, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let runs = hold(&system, "worker", 1, 1);
    for starts in 2..=3 {
        let pid = replica.pid();
        eventually("a heartbeat lists the task", || {
            let mut beats = peer.stored("presence.worker.*").into_iter().map(|beat| beat.content()["body"].clone());
            beats.any(|beat| beat["pid"] == pid && beat["held"][0].is_string()).then_some(())
        });
        drop(replica);
        eventually("the leader has noticed", || (leader.log().matches("is gone").count() == starts - 1).then_some(()));
        replica = system.agent("worker");
        system.await_starts("worker", starts);
    }
    finish(&system, &runs);
}

#[test]
fn the_runs_of_a_killed_leader_go_on_and_those_of_a_living_one_stay_with_it() {
    let system = system();
    let (first, _workers) = (system.leader(), [system.agent("worker"), system.agent("worker")]);
    let (lost, peer) = (hold(&system, "two", 2, 2), Peer::new(&system));
    drop(first);
    // This leader has never seen the first one alive.
    let _second = system.leader();
    lost.iter().for_each(|run| _ = peer.await_events(run, "claimed", 2));

    let third = system.leader();
    await_offers(&system, "leader", 3);
    drop(third);
    sleep(LONG_ENOUGH);
    finish(&system, &lost);
    assert_eq!(lost.iter().map(|run| peer.events(run, "claimed").len()).collect::<Vec<_>>(), [2, 2]);
    assert_eq!(system.ran("worker", "start").len(), 4);
}

#[test]
fn a_replica_whose_connection_blinks_keeps_its_tasks_and_one_that_stays_away_loses_them() {
    let mut system = system();
    system.env.push(("TAKEOVER_AFTER".into(), "5s".into()));
    let (_leader, relay) = (system.leader(), Relay::to(system.url.as_ref().unwrap()));
    let holder = worker_behind(&system, &relay);
    let runs = hold(&system, "worker", 1, 1);
    let _spare = system.agent("worker");
    // Together the blinks last longer than `takeover_after`.
    for blinks in 1..=4 {
        relay.cut();
        sleep(Duration::from_secs(2));
        relay.mend();
        eventually("it is back", || (holder.log().matches("the broker is back").count() == blinks).then_some(()));
    }
    assert_eq!(system.ran("worker", "start").len(), 1);
    assert!(holder.log().matches("cannot reconnect yet").count() <= 4, "each outage has one reason");
    assert_has(&holder.log(), &["cannot reconnect yet"]);

    await_offers(&system, "worker", 2);
    sleep(Duration::from_secs(1));
    relay.cut();
    system.await_starts("worker", 2);
    finish(&system, &runs);
}

#[test]
fn a_replica_that_is_late_after_a_restart_of_the_broker_keeps_its_tasks() {
    let mut system = system();
    let (leader, relay) = (system.leader(), Relay::to(system.url.as_ref().unwrap()));
    let (runs, _workers) = hold_behind_relay_beside_spare(&system, &relay);

    system.kill_broker();
    relay.cut();
    system.start_broker(&[]);
    leader.await_log("the broker is back");
    let later_leader = system.leader();
    sleep(2 * LONG_ENOUGH);
    relay.mend();
    finish(&system, &runs);
    assert_eq!(system.ran("worker", "start").len(), 1);
    assert!(!leader.log().contains("is gone") && !later_leader.log().contains("is gone"));
}

#[test]
fn a_replica_that_a_stopping_broker_has_closed_before_the_leader_keeps_its_tasks() {
    let mut system = system();
    let (leader, relay) = (system.leader(), Relay::to(system.url.as_ref().unwrap()));
    let (runs, _workers) = hold_behind_relay_beside_spare(&system, &relay);

    // As a lame duck, the broker takes no new client, and begins to close the others after ten seconds.
    system.broker().signal(Signal::USR2);
    system.broker().await_log("Entering lame duck mode");
    sleep(Duration::from_secs(1));
    relay.cut();
    sleep(LONG_ENOUGH);
    system.kill_broker();
    system.start_broker(&[]);
    relay.mend();
    finish(&system, &runs);
    assert_eq!(system.ran("worker", "start").len(), 1);
    assert!(!leader.log().contains("is gone"));
}

#[test]
fn a_replica_that_is_frozen_keeps_its_tasks_when_another_is_killed() {
    let system = system();
    let (_leader, frozen) = (system.leader(), system.agent("worker"));
    let runs = hold(&system, "worker", 3, 3);
    let (killed, _spare) = (system.agent("worker"), system.agent("worker"));
    await_offers(&system, "worker", 3);

    frozen.signal(Signal::STOP);
    drop(killed);
    sleep(LONG_ENOUGH);
    frozen.signal(Signal::CONT);
    finish(&system, &runs);
    assert_eq!(system.ran("worker", "start").len(), 3);
}

#[test]
fn nothing_is_handed_on_beside_a_replica_that_does_not_offer_to_be_probed() {
    let system = system();
    let (leader, killed, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    hold(&system, "worker", 1, 1);
    let _spare = system.agent("worker");
    await_offers(&system, "worker", 2);
    let heartbeat = frame("HEARTBEAT", "worker", "leader", ("", ""), json!({"replica": "older"}));
    peer.send(&Identity::of(&system, "worker"), "presence.worker.older", &heartbeat);
    assert_eq!(system.dead_letters(), Vec::<Value>::new());

    drop(killed);
    sleep(LONG_ENOUGH);
    assert_eq!(system.ran("worker", "start").len(), 1);
    assert!(!leader.log().contains("is gone"));
}
