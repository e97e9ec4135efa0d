//! The parts of a run that the page reads.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::{Process, System, completed, each, eventually};

const WORKS: &str = r#"
limits.suspend_after = "0s"
limits.drain = "0s"
agents.echo = { binary = "test-agent" }
agents.coder = { binary = "test-agent", calls = ["echo"] }
workflows.keyed = { per_key = { key = "'all'" }, steps = [{ id = "go", wait_for = "go" }] }
agents.plain = { exec = ["cat"] }
workflows.list.steps = [{ id = "each", agent = "echo", for_each = "input", on_error = "continue" }]
workflows.doubted.steps = [{ id = "guess", agent = "echo", gate = { retry_below = 0.5, exhausted = "escalate" } }]
workflows.revised.steps = [{ id = "draft", agent = "echo", revise = { while = "revision.round == 0" } }]
workflows.patient.steps = [
    { id = "ask", ask = "Which {{ input }}?" }, { id = "rest", sleep = "1d" }, { id = "paid", wait_for = "paid" },
]
workflows.outer.steps = [{ id = "inner", agent = "patient" }]
workflows.trip.steps = [
    { id = "book", agent = "echo", undo = "plain" },
    { id = "hire", agent = "echo", undo = "plain" },
    { id = "pay", agent = "echo", input = { fail = true } },
]
"#;

fn works(agents: &[&str]) -> (System, Vec<Process>, Api) {
    let system = System::new(WORKS);
    let processes = system.start(agents);
    let api = Api::serve(&system);
    (system, processes, api)
}

fn part(api: &Api, run: &str, route: &str) -> Value {
    api.get(&format!("runs/{run}/{route}")).expect(200)
}

fn run_until(api: &Api, run: &str, target: &str, input: Value, status: &str) -> Value {
    api.submit(run, target, input).expect(202);
    api.await_status(run, status)
}

/// The bars of a run's first row.
fn bars(api: &Api, run: &str) -> Vec<Value> {
    part(api, run, "timeline")["rows"][0]["bars"].as_array().unwrap().clone()
}

fn values_of(bars: &[Value], key: &str) -> Value {
    bars.iter().filter_map(|bar| bar.get(key)).cloned().collect()
}

#[test]
fn items_are_paged_with_failures_first_and_each_has_its_own_payloads() {
    let (_system, _processes, api) = works(&["echo"]);
    let large = "x".repeat(200_000);
    let items = json!([{"n": 0}, {"output": large}, {"fail": true}, {"n": 3}, {"fail": true}]);
    let report = run_until(&api, "r", "list", items, "partial");

    let outline = part(&api, "r", "outline");
    assert_eq!(
        json!([outline["steps"][0]["items_failed"], outline["error_count"], outline["failure"]]),
        json!([2, 2, null])
    );
    assert!(outline.to_string().len() < 5000);
    let page = part(&api, "r", "items?step=each&offset=1&limit=3");
    assert_eq!(each(&page["items"], "/item"), json!([4, 0, 1]));
    assert_eq!((&page["total"], &page["counts"]), (&json!(5), &json!({"complete": 3, "failed": 2})));
    assert_eq!(page["items"][0]["error"], "asked to fail");
    assert_eq!(each(&part(&api, "r", "items?step=each&status=complete")["items"], "/item"), json!([0, 1, 3]));
    assert_eq!(each(&part(&api, "r", "timeline?step=each&offset=3")["rows"], "/item"), json!([3, 4]));

    assert_eq!(part(&api, "r", "detail?step=each&item=3")["output"]["value"], json!({"n": 3}));
    assert_eq!(part(&api, "r", "detail?step=each&item=2")["error"]["message"], "asked to fail");
    let left_out = &part(&api, "r", "detail?step=each&item=1")["output"];
    assert_eq!((&left_out["is_left_out"], &left_out["value"]), (&json!(true), &Value::Null));
    // The second round reads payloads that the first has released.
    for _ in 0..2 {
        assert_eq!(part(&api, "r", "detail?step=each&item=1&whole=true")["output"]["value"], large);
        assert_eq!(part(&api, "r", "detail?step=each&whole=true")["output"]["value"], report["output"]);
    }
    assert_eq!(part(&api, "r", "detail?whole=true")["input"]["value"], report["input"]);
    assert_eq!(part(&api, "r", "decisions?limit=1000")["decisions"], report["decisions"]);

    for (route, status) in [
        ("items?step=none", 404),
        ("items?step=each&status=odd", 400),
        ("items?step=each&limit=0", 400),
        ("detail?step=each&item=5", 404),
        ("detail?step=each&item=0&attempt=99", 404),
        ("detail?item=0", 400),
        ("timeline?step=each&item=5", 404),
    ] {
        api.get(&format!("runs/r/{route}")).expect(status);
    }
    assert_eq!(part(&api, "r", &format!("items?step=each&offset={}", usize::MAX))["items"], json!([]));
}

