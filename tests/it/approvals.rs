//! Runs that wait for a person's yes or no.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::{System, assert_has, each, eventually};

const DESK: &str = r#"
agents.echo.binary = "test-agent"
workflows.before.steps = [{ id = "send", agent = "echo", approve = "before" }]
workflows.after.steps = [{ id = "draft", agent = "echo", approve = "after" }, { id = "send", agent = "echo" }]
workflows.each.steps = [{ id = "send", agent = "echo", for_each = "input", approve = "before", on_error = "continue" }]
workflows.outer.steps = [{ id = "all", agent = "after", for_each = "input" }]
workflows.top.steps = [{ id = "go", agent = "outer" }]
workflows.looped.steps = [
  { id = "draft", agent = "echo", input = { feedback = "{{ revision.feedback }}" } },
  { id = "sign", agent = "echo", approve = "after", revise = { from = "draft", max = 1 } },
]
"#;

fn park(system: &System, target: &str, input: Value) -> String {
    let report = system.run(target, input);
    assert_eq!(report["status"], "waiting", "{report:#}");
    report["run_id"].as_str().unwrap().to_owned()
}

fn open(system: &System) -> Value {
    system.muster(&["escalations", "list", "--json"]).expect(0).json()["waiting"].take()
}

#[test]
fn before_holds_the_agent_back_and_the_log_says_who_answered() {
    let mut system = System::new(DESK);
    system.env.push(("USER".into(), "on-call".into()));
    let _processes = system.start(&["echo"]);
    let [yes, no] = ["yes", "no"].map(|text| park(&system, "before", json!(text)));
    assert_eq!(each(&open(&system), "/payload"), json!(["yes", "no"]));
    assert_has(&system.muster(&["escalations", "resolve", &yes, "--retry"]).expect(2).stderr, &["runs approve"]);
    assert_eq!(system.ran("echo", "start").len(), 0);

    system.muster(&["runs", "approve", &yes]).expect(0);
    system.muster(&["runs", "reject", &no, "--reason", "too rude", "--by", "legal"]).expect(0);
    let (approved, rejected) = (system.watch(&yes), system.watch(&no));
    assert_eq!((&approved["output"], &rejected["status"]), (&json!("yes"), &json!("failed")));
    assert_has(&approved["decisions"].to_string(), &["on-call approved it"]);
    assert_has(&rejected["errors"].to_string(), &["legal rejected it: too rude"]);
    assert_has(&system.muster(&["runs", "approve", &no]).expect(2).stderr, &["the run is failed"]);
    assert_eq!((system.ran("echo", "start").len(), open(&system)), (1, json!([])));
}

#[test]
fn a_rejection_feeds_the_revise_loop_until_it_is_used_up() {
    let system = System::new(DESK);
    let _processes = system.start(&["echo"]);
    for (last_word, status) in [(&["approve"][..], "complete"), (&["reject", "--reason", "no"], "failed")] {
        let run = park(&system, "looped", json!({}));
        system.muster(&["runs", "reject", &run, "--reason", "{{ shorter }}"]).expect(0);
        assert_eq!(system.watch(&run)["waiting"][0]["payload"], json!({"feedback": "{{ shorter }}"}));
        // Someone who read the first draft must not approve the second by accident.
        system.muster(&["runs", "approve", &format!("{run}:0")]).expect(2);
        system.muster(&[&["runs"], last_word, &[&run]].concat()).expect(0);
        assert_eq!(system.watch(&run)["status"], status);
    }
}

#[test]
fn each_item_waits_on_its_own() {
    let system = System::new(DESK);
    let _processes = system.start(&["echo"]);
    let run = park(&system, "each", json!(["a", "b", "c"]));
    assert_has(&system.muster(&["runs", "approve", &run]).expect(2).stderr, &["send[0]", "send[2]", "--item"]);
    system.muster(&["runs", "approve", &run, "--step", "send", "--item", "2"]).expect(0);
    let report = system.watch(&run);
    assert_eq!((each(&report["results"], "/output"), each(&report["waiting"], "/item")), (json!(["c"]), json!([0, 1])));

    system.muster(&["runs", "reject", &run, "--item", "1", "--reason", "no"]).expect(0);
    system.muster(&["runs", "approve", &run]).expect(0);
    let report = system.watch(&run);
    assert_eq!((&report["status"], &report["output"]), (&json!("partial"), &json!(["a", null, "c"])));
}

