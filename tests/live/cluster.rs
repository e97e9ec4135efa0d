//! Quick takeover, retention and reads on three nodes. The lease is longer than a test may wait, so only a takeover can
//! start a task again.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::free_port;
use crate::support::peer::{Identity, Peer};
use crate::support::relay::Relay;
use crate::support::{NATS_SERVER, Process, System, completed, eventually};

const MANIFEST: &str = r#"
name = "test"
broker.replicas = 3
limits.lease = "9m"
limits.dead_after = "5m"
limits.takeover_after = "1s"
agents.worker.binary = "test-agent"
agents.set.exec = ["sh", "-c", 'until [ -e go ]; do sleep 0.05; done; cat > "$MUSTER_STATE_FILE"; cat "$MUSTER_CONTEXT_FILE"']
workflows.twice.steps = [{ id = "a", agent = "worker" }, { id = "b", agent = "worker" }]
"#;

/// Long enough for the leader to have been connected for two heartbeats, and for several takeovers.
const SETTLE: Duration = Duration::from_secs(4);

/// The project's commands connect to the first node.
fn three_nodes() -> (System, Vec<(Process, String)>) {
    let mut system = System::empty();
    system.write("muster.toml", MANIFEST);
    system.muster(&["keys", "init"]).expect(0);
    let routes = [(); 3].map(|()| format!("nats://127.0.0.1:{}", free_port()));
    let start = |number: usize| {
        let (name, port) = (format!("node-{number}"), free_port().to_string());
        let mut command = Command::new(&*NATS_SERVER);
        command.args(["-a", "127.0.0.1", "-p", &port, "-js", "-sd", &name, "-n", &name, "--no_advertise"]);
        command.args(["--cluster_name", "test", "--cluster", &routes[number], "--routes", &routes.join(",")]);
        (Process::spawn(&name, command.current_dir(system.path(""))), format!("nats://127.0.0.1:{port}"))
    };
    let nodes: Vec<_> = (0..3).map(start).collect();
    eventually("the nodes have elected a leader", || {
        nodes.iter().any(|(node, _)| node.log().contains("cluster new metadata leader")).then_some(())
    });
    system.url = Some(nodes[0].1.clone());
    (system, nodes)
}

fn worker_at(system: &System, url: &str) -> Process {
    Process::spawn("worker", system.command("test-agent").env("AGENT", "worker").env("NATS_URL", url)).ready()
}

#[test]
fn the_task_of_a_replica_that_is_killed_on_another_node_is_handed_on() {
    let (system, nodes) = three_nodes();
    let (_leader, holder) = (system.leader(), worker_at(&system, &nodes[1].1));
    let run = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let _spare = worker_at(&system, &nodes[2].1);
    sleep(SETTLE);

    drop(holder);
    system.await_starts("worker", 2);
    system.write("go", "");
    completed(system.watch(&run));
}

