//! What is stored for a run: its log, its large payloads, its place in the index, and the end of all three.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer};
use crate::support::{System, assert_has, completed, each, eventually};

const AGENTS: &str = r#"
agents.worker.binary = "test-agent"
agents.other.binary = "test-agent"
workflows.twice.steps = [{ id = "a", agent = "worker" }, { id = "b", agent = "worker" }]
workflows.outer.steps = [{ id = "o", agent = "twice" }]
workflows.signed.steps = [{ id = "a", agent = "worker", approve = "after" }]
workflows.nested_and_signed.steps = [{ id = "o", agent = "twice", approve = "after" }]
workflows.gather.steps = [
    { id = "a", agent = "worker", for_each = "input.list", input = { n = "{{ item }}", text = "{{ input.text }}" } },
    { id = "b", agent = "worker" },
]
"#;

/// Text in which no two chunks are alike.
fn text(size: usize) -> String {
    (0..size / 8).map(|n| format!("{n:07} ")).collect()
}

fn run_large(system: &System, target: &str, id: &str, input: &Value) -> Value {
    system.write("input.json", input.to_string());
    system.muster(&["run", target, "--id", id, "--input", "@input.json", "--json"]).json()
}

#[track_caller]
fn assert_halts(system: &System, run: &str, words: &str) {
    let shown = system.muster(&["runs", "show", run]).expect(1);
    let said = shown.stderr.split_whitespace().filter(|word| *word != "│").collect::<Vec<_>>().join(" ");
    assert!(said.contains("cannot replay") && said.contains(words), "{shown:?}");
}

#[test]
fn a_payload_of_5_mib_arrives_whole() {
    let system = System::new(AGENTS);
    let _all = [system.leader(), system.agent("worker")];
    let input = json!({"text": text(5 << 20)});
    assert!(run_large(&system, "worker", "r", &input)["output"] == input);
}

#[test]
fn a_fan_in_of_large_results_keeps_log_entries_small() {
    let system = System::new(AGENTS);
    let _all = [system.leader(), system.agent("worker")];
    let (text, list) = (text(100_000), (0..12).collect::<Vec<_>>());
    let output = completed(run_large(&system, "gather", "r", &json!({"text": text, "list": list})));
    assert_eq!(each(&output, "/n"), json!(list));
    assert!(each(&output, "/text") == json!(vec![text; 12]));
    let log = Peer::new(&system).stored("log.r.r");
    assert!(log.iter().map(|entry| entry.payload.len()).sum::<usize>() < 50_000);
}

#[test]
fn junk_and_wrong_chunks_in_a_blob_are_stepped_over() {
    #[derive(Serialize)]
    struct Chunk<'a> {
        format: u32,
        record: &'a serde_bytes::Bytes,
    }
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let input = json!(text(600_000));
    let digest = hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, input.to_string().as_bytes()));
    let wrong = Chunk { format: 1, record: serde_bytes::Bytes::new(b"wrong") };
    for subject in [0, 1].map(|number| format!("blob.r.{digest}.{number}")) {
        let other = Identity::of(&system, "other");
        peer.put(&subject, "junk");
        peer.put(&subject, Identity::posing_as("operator").seal("record", &subject, &wrong));
        peer.put(&subject, other.seal("record", "blob.elsewhere", &wrong));
        peer.put(&subject, other.seal("record", &subject, &wrong));
    }
    let report = run_large(&system, "worker", "r", &input);
    assert!(report["output"] == input, "{}", report["errors"]);
}

