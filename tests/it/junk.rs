//! Whatever lands in an inbox or a result slot without the right to be there is recorded, and changes nothing.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer, encode, frame};
use crate::support::{System, assert_has, completed, each, eventually};

const AGENTS: &str = r#"
limits.payload = "1MiB"
agents.worker.binary = "test-agent"
agents.other.binary = "test-agent"
workflows.inner.steps = [{ id = "i", agent = "worker" }]
workflows.outer.steps = [{ id = "o", agent = "inner" }]
"#;

fn nested(depth: usize) -> Value {
    (0..depth).fold(json!(0), |inner, _| json!([inner]))
}

/// Sends every kind of bad frame to one lane, and expects a dead letter with the right cause for each.
fn refuses_bad_frames(sender: &str, to: &str, lane: &str, method: &str) {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let (subject, proper, other) =
        (format!("inbox.{to}.{lane}"), Identity::of(&system, sender), Identity::of(&system, "other"));
    let with = |field: &str, value: Value| {
        let id = format!("r{}", fastrand::u64(..));
        let mut frame = frame(method, sender, to, (&id, &id), json!({"target": "worker", "input": {"value": 1}}));
        *frame.pointer_mut(field).unwrap() = value;
        frame
    };
    let (good, sign) = (with("/attempt", json!(1)), |frame: Value| proper.seal("frame", &subject, &frame));
    let mut tampered = sign(good.clone());
    *tampered.last_mut().unwrap() ^= 1;
    let impostor = Identity { name: sender.to_owned(), ..Identity::of(&system, "other") };

    let mut cases = vec![
        ("unsigned", Vec::new()),
        ("unsigned", b"hello".to_vec()),
        ("unsigned", vec![0xc1; 1_000_000]),
        ("unsigned", vec![0xdd, 0xff, 0xff, 0xff, 0xff]),
        ("unsigned", encode(&good)),
        ("too_deep", vec![0x91; 100_000]),
        ("unknown_key", Identity::posing_as(sender).seal("frame", &subject, &good)),
        ("forged", tampered),
        ("forged", impostor.seal("frame", &subject, &good)),
        ("forged", other.seal("frame", &subject, &good)),
        ("forged", proper.seal("frame", "inbox.other.any", &good)),
        ("forged", proper.seal("log", &subject, &good)),
        ("not_allowed", other.seal("frame", &subject, &with("/from", json!("other")))),
        ("not_allowed", sign(with("/to", json!("other")))),
        ("stale", sign(with("/timestamp", json!(good["timestamp"].as_u64().unwrap() - 3_600_000_000)))),
        ("stale", sign(with("/timestamp", json!(u64::MAX)))),
        ("unknown_version", sign(with("/schema_version", json!("2.0.0")))),
        ("unknown_method", sign(with("/method", json!("DANCE")))),
        ("malformed", sign(with("/body", json!(7)))),
        ("malformed", sign(with("/run_id", json!("r".repeat(5000))))),
        ("too_deep", sign(with("/body/input/value", nested(200)))),
    ];
    if method == "TASK" {
        let blob = |size: u64| json!({"blob": {"digest": "ab".repeat(32), "size": size}});
        cases.push(("too_deep", sign(with("/body/input/value", nested(65)))));
        cases.push(("too_large", sign(with("/body/input", blob(2 << 20)))));
        cases.push(("unreadable", sign(with("/body/input", blob(20_000)))));
    }
    for (number, (cause, payload)) in cases.into_iter().enumerate() {
        peer.put(&subject, payload);
        let letter = peer.await_stored("dead.>", number + 1)[number].content()["record"].clone();
        assert_eq!((&letter["cause"], &letter["by"]), (&json!(cause), &json!(to)), "case {number}: {letter}");
    }
    peer.await_stored("inbox.>", 0);
    completed(system.run("worker", json!({})));
    assert_eq!(system.ran("worker", "start").len(), 1);
}

#[test]
fn an_agent_refuses_bad_frames() {
    refuses_bad_frames("leader", "worker", "any", "TASK");
}

#[test]
fn the_leader_refuses_bad_submits() {
    refuses_bad_frames("operator", "leader", "runs-0", "TASK");
}

