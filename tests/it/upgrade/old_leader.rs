//! While a leader of the first release is alive, no log gains an event that it could not read.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer, frame};
use crate::support::{System, assert_has, completed, eventually};

const MANIFEST: &str = r#"
agents.handler = { binary = "test-agent", max_attempts = 1 }
workflows.nap.steps = [{ id = "nap", sleep = "10ms" }]
models.absent = { provider = "openai", model = "x", base_url = "${NO_SUCH_SERVER}" }
teams.guarded = { mode = "route", model = "absent", members = ["handler"], approve.handler = true }
"#;

/// Sends heartbeats without an `edition`, as the first release does, until the sender is dropped.
fn pose_as_old_leader(system: &System) -> Sender<()> {
    let (peer, leader) = (Peer::new(system), Identity::of(system, "leader"));
    let beat = move || {
        let heartbeat = frame("HEARTBEAT", "leader", "leader", ("", ""), json!({"replica": "leader-old"}));
        peer.send(&leader, "presence.leader.leader-old", &heartbeat);
    };
    beat();
    let (alive, stopped) = channel();
    std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            beat();
        }
    });
    alive
}

#[test]
fn operations_and_steps_that_wait_begin_only_once_the_old_leader_has_gone() {
    let system = System::new(MANIFEST);
    let _replicas = system.start(&["handler"]);
    let peer = Peer::new(&system);
    let old_leader = pose_as_old_leader(&system);

    let in_manifest = system.submit("nap", json!(1));
    let of_team = system.submit("guarded", json!(1));
    let in_code = system.submit("handler", json!({"script": [{"sleep": "nap", "for": "10ms"}]}));
    peer.await_events(&in_code, "postponed", 1);
    assert_has(&system.show(&in_code)["decisions"].to_string(), &["until every leader has been upgraded"]);
    assert_has(&system.muster(&["runs", "signal", &in_code, "go"]).expect(2).stderr, &["does not know signals"]);
    for kind in ["requested", "suspended", "resumed", "paused", "signalled"] {
        assert_eq!(peer.events(&in_code, kind), [Value::Null; 0], "{kind}");
    }
    assert_eq!([&system.show(&in_manifest)["status"], &system.show(&of_team)["status"]], ["pending"; 2]);

    drop(old_leader);
    assert_eq!(completed(system.watch(&in_manifest)), json!(1));
    assert_eq!(completed(system.watch(&in_code)), json!([null]));
    assert_eq!(system.watch(&of_team)["steps"][0]["id"], "leader.1");
}

#[test]
fn a_schedule_waits_until_the_old_leader_has_gone_and_then_catches_up() {
    let system = System::new(MANIFEST);
    system.leader().stop();
    let old_leader = pose_as_old_leader(&system);
    system.write_manifest(&format!(
        "{MANIFEST}schedules.tick = {{ target = 'handler', every = '1s', overlap = 'allow' }}"
    ));
    let _replicas = system.start(&["handler"]);
    Peer::new(&system).await_stored("index.schedule.tick", 1);
    let report = || system.muster(&["schedules", "list", "--json"]).expect(0).json()["schedules"][0].take();
    let missed = report()["next"].take();
    for _ in 0..2 {
        let next = report()["next"].take();
        eventually("a time has passed", || (report()["next"] != next).then_some(()));
    }
    assert_has(&report()["problem"].to_string(), &["leader-old"]);
    assert_eq!(report()["last"], Value::Null);

    drop(old_leader);
    let run = format!("schedule.tick.{}", missed.as_str().unwrap().replace(['-', ':'], ""));
    eventually("the missed time runs", || system.ran("handler", "end").into_iter().find(|line| line["run"] == run));
}

#[test]
fn labels_are_refused_while_an_old_leader_would_drop_them() {
    let system = System::new(MANIFEST);
    let _leader = system.leader();
    let _old_leader = pose_as_old_leader(&system);
    let refused = system.muster(&["run", "nap", "--label", "a=1"]).expect(2);
    assert_has(&refused.stderr, &["leader-old", "does not know labels"]);
}
