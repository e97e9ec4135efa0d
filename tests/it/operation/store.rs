//! The broker's store, or a machine's clock, changes under processes that keep running.

use std::collections::HashSet;
use std::process::Command;

use serde_json::json;

use super::system;
use crate::messages::{GARDEN, consumed, send};
use crate::support::api::Api;
use crate::support::peer::Peer;
use crate::support::{LEASE, Process, System, assert_has, completed, each, eventually};

const LATE: &str = "workflows.late = { deadline = '2s', steps = [{ id = 'a', agent = 'worker', approve = 'before' }] }";

/// Stops the broker, does something to its data, and starts it again.
pub fn with_broker_stopped(system: &mut System, script: &str) {
    system.broker().signal(rustix::process::Signal::INT);
    system.broker().await_log("Server Exiting");
    system.kill_broker();
    assert!(Command::new("sh").args(["-c", script]).current_dir(system.path("")).status().unwrap().success());
    system.start_broker(&[]);
}

pub const BACK_UP: &str = "cp -a broker copy";
pub const RESTORE: &str = "rm -r broker && cp -a copy broker";
const CONSUMERS: &str = "broker/jetstream/?G/streams/muster_test_inbox/obs";

fn await_failure(system: &System, run: &str) -> serde_json::Value {
    eventually("the run has failed", || Some(system.show(run)).filter(|report| report["status"] == "failed"))
}

#[test]
fn a_handler_goes_on_from_where_a_restored_broker_has_it() {
    let mut system =
        System::new("agents.handler = { binary = 'test-agent', calls = ['echo'] }\nagents.echo.binary = 'test-agent'");
    let _replicas = system.start(&["handler", "echo"]);
    let call = |name: &str| json!({"call": name, "target": "echo", "input": {"name": name}});
    let nap = json!({"sleep": "nap", "for": "1d"});
    let script = json!([call("before"), nap, call("after"), {"mark": "far"}, {"until": "go"}, call("last")]);
    let run = system.submit("handler", json!({"script": script}));
    Peer::new(&system).await_events(&run, "parked", 1);
    with_broker_stopped(&mut system, BACK_UP);
    system.muster(&["runs", "wake", &run]).expect(0);
    eventually("the handler is past its sleep", || system.ran("handler", "far").pop());

    with_broker_stopped(&mut system, RESTORE);
    system.write("go", "");
    assert_eq!(system.show(&run)["suspended"][0]["name"], "nap");
    system.muster(&["runs", "wake", &run]).expect(0);
    let output = completed(system.watch(&run));
    assert_eq!(each(&output, "/name"), json!(["before", null, "after", null, null, "last"]));
    // Only the call that the copy lacks is made again.
    assert_eq!(system.ran("echo", "end").len(), 4);
}

/// An owner indexes its run once while it works on it, and again when it gives it up. This waits for the first.
fn await_indexed_at_work(system: &System) {
    let peer = Peer::new(system);
    eventually("the run is indexed", || {
        let record = peer.stored("index.run.*").pop()?.content()["record"].take();
        (record["status"] == "running" && record["suspended"] != true).then_some(())
    });
}

/// Lets the run go on while the index refuses writes, and restores the broker while the leader still tries one.
fn restore_under_a_write_to_the_index(system: &mut System, leader: &Process) {
    Peer::new(system).refuse_writes("index");
    system.write("go", "");
    leader.await_log("message size exceeds maximum");
    with_broker_stopped(system, RESTORE);
}

#[test]
fn a_run_whose_end_is_still_being_indexed_goes_on_from_the_copy() {
    let mut system = system("");
    let replicas = system.start(&["worker"]);
    let run = system.submit("worker", json!({"wait_for": "go"}));
    await_indexed_at_work(&system);
    with_broker_stopped(&mut system, BACK_UP);
    restore_under_a_write_to_the_index(&mut system, &replicas[0]);
    let peer = Peer::new(&system);
    peer.await_events(&run, "finished", 1);
    peer.await_stored("inbox.>", 0);
    completed(system.watch(&run));
    assert_eq!(system.ran("worker", "end").len(), 2);
}