#[test]
fn the_leader_refuses_bad_control_frames() {
    refuses_bad_frames("operator", "leader", "control", "CANCEL");
}

/// A run whose one task is queued for an agent with no replica: its id, the task's id and the task's slot.
fn queued_task(system: &System, peer: &Peer) -> (String, String, String) {
    let run = system.submit("worker", json!("honest"));
    let task = peer.await_events(&run, "assigned", 1)[0]["task_id"].as_str().unwrap().to_owned();
    peer.await_events(&run, "queued", 1);
    let slot = format!("result.{run}.{run}.worker.{task}.1");
    (run, task, slot)
}

fn result(from: &str, address: (&str, &str), output: &str) -> Value {
    frame("RESULT", from, "leader", address, json!({"status": "complete", "output": {"value": output}}))
}

#[test]
fn junk_and_strangers_in_a_result_slot_are_stepped_over() {
    let system = System::new(AGENTS);
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    let (run, task, slot) = queued_task(&system, &peer);
    let [worker, other, operator] = ["worker", "other", "operator"].map(|name| Identity::of(&system, name));

    peer.put(&slot, "junk");
    peer.send(&Identity::posing_as("worker"), &slot, &result("worker", (&run, &task), "unknown key"));
    peer.send(&other, &slot, &result("other", (&run, &task), "not asked"));
    peer.send(&other, &slot.replace("worker", "other"), &result("other", (&run, &task), "not asked"));
    peer.send(&worker, &slot, &result("worker", (&run, "another"), "another task"));
    peer.put(&slot, worker.seal("frame", "result.elsewhere", &result("worker", (&run, &task), "a copy")));
    peer.send(&operator, &slot, &frame("CANCEL", "operator", "worker", (&run, &task), json!({})));

    let _agent = system.agent("worker");
    assert_eq!(completed(system.watch(&run)), "honest");
    let letters: Vec<Value> = system.dead_letters().into_iter().filter(|letter| letter["by"] == "worker").collect();
    let causes = json!(["unsigned", "unknown_key", "not_allowed", "not_allowed", "forged", "not_allowed"]);
    assert_eq!(each(&letters.into(), "/cause"), causes);
}

#[test]
fn the_first_valid_result_wins_however_often_it_is_sent() {
    let system = System::new(AGENTS);
    let (_leader, peer, worker) = (system.leader(), Peer::new(&system), Identity::of(&system, "worker"));
    let (run, task, slot) = queued_task(&system, &peer);
    let first = result("worker", (&run, &task), "first");
    peer.put(&slot, "junk");
    for frame in [&first, &first, &result("worker", (&run, &task), "second")] {
        peer.send(&worker, &slot, frame);
    }
    assert_eq!(each(&system.watch(&run)["results"], "/output"), json!(["first"]));

    let _agent = system.agent("worker");
    peer.await_stored("inbox.>", 0);
    assert!(system.ran("worker", "start").is_empty());
}

