//! Retention at size, among several leaders, and around runs that outlast it or reuse an id.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::operation::store::with_broker_stopped;
use crate::support::peer::{Identity, Peer, frame};
use crate::support::relay::Relay;
use crate::support::{Process, System, completed, each, eventually};

const MANIFEST: &str = r#"
limits.retention = "${RETENTION:-30d}"
limits.memory = "${MEMORY:-256MiB}"
agents.worker.binary = "test-agent"
workflows.signed.steps = [{ id = "a", agent = "worker" }, { id = "b", agent = "worker", approve = "before" }]
workflows.inner.steps = [{ id = "a", agent = "worker" }]
workflows.outer.steps = [{ id = "a", agent = "inner" }]
workflows.around.steps = [{ id = "a", agent = "signed" }]
workflows.many.steps = [
    { id = "each", agent = "worker", for_each = "input", input = "{{ item }}" },
    { id = "sign", agent = "worker", input = "1", approve = "before" },
]
"#;

const PARTS: [&str; 5] = ["log.>", "result.>", "note.>", "blob.>", "index.run.*"];

fn with_retention(system: &mut System, retention: &str) {
    system.env.push(("RETENTION".into(), retention.into()));
}

fn run_as(system: &System, target: &str, id: &str, input: &Value) -> Value {
    system.write("input.json", input.to_string());
    system.muster(&["run", target, "--id", id, "--input", "@input.json", "--json"]).json()
}

fn large(letter: &str) -> Value {
    json!({"text": letter.repeat(40_000), "once": "checkpoint"})
}

fn fill(system: &System, count: usize) {
    system.write("in.jsonl", "{\"once\": \"checkpoint\"}\n".repeat(count));
    system.muster(&["batch", "worker", "in.jsonl", "--label", "kind=filler"]).expect(0);
}

/// Waits until nothing is stored but the parts of these root runs.
#[track_caller]
fn await_only(peer: &Peer, roots: &[&str]) {
    let is_kept = |subject: &str| roots.iter().any(|root| subject.split('.').any(|token| token == *root));
    eventually("the other runs are gone", || {
        PARTS.iter().all(|part| peer.stored(part).iter().all(|message| is_kept(&message.subject))).then_some(())
    });
}

#[test]
fn leaders_share_a_backlog_and_leave_a_parked_run_whole() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "signed", "parked", &large("p"))["status"], "waiting");
    fill(&system, 150);
    peer.await_stored("inbox.>", 0);
    let of_fillers = |part| peer.stored(part).iter().filter(|message| !message.subject.contains("parked")).count();
    let stored: usize = PARTS.into_iter().map(of_fillers).sum();
    leader.stop().expect(0);

    let requests = peer.requests();
    with_retention(&mut system, "8s");
    let _leaders = [system.leader(), system.leader(), system.leader()];
    peer.await_stored("index.run.*", 1);
    await_only(&peer, &["parked"]);
    peer.await_stored("label.run.*", 0);
    peer.await_stored("label.term.*", 0);

    let requests: Vec<String> =
        requests.try_iter().filter(|(_, sender)| sender == "leader").map(|(subject, _)| subject).collect();
    let count = |start: &str| requests.iter().filter(|it| it.starts_with(start) && !it.ends_with("label")).count();
    assert_eq!(count("STREAM.PURGE"), 0);
    assert!(count("CONSUMER.MSG.NEXT.muster_test_log") > 0 && count("STREAM.MSG.GET.muster_test_log") < 300);
    assert!((stored..stored * 3 / 2).contains(&count("STREAM.MSG.DELETE")), "{stored}: {}", count("STREAM.MSG.DELETE"));
    system.muster(&["runs", "approve", "parked"]).expect(0);
    assert!(completed(system.watch("parked")) == large("p"));
    await_only(&peer, &[]);
}

#[test]
fn a_leader_that_has_met_an_old_run_does_not_erase_a_new_one_with_its_id() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    let (slow, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "signed", "r", &large("a"))["status"], "waiting");
    completed(run_as(&system, "worker", "later", &json!(1)));
    // The leader has walked past the messages of `r` once a later run is gone.
    await_only(&peer, &["r"]);
    slow.signal(Signal::STOP);

    let quick = system.leader();
    system.muster(&["runs", "approve", "r"]).expect(0);
    await_only(&peer, &[]);
    assert_eq!(run_as(&system, "signed", "r", &large("a"))["status"], "waiting");
    peer.await_stored("inbox.>", 0);
    let sequences = || PARTS.map(|part| peer.stored(part).iter().map(|it| it.sequence).collect::<BTreeSet<_>>());
    let before = sequences();
    quick.stop().expect(0);
    slow.signal(Signal::CONT);

    completed(run_as(&system, "worker", "last", &json!(1)));
    await_only(&peer, &["r"]);
    assert_eq!(sequences(), before);
    system.muster(&["runs", "approve", "r"]).expect(0);
    assert!(completed(system.watch("r")) == large("a"));
}

