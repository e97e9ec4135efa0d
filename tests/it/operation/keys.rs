//! Keys that are replaced, removed or not deployed everywhere.

use rustix::process::Signal;
use serde_json::json;

use super::system;
use crate::messages::{GARDEN, consumed, memories, send};
use crate::support::peer::{Identity, Peer};
use crate::support::{Process, System, assert_has, completed, eventually};

/// Makes a new key for an identity, and returns the public half of the one that it had.
fn replace_key(system: &System, name: &str) -> String {
    let old = Identity::of(system, name).key.public_key();
    std::fs::remove_file(system.path(&format!(".muster/keys/{name}.key"))).unwrap();
    system.muster(&["keys", "init"]).expect(0);
    old
}

/// Copies the project as it is now to `pod/`, which later changes do not reach.
fn copy_to_pod(system: &System) {
    for file in ["muster.toml", "identities.toml", ".muster/keys/leader.key", ".muster/keys/worker.key"] {
        system.write(&format!("pod/{file}"), system.read(file));
    }
}

fn in_pod(system: &System, program: &str) -> Process {
    let mut command = system.command(program);
    command.env("MUSTER_MANIFEST", "pod").env("AGENT", "worker").env("MUSTER_HTTP_ADDR", "127.0.0.1:0");
    Process::spawn(program, &mut command).ready()
}

fn deploy_identities(system: &System) {
    system.write("pod/identities.toml", system.read("identities.toml"));
}

#[test]
fn running_processes_take_in_a_new_key() {
    let system = system("");
    let _replicas = system.start(&["worker"]);
    let run = system.run("signed", json!(1))["run_id"].as_str().unwrap().to_owned();
    replace_key(&system, "operator");
    system.muster(&["runs", "approve", &run]).expect(0);
    assert_eq!(completed(system.watch(&run)), 1);
    assert_eq!(completed(system.watch(&system.submit("worker", json!(2)))), 2);
    assert!(system.dead_letters().is_empty());
}

#[test]
fn a_sender_whose_key_a_leader_does_not_know_is_told() {
    let system = system("");
    copy_to_pod(&system);
    let (leader, _worker) = (in_pod(&system, "muster-leader"), system.agent("worker"));
    let parked = system.run("signed", json!(1))["run_id"].as_str().unwrap().to_owned();
    replace_key(&system, "operator");
    for command in [["run", "worker", "--detach"], ["runs", "approve", &parked]] {
        let refused = system.muster(&command);
        assert_ne!(refused.code, Some(0));
        assert_has(&refused.stderr, &["does not trust the operator's key", "identities.toml"]);
    }

    // With no leader to ask, the refusal comes later.
    leader.stop().expect(0);
    system.muster(&["run", "worker", "--id", "r", "--detach"]).expect(0);
    let watcher = system.spawn(&["runs", "watch", "r", "--json"]);
    let _leader = in_pod(&system, "muster-leader");
    assert_has(&watcher.finish().expect(1).stdout, &["the leader refused the request", "unknown_key"]);
    assert_eq!(system.show("r")["errors"][0]["code"], "refused");
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"][0]["status"], "failed");

    deploy_identities(&system);
    completed(system.muster(&["run", "worker", "--id", "r", "--json"]).json());
}

#[test]
fn an_agent_that_refuses_the_leaders_key_is_named_by_the_step_and_the_probe() {
    let system = system("");
    copy_to_pod(&system);
    replace_key(&system, "leader");
    let (_leader, worker) = (system.leader(), in_pod(&system, "test-agent"));
    let run = system.submit("worker", json!(1));
    system.await_stalled(&run, "is not in identities.toml");
    worker.await_unready("refuses the leader's tasks");

    deploy_identities(&system);
    assert_eq!(completed(system.watch(&run)), 1);
    assert_eq!(worker.probe("/readyz").0, 200);
}

#[test]
fn a_result_under_a_key_that_the_leader_does_not_know_is_named_and_not_made_again() {
    let system = system("");
    copy_to_pod(&system);
    replace_key(&system, "worker");
    let (_leader, _worker) = (in_pod(&system, "muster-leader"), system.agent("worker"));
    let run = system.submit("worker", json!(1));
    system.await_stalled(&run, "the leader has refused the result of `worker` (unknown_key)");
    deploy_identities(&system);
    assert_eq!((completed(system.watch(&run)), system.ran("worker", "start").len()), (json!(1), 1));
}

#[test]
fn a_paused_leader_does_not_write_after_a_successor_whose_key_it_does_not_know() {
    let system = system("");
    copy_to_pod(&system);
    let (paused, _agents) = (in_pod(&system, "muster-leader"), [system.agent("worker"), system.agent("other")]);
    let (peer, run) = (Peer::new(&system), system.submit("twice", json!({"wait_for": "go"})));
    peer.await_events(&run, "acked", 1);
    paused.signal(Signal::STOP);
    let lost = replace_key(&system, "leader");
    system.muster(&["keys", "retire", "--key", &lost]).expect(0);
    let successor = system.leader();
    peer.await_events(&run, "claimed", 2);

    // The old leader is the only one to hear the result.
    successor.signal(Signal::STOP);
    paused.signal(Signal::CONT);
    system.write("go", "");
    paused.await_log("is not in identities.toml");
    paused.await_log("cannot replay the log");
    successor.signal(Signal::CONT);
    completed(system.watch(&run));
    let entries = peer.stored(&format!("log.{run}.{run}"));
    assert!(entries.windows(2).all(|pair| pair[1].content()["previous"] == pair[0].sequence));
}

