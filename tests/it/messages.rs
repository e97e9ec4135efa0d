//! Agents that tell each other things, and what they keep of it.

use serde_json::{Value, json};

use crate::support::peer::Peer;
use crate::support::{System, assert_has, completed, each, eventually};

pub const GARDEN: &str = r#"
agents.adam = { binary = "test-talker", talks_to = ["eve", "stone"], concurrency = 1 }
agents.eve = { binary = "test-talker", talks_to = ["adam"], may_start = ["eve"], concurrency = 1 }
agents.cain = { binary = "test-talker" }
agents.stone = { exec = ["sh", "-c", 'cat "$MUSTER_CONTEXT_FILE"'], remember = "'rock' in message.content" }
"#;

pub fn send(system: &System, content: &str, options: &[&str]) -> String {
    system.muster(&[&["send", "--from", "adam", "eve", content], options].concat()).expect(0).stdout.trim().to_owned()
}

pub fn messages(system: &System) -> Value {
    system.muster(&["messages", "--json", "--limit", "100"]).expect(0).json()["messages"].take()
}

pub fn message(system: &System, id: &str) -> Value {
    system.muster(&["messages", id, "--json"]).expect(0).json()["messages"][0].take()
}

#[track_caller]
pub fn consumed(system: &System, id: &str) -> Value {
    eventually("the message is consumed", || Some(message(system, id)).filter(|report| report["status"] == "consumed"))
}

pub fn memories(system: &System, agent: &str) -> Value {
    system.muster(&["memory", agent, "--json"]).expect(0).json()["memories"].take()
}

fn events(report: &Value) -> Value {
    each(&report["events"], "/event")
}

#[test]
fn a_message_becomes_a_sourced_memory_that_its_owner_marks_and_its_replicas_share() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["adam"]);
    system.muster(&["tick", "12"]).expect(0);
    let report = system.run("adam", json!({"say": [{"to": "eve", "content": "Water at (7, 2)."}]}));
    let id = report["output"]["said"][0]["id"].as_str().unwrap();
    assert_eq!((events(&message(&system, id)), memories(&system, "eve")), (json!(["queued"]), json!([])));

    let first = system.agent("eve");
    consumed(&system, id);
    drop(first);
    let _second = system.agent("eve");
    let memory = &completed(system.run("eve", json!({})))["memories"][0];
    let provenance = ["source", "sender", "message_id", "tick", "status", "content"].map(|key| memory[key].clone());
    assert_eq!(json!(provenance), json!(["agent_message", "adam", id, 12, "unverified", "Water at (7, 2)."]));

    assert_has(&system.run("adam", json!({"verify": id}))["errors"].to_string(), &["`adam` has no memory"]);
    let marking = system.run("eve", json!({"verify": id}));
    system.run("eve", json!({"verify": id}));
    system.run("eve", json!({"refute": id}));
    assert_eq!(each(&memories(&system, "eve"), "/status"), json!(["refuted"]));
    let told = message(&system, id);
    assert_eq!(events(&told), json!(["queued", "delivered", "remembered", "consumed", "verified", "refuted"]));
    let tie =
        |index: usize| json!([told["events"][index]["cause"]["task_id"], told["events"][index]["cause"]["trace_id"]]);
    let of = |run: &Value| json!([run["results"][0]["task_id"], run["trace_id"]]);
    assert_eq!([tie(0), tie(3), tie(4)], [of(&report), json!([id, report["trace_id"]]), of(&marking)]);
    assert_has(&system.muster(&["messages"]).expect(0).stdout, &["adam → eve", "Water at (7, 2).", "verified"]);
}