#[test]
fn junk_and_copies_at_either_end_of_a_log_are_stepped_over() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let junk = peer.put("log.r.r", "before the first entry");
    system.muster(&["run", "twice", "--id", "r", "--input", r#"{"wait_for": "go"}"#, "--detach"]).expect(0);
    system.await_starts("worker", 1);

    let entries: Vec<_> = peer.stored("log.r.r").into_iter().filter(|entry| entry.sequence != junk).collect();
    let ending = json!({"ending": {"status": "failed", "fault": {"class": "permanent", "message": "forged"}}});
    let forged = json!({"format": 1, "previous": entries.last().unwrap().sequence, "events": [[0, ending]]});
    peer.put("log.r.r", "junk");
    peer.put("log.r.r", Identity::of(&system, "worker").seal("log", "log.r.r", &forged));
    peer.put("log.r.r", Identity::posing_as("leader").seal("log", "log.r.r", &forged));
    for entry in entries {
        peer.put("log.r.r", entry.payload);
    }
    system.write("go", "");

    completed(system.watch("r"));
    peer.put("log.r.r", "after the last entry");
    assert_eq!(each(&system.show("r")["results"], "/step"), json!(["a", "b"]));
    assert_eq!(system.ran("worker", "start").len(), 2);
}

#[test]
fn a_removed_key_halts_a_run_and_retiring_it_instead_lets_the_run_go_on() {
    let system = System::new(AGENTS);
    let (leader, agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let run = system.submit("twice", json!({"wait_for": "go"}));
    system.await_starts("worker", 1);
    leader.stop().expect(0);
    system.write("go", "");
    agent.stop().expect(0);

    let (old, entries) = (Identity::of(&system, "leader"), peer.stored("log.>").len());
    let key = old.key.public_key();
    system.write("identities.toml", system.read("identities.toml").replace(&format!("\"{key}\""), ""));
    std::fs::remove_file(system.path(".muster/keys/leader.key")).unwrap();
    system.muster(&["keys", "init"]).expect(0);
    assert_halts(&system, &run, "retired");
    let leader = system.leader();
    eventually("the leader has halted", || system.dead_letters().into_iter().find(|l| l["cause"] == "unreadable"));
    leader.stop().expect(0);
    assert_eq!(peer.stored("log.>").len(), entries);

    let now = humantime::format_rfc3339_micros(SystemTime::now());
    let retired = format!("\n[[identities.leader.retired]]\nkey = \"{key}\"\nat = \"{now}\"\n");
    system.write("identities.toml", system.read("identities.toml") + &retired);
    let _all = [system.leader(), system.agent("worker")];
    completed(system.watch(&run));
    assert_eq!(system.ran("worker", "start").len(), 2);

    peer.put("inbox.worker.any", old.seal("frame", "inbox.worker.any", &json!({})));
    eventually("the old key is refused", || system.dead_letters().into_iter().find(|l| l["cause"] == "retired_key"));
}

#[test]
fn a_broken_chain_a_lost_end_or_a_newer_format_halts_a_replay() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let finished = |run: &str| {
        completed(run_large(&system, "twice", run, &json!({})));
        peer.await_stored("inbox.>", 0);
        peer.stored(&format!("log.{run}.{run}"))
    };
    peer.delete(&finished("middle")[1]);
    assert_halts(&system, "middle", "is gone");
    peer.delete(&finished("start")[0]);
    assert_halts(&system, "start", "is gone");
    peer.delete(finished("end").last().unwrap());
    assert_halts(&system, "end", "lost its last entries");

    let entry = json!({"format": 2, "previous": finished("format").last().unwrap().sequence, "events": "anything"});
    peer.put("log.format.format", Identity::of(&system, "leader").seal("log", "log.format.format", &entry));
    assert_halts(&system, "format", "upgrade Muster");
}

#[test]
fn a_client_reads_past_what_a_later_release_has_logged_and_a_leader_does_not() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let append = |run: &str, previous: u64, events: Value| {
        let (subject, entry) =
            (format!("log.{run}.{run}"), json!({"format": 1, "previous": previous, "events": events}));
        peer.put(&subject, Identity::of(&system, "leader").seal("log", &subject, &entry))
    };
    assert_eq!(run_large(&system, "signed", "r", &json!(1))["status"], "waiting");
    peer.await_stored("inbox.>", 0);
    let last = append("r", peer.stored("log.r.r").last().unwrap().sequence, json!([[0, {"danced": {"with": [1]}}]]));

    let shown = system.show("r");
    assert_eq!((&shown["status"], &shown["results"][0]["output"]), (&json!("waiting"), &json!(1)));
    assert_has(&shown["decisions"].to_string(), &["`danced` is from a later release", "upgrade Muster"]);
    let _cancel = system.spawn(&["runs", "cancel", "r"]);
    eventually("the leader has halted", || system.dead_letters().into_iter().find(|l| l["cause"] == "unreadable"));
    let finished =
        json!({"finished": {"status": "complete", "outcome": {"status": "complete", "output": {"value": 2}}}});
    append("r", last, json!([[0, {"accepted": {"at": {"step": 7}}}], [0, finished]]));
    assert_eq!(completed(system.watch("r")), 2);

    let mut start = peer.events("r", "started").remove(0);
    (start["run_id"], start["root_id"]) = (json!("later"), json!("later"));
    start["plan"]["value"]["workflows"]["signed"]["steps"][0]["undo"] = json!("worker");
    append("later", 0, json!([[0, {"started": start}], [0, finished]]));
    assert_eq!(completed(system.show("later")), 2);
}

#[test]
fn retention_removes_all_of_a_finished_run_and_none_of_an_unfinished_one() {
    let system = System::new(&format!("limits.retention = \"2s\"\n{AGENTS}"));
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    let input = json!({"text": text(40_000), "once": "checkpoint"});
    assert_eq!(run_large(&system, "nested_and_signed", "kept", &input)["status"], "waiting");
    let parts = || ["log", "result", "note", "blob"].map(|kind| peer.stored(&format!("{kind}.kept.>")).len());
    let before = parts();
    completed(run_large(&system, "outer", "gone", &input));

    peer.await_stored("inbox.>", 0);
    peer.await_stored("index.run.gone", 0);
    for filter in ["log.>", "result.>", "note.>", "blob.>", "index.>"] {
        let subjects: Vec<String> = peer.stored(filter).into_iter().map(|message| message.subject).collect();
        assert!(!subjects.is_empty() && subjects.iter().all(|subject| subject.contains(".kept")), "{subjects:?}");
    }
    assert_eq!(parts(), before);
    system.muster(&["runs", "show", "gone"]).expect(2);
    system.muster(&["runs", "approve", "kept"]).expect(0);
    assert!(system.watch("kept")["output"] == input);
}

#[test]
fn runs_are_listed_in_pages_with_no_log_read() {
    let system = System::new(AGENTS);
    let (_leader, _agent, peer) = (system.leader(), system.agent("worker"), Peer::new(&system));
    for n in 1..=5 {
        completed(run_large(&system, "outer", &format!("r{n}"), &json!({})));
        peer.await_stored("inbox.>", 0);
    }
    peer.stored("log.r3.r3").iter().for_each(|entry| peer.delete(entry));
    let (mut pages, mut before) = (Vec::new(), json!(u64::MAX));
    while !before.is_null() {
        let page = system.muster(&["runs", "list", "--limit", "2", "--before", &before.to_string(), "--json"]).json();
        pages.push(each(&page["runs"], "/run_id"));
        before = page["next"].clone();
    }
    assert_eq!(json!(pages), json!([["r5", "r4"], ["r3", "r2"], ["r1"]]));
}
