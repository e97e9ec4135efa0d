//! A run of a higher priority passes a backlog, wherever that waits, and the lower ones still move.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use futures_util::StreamExt;
use muster::Priority::{self, High, Low, Normal};
use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer, frame};
use crate::support::{Process, System, assert_has, completed, each, eventually};

const MANIFEST: &str = r#"
agents.worker = { binary = "test-agent", concurrency = 1, calls = ["inner"] }
workflows.inner.steps = [{ id = "a", agent = "worker" }]
workflows.outer.steps = [{ id = "o", agent = "inner" }]
workflows.asked.steps = [{ id = "a", agent = "worker", approve = "before" }]
workflows.many.steps = [
  { id = "each", agent = "worker", for_each = "range(input) | list", input = { wait_for = "go" }, max_parallel = 5000 },
]
"#;

fn system(settings: &str) -> System {
    System::new(&format!("{settings}\n{MANIFEST}"))
}

/// The leader polls each task that it has sent, by the heartbeat. With thousands, the tests' own would be too fast.
fn system_for_thousands(settings: &str) -> System {
    let mut system = System::empty();
    system.write_manifest("");
    system.write("muster.toml", format!("name = 'test'\nlimits.lease = '30s'\n{settings}\n{MANIFEST}"));
    system.muster(&["keys", "init"]).expect(0);
    system.start_broker(&[]);
    system
}

fn submit_many(system: &System, target: &str, priority: Priority, input: &Value, count: usize) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client =
            muster::Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()).await.unwrap();
        let submit = async |_| {
            let request = muster::Request::new(target, input.clone()).priority(priority);
            client.submit(request).await.unwrap().run_id().to_owned()
        };
        futures_util::stream::iter(0..count).map(submit).buffered(100).collect().await
    })
}

fn submit(system: &System, target: &str, priority: Priority, input: Value) -> String {
    submit_many(system, target, priority, &input, 1).remove(0)
}

/// An agent as `muster agents` shows it.
fn view_of(system: &System, agent: &str) -> Value {
    let agents = system.muster(&["agents", "--json"]).expect(0).json();
    agents["agents"].as_array().unwrap().iter().find(|view| view["name"] == agent).unwrap().clone()
}

#[track_caller]
fn await_depth(system: &System, agent: &str, lane: &str, depth: usize) {
    eventually(&format!("{lane} has {depth} messages"), || {
        std::thread::sleep(Duration::from_millis(100));
        (view_of(system, agent)["lanes"][lane] == depth).then_some(())
    });
}

/// Waits until the worker has started a task of this run, and returns how many tasks it started before.
#[track_caller]
fn await_position(system: &System, run: &str) -> usize {
    eventually("the run has started", || system.ran("worker", "start").iter().position(|start| start["run"] == run))
}

#[test]
fn behind_5000_normal_tasks_in_the_agents_inbox_a_high_one_is_the_next_to_start() {
    let system = system_for_thousands("");
    let _replicas = system.start(&["worker"]);
    system.submit("many", json!(5000));
    await_depth(&system, "worker", "any", 5000);
    system.await_starts("worker", 1);

    let high = submit(&system, "worker", High, json!("now"));
    await_depth(&system, "worker", "any@high", 1);
    let view = view_of(&system, "worker");
    assert_eq!(view["waiting"].as_u64().unwrap() + view["running"].as_u64().unwrap(), 5001);
    system.write("go", "");
    assert_eq!(await_position(&system, &high), 1);
}