#[test]
fn a_removal_that_was_interrupted_is_finished_and_holds_up_the_id_until_then() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    for id in ["headless", "endless"] {
        completed(run_as(&system, "worker", id, &large("a")));
    }
    leader.stop().expect(0);
    peer.delete(&peer.stored("log.headless.*")[0]);
    peer.delete(peer.stored("log.endless.*").last().unwrap());

    with_retention(&mut system, "100ms");
    let refused = system.muster(&["run", "worker", "--id", "headless", "--detach"]);
    assert!(refused.code != Some(0) && refused.stderr.contains("is being removed"), "{refused:?}");
    with_retention(&mut system, "3s");
    let _leader = system.leader();
    await_only(&peer, &[]);
    assert_eq!(completed(run_as(&system, "worker", "headless", &json!("anew"))), "anew");
}

#[test]
fn a_nested_run_that_is_partly_removed_with_its_root_is_not_called_damaged() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    completed(run_as(&system, "outer", "r", &json!(1)));
    leader.stop().expect(0);
    let nested_entry = peer.stored("log.r.*").into_iter().rfind(|entry| !entry.subject.ends_with(".r")).unwrap();
    let nested_run = nested_entry.subject.rsplit('.').next().unwrap();
    peer.delete(&nested_entry);

    let damaged = system.muster(&["runs", "show", nested_run]);
    assert!(damaged.stderr.contains("restore the broker's data"), "{damaged:?}");
    with_retention(&mut system, "100ms");
    let expired = system.muster(&["runs", "show", nested_run]);
    assert!(expired.stderr.contains("is being removed"), "{expired:?}");
}

#[test]
fn a_run_whose_removal_ends_while_it_is_read_is_not_called_damaged() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    completed(run_as(&system, "worker", "r", &json!(1)));
    leader.stop().expect(0);
    peer.delete(peer.stored("log.r.*").last().unwrap());
    let rest = [peer.stored("log.r.*"), peer.stored("index.run.*")].concat();
    with_retention(&mut system, "100ms");
    let (relay, requests) =
        (Relay::with_delay(system.url.as_ref().unwrap(), Duration::from_millis(200)), peer.requests());
    system.url = Some(relay.url.clone());

    let show = system.spawn(&["runs", "show", "r"]);
    // The reader finds a part of the log, and then looks at the index again.
    for stream in ["STREAM.MSG.GET.muster_test_log", "STREAM.MSG.GET.muster_test_index"] {
        requests.iter().find(|(subject, _)| subject == stream).unwrap();
    }
    rest.iter().for_each(|message| peer.delete(message));
    assert_eq!(show.finish().stderr, system.muster(&["runs", "show", "r"]).expect(2).stderr);
}

/// After a kill, nats-server 2.15 can bring back the record that a deleted one had replaced.
#[test]
fn earlier_records_of_a_run_that_has_expired_are_removed_if_they_come_back() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "2s");
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "signed", "parked", &json!(1))["status"], "waiting");
    assert_eq!(run_as(&system, "around", "r", &json!(1))["status"], "waiting");
    peer.await_stored("inbox.>", 0);
    let earlier = [peer.stored("index.run.r").remove(0), peer.stored("index.nested.r.*").remove(0)];
    system.muster(&["runs", "cancel", "r"]).expect(0);
    await_only(&peer, &["parked"]);

    leader.stop().expect(0);
    for record in earlier {
        peer.put(&record.subject, record.payload);
    }
    let shown = system.muster(&["runs", "show", "r"]);
    assert!(shown.code != Some(0) && !shown.stderr.contains("restore the broker's data"), "{shown:?}");
    let _leader = system.leader();
    await_only(&peer, &["parked"]);
    peer.await_stored("index.nested.>", 0);
    assert_eq!(peer.stored("index.run.parked").len(), 1);
    assert_eq!(completed(run_as(&system, "worker", "r", &json!("anew"))), "anew");
}

#[test]
fn a_finished_run_expires_though_an_earlier_record_has_taken_the_place_of_its_last() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "signed", "r", &json!(1))["status"], "waiting");
    peer.await_stored("inbox.>", 0);
    let earlier = peer.stored("index.run.r").remove(0);
    system.muster(&["runs", "approve", "r"]).expect(0);
    completed(system.watch("r"));
    peer.await_stored("inbox.>", 0);
    leader.stop().expect(0);
    peer.put(&earlier.subject, earlier.payload);

    with_retention(&mut system, "1s");
    let _leader = system.leader();
    await_only(&peer, &[]);
}