#[test]
fn an_alarm_that_is_still_being_set_does_not_replace_that_of_the_copy() {
    let mut system = System::new("agents.handler.binary = 'test-agent'");
    let replicas = system.start(&["handler"]);
    let script = json!([{"sleep": "short", "for": "1h"}, {"until": "go"}, {"sleep": "long", "for": "1d"}]);
    let run = system.submit("handler", json!({"script": script}));
    let peer = Peer::new(&system);
    peer.await_events(&run, "parked", 1);
    peer.await_stored("inbox.>", 0);
    let alarm = peer.await_stored("index.alarm.>", 1).remove(0);
    with_broker_stopped(&mut system, BACK_UP);
    system.muster(&["runs", "wake", &run]).expect(0);
    await_indexed_at_work(&system);
    restore_under_a_write_to_the_index(&mut system, &replicas[0]);
    let peer = Peer::new(&system);
    eventually("the alarm is set again", || {
        let newest = peer.stored("index.alarm.>").pop()?;
        (newest.sequence > alarm.sequence && newest.content()["record"]["at"] == alarm.content()["record"]["at"])
            .then_some(())
    });
    assert_eq!(system.show(&run)["suspended"][0]["name"], "short");
}

/// nats-server 2.9 crashes when a stream is read while it is being created. A later version may be read then.
#[test]
fn nobody_reads_from_a_new_or_emptied_broker_before_a_leader_has_set_it_up() {
    let mut system = system("");
    let may_crash = system.broker().log().contains(" 2.9.");
    let _worker = system.spawn_agent("worker");
    for _ in ["new", "emptied"] {
        let peer = Peer::new(&system);
        let requests = peer.requests();
        let next_request = || requests.recv_timeout(std::time::Duration::from_secs(90)).unwrap();
        let run = system.spawn(&["run", "worker", "--input", "1"]);
        let (mut leader, mut callers) = (None, HashSet::new());
        loop {
            let (request, sender) = next_request();
            assert!(!(may_crash && request.starts_with("STREAM.MSG.GET")), "`{sender}` has sent {request}");
            if request == "STREAM.CREATE.muster_test_inbox" {
                break;
            }
            callers.insert(sender);
            if callers.contains("operator") && callers.contains("worker") {
                leader.get_or_insert_with(|| Process::spawn("leader", &mut system.command("muster-leader")));
            }
        }
        assert_eq!(run.finish().expect(0).stdout, "1\n");
        drop(leader);
        with_broker_stopped(&mut system, "rm -r broker");
    }
}

#[test]
fn a_submit_that_a_restart_of_the_broker_swallows_is_sent_again() {
    let mut system = system("");
    let _replicas = system.start(&["worker"]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connect = muster::Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap());
    let client = runtime.block_on(connect).unwrap();

    system.broker().signal(rustix::process::Signal::STOP);
    let submit = runtime.spawn(async move { client.submit(muster::Request::new("worker", json!(1))).await });
    // Nothing shows that a frozen broker has been sent the frame. The client first looks around, for 1.5 s at most.
    std::thread::sleep(std::time::Duration::from_secs(2));
    system.kill_broker();
    system.start_broker(&[]);

    let watch = runtime.block_on(submit).unwrap().unwrap();
    assert_eq!(completed(system.watch(watch.run_id())), 1);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn deadlines_fire_after_the_broker_comes_back_empty_or_from_an_older_copy() {
    let mut system = system(LATE);
    let _leader = system.leader();
    with_broker_stopped(&mut system, BACK_UP);
    for script in [RESTORE, "rm -r broker"] {
        let runs = [1, 2, 3].map(|n| system.submit("late", json!(n)));
        runs.iter().for_each(|run| drop(await_failure(&system, run)));
        with_broker_stopped(&mut system, script);
        assert_eq!(await_failure(&system, &system.submit("late", json!(0)))["errors"][0]["code"], "deadline");
    }
}

#[test]
fn a_restored_run_goes_on_from_the_copy_and_the_watcher_of_a_lost_one_is_told() {
    let mut system = system("");
    let _replicas = system.start(&["worker", "other"]);
    let kept = system.submit("twice", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    with_broker_stopped(&mut system, BACK_UP);
    let lost = system.submit("other", json!({"wait_for": "never"}));
    let watcher = system.spawn(&["runs", "watch", &lost]);
    watcher.await_log("other");
    system.write("go", "");
    completed(system.watch(&kept));

    with_broker_stopped(&mut system, RESTORE);
    let told = watcher.finish();
    assert_ne!(told.code, Some(0));
    assert_has(&told.stderr, &["is no longer on the broker", "older copy"]);
    completed(system.watch(&kept));
    assert_eq!(completed(system.run("twice", json!("new"))), "new");
}

#[test]
fn an_agent_forgets_the_memories_that_a_restore_has_taken_and_sees_the_next() {
    let mut system = System::new(GARDEN);
    let _replicas = system.start(&["eve"]);
    with_broker_stopped(&mut system, BACK_UP);
    ["one", "two"].iter().for_each(|content| drop(consumed(&system, &send(&system, content, &[]))));
    with_broker_stopped(&mut system, RESTORE);
    consumed(&system, &send(&system, "three", &[]));
    assert_eq!(each(&completed(system.run("eve", json!({})))["memories"], "/content"), json!(["three"]));
}

#[test]
fn a_deleted_consumer_or_stream_is_made_again_and_running_work_is_done_once() {
    let system = system("");
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let running = system.submit("worker", json!({"wait_for": "go"}));
    peer.await_events(&running, "acked", 1);
    ["worker~any", "leader~runs-0", "leader~control"].iter().for_each(|name| peer.delete_consumer(name));
    peer.delete_stream("wait");

    let parked = system.run("signed", json!(1))["run_id"].as_str().unwrap().to_owned();
    system.muster(&["runs", "approve", &parked]).expect(0);
    assert_eq!(completed(system.watch(&parked)), 1);
    system.write("go", "");
    completed(system.watch(&running));
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.ran("worker", "start").len(), 2);
}

/// A library that puts the wall clock of a process forty days ahead.
const FAST_CLOCK: &str = "#define _GNU_SOURCE\n#include <sys/syscall.h>\n#include <time.h>\n#include <unistd.h>\n\
    int clock_gettime(clockid_t clock, struct timespec *time) {\n\
      int failed = syscall(SYS_clock_gettime, clock, time);\n\
      if (!failed && clock == CLOCK_REALTIME) time->tv_sec += 40 * 86400;\n\
      return failed;\n\
    }\n";

#[test]
fn a_leader_whose_clock_is_forty_days_fast_removes_nothing_and_ends_no_run_early() {
    let dated = "workflows.dated = { deadline = '1d', steps = [{ id = 'a', agent = 'worker', approve = 'before' }] }";
    let system = system(&format!("limits.retention = '10s'\n{dated}"));
    system.write("clock.c", FAST_CLOCK);
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"])
            .current_dir(system.path(""))
            .status()
            .unwrap()
            .success()
    );
    let leader =
        Process::spawn("leader", system.command("muster-leader").env("LD_PRELOAD", system.path("clock.so"))).ready();
    leader.await_log("going by the broker's");
    let (_worker, peer) = (system.agent("worker"), Peer::new(&system));
    let parked = system.run("dated", json!(1))["run_id"].as_str().unwrap().to_owned();
    let before = std::time::Instant::now();
    let finished = system.run("worker", json!(2));

    // It goes in the end, which shows that the leader has looked, but not before its time.
    peer.await_stored(&format!("log.{}.>", finished["run_id"].as_str().unwrap()), 0);
    assert!(before.elapsed() >= std::time::Duration::from_secs(10));
    system.muster(&["runs", "approve", &parked]).expect(0);
    assert_eq!((completed(system.watch(&parked)), completed(finished)), (json!(1), json!(2)));
}

