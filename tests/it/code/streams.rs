//! Streamed text reaches every watcher once and in order, whatever happens to the task, the servers and the broker.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{KINDS, RUST, WORKER, project, script, started};
use crate::operation::store::{BACK_UP, RESTORE, with_broker_stopped};
use crate::support::api::Api;
use crate::support::model::{Say, ScriptedModel, text};
use crate::support::peer::{Identity, Peer};
use crate::support::{System, assert_has, completed, eventually};

/// What a watcher has made of the events so far.
#[derive(Default)]
struct Watcher {
    /// By step.
    texts: BTreeMap<String, String>,
    resets: usize,
    last_id: String,
}

impl Watcher {
    /// Opens a stream where the last one ended, and closes it once a step has this text or the run has ended.
    fn read_until(&mut self, api: &Api, run: &str, wanted: &str) {
        for (id, event) in api.events(run, &self.last_id.clone()) {
            self.last_id = id;
            let step = event["step"].as_str().unwrap_or_default().to_owned();
            if event["type"] == "reset" {
                self.texts.remove(&step);
                self.resets += 1;
            } else if let Some(chunk) = event["chunk"].as_str() {
                let text = self.texts.entry(step).or_default();
                assert_eq!(event["offset"], text.chars().count(), "{event} after {text:?}");
                text.push_str(chunk);
                if text == wanted {
                    return;
                }
            }
        }
    }

    fn finish(mut self, api: &Api, run: &str) -> Self {
        self.read_until(api, run, "");
        self
    }

    fn text(&self) -> String {
        self.texts.values().cloned().collect()
    }
}

fn emit(text: &str) -> Value {
    json!({"emit": text})
}

fn until(file: &str) -> Value {
    json!({"until": file})
}

fn late_text(api: &Api, run: &str) -> String {
    Watcher::default().finish(api, run).text()
}

fn counted(system: &System, run: &str) -> [Value; 2] {
    let usage = system.show(run)["usage"].take();
    ["calls", "input_tokens"].map(|key| usage[key].clone())
}

#[test]
fn a_watcher_comes_late_and_goes_on_at_another_server_while_no_leader_runs() {
    let system = project(RUST, "");
    let (leader, _agent) = (system.leader(), system.agent("code"));
    let run = system.submit("code", script(json!([emit("é🙂 "), until("a"), emit("two "), until("b"), emit("three")])));
    Peer::new(&system).await_stored("text.>", 1);
    drop(leader);
    let mut watcher = Watcher::default();
    watcher.read_until(&Api::serve(&system), &run, "é🙂 ");
    system.write("a", "");
    let other = Api::serve(&system);
    watcher.read_until(&other, &run, "é🙂 two ");
    system.write("b", "");
    let _leader = system.leader();
    let watcher = watcher.finish(&other, &run);
    assert_eq!((&*watcher.text(), watcher.resets), ("é🙂 two three", 0));
    assert_eq!(late_text(&other, &run), "é🙂 two three");
}

#[test]
fn after_a_kill_the_text_and_the_usage_are_those_of_a_run_without_one() {
    for kind in KINDS {
        let system = project(kind, "");
        let (_leader, agent, api) = (system.leader(), system.agent("code"), Api::serve(&system));
        let usage = json!({"usage": [10, 1]});
        let inner = json!({"once": "inner", "do": [emit("inner "), usage, {"mark": "worked"}]});
        let first = json!({"once": "first", "do": [emit("first "), inner, usage]});
        let second = json!({"once": "second", "do": [emit("second "), until("go"), usage]});
        let nap = json!({"ask": "pause", "question": "Go on?", "timeout": "1ms"});
        let run = system.submit("code", script(json!([emit("top "), nap, first, second, emit("end")])));
        let mut watcher = Watcher::default();
        watcher.read_until(&api, &run, "top first inner second ");
        drop(agent);
        system.write("go", "");
        let _agent = system.agent("code");
        let watcher = watcher.finish(&api, &run);
        assert_eq!((&*watcher.text(), watcher.resets), ("top first inner second end", 1));
        assert_eq!(late_text(&api, &run), watcher.text());
        assert_eq!((counted(&system, &run), system.ran("code", "worked").len()), ([3, 30].map(Value::from), 1));
    }
}

