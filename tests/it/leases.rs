//! Who gets a task, for how long, and what happens when there is no room or nobody to take it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer, frame};
use crate::support::relay::Relay;
use crate::support::{LEASE, System, completed, each, eventually};

const WORKER: &str = r#"
agents.worker = { binary = "test-agent", concurrency = 5 }
workflows.many.steps = [{ id = "a", agent = "worker", for_each = "input.list", input = "{{ item }}", max_parallel = 20 }]
"#;

fn distinct(records: &[Value], field: &str) -> usize {
    records.iter().map(|record| record[field].to_string()).collect::<BTreeSet<_>>().len()
}

#[test]
fn ten_slow_tasks_spread_over_two_replicas_and_each_runs_once() {
    let system = System::new(WORKER);
    let _all = [system.leader(), system.agent("worker"), system.agent("worker")];
    let run = system.submit("many", json!({"list": vec![json!({"wait_for": "go"}); 10]}));
    system.await_starts("worker", 10);
    system.write("go", "");
    completed(system.watch(&run));
    let starts = system.ran("worker", "start");
    assert_eq!((starts.len(), distinct(&starts, "task"), distinct(&starts, "pid")), (10, 10, 2));
}

#[test]
fn tasks_four_leases_long_run_once_even_if_they_block_their_threads() {
    let system = System::new(WORKER);
    let _all = [system.leader(), system.agent("worker"), system.agent("worker")];
    let long = 4 * LEASE.as_millis() as u64;
    let (blocking, sleeping) = (json!({"block_ms": long}), json!({"sleep_ms": long}));
    let report = system.run("many", json!({"list": [blocking, blocking, blocking, blocking, sleeping]}));
    assert_eq!(Peer::new(&system).events(report["run_id"].as_str().unwrap(), "claimed").len(), 1);
    completed(report);
    assert_eq!(system.ran("worker", "start").len(), 5);
}

#[test]
fn a_task_that_kills_its_process_fails_and_its_neighbour_completes() {
    let system = System::new(&format!("limits.deliveries = 3\n{WORKER}"));
    let (_leader, mut replica) = (system.leader(), system.agent("worker"));
    let healthy = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let poison = system.submit("worker", json!({"die": true}));
    let deaths = || system.ran("worker", "start").iter().filter(|start| start["run"] == *poison).count();

    let mut watcher = system.spawn(&["runs", "watch", &poison, "--json"]);
    eventually("the poison task has failed", || {
        if !replica.is_running() {
            if deaths() >= 2 {
                system.write("go", "");
            }
            replica = system.spawn_agent("worker");
        }
        (!watcher.is_running()).then_some(())
    });

    assert_eq!(each(&watcher.finish().expect(1).json()["results"], "/error/code"), json!(["crash_loop"]));
    completed(system.watch(&healthy));
    assert_eq!((deaths(), each(&system.dead_letters().into(), "/cause")), (3, json!(["crash_loop"])));
}

#[test]
fn a_task_that_is_sent_again_while_it_runs_or_afterwards_runs_once() {
    let system = System::new(WORKER);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let task = peer.stored("inbox.worker.*").remove(0);

    peer.put(&task.subject, task.payload.clone());
    eventually("the replica has both copies in hand", || {
        (peer.stored("presence.worker.*")[0].content()["body"]["running"] == 2).then_some(())
    });
    system.write("go", "");
    completed(system.watch(&run));
    peer.put(&task.subject, task.payload);

    peer.await_stored("inbox.>", 0);
    assert_eq!((system.ran("worker", "start").len(), peer.stored("result.>").len()), (1, 1));
}