#[test]
fn a_wait_deep_in_nested_runs_is_answered_from_the_top() {
    let system = System::new(DESK);
    let _processes = system.start(&["echo"]);
    let run = park(&system, "top", json!(["a", "b"]));
    let waits = open(&system);
    assert_eq!(each(&waits, "/step"), json!(["go/all/draft", "go/all/draft"]));
    assert_eq!(each(&system.muster(&["runs", "list", "--json"]).json()["runs"], "/run_id"), json!([run]));

    system.muster(&["runs", "approve", &run, "--step", "draft", "--item", "1"]).expect(0);
    let waits = system.watch(&run)["waiting"].take();
    assert_eq!(each(&waits, "/payload"), json!(["a"]));
    system.muster(&["runs", "approve", waits[0]["id"].as_str().unwrap()]).expect(0);
    assert_eq!(system.watch(&run)["output"], json!(["a", "b"]));
    assert_eq!(system.ran("echo", "start").len(), 4);
}

#[test]
fn a_parked_run_survives_a_restart_of_every_process() {
    let mut system = System::new(DESK);
    let processes = system.start(&["echo"]);
    let run = park(&system, "outer", json!(["kept"]));
    drop(processes);
    system.kill_broker();
    system.start_broker(&[]);

    assert_eq!(each(&open(&system), "/payload"), json!(["kept"]));
    let _processes = system.start(&["echo"]);
    system.muster(&["runs", "approve", &run]).expect(0);
    assert_eq!(system.watch(&run)["output"], json!(["kept"]));
    assert_eq!(system.ran("echo", "start").len(), 2);
}

#[test]
fn a_parked_run_hears_its_deadline_and_a_cancel() {
    let late = r#"workflows.late = { deadline = "2s", steps = [{ id = "ask", agent = "before" }] }"#;
    let system = System::new(&format!("{DESK}{late}"));
    let _processes = system.start(&["echo"]);
    let (late, unwanted) = (system.submit("late", json!(1)), park(&system, "top", json!([1, 2])));
    let cancelled = system.muster(&["runs", "cancel", &unwanted, "--reason", "not needed", "--json"]).expect(0).json();
    assert_eq!(cancelled["status"], "cancelled");
    assert_has(&cancelled["errors"].to_string(), &["not needed"]);

    let report = eventually("the deadline", || Some(system.show(&late)).filter(|run| run["status"] == "failed"));
    assert_has(&each(&report["errors"], "/code").to_string(), &["deadline"]);
    assert_eq!(open(&system), json!([]));
}

#[test]
fn a_command_and_a_webhook_are_told_of_a_wait() {
    let hook = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/hook", hook.local_addr().unwrap());
    let notify = format!("notify = {{ command = ['sh', '-c', 'cat >> told.jsonl'], webhook = '{url}' }}");
    let system = System::new(&format!("{DESK}{notify}"));
    let _processes = system.start(&["echo"]);
    let run = system.submit("outer", json!(["look"]));

    hook.set_nonblocking(true).unwrap();
    let answer = |status: &str| {
        let (stream, _) = eventually("the webhook is called", || hook.accept().ok());
        stream.set_nonblocking(false).unwrap();
        let mut request = BufReader::new(&stream);
        let head: Vec<String> =
            (&mut request).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
        let notice: Value = serde_json::from_reader(request.take(length)).unwrap();
        write!(&stream, "HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").unwrap();
        notice
    };
    let notice = answer("503 Service Unavailable");
    assert_eq!(answer("200 OK"), notice);
    assert_eq!((&notice["root_run_id"], &notice["payload"]), (&json!(run), &json!("look")));
    assert_eq!(system.watch(&run)["waiting"][0]["id"], notice["id"]);
    assert_eq!(eventually("the command is told", || system.read("told.jsonl").parse::<Value>().ok()), notice);
}