#[test]
fn a_log_that_a_superseded_leader_has_forked_can_be_read() {
    let system = system("");
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let run = system.run("signed", json!(1))["run_id"].as_str().unwrap().to_owned();
    peer.await_stored("inbox.>", 0);
    let subject = format!("log.{run}.{run}");
    (0..2).fold(peer.stored(&subject)[0].sequence, |previous, _| {
        let entry =
            json!({"format": 1, "previous": previous, "events": [[0, {"decided": {"at": null, "text": "fork"}}]]});
        peer.put(&subject, Identity::of(&system, "leader").seal("log", &subject, &entry))
    });
    system.muster(&["runs", "approve", &run]).expect(0);
    let report = system.watch(&run);
    assert!(!report["decisions"].to_string().contains("fork"));
    completed(report);
}

#[test]
fn a_replica_whose_key_is_retired_stops_and_says_why() {
    let system = system("");
    copy_to_pod(&system);
    let (_leader, worker) = (system.leader(), in_pod(&system, "test-agent"));
    let lost = replace_key(&system, "worker");
    system.muster(&["keys", "retire", "--key", &lost]).expect(0);
    deploy_identities(&system);
    assert_has(&worker.finish().expect(1).stderr, &["identities.toml does not list"]);
}

#[test]
fn a_removed_key_hides_no_session_and_no_memory() {
    let system = System::new(&format!("agents.set.exec = ['sh', '-c', 'cat > $MUSTER_STATE_FILE; echo 1']\n{GARDEN}"));
    let replicas = system.start(&["set", "eve"]);
    let turn = |input: &str| system.muster(&["run", "set", "--input", input, "--session", "s", "--json"]).json();
    completed(turn(r#"{"session_state": {"kept": 1}}"#));
    consumed(&system, &send(&system, "Water at (7, 2).", &[]));
    replicas.into_iter().for_each(|replica| drop(replica.stop()));

    let removed = ["leader", "eve"].map(|name| (name, replace_key(&system, name)));
    let without = removed.iter().fold(system.read("identities.toml"), |text, (_, key)| {
        text.replace(&format!("\"{key}\", "), "").replace(&format!("\"{key}\",\n"), "")
    });
    system.write("identities.toml", &without);
    let _replicas = system.start(&["set"]);
    assert_has(&turn("{}")["errors"].to_string(), &["cannot read session `s`", &removed[0].1, "`retired`"]);
    assert_has(&system.muster(&["memory", "eve"]).expect(1).stderr, &["cannot read the memory of `eve`", "`retired`"]);

    let now = humantime::format_rfc3339_micros(std::time::SystemTime::now());
    let retired = removed.map(|(name, key)| format!("\n[[identities.{name}.retired]]\nkey = '{key}'\nat = '{now}'\n"));
    system.write("identities.toml", without + &retired.concat());
    eventually("the session is whole", || (turn("{}")["state"]["session_state"] == json!({"kept": 1})).then_some(()));
    assert_eq!(memories(&system, "eve")[0]["content"], "Water at (7, 2).");
}

#[test]
fn a_leader_keeps_what_another_has_queued_under_a_key_that_it_does_not_know() {
    let system = system("leader.concurrency = 1");
    copy_to_pod(&system);
    replace_key(&system, "leader");
    let (new, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    system.submit("worker", json!({"wait_for": "go"}));
    let queued = system.submit("worker", json!("queued"));
    peer.await_stored("inbox.leader.queue-0-worker", 1);
    peer.await_stored("inbox.leader.runs-0", 1);
    new.stop().expect(0);

    let _old = in_pod(&system, "muster-leader");
    eventually("it is refused", || system.dead_letters().into_iter().find(|letter| letter["cause"] == "unknown_key"));
    deploy_identities(&system);
    system.write("go", "");
    assert_eq!(completed(system.watch(&queued)), "queued");
}

#[test]
fn a_list_says_that_it_leaves_out_the_runs_of_a_removed_key() {
    let system = system("");
    let leader = system.leader();
    system.run("signed", json!(1));
    leader.stop().expect(0);
    let old = replace_key(&system, "leader");
    let stranger = Identity::posing_as("leader").key.public_key();
    system.write("identities.toml", system.read("identities.toml").replace(&old, &stranger));
    for list in [["runs", "list"], ["escalations", "list"]] {
        assert_has(&system.muster(&list).expect(0).stderr, &[&old, "Lists leave them out", "`retired`"]);
    }
}