#[test]
fn behind_5000_normal_runs_in_the_leaders_inbox_a_high_one_is_the_next_to_start() {
    let system = system_for_thousands("leader.concurrency = 4");
    system.leader().stop().expect(0);
    submit_many(&system, "worker", Normal, &json!({"wait_for": "go"}), 5000);
    let before_any_leader = submit(&system, "worker", High, json!(1));
    let _leader = system.leader();
    await_depth(&system, "worker", "any@high", 1);
    // The high run has one of the four places, unless the normal runs had filled them first.
    eventually("the backlog has moved to its queue", || {
        std::thread::sleep(Duration::from_millis(200));
        (view_of(&system, "leader")["lanes"]["queue-0-worker"].as_u64()? >= 4996).then_some(())
    });
    let behind_the_queue = submit(&system, "worker", High, json!(2));
    await_depth(&system, "worker", "any@high", 2);

    let _worker = system.agent("worker");
    assert_eq!([&before_any_leader, &behind_the_queue].map(|run| await_position(&system, run)), [0, 1]);
    assert_eq!(completed(system.watch(&behind_the_queue)), 2);
}

#[test]
fn an_agent_gives_the_lower_priorities_their_turns() {
    let system = system("");
    let _leader = system.leader();
    system.write("go", "");
    let runs = [(Low, 10, "any@low"), (Normal, 10, "any"), (High, 60, "any@high")].map(|(priority, tasks, lane)| {
        let run = submit(&system, "many", priority, json!(tasks));
        await_depth(&system, "worker", lane, tasks);
        run
    });
    let _worker = system.agent("worker");
    runs.iter().for_each(|run| drop(completed(system.watch(run))));
    let starts = system.ran("worker", "start");
    let among_the_first = runs.map(|run| starts[..50].iter().filter(|start| start["run"] == run).count());
    assert_eq!((among_the_first, starts.len()), ([2, 5, 43], 80));
}

#[test]
fn the_leader_gives_low_runs_their_turns() {
    let system = system("leader.concurrency = 1");
    let _replicas = system.start(&["worker"]);
    let normal = submit_many(&system, "worker", Normal, &json!({"wait_for": "go"}), 60);
    await_depth(&system, "leader", "queue-0-worker", 59);
    let low = submit_many(&system, "worker", Low, &json!(1), 2);
    await_depth(&system, "leader", "queue-0-worker@low", 2);
    system.write("go", "");
    for run in low.iter().chain(normal.last()) {
        completed(system.watch(run));
    }
    let mut positions: Vec<usize> = low.iter().map(|run| await_position(&system, run)).collect();
    positions.sort_unstable();
    assert!(positions[0] >= 16 && positions[1] >= 32 && positions[1] < 60, "{positions:?}");
}

#[test]
fn nested_runs_calls_and_woken_runs_keep_the_priority() {
    let system = system("");
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let nested = submit(&system, "outer", High, json!(1));
    peer.await_stored("inbox.worker.any~high", 1);
    let asked = submit(&system, "asked", Low, json!(2));
    assert_eq!(system.watch(&asked)["status"], "waiting");
    system.muster(&["runs", "approve", &asked]).expect(0);
    peer.await_stored("inbox.worker.any~low", 1);
    // Both park for want of a replica.
    peer.await_stored("inbox.leader.*", 0);

    let _worker = system.agent("worker");
    assert_eq!([&nested, &asked].map(|run| completed(system.watch(run))), [1, 2]);
    let call = json!({"call": "c", "target": "inner", "input": {"wait_for": "go"}});
    let caller = submit(&system, "worker", Low, json!({"script": [call]}));
    system.await_starts("worker", 4);
    assert_eq!(peer.stored("inbox.worker.any").len(), 0);
    system.write("go", "");
    assert_eq!(system.watch(&caller)["priority"], "low");
}

#[test]
fn a_task_is_run_once_through_a_killed_leader_and_a_deleted_consumer_and_a_cancel_withdraws_it() {
    let system = system("");
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let holder = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let [kept, cancelled] = [1, 2].map(|n| submit(&system, "worker", High, json!(n)));
    [&kept, &cancelled].iter().for_each(|run| drop(peer.await_events(run, "queued", 1)));
    drop(leader);
    peer.delete_consumer("worker~any~high");
    peer.delete_consumer("leader~runs-0~high");

    let _leader = system.leader();
    assert_eq!(system.muster(&["runs", "cancel", &cancelled, "--json"]).json()["status"], "cancelled");
    peer.await_stored("inbox.worker.any~high", 1);
    system.write("go", "");
    assert_eq!(completed(system.watch(&kept)), 1);
    assert_eq!(each(&system.ran("worker", "start").into(), "/run"), json!([holder, kept]));
}

