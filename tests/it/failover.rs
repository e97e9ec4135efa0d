//! Processes die, pause and lose the broker, and no work is lost or repeated.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer};
use crate::support::{LEASE, Process, System, completed, each, eventually};

const PIPELINE: &str = r#"
agents.first.binary = "test-agent"
agents.second = { binary = "test-agent", config = { wait_for = "go" } }
workflows.flow.steps = [{ id = "a", agent = "first" }, { id = "b", agent = "second" }, { id = "c", agent = "first" }]
"#;

#[test]
fn a_killed_leader_is_replaced_and_no_step_runs_again() {
    let system = System::new(PIPELINE);
    let leader = system.leader();
    let _agents = [system.agent("first"), system.agent("second")];
    let run = system.submit("flow", json!({"n": 1}));
    system.await_starts("second", 1);

    drop(leader);
    let _leader = system.leader();
    system.write("go", "");

    let report = system.watch(&run);
    assert_eq!((&report["status"], &report["output"]), (&json!("complete"), &json!({"n": 1})));
    assert_eq!((system.ran("first", "start").len(), system.ran("second", "start").len()), (2, 1));
}

/// Takes a run of `flow` to its step `b`, under a message that is then removed. That happens when the broker delivers a
/// wake-up twice, and one of the two leaders has no use for it. Returns the run and its leader.
fn claim_without_message(system: &System, peer: &Peer) -> (String, Process) {
    let leader = system.leader();
    let run = system.run("flow", json!({"n": 1}))["run_id"].as_str().unwrap().to_owned();
    leader.stop().expect(0);
    let _approving = system.spawn(&["runs", "approve", &run]);
    let answer = peer.await_stored("inbox.leader.control", 1).remove(0);
    // A message as old as this may have been delivered before.
    std::thread::sleep(LEASE);
    let leader = system.leader();
    system.await_starts("second", 1);
    peer.delete(&answer);
    (run, leader)
}