#[test]
fn a_refusal_names_its_cause_and_leaves_only_its_event() {
    let system = System::new(&format!("messages.per_minute = 1\n{GARDEN}"));
    let _processes = system.start(&["adam"]);
    system.muster(&["tick", "5"]).expect(0);
    let cases = [
        ("unknown_recipient", json!({"to": "eva", "content": "x"}), "did you mean `eve`"),
        ("not_allowed", json!({"to": "cain", "content": "x"}), "`talks_to`"),
        ("length", json!({"to": "eve", "content": " "}), "empty"),
        ("length", json!({"to": "eve", "content": "é".repeat(301)}), "301 characters"),
        ("format", json!({"to": "eve", "content": "a", "kind": "reply"}), "needs `reply_to`"),
        ("format", json!({"to": "eve", "content": "b", "after_seconds": -1}), "delay"),
        ("past_tick", json!({"to": "eve", "content": "c", "at_tick": 4}), "the clock is at 5"),
        (
            "unknown_reply_to",
            json!({"to": "eve", "content": "d", "kind": "reply", "reply_to": "eve.> *"}),
            "came from `eve`",
        ),
    ];
    let said = completed(system.run("adam", json!({"say": cases.clone().map(|case| case.1)})))["said"].take();
    cases.iter().enumerate().for_each(|(index, case)| assert_has(said[index].as_str().unwrap(), &[case.2]));
    let (reports, peer) = (messages(&system), Peer::new(&system));
    assert_eq!(each(&reports, "/events/0/code"), json!(cases.map(|case| case.0)));
    assert!(reports.as_array().unwrap().iter().all(|report| events(report) == json!(["rejected"])));
    assert_eq!((peer.stored("inbox.*.mail").len(), peer.stored("pace.>").len()), (0, 0));

    send(&system, &"é".repeat(300), &[]);
    assert_has(
        &system.muster(&["send", "--from", "adam", "eve", "more"]).expect(1).stderr,
        &["`messages.per_minute` is 1"],
    );
    assert_eq!(peer.stored("inbox.*.mail").len(), 1);
}

#[test]
fn the_hop_limit_ends_ping_pong() {
    let system = System::new(&format!("messages.max_hops = 4\n{GARDEN}"));
    let _processes = system.start(&["adam", "eve"]);
    send(&system, "ping", &[]);
    system.muster(&["tick", "0", "--wait", "1m"]).expect(0);
    let all = messages(&system);
    assert_eq!(each(&all, "/hops"), json!([1, 2, 3, 4, 5]));
    assert_eq!((&all[4]["events"][0]["code"], &all[1]["reply_to"]), (&json!("hop_limit"), &all[0]["id"]));
}

#[test]
fn a_retried_task_says_nothing_twice() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["adam"]);
    let twice = json!({"to": "eve", "content": "knock"});
    let report = system.run("adam", json!({"say": [twice, twice], "fail_until": 3}));
    assert_eq!(report["results"][2]["status"], "complete");
    assert_eq!(each(&messages(&system), "/id"), each(&report["output"]["said"], "/id"));
    assert_eq!(Peer::new(&system).stored("inbox.eve.mail").len(), 2);
}

#[test]
fn waiting_messages_survive_restarts_and_hold_up_no_others() {
    let mut system = System::new(GARDEN);
    let processes = system.start(&["eve"]);
    assert_eq!(system.muster(&["tick", "12"]).expect(0).stdout, "12\n");
    let later =
        [["--after-ticks", "1"], ["--at-tick", "14"], ["--after", "1h"]].map(|when| send(&system, "later", &when));
    let statuses = |system: &System| later.clone().map(|id| message(system, &id)["status"].take());
    consumed(&system, &send(&system, "now", &[]));
    assert_eq!(
        (&message(&system, &later[0])["sent_tick"], &message(&system, &later[0])["deliver_tick"]),
        (&json!(12), &json!(13))
    );

    let timed = send(&system, "soon", &["--after", "5s"]);
    drop(processes);
    system.kill_broker();
    system.start_broker(&[]);
    let _processes = system.start(&["eve"]);
    let timed = consumed(&system, &timed);
    assert!(timed["events"][1]["timestamp"].as_str() >= timed["deliver_at"].as_str(), "{timed:#}");
    assert_eq!(statuses(&system), ["queued"; 3]);
    system.muster(&["tick", "--wait", "1m"]).expect(0);
    assert_eq!(statuses(&system), ["consumed", "queued", "queued"]);
}