#[test]
fn operations_and_undos_follow_what_came_before_them() {
    let (_system, _processes, api) = works(&["echo", "coder", "plain"]);
    let call = |name: &str| json!({"call": name, "target": "echo", "input": {}});
    let script = json!([call("a"), {"all": [[call("b")], [call("c")]]}, {"wait_for": "go"}, call("d")]);
    api.submit("r", "coder", json!({"script": script})).expect(202);
    let waiting = eventually("it waits for the signal", || {
        Some(part(&api, "r", "outline")).filter(|outline| outline["steps"][4]["status"] == "suspended")
    });
    api.post("runs/r/signals/go", json!({})).expect(200);
    api.await_status("r", "complete");

    let mut steps = part(&api, "r", "outline")["steps"].take();
    steps[4]["follows"].as_array_mut().unwrap().sort_by_key(ToString::to_string);
    assert_eq!(each(&steps, "/follows"), json!([[], [], ["a"], ["a"], ["b", "c"], ["go"]]));
    let changed = part(&api, "r", &format!("outline?from={}", waiting["settled"]));
    assert_eq!(each(&changed["steps"], "/id"), json!(["coder", "go", "d"]));
    assert_eq!(each(&part(&api, "r", "timeline?step=coder")["rows"], "/step"), json!(["a", "b", "c", "go", "d"]));
    let causes = values_of(&bars(&api, "r"), "cause");
    assert!(causes[0] == "resume" && causes.as_array().unwrap().iter().all(|cause| cause == "resume"), "{causes}");

    run_until(&api, "trip", "trip", json!({}), "failed");
    let outline = part(&api, "trip", "outline");
    assert_eq!(outline["failure"]["step"], "pay");
    assert_eq!(each(&outline["steps"], "/follows"), json!([[], ["book"], ["hire"], ["pay"], ["undo:hire"]]));
    api.send(api.request("POST", "runs/trip/retry").header("idempotency-key", "again").json(&json!({}))).expect(202);
    api.await_status("again", "failed");
    assert_eq!((&outline["retry_of"], &part(&api, "again", "outline")["retry_of"]), (&Value::Null, &json!("trip")));
}

#[test]
fn each_new_start_has_its_cause() {
    let (system, _processes, api) = works(&[]);
    let first = system.agent("echo");
    run_until(&api, "failed", "echo", json!({"fail_until": 2}), "complete");
    let failed = bars(&api, "failed");
    assert_eq!(values_of(&failed, "cause"), json!(["retry"]));
    assert_eq!(values_of(&failed, "ended"), json!(["failed", "complete"]));
    assert_eq!(values_of(&failed, "text"), json!(["asked to fail for now"]));
    assert!(failed.iter().any(|bar| bar["kind"] == "backoff"));
    assert!(failed.windows(2).all(|pair| pair[0]["to"] == pair[1]["from"]), "{failed:#?}");
    let earlier = part(&api, "failed", "detail?step=echo&attempt=0");
    assert_eq!((&earlier["error"]["code"], &earlier["output"]), (&json!("agent_error"), &Value::Null));

    run_until(&api, "revised", "revised", json!({}), "complete");
    assert_eq!(values_of(&bars(&api, "revised"), "cause"), json!(["revision"]));

    run_until(&api, "doubted", "doubted", json!({"confidence": 0.1}), "waiting");
    api.post("waits/doubted:0/resolve", json!({"action": "retry"})).expect(200);
    eventually("it waits again", || (part(&api, "doubted", "waits")["waiting"][0]["id"] == "doubted:1").then_some(()));
    let doubted = bars(&api, "doubted");
    assert_eq!(values_of(&doubted, "cause"), json!(["gate", "person"]));
    assert_eq!(json!([doubted.last().unwrap()["kind"], doubted.last().unwrap()["to"]]), json!(["person", null]));
    api.post("runs/doubted/cancel", json!({})).expect(200);
    assert!(bars(&api, "doubted").iter().all(|bar| bar["to"].is_string()));

    run_until(&api, "crashed", "echo", json!({"wait_for": "go"}), "running");
    eventually("it is at work", || bars(&api, "crashed").iter().any(|bar| bar["kind"] == "work").then_some(()));
    drop(first);
    system.write("go", "");
    let second = system.agent("echo");
    api.await_status("crashed", "complete");
    let crashed = bars(&api, "crashed");
    assert_eq!(values_of(&crashed, "cause"), json!(["crash"]));
    assert_eq!(values_of(&crashed, "ended"), json!(["replica_lost", "complete"]));

    run_until(&api, "deployed", "echo", json!({"wait_for": "deployed"}), "running");
    eventually("it is at work", || bars(&api, "deployed").iter().any(|bar| bar["kind"] == "work").then_some(()));
    second.stop();
    system.write("deployed", "");
    let _third = system.agent("echo");
    api.await_status("deployed", "complete");
    assert_eq!(values_of(&bars(&api, "deployed"), "cause"), json!(["deploy"]));
}