#[test]
fn a_task_that_gets_its_result_while_it_waits_to_run_alone_does_not_start() {
    let system = System::new(&format!("limits.deliveries = 1\n{WORKER}"));
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let first = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let second = system.submit("worker", json!("waits"));
    let task = peer.await_events(&second, "assigned", 1)[0]["task_id"].as_str().unwrap().to_owned();
    // The replica has looked at the slot by the time that a second heartbeat lists the task.
    let mut beats = BTreeSet::new();
    eventually("the replica holds both", || {
        let stored = peer.stored("presence.worker.*").into_iter();
        beats.extend(stored.filter(|beat| beat.content()["body"]["held"][1].is_string()).map(|beat| beat.sequence));
        (beats.len() > 1).then_some(())
    });

    let body = json!({"status": "complete", "output": {"value": "from a replica that was paused"}});
    let result = frame("RESULT", "worker", "leader", (&second, &task), body);
    peer.send(&Identity::of(&system, "worker"), &format!("result.{second}.{second}.worker.{task}.1"), &result);
    assert_eq!(completed(system.watch(&second)), "from a replica that was paused");
    system.write("go", "");
    completed(system.watch(&first));
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn a_submit_that_is_repeated_to_two_leaders_makes_one_run() {
    let system = System::new(WORKER);
    let (leaders, _agent) = ([system.leader(), system.leader()], system.agent("worker"));
    let (peer, operator) = (Peer::new(&system), Identity::of(&system, "operator"));
    let submit = |input: Value| {
        frame("TASK", "operator", "leader", ("r", "r"), json!({"target": "worker", "input": {"value": input}}))
    };
    let first = submit(json!({"wait_for": "go"}));
    for request in [&first, &first, &submit(json!({"wait_for": "go"})), &first] {
        peer.send(&operator, "inbox.leader.runs-0", request);
    }
    system.await_starts("worker", 1);
    peer.send(&operator, "inbox.leader.runs-0", &submit(json!("another input")));

    // The copies are acknowledged, and the message that the run lives on is not: a third leader can take it up.
    peer.await_stored("inbox.leader.*", 1);
    drop(leaders);
    let _leader = system.leader();
    system.write("go", "");
    completed(system.watch("r"));
    assert_eq!((system.ran("worker", "start").len(), peer.events("r", "started").len()), (1, 1));
    assert_eq!(each(&system.dead_letters().into(), "/cause"), json!(["conflict"]));
}

#[test]
fn parents_that_fill_every_slot_do_not_starve_their_nested_runs() {
    let system = System::new(&format!(
        r#"leader.concurrency = 1
        workflows.middle.steps = [{{ id = "m", agent = "many" }}]
        workflows.outer.steps = [{{ id = "o", agent = "middle" }}]{WORKER}"#
    ));
    let _leader = system.leader();
    let runs = [1, 2, 3].map(|n| system.submit("outer", json!({"list": [n]})));
    assert_eq!(system.show(&runs[2])["status"], "pending");
    let _agent = system.agent("worker");
    assert_eq!(runs.map(|run| completed(system.watch(&run))), [json!([1]), json!([2]), json!([3])]);
}

#[test]
fn a_full_inbox_refuses_a_client_and_drops_nothing() {
    let system = System::new(&format!("limits.inbox = 2\n{WORKER}"));
    let _leader = system.leader();
    let runs = [1, 2].map(|n| system.submit("worker", json!(n)));
    let refused = system.muster(&["run", "worker", "--detach"]).expect(1);
    assert!(refused.stderr.contains("is full") && refused.stderr.contains("limits.inbox"), "{refused:?}");
    let _agent = system.agent("worker");
    assert_eq!(runs.map(|run| completed(system.watch(&run))), [json!(1), json!(2)]);
}

fn await_stall(system: &System, run: &str, reason: &str) {
    eventually(&format!("the run says {reason:?}"), || {
        (system.show(run)["steps"][0]["stalled"] == reason).then_some(())
    });
}

#[test]
fn a_full_inbox_makes_the_leader_wait() {
    let system = System::new(&format!("limits.inbox = 2\n{WORKER}"));
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("many", json!({"list": vec![json!({"wait_for": "go"}); 5]}));
    system.await_starts("worker", 2);
    await_stall(&system, &run, "the inbox of `worker` is full");
    assert_eq!(peer.stored("inbox.worker.*").len(), 2);
    system.write("go", "");
    completed(system.watch(&run));
    assert_eq!(system.ran("worker", "start").len(), 5);
}

#[test]
fn a_run_with_no_replica_waits_and_says_so_and_a_peek_takes_nothing() {
    let system = System::new(&format!("limits.deliveries = 1\n{WORKER}"));
    let _leader = system.leader();
    let run = system.submit("worker", json!({"n": 7}));
    await_stall(&system, &run, "`worker` has no live replica");
    for _ in 0..3 {
        let tasks = &system.muster(&["inbox", "peek", "worker", "--json"]).expect(0).json()["tasks"];
        assert_eq!((each(tasks, "/input"), each(tasks, "/held")), (json!([{"n": 7}]), json!([false])));
    }
    let _agent = system.agent("worker");
    assert_eq!(completed(system.watch(&run)), json!({"n": 7}));
}

#[test]
fn agents_tells_the_living_from_the_dead_and_leaves_out_the_stopped() {
    let system = System::new(WORKER);
    let _leader = system.leader();
    let [living, killed, stopped] = [(); 3].map(|()| system.agent("worker"));
    let await_states = |expected: &[(u32, &str)]| {
        eventually(&format!("the replicas are {expected:?}"), || {
            let agents = system.muster(&["agents", "--json"]).expect(0).json();
            let replicas = agents["agents"][1]["replicas"].as_array().unwrap();
            let listed = |(pid, state): &(u32, &str)| replicas.iter().any(|r| r["pid"] == *pid && r["state"] == *state);
            (replicas.len() == expected.len() && expected.iter().all(listed)).then_some(())
        });
    };
    await_states(&[(living.pid(), "serving"), (killed.pid(), "serving"), (stopped.pid(), "serving")]);
    let expected = [(living.pid(), "serving"), (killed.pid(), "dead")];
    drop(killed);
    stopped.stop().expect(0);
    await_states(&expected);
}

#[test]
fn lanes_with_a_backlog_take_turns() {
    let manifest = r#"agents.worker = { binary = "test-agent", accepts = ["a@1", "b@1"], concurrency = 1 }"#;
    let system = System::with_files(manifest, &[("contracts/a/1.0.0.json", "{}"), ("contracts/b/1.0.0.json", "{}")]);
    let (_leader, peer, signer) = (system.leader(), Peer::new(&system), Identity::of(&system, "leader"));
    for lane in ["a~1", "b~1"] {
        for number in 0..20 {
            let (task, body) = (format!("{lane}-{number}"), json!({"input": {"value": {"sleep_ms": 20}}}));
            peer.send(
                &signer,
                &format!("inbox.worker.{lane}"),
                &frame("TASK", "leader", "worker", (lane, &task), body),
            );
        }
    }
    let _worker = system.agent("worker");
    assert_eq!(distinct(&system.await_starts("worker", 10)[..10], "run"), 2);
    assert_eq!(distinct(&system.await_starts("worker", 40), "task"), 40);
}

#[test]
fn a_steady_replica_skips_the_look_for_a_result_but_not_for_a_copy_of_a_task() {
    let system = System::new(WORKER);
    let (_all, peer) = (system.start(&["worker"]), Peer::new(&system));
    let requests = peer.requests();
    let is_look =
        |(subject, sender): &(String, String)| subject.ends_with("GET.muster_test_result") && sender == "worker";
    let (run, task) = eventually("a task starts with no look", || {
        requests.try_iter().for_each(drop);
        let starts = system.ran("worker", "start").len();
        let run = system.submit("worker", json!({"wait_for": format!("go-{starts}")}));
        system.await_starts("worker", starts + 1);
        let task = peer.stored("inbox.worker.*").pop().unwrap();
        let has_looked = requests.try_iter().any(|request| is_look(&request));
        system.write(&format!("go-{starts}"), "");
        completed(system.watch(&run));
        peer.await_stored("inbox.>", 0);
        (!has_looked).then_some((run, task))
    });

    // The copy is as fresh as can be, and claims to be the first.
    let mut copy = task.content();
    assert_eq!(copy["body"]["first_send"], true);
    copy["timestamp"] = frame("TASK", "leader", "worker", ("", ""), json!({}))["timestamp"].clone();
    peer.send(&Identity::of(&system, "leader"), &task.subject, &copy);
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.ran("worker", "start").iter().filter(|start| start["run"] == *run).count(), 1);
    assert_eq!(system.dead_letters(), Vec::<Value>::new());
}