#[test]
fn a_consumed_message_that_the_broker_has_again_is_not_waited_for() {
    let system = System::new(GARDEN);
    let _leader = system.start(&[]);
    let (id, peer) = (send(&system, "now", &[]), Peer::new(&system));
    let copy = peer.stored("inbox.eve.mail").remove(0).payload;
    system.muster(&["tick", "--wait", "200ms"]).expect(3);
    let eve = system.agent("eve");
    consumed(&system, &id);
    peer.await_stored("inbox.eve.mail", 0);
    drop(eve);
    peer.put("inbox.eve.mail", copy);
    system.muster(&["tick", "--wait", "1m"]).expect(0);
}

#[test]
fn a_question_can_be_awaited_even_from_a_handler_that_fills_the_only_slot() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["adam", "eve"]);
    let ask =
        |content: &str, wait_ms: u64| {
            completed(system.run(
                "adam",
                json!({"say": [{"to": "eve", "kind": "question", "content": content}], "wait_ms": wait_ms}),
            ))
        };
    assert_eq!(ask("ask me back", 600_000)["reply"]["content"], "you are here");
    assert_eq!(ask("nonsense", 100)["reply"], Value::Null);
    assert_eq!(send(&system, "there?", &["--kind", "question", "--wait", "1m"]), "here");
    system.muster(&["send", "--from", "adam", "eve", "nonsense", "--wait", "100ms"]).expect(3);
}

#[test]
fn the_recipient_decides_what_to_keep() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["eve", "stone"]);
    assert_eq!(
        events(&consumed(&system, &send(&system, "nonsense", &[]))),
        json!(["queued", "delivered", "ignored", "consumed"])
    );
    let failed = consumed(&system, &send(&system, "fail", &[]));
    assert_eq!((&failed["events"][3]["detail"], system.ran("eve", "start").len()), (&json!("asked to fail"), 4));
    for content in ["a rock", "a tree"] {
        consumed(&system, system.muster(&["send", "--from", "adam", "stone", content]).expect(0).stdout.trim());
    }
    assert_eq!(each(&completed(system.run("stone", json!({})))["memories"], "/content"), json!(["a rock"]));
    assert_eq!(memories(&system, "eve"), json!([]));
}

#[test]
fn a_message_shows_what_was_sent_and_started_because_of_it() {
    let system = System::new(GARDEN);
    let _processes = system.start(&["adam", "eve"]);
    let [id, refused] = ["start", "start another"].map(|content| send(&system, content, &[]));
    system.muster(&["tick", "0", "--wait", "1m"]).expect(0);
    let report = message(&system, &id);
    let detail = |name: &str| {
        let found = report["events"].as_array().unwrap().iter().find(|event| event["event"] == name);
        found.unwrap()["detail"].as_str().unwrap()
    };
    assert_eq!(completed(system.show(detail("started")))["said"][0]["id"], detail("sent"));
    assert_eq!(message(&system, detail("sent"))["hops"], 2);
    assert_has(&message(&system, &refused).to_string(), &["may not start `adam`"]);
}

#[test]
fn a_message_whose_handler_is_killed_makes_one_memory() {
    let system = System::new(GARDEN);
    let (_leader, first) = (system.leader(), system.agent("eve"));
    let id = send(&system, "slow", &[]);
    eventually("it is remembered", || memories(&system, "eve").get(0).cloned());
    drop(first);
    system.write("go", "");
    let _second = system.agent("eve");
    assert_eq!(events(&consumed(&system, &id)), json!(["queued", "delivered", "remembered", "consumed"]));
    assert_eq!((system.ran("eve", "start").len(), each(&memories(&system, "eve"), "/message_id")), (2, json!([id])));
}
