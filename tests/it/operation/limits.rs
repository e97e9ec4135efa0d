//! No setting removes work that was accepted.

use serde_json::json;

use super::{SYSTEM, submit_all, system};
use crate::support::peer::Peer;
use crate::support::{assert_has, completed};

#[test]
fn a_lower_inbox_limit_keeps_what_is_queued_and_bounds_what_comes_next() {
    let system = system("");
    system.leader().stop().expect(0);
    let runs = submit_all(&system, "worker", (0..10).map(|n| json!(n)));

    system.write_manifest(&format!("limits.inbox = 3\n{SYSTEM}"));
    let mut replicas = system.start(&["worker"]);
    for (n, run) in runs.iter().enumerate() {
        assert_eq!(completed(system.watch(run)), n);
    }
    Peer::new(&system).await_stored("inbox.>", 0);
    replicas.remove(0).stop().expect(0);
    submit_all(&system, "worker", (0..3).map(|n| json!(n)));
    assert_has(&system.muster(&["run", "worker", "--detach"]).expect(1).stderr, &["`limits.inbox` is 3"]);
}

#[test]
fn a_lower_nesting_limit_strands_no_nested_run() {
    let system = system("");
    let (leader, _worker) = (system.leader(), system.agent("worker"));
    let run = system.submit("outer", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    leader.stop().expect(0);

    system
        .write_manifest("limits.nesting = 0\nagents.worker.binary = 'test-agent'\nagents.other.binary = 'test-agent'");
    let _replicas = system.start(&["other"]);
    system.write("go", "");
    completed(system.watch(&run));
}

#[test]
fn an_input_over_a_lowered_limit_fails_by_name_and_is_kept_for_a_retry() {
    let system = system("");
    system.leader().stop().expect(0);
    let input = json!("x".repeat(50_000));
    let run = system.submit("worker", input.clone());

    system.write_manifest(&format!("limits.payload = '20KB'\n{SYSTEM}"));
    let leader = system.leader();
    assert_has(&system.watch(&run)["errors"].to_string(), &["`limits.payload` is 20 KB"]);
    leader.stop().expect(0);

    system.write_manifest(SYSTEM);
    let _replicas = system.start(&["worker"]);
    assert!(completed(system.muster(&["runs", "retry", &run, "--json"]).json()) == input);
}

#[test]
fn a_broker_whose_max_payload_is_too_small_is_named_by_the_step_and_the_probe() {
    let mut system = crate::support::System::empty();
    system.write_manifest(
        "agents.big.exec = ['sh', '-c', 'head -c 200000 /dev/zero | tr -c x x']\nagents.big.stdout = 'text'",
    );
    system.write("nats.conf", "max_payload: 65536");
    system.start_broker(&["-c", "nats.conf"]);
    system.env.push(("MUSTER_HTTP_ADDR".into(), "127.0.0.1:0".into()));
    let replicas = system.start(&["big"]);
    let run = system.submit("big", json!({}));
    system.await_stalled(&run, "max_payload is 65536");
    replicas.iter().for_each(|replica| replica.await_unready("max_payload"));

    system.kill_broker();
    system.start_broker(&[]);
    assert_eq!(completed(system.watch(&run)).as_str().unwrap().len(), 200_000);
}

#[test]
fn a_control_lane_that_is_full_of_cancels_empties() {
    let system = system("limits.inbox = 2");
    let (_replicas, peer) = (system.start(&["worker"]), Peer::new(&system));
    let parent = system.run("children", json!([1, 2, 3, 4, 5, 6, 7, 8]))["run_id"].as_str().unwrap().to_owned();
    peer.await_stored("inbox.leader.*", 0);
    system.muster(&["runs", "cancel", &parent]).expect(0);
    peer.await_stored("wait.>", 0);
    peer.await_stored("index.alarm.>", 0);
    peer.await_stored("inbox.leader.*", 0);
    assert_eq!(system.show(&parent)["status"], "cancelled");
}
