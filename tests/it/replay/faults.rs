//! Replays across interruptions, deploys, a restored broker and retention.

use rustix::process::Signal;
use serde_json::json;

use super::{record, replay, with_workers, workers};
use crate::operation::store::{BACK_UP, RESTORE, with_broker_stopped};
use crate::support::api::Api;
use crate::support::peer::{Identity, Peer, frame};
use crate::support::{Process, System, assert_has, completed, eventually};

/// In a replay, the inputs from 3 on wait for the file `go`.
const SLOW: &str = r#"
def slow(task):
    if task.is_replay:
        with open("replayed.log", "a") as log:
            print(task.input, file=log)
        while task.input >= 3 and not os.path.exists("go"):
            time.sleep(0.02)
    return task.input
"#;

const REPLAY: [&str; 6] = ["replay", "slow", "--yes", "--concurrency", "1", "--json"];
const RESUME: [&str; 7] = ["replay", "slow", "--yes", "--concurrency", "1", "--json", "--resume"];

/// Six recorded inputs, and a replay that has finished three of them and is held in the fourth.
fn held_replay() -> (System, Process, Process, Process) {
    let system = with_workers(&workers(&["slow"]), SLOW, &[]);
    let leader = system.leader();
    let agent = system.agent("slow");
    for number in (0..6).rev() {
        completed(record(&system, "slow", &format!("r{number}"), json!(number), &[]));
    }
    let command = system.spawn(&REPLAY);
    eventually("the fourth input is held", || (system.read("replayed.log") == "0\n1\n2\n3\n").then_some(()));
    (system, leader, agent, command)
}

#[test]
fn a_replay_is_resumed_after_an_interruption_and_repeats_no_input() {
    let (system, leader, _agent, command) = held_replay();
    command.signal(Signal::INT);
    assert_has(&command.finish().expect(130).stderr, &["6 recorded inputs", "--resume"]);
    leader.stop();
    let _leader = system.leader();
    completed(record(&system, "slow", "later", json!(9), &[]));
    system.write("go", "");

    let resumed = system.muster(&RESUME).expect(0);
    assert_has(&resumed.stderr, &["has 3 recorded inputs of 6 left"]);
    assert_eq!(
        (&resumed.json()["summary"]["same"], system.read("replayed.log").as_str()),
        (&json!(6), "0\n1\n2\n3\n4\n5\n")
    );
    assert_has(&system.muster(&RESUME).expect(2).stderr, &["no replay with these options is unfinished"]);
    let next = replay(&system, "slow --yes", 0);
    assert!(next["total"] == 7 && next["replay_id"] != resumed.json()["replay_id"]);
}

#[test]
fn an_interrupted_replay_is_continued_neither_unasked_nor_with_another_version() {
    let (system, _leader, agent, command) = held_replay();
    drop(command);
    system.write("go", "");
    agent.stop();
    system.write_manifest(&format!("{}agents.slow.version = '2'", workers(&["slow"])));
    let _agent = system.agent("slow");
    assert_has(&system.muster(&RESUME).expect(2).stderr, &["which is now 2"]);
    let again = system.muster(&REPLAY).expect(0);
    assert_has(&again.stderr, &["6 recorded inputs of `slow`", "a new one replaces it"]);
    assert_eq!(system.read("replayed.log"), "0\n1\n2\n3\n0\n1\n2\n3\n4\n5\n");
}

#[test]
fn what_an_unfinished_replay_has_left_going_is_cancelled_on_request_or_by_the_next() {
    let (system, _leader, _agent, command) = held_replay();
    drop(command);
    let second = system.spawn(&REPLAY);
    eventually("it is held too", || (system.read("replayed.log").matches('3').count() == 2).then_some(()));
    drop(second);
    system.muster(&[&RESUME[..], &["--wait", "1ms"]].concat()).expect(3);
    let cancel = || system.muster(&["replay", "slow", "--cancel", "--json"]).expect(0).json()["cancelled"].take();
    // The second replay has cancelled the held input of the first, so only its own is left.
    let cancelled = cancel();
    assert_eq!(cancelled.as_array().unwrap().len(), 1, "{cancelled}");
    assert_eq!(system.show(cancelled[0].as_str().unwrap())["status"], "cancelled");

    system.write("go", "");
    let resumed = system.muster(&RESUME).expect(3).json();
    assert_eq!(
        (&resumed["summary"]["same"], &resumed["skipped"][0]["why"]),
        (&json!(5), &json!("its replay was cancelled"))
    );
}

#[test]
fn a_replay_goes_on_when_the_broker_is_restored_from_a_copy_that_lacks_it() {
    let mut system = with_workers(&workers(&["slow"]), SLOW, &[]);
    let _processes = system.start(&["slow"]);
    for number in [4, 3, 2] {
        completed(record(&system, "slow", &format!("r{number}"), json!(number), &[]));
    }
    with_broker_stopped(&mut system, BACK_UP);
    let command = system.spawn(&REPLAY);
    eventually("the second input is held", || (system.read("replayed.log") == "2\n3\n").then_some(()));
    with_broker_stopped(&mut system, RESTORE);
    system.write("go", "");
    let replayed = command.finish().expect(0).json();
    assert_eq!((&replayed["summary"]["same"], &replayed["finished"]), (&json!(3), &json!(true)));
}

#[test]
fn a_replay_expires_with_its_runs() {
    let system = with_workers(&workers(&["slow"]), SLOW, &[]);
    let leader = system.leader();
    let _agent = system.agent("slow");
    completed(record(&system, "slow", "only", json!(1), &[]));
    let run = replay(&system, "slow --yes", 0)["cases"][0]["run_id"].take();
    let api = Api::serve(&system);
    assert_eq!(api.get("replays").expect(200)["replays"][0]["total"], 1);
    leader.stop();
    system.write_manifest(&format!("limits.retention = '1s'\n{}", workers(&["slow"])));
    let _leader = system.leader();
    eventually("it has expired", || (api.get("replays").expect(200)["replays"] == json!([])).then_some(()));
    let path = format!("runs/{}", run.as_str().unwrap());
    eventually("its run has expired", || (api.get(&path).status == 404).then_some(()));
}

#[test]
fn nothing_is_replayed_while_a_replica_would_take_it_for_real_work() {
    let system = with_workers(&workers(&["slow"]), SLOW, &[]);
    system.write("muster.toml", system.read("muster.toml").replace("dead_after = \"2s\"", "dead_after = \"90s\""));
    let _processes = system.start(&["slow"]);
    completed(record(&system, "slow", "only", json!(1), &[]));
    let heartbeat = frame("HEARTBEAT", "slow", "leader", ("", ""), json!({"replica": "slow-old"}));
    Peer::new(&system).send(&Identity::of(&system, "slow"), "presence.slow.slow-old", &heartbeat);
    assert_has(&system.muster(&REPLAY).expect(2).stderr, &["slow-old", "upgrade every replica"]);
    assert_eq!(system.read("replayed.log"), "");
}