#[test]
fn a_command_lists_the_replicas_even_if_their_heartbeats_come_faster_than_it_can_read() {
    let mut system = System::new("agents.worker.binary = 'test-agent'");
    let _replicas = system.start(&["worker", "worker"]);
    let relay = Relay::with_delay(system.url.as_ref().unwrap(), Duration::from_millis(150));
    system.url = Some(relay.url.clone());
    let agents = system.muster(&["agents", "--json"]).expect(0).json();
    let replicas = agents["agents"].as_array().unwrap().iter().map(|agent| agent["replicas"].as_array().unwrap().len());
    assert_eq!(replicas.collect::<Vec<_>>(), [1, 2]);
}

/// Each labelled line first makes sure that every leader knows labels.
#[test]
fn a_batch_over_a_slow_connection_ends_and_does_not_list_the_leaders_for_each_line() {
    const LINES: usize = 60;
    let mut system = System::new("agents.worker.binary = 'test-agent'");
    let (_replicas, _second_leader, peer) = (system.start(&["worker"]), system.leader(), Peer::new(&system));
    let relay = Relay::with_delay(system.url.as_ref().unwrap(), Duration::from_millis(300));
    system.url = Some(relay.url.clone());
    system.write("lines.jsonl", "{}\n".repeat(LINES));
    let reads = peer.reads("presence", || {
        let rows = system.muster(&["batch", "worker", "lines.jsonl", "--label", "kind=far"]).expect(0).json_lines();
        assert_eq!(each(&rows, "/status"), json!(vec!["complete"; LINES]));
    });
    // The check of the client's key gives up after a second, so each line may have begun one listing for that.
    let starts = reads.iter().filter(|(sender, from)| sender == "operator" && *from == Some(1)).count();
    assert!((1..LINES * 3 / 2).contains(&starts), "{starts} listings");
}