#[test]
fn a_replica_whose_node_is_lost_keeps_its_task() {
    let (system, mut nodes) = three_nodes();
    let leader = system.leader();
    let relay = Relay::to(&nodes[2].1);
    let _holder = worker_at(&system, &relay.url);
    let run = system.submit("worker", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    let _spare = system.agent("worker");
    sleep(SETTLE);

    // The replica knows no other node, and stays away for long after the others have elected their leaders.
    nodes.pop();
    sleep(4 * SETTLE);
    relay.lead_to(&nodes[1].1);
    system.write("go", "");
    completed(system.watch(&run));
    assert_eq!(system.ran("worker", "start").len(), 1);
    assert!(!leader.log().contains("is gone"));
}

/// A node that was killed may have revived records, which a consumer on another node would not see.
#[test]
fn retention_reads_the_index_from_the_node_that_serves_it() {
    let (system, nodes) = three_nodes();
    let (leader, _worker) = (system.leader(), worker_at(&system, &nodes[1].1));
    (0..12).for_each(|number| _ = completed(system.run("worker", json!(number))));
    leader.stop().expect(0);
    let peer = Peer::new(&system);
    let requests = peer.requests();
    system.write("muster.toml", format!("{MANIFEST}limits.retention = '1s'"));
    sleep(Duration::from_secs(1));

    let _leader = system.leader();
    peer.await_stored("index.run.*", 0);
    let walks: Vec<String> =
        requests.try_iter().map(|(subject, _)| subject).filter(|it| it.contains(".walk-")).collect();
    assert!(walks.iter().any(|subject| subject.contains("muster_test_log")), "{walks:?}");
    assert!(!walks.iter().any(|subject| subject.contains("muster_test_index")), "{walks:?}");
}

/// Just after a partition, the node that used to serve the chunks still answers that it has none.
#[test]
fn a_chunk_that_a_cluster_denies_for_a_moment_does_not_fail_its_run() {
    let (system, nodes) = three_nodes();
    system.leader().stop().expect(0);
    let (_worker, peer) = (worker_at(&system, &nodes[1].1), Peer::new(&system));
    let input = json!("x".repeat(40_000));
    let run = system.submit("worker", input.clone());
    let chunk = peer.await_stored("blob.>", 1).remove(0);
    peer.delete(&chunk);

    let requests = peer.requests();
    let _leader = system.leader();
    let mut reads = requests.iter().filter(|(subject, _)| subject == "STREAM.MSG.GET.muster_test_blob");
    reads.next().unwrap();
    sleep(Duration::from_millis(200));
    peer.put(&chunk.subject, chunk.payload);
    assert!(completed(system.watch(&run)) == input);
}

/// Has the broker store each conditional write, whatever its subject holds.
fn spoil_conditions(bytes: &mut [u8]) {
    const HEADER: &[u8] = b"Nats-Expected-Last-Subject-Sequence";
    while let Some(at) = bytes.windows(HEADER.len()).position(|window| window == HEADER) {
        bytes[at] = b'X';
    }
}

/// Just after a partition, a cluster may store a write whose condition is not met.
#[test]
fn a_superseded_owner_stops_though_the_cluster_confirms_its_append() {
    let (system, nodes) = three_nodes();
    let relay = Relay::start(&nodes[0].1, Duration::ZERO, spoil_conditions);
    let _leader = Process::spawn("leader", system.command("muster-leader").env("NATS_URL", &relay.url)).ready();
    let (_worker, peer) = (worker_at(&system, &nodes[1].1), Peer::new(&system));
    let run = system.submit("twice", json!({"wait_for": "go"}));
    peer.await_events(&run, "acked", 1);
    let subject = format!("log.{run}.{run}");
    let claim = json!({"claimed": {"replica": "leader-rival", "message": 1000}});
    let entry =
        json!({"format": 1, "previous": peer.stored(&subject).last().unwrap().sequence, "events": [[0, claim]]});
    let claimed_at = peer.put(&subject, Identity::of(&system, "leader").seal("log", &subject, &entry));

    system.write("go", "");
    peer.await_stored("inbox.>", 0);
    let strays = peer.stored(&subject).iter().filter(|entry| entry.sequence > claimed_at).count();
    assert_eq!((strays, system.ran("worker", "start").len()), (1, 1));
}

#[test]
fn runs_that_end_together_keep_their_changes_to_a_session_though_the_cluster_confirms_each_write() {
    let (system, nodes) = three_nodes();
    let relay = Relay::start(&nodes[0].1, Duration::from_millis(50), spoil_conditions);
    let _leader = Process::spawn("leader", system.command("muster-leader").env("NATS_URL", &relay.url)).ready();
    let (_set, peer) = (system.agent("set"), Peer::new(&system));
    let set = |id: &str, state| {
        let input = json!({"session_state": state}).to_string();
        system.muster(&["run", "set", "--input", &input, "--session", "s", "--id", id, "--detach"]).expect(0);
        peer.await_events(id, "acked", 1);
    };
    let runs = ["a", "b", "c", "d"];
    runs.iter().for_each(|run| set(run, json!({*run: 1})));

    system.write("go", "");
    runs.iter().for_each(|run| _ = completed(system.watch(run)));
    system.muster(&["run", "set", "--input", "{}", "--session", "s", "--id", "read", "--detach"]).expect(0);
    assert_eq!(completed(system.watch("read"))["session_state"], json!({"a": 1, "b": 1, "c": 1, "d": 1}));
    assert!(peer.stored("session.>").len() > runs.len(), "no two writes have met");
}