/// Publishes with a header block that no client library would write.
fn put_with_headers(system: &System, subject: &str, headers: &[u8]) {
    let mut broker = std::net::TcpStream::connect(&system.url.as_ref().unwrap()["nats://".len()..]).unwrap();
    let (connect, size) = (r#"CONNECT {"headers":true,"verbose":false}"#, headers.len());
    let start = format!("{connect}\r\nHPUB muster.test.{subject} {size} {}\r\n", size + 4);
    broker.write_all(&[start.as_bytes(), headers, b"junk\r\nPING\r\n"].concat()).unwrap();
    assert!(BufReader::new(broker).lines().any(|line| line.unwrap() == "PONG"));
}

#[test]
fn junk_that_looks_like_the_brokers_own_status_is_a_dead_letter() {
    let system = System::new(AGENTS);
    let (_leader, peer) = (system.leader(), Peer::new(&system));
    put_with_headers(&system, "inbox.worker.any", b"NATS/1.0 404 No Messages\r\n\r\n");
    put_with_headers(&system, "inbox.worker.any", b"NATS/1.0 409 Consumer Deleted\r\n\r\n");
    let _agent = system.agent("worker");
    completed(system.run("worker", json!({})));
    peer.await_stored("dead.>", 2);
}

#[test]
fn stored_junk_with_broken_headers_is_stepped_over() {
    let system = System::new(AGENTS);
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let (run, _, slot) = queued_task(&system, &peer);
    leader.stop().expect(0);
    for subject in [slot, format!("log.{run}.{run}")] {
        put_with_headers(&system, &subject, b"NATS/1.0\r\nno colon \xff\r\n\r\n");
    }
    let _all = [system.leader(), system.agent("worker")];
    assert_eq!(completed(system.watch(&run)), "honest");
}

#[test]
fn junk_with_broken_headers_in_an_inbox_is_a_dead_letter() {
    let system = System::new(AGENTS);
    let (_all, peer) = (system.start(&["worker"]), Peer::new(&system));
    for subject in ["inbox.worker.any", "inbox.leader.runs-0"] {
        put_with_headers(&system, subject, b"NATS/1.0\r\nno colon \xff\r\n\r\n");
    }
    completed(system.run("worker", json!({})));
    peer.await_stored("dead.>", 2);
    assert_eq!(each(&system.dead_letters().into(), "/cause"), json!(["malformed", "malformed"]));
    let waiting = || system.muster(&["inbox", "peek", "worker", "--json"]).expect(0).json()["tasks"].clone();
    eventually("the inbox is empty", || (waiting() == json!([])).then_some(()));
}

#[test]
fn a_nested_run_whose_task_an_outage_made_stale_is_started_again() {
    let system = System::new(&format!("leader.concurrency = 1\n{AGENTS}"));
    let (leader, peer) = (system.leader(), Peer::new(&system));
    let run = system.submit("outer", json!(1));
    peer.await_stored("inbox.worker.*", 1);
    leader.stop().expect(0);

    // Back to where the nested run's TASK was on its way, and then held up for an hour.
    let task = peer.stored("inbox.leader.runs-1").remove(0);
    let mut late = task.content();
    late["timestamp"] = json!(late["timestamp"].as_u64().unwrap() - 3_600_000_000);
    let inner = late["task_id"].as_str().unwrap();
    for filter in ["inbox.leader.runs-1", "inbox.worker.*", &format!("log.{run}.{inner}"), "index.nested.>"] {
        peer.stored(filter).iter().for_each(|message| peer.delete(message));
    }
    peer.send(&Identity::of(&system, "leader"), &task.subject, &late);

    let _all = [system.leader(), system.agent("worker")];
    assert_eq!(completed(system.watch(&run)), 1);
    eventually("the stale frame is on record", || system.dead_letters().into_iter().find(|l| l["cause"] == "stale"));
}

#[test]
fn a_peers_result_that_cannot_be_kept_is_refused_with_its_path() {
    #[derive(serde::Serialize)]
    struct Chunk<'a> {
        format: u32,
        record: &'a serde_bytes::Bytes,
    }

    let system = System::new(AGENTS);
    let (_leader, peer, worker) = (system.leader(), Peer::new(&system), Identity::of(&system, "worker"));
    let text = br#"{"id": 18446744073709551617}"#;
    let digest = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text));
    for (output, words) in [
        (json!({"value": {"score": 0.25}}), "at $.score, NaN"),
        (json!({"blob": {"digest": digest, "size": text.len()}}), "at $.id, the integer"),
    ] {
        let (run, task, slot) = queued_task(&system, &peer);
        let chunk = format!("blob.{run}.{digest}.0");
        peer.put(&chunk, worker.seal("record", &chunk, &Chunk { format: 1, record: serde_bytes::Bytes::new(text) }));
        let body = json!({"status": "complete", "output": output});
        let mut bytes = encode(&frame("RESULT", "worker", "leader", (&run, &task), body));
        // A `Value` cannot hold a NaN.
        if let Some(at) = bytes.windows(8).position(|float| float == 0.25_f64.to_be_bytes()) {
            bytes[at..at + 8].copy_from_slice(&f64::NAN.to_be_bytes());
        }
        peer.put(&slot, worker.seal_bytes("frame", &slot, bytes));
        let error = &system.watch(&run)["errors"][0];
        assert_eq!(error["code"], "refused");
        assert_has(error["message"].as_str().unwrap(), &[words]);
    }
}