fn pipeline_with_approval() -> String {
    PIPELINE.replace(r#"agent = "second" }"#, r#"agent = "second", approve = "before" }"#)
}

#[test]
fn a_run_goes_on_though_its_message_is_removed_and_its_leader_is_killed() {
    let system = System::new(&pipeline_with_approval());
    system.leader().stop().expect(0);
    let (_first, _second, peer) = (system.agent("first"), system.agent("second"), Peer::new(&system));
    let (run, leader) = claim_without_message(&system, &peer);

    let guard = peer.await_stored("index.alarm.>", 1).remove(0);
    eventually("the guard has been checked", || {
        peer.stored("index.alarm.>").first().filter(|renewed| renewed.sequence > guard.sequence).map(drop)
    });
    let claims = peer.events(&run, "claimed").len();
    assert_eq!(claims, 2, "an owner that lives keeps its run");
    drop(leader);
    system.write("go", "");
    let _leader = system.leader();

    assert_eq!((completed(system.watch(&run)), starts(&system)), (json!({"n": 1}), (2, 1)));
    peer.await_stored("index.alarm.>", 0);
}

#[test]
fn the_last_writes_of_a_run_are_done_though_its_message_is_removed_and_its_leader_is_killed() {
    for (last_step, event, count) in [(r#""c", agent = "first""#, "finished", 1), (r#""c", sleep = "3s""#, "parked", 2)]
    {
        let system = System::new(&pipeline_with_approval().replace(r#""c", agent = "first""#, last_step));
        system.leader().stop().expect(0);
        let (_first, _second, peer) = (system.agent("first"), system.agent("second"), Peer::new(&system));
        let (run, leader) = claim_without_message(&system, &peer);
        let status = || peer.stored("index.run.*")[0].content()["record"]["status"].clone();
        eventually("the claim is indexed", || (status() == "running").then_some(()));

        peer.refuse_writes("index");
        system.write("go", "");
        peer.await_events(&run, event, count);
        drop(leader);
        peer.accept_writes("index");
        let _leader = system.leader();

        eventually("the run is listed as complete", || (status() == "complete").then_some(()));
        peer.await_stored("index.alarm.>", 0);
    }
}

/// How often each of the two agents has started a task.
fn starts(system: &System) -> (usize, usize) {
    (system.ran("first", "start").len(), system.ran("second", "start").len())
}

#[test]
fn a_killed_agent_is_replaced_within_the_same_attempt() {
    let system = System::new(PIPELINE);
    let (_leader, _first, second) = (system.leader(), system.agent("first"), system.agent("second"));
    let run = system.submit("flow", json!({"n": 1}));
    system.await_starts("second", 1);

    drop(second);
    system.write("go", "");
    let _second = system.agent("second");

    let report = system.watch(&run);
    assert_eq!(each(&report["results"], "/attempt"), json!([1, 1, 1]));
    assert_eq!((completed(report), starts(&system)), (json!({"n": 1}), (2, 2)));
}

#[test]
fn a_paused_agent_loses_its_task_and_its_late_result_does_not_count() {
    let system = System::new(PIPELINE);
    let (_leader, _first, paused) = (system.leader(), system.agent("first"), system.agent("second"));
    let run = system.submit("flow", json!({}));
    system.await_starts("second", 1);

    paused.signal(Signal::STOP);
    let other = system.agent("second");
    assert_eq!(system.await_starts("second", 2)[1]["pid"], other.pid());
    system.write("go", "");
    let report = system.watch(&run);
    paused.signal(Signal::CONT);
    other.stop().expect(0);

    completed(system.run("second", json!({})));
    paused.stop().expect(0);
    assert_eq!(Peer::new(&system).stored(&format!("result.{run}.{run}.second.>")).len(), 1);
    assert_eq!(system.show(&run), report);
    completed(report);
}

#[test]
fn a_paused_leader_that_comes_back_does_not_disturb_its_successor() {
    let system = System::new(PIPELINE);
    let (paused, _first, _second) = (system.leader(), system.agent("first"), system.agent("second"));
    let (peer, run) = (Peer::new(&system), system.submit("flow", json!({})));
    system.await_starts("second", 1);

    paused.signal(Signal::STOP);
    let _successor = system.leader();
    peer.await_events(&run, "claimed", 2);
    paused.signal(Signal::CONT);
    system.write("go", "");

    completed(system.watch(&run));
    peer.await_stored("inbox.>", 0);
    assert_eq!((starts(&system), peer.events(&run, "finished").len()), ((2, 1), 1));
}

#[test]
fn running_tasks_run_once_through_an_outage_longer_than_their_lease() {
    let mut system = System::new(PIPELINE);
    let _leaders = [system.leader(), system.leader()];
    let _agents = [system.agent("first"), system.agent("second"), system.agent("second")];
    let runs: Vec<String> = (0..4).map(|n| system.submit("flow", json!({"n": n}))).collect();
    system.await_starts("second", 4);

    system.kill_broker();
    std::thread::sleep(LEASE + LEASE / 2);
    system.start_broker(&[]);
    // Time for the broker to deliver everything again, and for a replica to start what it should not.
    std::thread::sleep(LEASE + LEASE / 2);
    system.write("go", "");

    for (n, run) in runs.iter().enumerate() {
        assert_eq!(completed(system.watch(run)), json!({"n": n}));
    }
    Peer::new(&system).await_stored("inbox.>", 0);
    assert_eq!(starts(&system), (8, 4));
}

#[test]
fn a_replica_that_starts_during_an_outage_leaves_the_others_time_to_come_back() {
    let mut system = System::new(PIPELINE);
    let limits = "limits = { lease = '6s', heartbeat = '2s', dead_after = '6s' }";
    system.write("muster.toml", format!("name = 'test'\n{limits}\n{PIPELINE}"));
    let (_leader, holder) = (system.leader(), system.agent("second"));
    let run = system.submit("second", json!(1));
    system.await_starts("second", 1);

    holder.signal(Signal::STOP);
    system.kill_broker();
    let newcomer = system.spawn_agent("second");
    std::thread::sleep(Duration::from_secs(7));
    system.start_broker(&[]);
    let _newcomer = newcomer.ready();
    // Time for the newcomer to be given the task, and then for its patience to end.
    std::thread::sleep(Duration::from_millis(500));
    holder.signal(Signal::CONT);
    std::thread::sleep(Duration::from_secs(5));
    system.write("go", "");

    assert_eq!(completed(system.watch(&run)), 1);
    assert_eq!(system.ran("second", "start").len(), 1);
}

#[test]
fn a_result_that_is_ready_during_an_outage_is_stored_after_it() {
    let mut system = System::new(PIPELINE);
    let _all = [system.leader(), system.agent("first"), system.agent("second")];
    let run = system.submit("flow", json!({}));
    system.await_starts("second", 1);

    system.kill_broker();
    system.write("go", "");
    eventually("the task has ended", || system.ran("second", "end").pop());
    system.start_broker(&[]);

    completed(system.watch(&run));
    assert_eq!(starts(&system), (2, 1));
}

#[test]
fn processes_start_in_any_order_and_before_the_broker() {
    let mut system = System::new(PIPELINE);
    system.write("go", "");
    system.kill_broker();
    let early = system.spawn_agent("first");
    early.await_log("cannot connect yet");
    system.start_broker(&[]);
    let _unled = system.spawn_agent("second");
    let client = system.spawn(&["run", "flow", "--json"]);
    let _leader = system.leader();
    completed(client.finish().expect(0).json());
}

#[test]
fn running_processes_take_up_a_broker_that_has_lost_its_data() {
    let mut system = System::new(PIPELINE);
    let _all = [system.leader(), system.agent("first")];
    completed(system.run("first", json!({})));
    system.kill_broker();
    std::fs::remove_dir_all(system.path("broker")).unwrap();
    let late = Process::spawn("leader", &mut system.command("muster-leader"));
    late.await_log("cannot connect yet");
    late.stop().expect(0);
    system.start_broker(&[]);
    completed(system.run("first", json!({})));
}

#[test]
fn a_run_outlives_more_leaders_than_the_delivery_limit() {
    let system = System::new(&format!("limits.deliveries = 2\n{PIPELINE}"));
    let (mut leader, _first, _second) = (system.leader(), system.agent("first"), system.agent("second"));
    let (peer, run) = (Peer::new(&system), system.submit("flow", json!({})));
    system.await_starts("second", 1);
    for claims in 2..=4 {
        drop(leader);
        leader = system.leader();
        peer.await_events(&run, "claimed", claims);
    }
    assert_eq!(peer.stored("inbox.second.*").len(), 1, "a running task was dispatched again");
    system.write("go", "");
    completed(system.watch(&run));
    assert_eq!(starts(&system), (2, 1));
}

#[test]
fn a_new_leader_publishes_again_only_the_task_whose_message_is_gone() {
    let system = System::new(PIPELINE);
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let runs = [1, 2].map(|n| {
        let run = system.submit("first", json!({"n": n}));
        peer.await_events(&run, "queued", 1);
        run
    });
    leader.stop().expect(0);
    let before = peer.stored("inbox.first.*");
    peer.delete(&before[0]);

    let _leader = system.leader();
    peer.await_events(&runs[0], "queued", 2);
    peer.await_events(&runs[1], "claimed", 2);
    let _agent = system.agent("first");
    for run in &runs {
        completed(system.watch(run));
    }
    assert_eq!((peer.events(&runs[1], "queued").len(), starts(&system).0), (1, 2));
}

#[test]
fn a_replica_that_has_waited_to_record_its_start_looks_for_a_result_again() {
    let system = System::new(&format!("limits.deliveries = 1\n{PIPELINE}"));
    let (_leader, slow, peer) = (system.leader(), system.agent("first"), Peer::new(&system));
    peer.refuse_writes("result");
    let run = system.submit("first", json!(1));
    slow.await_log("cannot record a task's starts yet");
    slow.signal(Signal::STOP);
    peer.accept_writes("result");
    let _other = system.agent("first");
    completed(system.watch(&run));

    slow.signal(Signal::CONT);
    eventually("the start has been recorded, and taken back", || {
        let notes = peer.stored("note.>");
        (notes.last()?.content()["record"] == json!([])).then_some(())
    });
    assert_eq!(starts(&system).0, 1);
}

#[test]
fn a_duplicate_of_a_frame_that_was_never_stored_confirms_nothing() {
    let system = System::new(PIPELINE);
    drop(system.leader());
    let peer = Peer::new(&system);
    let stored = peer.forget_proposals();
    system.submit("flow", json!({}));
    assert_eq!(stored.try_iter().count(), 1);
}

/// Takes runs of `flow` through two deliveries, so that they are suspects at the next, and gives each these strikes.
/// Returns the runs, and leaves no leader.
fn suspects(system: &System, peer: &Peer, count: usize, strikes: &[&str]) -> Vec<String> {
    let mut leader = system.leader();
    let runs: Vec<String> = (0..count).map(|_| system.submit("flow", json!({}))).collect();
    system.await_starts("second", count);
    drop(leader);
    leader = system.leader();
    runs.iter().for_each(|run| _ = peer.await_events(run, "claimed", 2));
    drop(leader);
    for subject in runs.iter().map(|run| strikes_subject(run)) {
        let note = json!({"format": 1, "record": strikes});
        peer.put(&subject, Identity::of(system, "leader").seal("record", &subject, &note));
    }
    runs
}

fn strikes_subject(run: &str) -> String {
    format!("note.{run}.{run}.leader.{run}.strikes-1")
}

fn versions_of_strikes(peer: &Peer, run: &str) -> Vec<Value> {
    peer.stored(&strikes_subject(run)).iter().map(|note| note.content()["record"].take()).collect()
}

#[test]
fn a_healthy_run_loses_the_strikes_that_killed_leaders_have_left() {
    for [earlier, later] in [["leader-a arrival", "leader-b claim"], ["leader-a claim", "leader-b"]] {
        let system = System::new(PIPELINE);
        system.leader().stop().expect(0);
        let (_first, _second, peer) = (system.agent("first"), system.agent("second"), Peer::new(&system));
        let run = suspects(&system, &peer, 1, &[earlier, later]).remove(0);
        system.write("go", "");
        peer.await_stored(&format!("result.{run}.{run}.second.>"), 1);
        let _leader = system.leader();
        completed(system.watch(&run));
        let versions = versions_of_strikes(&peer, &run);
        assert!(versions.contains(&json!([later])), "a stage clears none that follows it: {versions:?}");
        assert_eq!(versions.last(), Some(&json!([])));
    }
}

#[test]
fn a_leader_that_is_stopping_strikes_no_run() {
    let system = System::new(PIPELINE);
    system.leader().stop().expect(0);
    let (_first, _second, peer) = (system.agent("first"), system.agent("second"), Peer::new(&system));
    let runs = suspects(&system, &peer, 3, &["leader-a"]);
    // One run has its turn before the stop, and the others wait for theirs.
    peer.refuse_writes("result");
    let leader = system.leader();
    leader.await_log("cannot record a run's strikes yet");
    leader.signal(Signal::TERM);
    leader.await_log("stopping; work in hand");
    peer.accept_writes("result");
    leader.finish().expect(0);

    let was_struck = |run: &&String| versions_of_strikes(&peer, run).iter().any(|strikes| strikes.get(1).is_some());
    assert!(runs.iter().filter(was_struck).count() <= 1);
}