#[test]
fn a_worker_that_dies_starts_its_text_again() {
    let (_all, system) = started(WORKER, "");
    let api = Api::serve(&system);
    let kept = json!({"once": "kept", "do": [emit("kept "), {"usage": [10, 1]}]});
    let run = system.submit("code", script(json!([kept, emit("again "), until("go"), emit("end")])));
    let mut watcher = Watcher::default();
    watcher.read_until(&api, &run, "kept again ");
    let worker = system.ran("code", "start")[0]["pid"].as_i64().unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_raw(worker as i32).unwrap(), Signal::KILL).unwrap();
    system.await_starts("code", 2);
    system.write("go", "");
    assert_eq!(watcher.finish(&api, &run).text(), "kept again end");
    assert_eq!(counted(&system, &run), [1, 10].map(Value::from));
}

#[test]
fn a_failed_attempt_and_failed_work_leave_no_text() {
    for kind in KINDS {
        let (_all, system) = started(kind, "");
        let api = Api::serve(&system);
        let kept = json!({"once": "kept", "do": [emit("kept "), {"usage": [10, 1]}]});
        let broken = json!({"once": "broken", "do": [emit("half"), until("go"), {"fail": true}], "catch": true});
        let run = system.submit("code", script(json!([kept, emit("try "), {"fail_until": 2}, broken, emit("end")])));
        let mut watcher = Watcher::default();
        watcher.read_until(&api, &run, "kept try half");
        system.write("go", "");
        assert_eq!(watcher.finish(&api, &run).text(), "kept try end");
        assert_eq!(counted(&system, &run), [1, 10].map(Value::from));
    }
}

#[test]
fn a_replica_that_was_only_paused_leaves_the_winners_text_alone() {
    let system = project(RUST, "");
    let (_leader, paused, api) = (system.leader(), system.agent("code"), Api::serve(&system));
    let run = system.submit("code", script(json!([emit("one "), until("go"), emit("two")])));
    let peer = Peer::new(&system);
    peer.await_stored("text.>", 1);
    paused.signal(Signal::STOP);
    system.write("go", "");
    let _other = system.agent("code");
    completed(system.watch(&run));
    let batches = peer.stored("text.>").len();
    paused.signal(Signal::CONT);
    paused.stop();
    assert_eq!((peer.stored("text.>").len(), &*late_text(&api, &run)), (batches, "one two"));
}

#[test]
fn text_that_a_restored_broker_has_lost_is_stored_again() {
    let mut system = project(RUST, "");
    let _all = system.start(&["code"]);
    let api = Api::serve(&system);
    let run = system.submit("code", script(json!([emit("one "), until("a"), emit("two"), until("b")])));
    Peer::new(&system).await_stored("text.>", 1);
    with_broker_stopped(&mut system, BACK_UP);
    system.write("a", "");
    eventually("the server is back", || (api.get(&format!("runs/{run}")).status == 200).then_some(()));
    let mut watcher = Watcher::default();
    watcher.read_until(&api, &run, "one two");
    with_broker_stopped(&mut system, RESTORE);
    eventually("the server is back", || (api.get(&format!("runs/{run}")).status == 200).then_some(()));
    system.write("b", "");
    completed(system.watch(&run));
    assert_eq!(watcher.finish(&api, &run).text(), "one two");
    assert_eq!(late_text(&api, &run), "one two");
}

#[test]
fn text_that_has_expired_during_a_wait_comes_again_and_a_stream_can_end_at_the_wait() {
    let (_all, system) = started(RUST, "limits.retention = '4s'");
    let api = Api::serve(&system);
    let run = system.submit("code", script(json!([emit("before "), {"ask": "go", "question": "Go?"}, emit("after")])));
    let stream = api.request("GET", &format!("runs/{run}/events?through_waits=false")).send().unwrap().text().unwrap();
    assert_has(&stream, &["\"chunk\":\"before \"", "\"type\":\"done\"", "\"status\":\"waiting\""]);
    let last_id = stream.lines().filter_map(|line| line.strip_prefix("id: ")).next_back().unwrap().to_owned();
    Peer::new(&system).await_stored("text.>", 0);

    let route = format!("waits/{}/answer", system.show(&run)["waiting"][0]["id"].as_str().unwrap());
    let answer =
        |key: &str| api.send(api.request("POST", &route).header("idempotency-key", key).json(&json!({"input": 1})));
    answer("mine").expect(200);
    answer("mine").expect(200);
    answer("another's").expect(409);
    let watcher = Watcher { texts: [("code".into(), "before ".into())].into(), resets: 0, last_id };
    assert_eq!(watcher.finish(&api, &run).text(), "before after");
}

