//! Questions to a person, and approvals that are asked for only in some cases.

use serde_json::{Value, json};

use super::{CHOICE, await_entries, ended, system};
use crate::support::api::Api;
use crate::support::{assert_has, completed, each, eventually};

const PICK: &str = "workflows.outer.steps = [{ id = 'inner', agent = 'pick' }]
[[workflows.pick.steps]]
id = 'ask'
ask = 'Which of {{ input | length }}?'
input.items = '{{ input }}'
produces = 'choice@1'
timeout = '1d'";

#[test]
fn a_wrong_answer_is_refused_with_its_path_and_the_question_stays_open() {
    let system = system(PICK);
    let (_leader, api) = (system.leader(), Api::serve(&system));
    let asked = system.muster(&["run", "outer", "--input", "[4, 5]", "--id", "r", "--session", "s"]).expect(3);
    assert_has(&asked.stderr, &["inner/ask: Which of 2?", "The answer must fit", "open until", "muster runs answer"]);
    let question = system.show("r")["waiting"][0].take();
    let expected = json!({
        "kind": "question", "cause": "question", "root_run_id": "r", "session_id": "s", "contract": "choice@1.0.0",
        "payload": {"items": [4, 5]}, "schema": CHOICE.parse::<Value>().unwrap(),
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(question[key], *value, "{key}"));
    assert_eq!(api.get("waits").expect(200)["waiting"], json!([question]));
    assert_has(&system.muster(&["escalations", "list"]).expect(0).stdout, &["question", "Which of 2?"]);

    assert_has(&system.muster(&["runs", "answer", "r", "--input", r#"{"item": "5"}"#]).expect(2).stderr, &["$.item"]);
    system.muster(&["runs", "answer", "r", r#"{"item": 5}"#]).expect(2);
    system.muster(&["runs", "answer", "r"]).expect(2);
    let route = format!("waits/{}/answer", question["id"].as_str().unwrap());
    assert_has(&api.post(&route, json!({"input": {}})).expect(400).to_string(), &["$.item", "still open"]);
    assert_has(&api.post(&route, json!({})).expect(400).to_string(), &["missing field `input`"]);
    assert_eq!(system.show("r")["waiting"], json!([question]));

    api.post(&route, json!({"input": {"item": 5}, "by": "Ada"})).expect(200);
    assert_eq!(completed(ended(&system, "r")), json!({"item": 5}));
    assert_has(&system.show(question["run_id"].as_str().unwrap())["decisions"].to_string(), &["Ada"]);
    api.post(&route, json!({"input": {"item": 4}})).expect(409);
}

#[test]
fn answer_refuses_an_approval_and_approve_a_question() {
    let system = system(
        "workflows.both.steps = [
          { id = 'ask', ask = 'Why?' },
          { id = 'sign', agent = 'echo', approve = 'before', needs = [] },
        ]
        workflows.both.output = '{{ steps.ask.output }}'",
    );
    let (_replicas, api) = (system.start(&["echo"]), Api::serve(&system));
    let run = system.submit("both", json!({}));
    let waits = await_entries(&system, &run, "waiting", 2);
    assert_eq!(each(&waits, "/kind"), json!(["question", "approval"]));
    let [question, approval] = [0, 1].map(|index| waits[index]["id"].as_str().unwrap());
    assert_has(&system.muster(&["runs", "answer", approval, "yes"]).expect(2).stderr, &["muster runs approve"]);
    for refused in
        [&["runs", "approve"][..], &["runs", "reject", "--reason", "no"], &["escalations", "resolve", "--payload", "1"]]
    {
        assert_has(&system.muster(&[refused, &[question]].concat()).expect(2).stderr, &["muster runs answer"]);
    }
    assert_has(&api.post(&format!("waits/{question}/approve"), json!({})).expect(400).to_string(), &["is a question"]);
    api.post(&format!("waits/{approval}/answer"), json!({"input": 1})).expect(400);

    // With one wait of each kind, the command says which is meant. Text stays a string.
    system.muster(&["runs", "answer", &run, "42"]).expect(0);
    system.muster(&["runs", "approve", &run]).expect(0);
    assert_eq!(completed(ended(&system, &run)), "42");
}

#[test]
fn a_person_is_told_of_a_question_and_its_timeout_gives_null() {
    let system = system(
        "notify.command = ['sh', '-c', 'cat >> told.jsonl']
        workflows.flow.steps = [{ id = 'ask', ask = 'Is {{ input }} right?', produces = 'choice@1', timeout = '3s' }]",
    );
    let _leader = system.leader();
    let run = system.submit("flow", json!(7));
    let notice = eventually("the command is told", || system.read("told.jsonl").parse::<Value>().ok());
    assert_eq!((&notice["kind"], &notice["root_run_id"]), (&json!("question"), &json!(run)));
    assert_eq!(notice["schema"]["required"], json!(["item"]));
    assert_eq!(notice["reason"], "Is 7 right?");
    assert_has(&notice["text"].to_string(), &["A question waits"]);

    assert_eq!(completed(ended(&system, &run)), Value::Null);
    assert_eq!(system.muster(&["escalations", "list", "--json"]).json()["waiting"], json!([]));
}

#[test]
fn a_question_sends_a_revise_loop_round_until_the_answer_suits() {
    let system = system(
        r#"workflows.flow.steps = [
          { id = "draft", agent = "echo", input.hint = "{{ revision.feedback }}" },
          { id = "ask", ask = "Good?", revise = { from = "draft", while = "output != 'yes'" } },
        ]"#,
    );
    let _replicas = system.start(&["echo"]);
    let run = system.run("flow", json!({}))["run_id"].as_str().unwrap().to_owned();
    system.muster(&["runs", "answer", &run, "shorter"]).expect(0);
    assert_eq!(system.watch(&run)["waiting"][0]["payload"], json!({"hint": "shorter"}));
    system.muster(&["runs", "answer", &run, "yes"]).expect(0);
    assert_eq!(completed(ended(&system, &run)), "yes");
}

#[test]
fn approve_when_asks_only_while_its_condition_holds() {
    let system = system(
        "workflows.before.steps = [
          { id = 'a', agent = 'echo', for_each = 'input.sums', approve = 'before', approve_when = 'item > input.max' },
        ]
        workflows.after.steps = [
          { id = 'pay', agent = 'echo', approve = 'after', approve_when = 'output | int > 100 or confidence < 0.5' },
        ]",
    );
    let _replicas = system.start(&["echo"]);
    let report = system.run("before", json!({"sums": [5, 500, 50], "max": 100}));
    assert_eq!(each(&report["waiting"], "/payload"), json!([500]));
    let run = report["run_id"].as_str().unwrap();
    system.muster(&["runs", "approve", run]).expect(0);
    assert_eq!(completed(ended(&system, run)), json!([5, 500, 50]));

    assert_eq!(completed(system.run("after", json!({"output": 5}))), 5);
    assert_eq!(system.run("after", json!({"output": 500}))["status"], "waiting");
    assert_eq!(system.run("after", json!({"output": 5, "confidence": 0.1}))["status"], "waiting");
    // A condition that cannot be evaluated must not let the step through.
    assert_eq!(system.run("after", json!({"output": "many"}))["errors"][0]["code"], "template");
}