/// Sends heartbeats without an `edition`, as release 26de4f1 does, until the sender is dropped.
fn pose_as_old_worker(system: &System) -> Sender<()> {
    let (peer, worker) = (Peer::new(system), Identity::of(system, "worker"));
    let (alive, stopped) = channel();
    std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            let heartbeat = frame("HEARTBEAT", "worker", "leader", ("", ""), json!({"replica": "worker-old"}));
            peer.send(&worker, "presence.worker.worker-old", &heartbeat);
        }
    });
    alive
}

#[test]
fn every_task_reaches_the_only_lane_that_an_old_replica_pulls() {
    let system = system("");
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let earlier = submit(&system, "worker", High, json!(1));
    peer.await_stored("inbox.worker.any~high", 1);
    peer.await_stored("inbox.leader.*", 0);

    let _old = pose_as_old_worker(&system);
    peer.await_stored("inbox.worker.any", 1);
    let later = submit(&system, "worker", Low, json!(2));
    peer.await_stored("inbox.worker.any", 2);
    assert_eq!(view_of(&system, "worker")["lanes"], json!({"any": 2}));

    let _worker = system.agent("worker");
    assert_eq!([&earlier, &later].map(|run| completed(system.watch(run))), [1, 2]);
    assert_eq!(system.ran("worker", "start").len(), 2);
}

#[test]
fn no_request_concerns_a_priority_until_it_is_used() {
    let system = system("");
    let requests = Peer::new(&system);
    let seen = requests.requests();
    let _replicas = system.start(&["worker"]);
    let concerning = |suffix: &str| seen.try_iter().filter(|(subject, _)| subject.contains(suffix)).count();
    completed(system.run("outer", json!(1)));
    assert_eq!(concerning("~high"), 0);
    completed(system.watch(&submit(&system, "outer", High, json!(1))));
    assert_eq!(concerning("~low"), 0);
    completed(system.watch(&submit(&system, "outer", Low, json!(1))));
    assert_ne!(concerning("~low"), 0);
}

#[test]
fn a_full_inbox_of_normal_runs_still_takes_a_high_one() {
    let system = system("limits.inbox = 2");
    system.leader().stop().expect(0);
    submit_many(&system, "worker", Normal, &json!(1), 2);
    assert_has(&system.muster(&["run", "worker", "--detach"]).expect(1).stderr, &["is full"]);
    submit(&system, "worker", High, json!(1));
    assert_eq!(view_of(&system, "leader")["lanes"], json!({"runs-0": 2, "runs-0@high": 1}));
}

#[test]
fn the_leader_creates_every_consumer_that_keda_watches() {
    let mut system = system("");
    system.muster(&["deploy", "k8s"]).expect(0);
    assert_has(&system.read("deploy/k8s/keda/scalers.yaml"), &["worker~any~high", "worker~any~low"]);
    assert_has(&system.read("deploy/k8s/keda/kustomization.yaml"), &["MUSTER_OPEN_PRIORITY_LANES"]);
    let refused = Process::spawn("leader", system.command("muster-leader").env("MUSTER_OPEN_PRIORITY_LANES", "yes"));
    assert_has(&refused.finish().stderr, &["MUSTER_OPEN_PRIORITY_LANES is neither 0 nor 1"]);

    system.env.push(("MUSTER_OPEN_PRIORITY_LANES".into(), "1".into()));
    system.leader().stop().expect(0);
    // Deleting a consumer fails if there is none.
    let peer = Peer::new(&system);
    ["worker~any~high", "worker~any~low"].iter().for_each(|name| peer.delete_consumer(name));
}