#[test]
fn only_the_agent_that_has_a_task_can_stream_for_it_also_in_a_nested_run() {
    let flows = "workflows.outer.steps = [{ id = 'o', agent = 'inner' }]
        workflows.inner.steps = [{ id = 'i', agent = 'code' }]";
    let (_all, system) = started(RUST, flows);
    let run = system.submit("outer", script(json!([emit("real "), until("go"), emit("text")])));
    let peer = Peer::new(&system);
    let subject = peer.await_stored("text.>", 1).remove(0).subject;
    let forged = json!({"format": 1, "record": {"replaces": true, "text": "forged"}});
    let own_subject = subject.replace(".code.", ".echo.");
    peer.put(&own_subject, Identity::of(&system, "echo").seal("record", &own_subject, &forged));
    peer.put(&subject, Identity::of(&system, "echo").seal("record", &subject, &forged));
    let api = Api::serve(&system);
    system.write("go", "");
    let chunks: Vec<Value> = api.events(&run, "").map(|(_, event)| event["chunk"].clone()).collect();
    assert!(!chunks.contains(&json!("forged")), "{chunks:?}");
    assert_eq!(Watcher::default().finish(&api, &run).texts, [("i".into(), "real text".into())].into());

    system.muster(&["forget", &run, "--yes"]).expect(0);
    assert_eq!(peer.subjects_with("real "), Vec::<String>::new());
}

#[test]
fn without_its_stream_text_is_sent_live_and_holds_no_task_up() {
    let system = project(RUST, "");
    let (leader, agent) = (system.leader(), system.agent("code"));
    let run = system.submit("code", script(json!([{"mark": "begun"}, until("go"), emit("live"), {"mark": "end"}])));
    eventually("the task has begun", || system.ran("code", "begun").pop());
    // A leader would create the stream again.
    drop(leader);
    let peer = Peer::new(&system);
    peer.delete_stream("text");
    system.write("go", "");
    peer.await_stored("result.>", 1);
    agent.await_log("text is not stored");
    let _leader = system.leader();
    completed(system.watch(&run));
}

#[test]
fn a_model_that_breaks_off_loses_its_text_to_the_fallback_in_an_agent_and_in_a_team() {
    let broken = json!({"choices": [{"index": 0, "delta": {"content": "Half an ans"}}]});
    let first = ScriptedModel::new(move |_, _| Say::Chunks(vec![format!("data: {broken}\n\n").into_bytes()]));
    let spare = ScriptedModel::new(|_, _| text("The whole answer."));
    let system = System::new(&format!(
        "{}{}models.first.fallback = 'spare'
        agents.bot.model = 'first'
        teams.desk = {{ mode = 'coordinate', model = 'first', members = ['bot'] }}",
        first.tables(&["first"]),
        spare.tables(&["spare"])
    ));
    let _all = system.start(&["bot"]);
    let api = Api::serve(&system);
    for (asked, target) in ["bot", "desk"].into_iter().enumerate() {
        let run = system.submit(target, json!("Hello"));
        assert_eq!(late_text(&api, &run), "The whole answer.", "{target}");
        assert_eq!(first.asked("first").len(), asked + 1);
    }
}

#[test]
fn text_beyond_the_limit_of_a_payload_is_left_out_with_a_caveat() {
    let (_all, system) = started(RUST, "limits.payload = '1MiB'");
    let line = "x".repeat(16 * 1024);
    let run = system.submit("code", script(json!([{"repeat": 70, "do": [emit(&line)]}])));
    assert_eq!(late_text(&Api::serve(&system), &run).len(), 1 << 20);
    assert_has(&system.show(&run)["caveats"].to_string(), &["its end is missing"]);
}
