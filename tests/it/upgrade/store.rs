//! A broker's store as release 26de4f1 left it, under today's programs. `tests/upgrade/make_store.py` made it.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::{Process, System, completed, each, eventually};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/upgrade/26de4f1.tar.gz");

/// The runs that go on as soon as a leader and the agents are back. Every other is finished or parked.
const IN_FLIGHT: [&str; 4] = ["run-queued", "answer-queued", "task-queued", "checkpoint"];

struct OldStore {
    system: System,
    /// What the release printed, by command line.
    printed: BTreeMap<String, Value>,
    /// What the release's agents wrote to `ran.log`. Today's begin a new one.
    ran: Vec<Value>,
}

impl OldStore {
    /// Starts only the broker. Every identity gets a new key, and its old public key stays trusted.
    fn open() -> Self {
        let mut system = System::empty();
        Process::spawn("tar", Command::new("tar").args(["-xzmf", ARCHIVE]).current_dir(system.path("")))
            .finish()
            .expect(0);
        assert!(!system.path(".muster").exists(), "the archive must hold no private key");
        let printed = serde_json::from_str(&system.read("printed.json")).unwrap();
        let ran = system.read("ran.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        system.write("ran.log", "");
        system.muster(&["keys", "init"]).expect(0);
        system.start_broker(&[]);
        Self { system, printed, ran }
    }

    fn print(&self, command: &str) -> Value {
        self.system.muster(&command.split(' ').chain(["--json"]).collect::<Vec<_>>()).expect(0).json()
    }

    #[track_caller]
    fn assert_prints_the_same(&self, command: &str) {
        assert_keeps(&self.printed[command], &self.print(command), command);
    }

    fn old_report(&self, run: &str) -> &Value {
        &self.printed[&format!("runs show {run}")]
    }

    /// Both lists show the waits that the release showed, except those of the runs named.
    #[track_caller]
    fn assert_waits(&self, api: &Api, except: &[&str]) {
        let mut old = self.printed["escalations list"]["waiting"].as_array().unwrap().clone();
        old.retain(|wait| !except.iter().any(|run| wait["run_id"] == *run));
        let old = sorted_by_id(json!(old));
        assert_keeps(&old, &sorted_by_id(self.print("escalations list")["waiting"].take()), "escalations list");
        assert_keeps(&old, &sorted_by_id(api.get("waits").expect(200)["waiting"].take()), "GET waits");
    }

    #[track_caller]
    fn output(&self, run: &str) -> Value {
        completed(eventually(&format!("{run} has ended"), || {
            Some(self.system.show(run)).filter(|report| !report["finished_at"].is_null())
        }))
    }

    #[track_caller]
    fn approve(&self, which: &[&str]) {
        self.system.muster(&[&["runs", "approve"], which].concat()).expect(0);
    }

    #[track_caller]
    fn session_state(&self) -> Value {
        completed(self.print("run state --session chat"))["session_state"].take()
    }
}

fn sorted_by_id(mut waits: Value) -> Value {
    waits.as_array_mut().unwrap().sort_by_key(|wait| wait["id"].to_string());
    waits
}

/// Asserts that two values are equal, except that an object may have gained keys.
#[track_caller]
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                let Some(new) = new.get(key) else { panic!("{path} has lost `{key}`") };
                assert_keeps(old, new, &format!("{path}/{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            assert_eq!(new.len(), old.len(), "the length of {path}");
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                assert_keeps(old, new, &format!("{path}/{index}"));
            }
        }
        _ => assert!(old == new, "{path} was {:.500} and is {:.500}", old.to_string(), new.to_string()),
    }
}

#[test]
fn commands_print_what_the_release_printed_before_any_leader_has_started() {
    let store = OldStore::open();
    for command in store.printed.keys() {
        store.assert_prints_the_same(command);
    }
    store.assert_waits(&Api::serve(&store.system), &[]);
}

#[test]
fn a_leader_leaves_finished_and_parked_runs_as_they_are() {
    let store = OldStore::open();
    let _processes = store.system.start(&["echo", "state", "eve"]);
    store.output("answer-queued");
    store.assert_waits(&Api::serve(&store.system), &["answer-queued"]);
    for command in store.printed.keys() {
        if command.strip_prefix("runs show ").is_some_and(|run| !IN_FLIGHT.contains(&run)) {
            store.assert_prints_the_same(command);
        }
    }
    assert_eq!(store.session_state(), store.old_report("turn-3")["output"]["session_state"]);

    store.assert_prints_the_same("memory eve");
    let memories = &store.printed["memory eve"]["memories"];
    assert_eq!(each(memories, "/status"), json!(["verified", "refuted", "unverified"]));
    let seen = completed(store.system.run("eve", json!({})));
    assert_keeps(&json!({"memories": memories, "tick": 1}), &seen, "what eve sees");

    // One message has been waiting for the next tick.
    store.print("tick");
    let memories = eventually("eve has a new memory", || {
        Some(store.print("memory eve")["memories"].take()).filter(|memories| memories.get(3).is_some())
    });
    assert_eq!(each(&memories, "/content"), json!(["water", "gold", "rain", "later"]));
    assert!(store.system.dead_letters().is_empty());
}