#[test]
fn a_message_that_comes_back_with_a_part_of_its_expired_run_is_removed_with_that() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "signed", "r", &json!(1))["status"], "waiting");
    leader.stop().expect(0);
    let approving = system.spawn(&["runs", "approve", "r"]);
    peer.await_stored("inbox.leader.control", 1);
    drop(approving);
    peer.delete(&peer.stored("log.r.r")[0]);
    peer.delete(&peer.stored("index.run.r")[0]);

    with_retention(&mut system, "100ms");
    let _leader = system.leader();
    peer.await_stored("inbox.>", 0);
    await_only(&peer, &[]);
    assert_eq!(each(&json!(system.dead_letters()), "/detail"), json!(["run r is not known"]));
}

#[test]
fn what_is_written_for_no_run_is_removed_but_not_the_input_of_a_request_that_waits() {
    let mut system = System::new("agents.worker.binary = 'test-agent'");
    system.write("muster.toml", format!("name = 'test'\nlimits.lease = '250ms'\n{MANIFEST}"));
    with_retention(&mut system, "1s");
    let (_leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let worker = Identity::of(&system, "worker");
    let subjects =
        ["blob.waits.digest.0", "blob.%0Asession.digest.0", "note.late.late.worker.t.log-1", "blob.unsent.d.0"];
    // No replica takes this frame, so it stays in its inbox.
    let request = frame("TASK", "leader", "absent", ("waits", "waits"), json!({"input": {"value": 1}}));
    peer.send(&Identity::of(&system, "leader"), "inbox.absent.any", &request);
    for subject in subjects {
        peer.put(subject, worker.seal("record", subject, &json!({"format": 1, "record": "x"})));
    }
    await_only(&peer, &["waits", "%0Asession"]);
    assert_eq!(peer.stored("blob.>").len(), 2);
}

#[test]
fn a_long_run_whose_messages_do_not_fit_in_memory_is_removed_all_the_same() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    let mut leader = system.command("muster-leader");
    let _leader = Process::spawn("leader", leader.env("MEMORY", "1MiB")).ready();
    let (_worker, peer) = (system.agent("worker"), Peer::new(&system));
    assert_eq!(run_as(&system, "many", "long", &json!(vec![json!({"once": "c"}); 450]))["status"], "waiting");
    completed(run_as(&system, "worker", "later", &json!(1)));
    await_only(&peer, &["long"]);
    assert_eq!(peer.stored("result.long.>").len(), 450);

    let requests = peer.requests();
    system.muster(&["runs", "approve", "long"]).expect(0);
    await_only(&peer, &[]);
    assert!(requests.try_iter().any(|(subject, _)| subject.starts_with("STREAM.PURGE")));
}

#[test]
fn a_restored_broker_loses_no_run_to_the_sequences_of_another() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    let (_leader, _worker) = (system.leader(), system.agent("worker"));
    assert_eq!(run_as(&system, "signed", "r", &large("a"))["status"], "waiting");
    completed(run_as(&system, "worker", "later", &json!(1)));
    await_only(&Peer::new(&system), &["r"]);

    // The sequences that the leader remembers for `r` go to `other`.
    system.kill_broker();
    std::fs::remove_dir_all(system.path("broker")).unwrap();
    system.start_broker(&[]);
    assert_eq!(run_as(&system, "signed", "other", &large("b"))["status"], "waiting");
    completed(run_as(&system, "worker", "r", &json!(1)));
    await_only(&Peer::new(&system), &["other"]);
    system.muster(&["runs", "approve", "other"]).expect(0);
    assert!(completed(system.watch("other")) == large("b"));
}

