//! A full store and a flood of junk: a clear error, and recovery with no restart. `leases` has the full inbox.

use serde_json::json;

use crate::support::peer::Peer;
use crate::support::{Process, System, assert_has, completed, eventually};

const WORKER: &str = "agents.worker.binary = \"test-agent\"";

/// The streams of heartbeats and of dead letters reserve 128 MiB of it.
fn with_store_of(size: &str, manifest: &str) -> System {
    let mut system = System::empty();
    system.write_manifest(manifest);
    system.write("nats.conf", format!("jetstream {{ max_file_store: {size} }}"));
    system.start_broker(&["-c", "nats.conf"]);
    system
}

#[test]
fn a_full_store_refuses_a_submit_and_takes_it_once_there_is_room() {
    let system = System::new(WORKER);
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    peer.limit_bytes("inbox", 1);
    let refused = system.muster(&["run", "worker", "--detach"]).expect(1);
    assert_has(&refused.stderr, &["the broker's store is full", "max_bytes"]);
    peer.limit_bytes("inbox", -1);
    assert_eq!(completed(system.run("worker", json!(1))), 1);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn work_that_cannot_be_stored_waits_for_room_and_is_not_done_again() {
    let system = System::new(WORKER);
    let (replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let stores = [("log", &replicas[0]), ("result", &replicas[1])];
    stores.iter().for_each(|(store, _)| peer.limit_bytes(store, 1));
    let run = system.submit("worker", json!("kept"));
    for (store, writer) in stores {
        writer.await_log("will keep trying: the broker's store is full");
        peer.limit_bytes(store, -1);
    }
    assert_eq!(completed(system.watch(&run)), "kept");
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn a_broker_at_its_own_limit_says_so_and_the_run_goes_on_once_there_is_room() {
    let system = with_store_of("203MB", WORKER);
    let (replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let run = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    peer.fill("blob.ballast");
    system.write("go", "");
    replicas[1].await_log("will keep trying: the broker's store is full");
    peer.purge("blob.ballast");
    completed(system.watch(&run));
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn every_message_of_a_flood_is_a_dead_letter_and_the_work_behind_it_is_done() {
    const EACH: usize = 300;
    let system = System::new(WORKER);
    let (replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let mut dice = fastrand::Rng::with_seed(1);
    let lanes = ["inbox.worker.any", "inbox.leader.runs-0", "inbox.leader.control"];
    for lane in lanes.repeat(EACH) {
        peer.put(lane, std::iter::repeat_with(|| dice.u8(..)).take(4096).collect::<Vec<u8>>());
    }
    assert_eq!(completed(system.run("worker", json!("behind"))), "behind");
    peer.await_stored("inbox.>", 0);
    let letters = eventually("all is recorded", || Some(peer.stored("dead.>")).filter(|all| all.len() == 3 * EACH));
    assert!(letters.iter().all(|letter| letter.content()["record"]["size"] == 4096 && letter.payload.len() < 6000));
    replicas.iter().for_each(|replica| replica.await_log("refused a message: unsigned"));
}

#[test]
fn old_runs_are_removed_from_a_store_that_is_full() {
    let mut system = with_store_of("203MB", &format!("limits.retention = '${{RETENTION:-30d}}'\n{WORKER}"));
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    completed(system.run("worker", json!(1)));
    peer.await_stored("inbox.leader.*", 0);
    leader.stop().expect(0);
    peer.fill("blob.ballast");
    system.env.push(("RETENTION".into(), "1s".into()));
    let _leader = system.leader();
    peer.await_stored("log.>", 0);
}

#[test]
fn a_store_that_is_too_small_for_the_streams_is_named() {
    let system = with_store_of("100MB", WORKER);
    Process::spawn("leader", &mut system.command("muster-leader")).await_log("a max_file_store of 256 MiB or more");
}