#[test]
fn a_second_delivery_of_its_message_does_not_claim_a_run_that_has_parked() {
    let system = system("");
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("worker", json!(1));
    peer.await_events(&run, "claimed", 1);
    peer.delete_consumer("leader~runs-0");
    peer.await_stored("index.alarm.>", 1);
    peer.await_stored("inbox.leader.*", 0);
    leader.stop().expect(0);
    assert_eq!(peer.events(&run, "claimed").len(), 1);
    let _replicas = system.start(&["worker"]);
    assert_eq!(completed(system.watch(&run)), 1);
}

#[test]
fn a_wait_whose_removal_a_killed_broker_has_forgotten_is_removed_again() {
    let mut system = system("");
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let [answered, open] = [1, 2].map(|n| system.run("signed", json!(n))["run_id"].as_str().unwrap().to_owned());
    let record = peer.await_stored(&format!("wait.{answered}.>"), 1).remove(0);
    system.muster(&["runs", "approve", &answered]).expect(0);
    completed(system.watch(&answered));
    peer.put(&record.subject, record.payload);
    system.kill_broker();
    system.start_broker(&[]);
    let left = Peer::new(&system).await_stored("wait.>", 1);
    assert!(left[0].subject.contains(&open));
}

#[test]
fn a_wait_whose_payload_has_expired_with_its_run_is_left_out_of_the_lists() {
    let system = system("limits.retention = '1s'");
    let (replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let park = |input| system.run("signed", input)["run_id"].as_str().unwrap().to_owned();
    let expired = park(json!("x".repeat(40_000)));
    let record = peer.await_stored(&format!("wait.{expired}.>"), 1).remove(0);
    system.muster(&["runs", "approve", &expired]).expect(0);
    peer.await_stored("index.run.*", 0);
    let first = park(json!(1));
    peer.put(&record.subject, record.payload);
    let last = park(json!(2));
    drop(replicas);
    assert_eq!(peer.stored("wait.>").len(), 3);

    let page = Api::serve(&system).get("waits?limit=10").expect(200);
    let listed = system.muster(&["escalations", "list", "--json"]).expect(0).json();
    assert_eq!((each(&page["waiting"], "/run_id"), &page["total"]), (json!([first, last]), &json!(2)));
    assert_eq!(listed["waiting"], page["waiting"]);
}

/// A fault can leave a stream and its consumers as they were at different moments, which copies bring about here. On
/// nats-server 2.9, a message that is then never delivered had been acknowledged. On a later version it may be owed.
#[test]
fn a_message_that_its_lane_would_never_deliver_again_does_not_stay() {
    const LANE: &str = "worker~any";
    let mut system = system("");
    system.leader().stop().expect(0);
    let peer = Peer::new(&system);
    let [brought_back, gone, owed] = ["1", "2", "3"].map(|junk| peer.put("inbox.worker.any", junk));
    peer.take(LANE, 3);
    with_broker_stopped(&mut system, BACK_UP);
    Peer::new(&system).reply(LANE, brought_back, "+ACK");
    with_broker_stopped(&mut system, &format!("cp -a {CONSUMERS} consumers && {RESTORE}"));
    Peer::new(&system).reply(LANE, gone, "+ACK");
    with_broker_stopped(&mut system, &format!("cp -a consumers/. {CONSUMERS}"));
    let peer = Peer::new(&system);
    let sequences = || peer.stored("inbox.>").iter().map(|message| message.sequence).collect::<Vec<_>>();
    assert_eq!(sequences(), [brought_back, owed]);

    let _replicas = system.start(&["worker"]);
    eventually("they have gone from a lane that is still in use", || {
        completed(system.run("worker", json!(1)));
        sequences().iter().all(|sequence| *sequence > owed).then_some(())
    });
    let mut delivered: Vec<u64> =
        system.dead_letters().iter().map(|letter| letter["sequence"].as_u64().unwrap()).collect();
    delivered.sort_unstable();
    let is_old = system.broker().log().contains(" 2.9.");
    assert_eq!(delivered, if is_old { vec![owed] } else { vec![brought_back, owed] });
}

#[test]
fn an_acknowledged_task_that_comes_back_after_its_run_has_expired_does_not_start_it_again() {
    const LANE: &str = "leader~runs-0";
    let mut system = system("limits.retention = '1s'");
    system.leader().stop().expect(0);
    system.submit("worker", json!(1));
    let peer = Peer::new(&system);
    let task = peer.await_stored("inbox.leader.runs-0", 1).remove(0);
    peer.take(LANE, 1);
    with_broker_stopped(&mut system, BACK_UP);
    Peer::new(&system).reply(LANE, task.sequence, "+ACK");
    with_broker_stopped(
        &mut system,
        &format!("cp -a {CONSUMERS} consumers && {RESTORE} && cp -a consumers/. {CONSUMERS}"),
    );
    let peer = Peer::new(&system);
    assert_eq!(peer.stored("inbox.>").len(), 1);
    std::thread::sleep(std::time::Duration::from_secs(1));

    let _replicas = system.start(&["worker"]);
    peer.await_stored("inbox.>", 0);
    assert!(system.ran("worker", "start").is_empty());
}

#[test]
fn a_finished_task_that_comes_back_does_not_cost_its_lane_the_consumer() {
    const MESSAGES: &str = "broker/jetstream/?G/streams/muster_test_inbox/msgs";
    let mut system = system("");
    let replicas = system.start(&["worker"]);
    let run = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    with_broker_stopped(&mut system, &format!("cp -a {MESSAGES} messages"));
    system.write("go", "");
    completed(system.watch(&run));
    Peer::new(&system).await_stored("inbox.>", 0);
    drop(replicas);
    with_broker_stopped(&mut system, &format!("rm -r {MESSAGES}/* && cp -a messages/. {MESSAGES}"));
    let peer = Peer::new(&system);
    assert_eq!(peer.stored("inbox.worker.any").len(), 1);

    let leader = system.leader();
    peer.await_stored("inbox.>", 0);
    assert!(!leader.log().contains("a message of worker~any"), "{}", leader.log());
}

#[test]
fn a_wait_of_a_nested_run_is_not_listed_before_it_can_be_answered() {
    let system = system("");
    let (replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    peer.refuse_writes("index");
    let run = system.submit("children", json!([1]));
    replicas[0].await_log("cannot write the index yet");
    // Nothing shows that a write is not going to come.
    std::thread::sleep(LEASE);
    assert!(peer.stored("wait.>").is_empty());

    peer.accept_writes("index");
    peer.await_stored("wait.>", 1);
    system.muster(&["runs", "approve", &run]).expect(0);
    assert_eq!(completed(system.watch(&run)), json!([1]));
}