/// A leader that dies as a run ends leaves its TASK behind. Here a copy does the run, while the TASK is held back.
#[test]
fn a_finished_run_whose_task_comes_again_after_the_retention_does_not_start_again() {
    const LANE: &str = "leader~runs-0";
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    system.leader().stop().expect(0);
    let peer = Peer::new(&system);
    system.submit("worker", json!(1));
    let task = peer.await_stored("inbox.leader.runs-0", 1).remove(0);
    peer.take(LANE, 1);
    peer.reply(LANE, task.sequence, r#"-NAK {"delay": 10000000000}"#);
    peer.put(&task.subject, task.payload);

    let _replicas = system.start(&["worker"]);
    peer.await_stored("inbox.>", 0);
    await_only(&peer, &[]);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

/// The broker may deliver a TASK twice. The second delivery can wait in a leader until the run has been removed.
#[test]
fn a_delivery_that_outlasts_its_task_and_its_run_does_not_start_the_run_again() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    system.leader().stop().expect(0);
    let (_worker, peer) = (system.agent("worker"), Peer::new(&system));
    let run = system.submit("worker", json!(1));
    let task = peer.await_stored("inbox.leader.runs-0", 1).remove(0);
    let leader = system.leader();
    system.await_starts("worker", 1);
    await_only(&peer, &[]);

    leader.signal(rustix::process::Signal::STOP);
    peer.put(&task.subject, task.payload);
    std::thread::sleep(std::time::Duration::from_secs(1));
    peer.delete(&peer.await_stored("inbox.leader.runs-0", 1)[0]);
    leader.signal(rustix::process::Signal::CONT);

    completed(system.run("worker", json!(2)));
    assert_eq!((peer.events(&run, "started").len(), system.ran("worker", "start").len()), (0, 2));
}

/// In the queue, the copy would be too young for retention to see, and could outlast the run.
#[test]
fn an_old_task_of_a_finished_run_is_not_moved_to_a_queue() {
    let system = System::new(&format!("leader.concurrency = 1\n{MANIFEST}"));
    system.leader().stop().expect(0);
    let (_worker, peer) = (system.agent("worker"), Peer::new(&system));
    let finished = system.submit("worker", json!(1));
    let task = peer.await_stored("inbox.leader.runs-0", 1).remove(0);
    let leader = system.leader();
    completed(system.watch(&finished));
    peer.await_stored("inbox.>", 0);
    leader.stop().expect(0);

    system.submit("worker", json!({"wait_for": "never"}));
    peer.put(&task.subject, task.payload);
    std::thread::sleep(std::time::Duration::from_secs(1));
    let _leader = system.leader();
    system.await_starts("worker", 2);
    peer.await_stored("inbox.leader.>", 1);
}

/// A replica that dies before it acknowledges a task leaves such a copy behind, and so does a killed nats-server 2.9.
#[test]
fn a_task_that_is_still_in_an_agents_inbox_goes_with_its_run_and_never_starts() {
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("worker", json!(1));
    let task = peer.await_stored("inbox.worker.any", 1).remove(0);
    peer.put(&task.subject, task.payload);
    system.muster(&["runs", "cancel", &run]).expect(0);
    await_only(&peer, &[]);

    let _worker = system.agent("worker");
    completed(run_as(&system, "worker", "later", &json!(2)));
    peer.await_stored("inbox.>", 0);
    assert_eq!(system.ran("worker", "start").len(), 1);
}

/// A killed broker may forget the deletes of a log's first entries, and so bring back a run that seems to wait.
#[test]
fn the_parked_beginning_of_an_expired_run_is_removed_again_if_it_comes_back() {
    const LOGS: &str = "broker/jetstream/?G/streams/muster_test_log";
    let mut system = System::new(MANIFEST);
    with_retention(&mut system, "1s");
    let replicas = system.start(&["worker"]);
    for id in ["parked", "ended"] {
        assert_eq!(run_as(&system, "signed", id, &json!(1))["status"], "waiting");
    }
    Peer::new(&system).await_stored("inbox.>", 0);
    with_broker_stopped(&mut system, &format!("cp -a {LOGS} logs"));
    system.muster(&["runs", "approve", "ended"]).expect(0);
    await_only(&Peer::new(&system), &["parked"]);
    drop(replicas);
    with_broker_stopped(&mut system, &format!("rm -r {LOGS}/* && cp -a logs/. {LOGS}"));
    let peer = Peer::new(&system);
    assert_eq!(peer.events("ended", "parked").len(), 1);

    let _replicas = system.start(&["worker"]);
    await_only(&peer, &["parked"]);
    assert_eq!(system.show("parked")["status"], "waiting");
}

/// On nats-server 2.15, an entry that was written just before a kill can turn up after its run was removed.
#[test]
fn entries_of_a_log_that_outlast_their_run_are_removed_but_not_a_parked_run_that_has_lost_its_record() {
    let mut system = System::new(MANIFEST);
    let (leader, _worker, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    for id in ["parked", "first", "last", "whole"] {
        assert_eq!(run_as(&system, "signed", id, &json!(1))["status"], "waiting");
    }
    for id in ["first", "last", "whole"] {
        system.muster(&["runs", "approve", id]).expect(0);
        completed(system.watch(id));
    }
    peer.await_stored("inbox.>", 0);
    leader.stop().expect(0);
    let (first, last) = (peer.stored("log.first.*"), peer.stored("log.last.*"));
    for message in first[1..].iter().chain(&last[..last.len() - 1]).chain(&peer.stored("index.run.*")) {
        peer.delete(message);
    }

    with_retention(&mut system, "1s");
    let _leader = system.leader();
    await_only(&peer, &["parked"]);
    assert_eq!(completed(run_as(&system, "worker", "first", &json!("anew"))), "anew");
    await_only(&peer, &["parked"]);
    system.muster(&["runs", "approve", "parked"]).expect(0);
    assert_eq!(completed(system.watch("parked")), 1);
}