#[test]
fn every_open_run_ends_and_no_finished_work_is_repeated() {
    let store = OldStore::open();
    let system = &store.system;
    system.write("go", "");
    let _processes = system.start(&["echo", "publisher", "absent", "slow", "state"]);

    let waits = store.print("escalations list")["waiting"].take();
    let children: Vec<&Value> =
        waits.as_array().unwrap().iter().filter(|wait| wait["step"] == "go/all/draft").collect();
    assert_eq!(children.len(), 2);
    for item in [2, 0] {
        let wait = children.iter().find(|wait| wait["item"] == item).unwrap();
        assert_eq!(wait["payload"], json!({"n": item}));
        store.approve(&[wait["id"].as_str().unwrap()]);
    }
    for run in ["approval", "large-parked", "turn-parked"] {
        store.approve(&[run]);
    }
    for item in ["1", "0"] {
        store.approve(&["items", "--item", item]);
    }
    let article = json!({"title": "Bees", "body": "They dance."});
    system.muster(&["escalations", "resolve", "escalation:0", "--payload", &article.to_string()]).expect(0);

    let large: String = ('a'..='f').map(|letter| letter.to_string().repeat(100_000)).collect();
    let state = json!({"name": "Zoë", "turns": 3, "long": "x".repeat(20_000)});
    let outputs = [
        ("run-queued", json!({"n": 12})),
        ("answer-queued", json!({"n": 8})),
        ("task-queued", json!({"n": 5})),
        ("checkpoint", json!({"once": "pid", "wait_for": "go"})),
        ("approval", json!({"n": 7})),
        ("large-parked", json!({"text": large})),
        ("turn-parked", state.clone()),
        ("items", json!(["a", "b"])),
        ("escalation", article),
        ("children", json!([{"n": 0}, {"n": 1}, {"n": 2}])),
    ];
    for (run, expected) in outputs {
        let output = store.output(run);
        assert!(output == expected, "{run} gives {:.500}", output.to_string());
        let (old, new) = (&store.old_report(run)["results"], system.show(run)["results"].take());
        let earlier = &new.as_array().unwrap()[..old.as_array().unwrap().len()];
        assert_keeps(old, &json!(earlier), &format!("the results of {run}"));
    }
    assert_eq!(store.session_state(), state);

    // `echo` had two steps left of `run-queued`, two items, two children, and one step each of four other runs.
    let starts = ["echo", "publisher", "absent", "slow"].map(|agent| system.ran(agent, "start"));
    assert_eq!(starts.each_ref().map(Vec::len), [10, 1, 1, 1]);
    for old in store.ran.iter().filter(|line| line["event"] == "end") {
        assert!(starts.iter().flatten().all(|new| new["task"] != old["task"]), "this ran again: {old}");
    }
    let old_pid = &store.ran.iter().find(|line| line["event"] == "once").unwrap()["pid"];
    assert_eq!((system.ran("slow", "once").len(), system.ran("slow", &format!("kept {old_pid}")).len()), (0, 1));

    assert_keeps(&json!({"waiting": [], "dead_letters": []}), &store.print("escalations list"), "escalations list");
    eventually("no run is listed as open", || {
        let statuses = each(&store.print("runs list --limit 100")["runs"], "/status");
        let is_open = |status: &Value| ["pending", "running", "waiting"].iter().any(|open| status == open);
        (!statuses.as_array().unwrap().iter().any(is_open)).then_some(())
    });
}

#[test]
fn a_retry_reuses_what_the_release_finished() {
    let store = OldStore::open();
    let _processes = store.system.start(&["echo"]);
    for run in ["complete", "nested", "large"] {
        let report = store.print(&format!("runs retry {run}"));
        assert!(completed(report) == store.old_report(run)["output"], "the retry of {run} gives another output");
    }
    let starts = store.system.ran("echo", "start");
    assert!(starts.iter().all(|start| IN_FLIGHT.iter().any(|run| start["run"] == *run)), "{starts:?}");
}

#[test]
fn the_runs_of_a_session_are_found_before_and_after_a_leader_has_posted_them() {
    let store = OldStore::open();
    let runs = json!(["turn-parked", "turn-3", "turn-2", "turn-1"]);
    let assert_found = || {
        let page = store.print("runs list --session chat");
        assert_eq!((each(&page["runs"], "/run_id"), &page["runs"][0]["session_id"]), (runs.clone(), &json!("chat")));
    };
    assert_found();
    let _leader = store.system.leader();
    // Only the cursor shows what was read: one into the postings is larger than any sequence.
    eventually("the search reads postings", || {
        (store.print("runs list --session chat --limit 1")["next"].as_u64()? > 1 << 48).then_some(())
    });
    assert_found();
}