#[test]
fn a_confidence_is_given_only_if_it_was_stated() {
    let (_system, _processes, api) = works(&["plain", "echo"]);
    for (run, target, input, stated) in [
        ("none", "plain", json!({}), Value::Null),
        ("one", "plain", json!({"confidence": 1}), json!(1.0)),
        ("half", "plain", json!({"confidence": 0.5}), json!(0.5)),
        ("rust", "echo", json!({"confidence": 1}), json!(1.0)),
        ("unstated", "echo", json!({"script": []}), Value::Null),
    ] {
        let report = run_until(&api, run, target, input, "complete");
        assert_eq!(report["confidence"], stated.as_f64().unwrap_or(1.0));
        let outline = part(&api, run, "outline");
        let detail = part(&api, run, &format!("detail?step={target}"));
        let shown = [&outline, &outline["steps"][0], &detail, &detail["attempts"][0]].map(|part| &part["confidence"]);
        assert_eq!(shown, [&stated; 4], "{run}");
    }
}

#[test]
fn the_waits_of_a_nested_run_are_listed_and_its_changes_have_no_results() {
    let (_system, _processes, api) = works(&[]);
    run_until(&api, "r", "outer", json!("tea"), "waiting");
    let inner = part(&api, "r", "outline")["steps"][0]["nested_run_id"].as_str().unwrap().to_owned();
    let changes = api.request("GET", "runs/r/changes").send().unwrap();
    let question = part(&api, "r", "waits")["waiting"][0].take();
    assert_eq!(question["step"], "inner/ask");
    let answer = format!("waits/{}/answer", question["id"].as_str().unwrap());
    api.post(&answer, json!({"input": "green", "by": "Ada"})).expect(200);
    let sleep = eventually("it sleeps", || part(&api, "r", "waits")["suspended"].get(0).cloned());
    let rows = part(&api, &inner, "timeline")["rows"].take();
    assert_eq!(
        json!([sleep["since"], sleep["until"]]),
        json!([rows[1]["bars"][0]["from"], rows[1]["bars"][0]["until"]])
    );
    api.send(api.request("POST", "runs/r/wake")).expect(200);
    api.post("runs/r/signals/paid", json!({})).expect(200);

    let lines = BufReader::new(changes).lines().map(Result::unwrap);
    let mut events: Vec<String> = lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned())).collect();
    events.dedup();
    assert_eq!(events, [r#"{"type":"changed"}"#, r#"{"type":"done"}"#]);
    assert_eq!(each(&part(&api, &inner, "timeline")["rows"], "/bars/0/kind"), json!(["person", "sleep", "signal"]));
    let asked = part(&api, &inner, "detail?step=ask");
    let said = json!([asked["waits"][0]["reason"], asked["waits"][0]["by"], asked["output"]["value"]]);
    assert_eq!(said, json!(["Which tea?", "Ada", "green"]));
    let report = api.get(&format!("runs/{inner}")).expect(200);
    assert_eq!(each(&report["steps"], "/question"), json!(["Which tea?", null, null]));
}

#[test]
fn a_run_that_was_read_is_not_served_once_it_is_forgotten_or_the_broker_has_lost_it() {
    let (mut system, processes, api) = works(&["echo"]);
    completed(run_until(&api, "secret", "echo", json!({}), "complete"));
    part(&api, "secret", "detail");
    api.post("forget", json!({"run_id": "secret", "confirm": true})).expect(200);
    api.get("runs/secret/detail").expect(404);

    run_until(&api, "r", "patient", json!("tea"), "waiting");
    drop(processes);
    system.broker().signal(rustix::process::Signal::TERM);
    system.broker().await_log("Server Exiting");
    system.kill_broker();
    let copied = std::process::Command::new("cp").args(["-a", "broker", "copy"]).current_dir(system.path("")).status();
    assert!(copied.unwrap().success());
    system.start_broker(&[]);
    let leader = system.leader();
    let first_step = || api.get("runs/r/outline").body["steps"][0]["status"].clone();
    eventually("the server is back", || (first_step() == "waiting").then_some(()));
    api.post("waits/r:0/answer", json!({"input": "green"})).expect(200);
    assert_eq!(first_step(), "complete");

    drop(leader);
    system.kill_broker();
    std::fs::remove_dir_all(system.path("broker")).unwrap();
    std::fs::rename(system.path("copy"), system.path("broker")).unwrap();
    system.start_broker(&[]);
    assert_eq!(eventually("the server is back", || Some(first_step()).filter(Value::is_string)), "waiting");
}

#[test]
fn the_wait_for_a_key_is_a_bar_of_the_run() {
    let (_system, _processes, api) = works(&[]);
    run_until(&api, "first", "keyed", json!({}), "running");
    api.submit("second", "keyed", json!({})).expect(202);
    let key_bar = || part(&api, "second", "timeline")["bars"].get(0).cloned();
    let open = eventually("it waits for the key", key_bar);
    assert_eq!(json!([open["kind"], open["text"], open["to"]]), json!(["key", "all", null]));
    api.post("runs/first/signals/go", json!({})).expect(200);
    api.await_status("second", "running");
    assert!(key_bar().unwrap()["to"].is_string());
}
