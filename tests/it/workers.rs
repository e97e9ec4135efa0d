//! Agents that are one long-lived process, most of them on the Python SDK.

use std::collections::BTreeSet;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{System, assert_has, completed, each, eventually};

/// A system whose agent `py` is tests/agent/obedient.py, started with `mode`. `settings` follow its table.
fn project(limits: &str, mode: &str, settings: &str) -> System {
    with_sdk(&format!("{limits}\n[agents.py]\nworker = [\"python3\", \"obedient.py\", \"{mode}\"]\n{settings}"))
}

pub fn with_sdk(manifest: &str) -> System {
    let mut system = System::with_files(manifest, &[("obedient.py", include_str!("../agent/obedient.py"))]);
    system.env.push(("PYTHONPATH".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python").into()));
    system
}

fn pids(system: &System) -> BTreeSet<i64> {
    system.ran("py", "start").iter().map(|start| start["pid"].as_i64().unwrap()).collect()
}

/// Asserts that a run is complete after one attempt.
#[track_caller]
fn assert_unharmed(report: Value) {
    assert_eq!(each(&report["results"], "/status"), json!(["complete"]), "{report:#}");
}

#[test]
fn one_process_takes_many_tasks_at_once() {
    for mode in ["sync", "async"] {
        let system = project("", mode, "concurrency = 6");
        let _all = system.start(&["py"]);
        let runs: Vec<String> = (0..6).map(|n| system.submit("py", json!({"wait_for": "go", "n": n}))).collect();
        system.await_starts("py", 6);
        system.write("go", "");
        for (n, run) in runs.iter().enumerate() {
            assert_eq!(completed(system.watch(run))["n"], n);
        }
        assert_eq!(pids(&system).len(), 1);
    }
}

#[test]
fn no_task_is_taken_before_the_worker_is_ready() {
    let system = project("", "slow", "");
    let (_leader, agent) = (system.leader(), system.spawn_agent("py"));
    agent.await_log("loading");
    let run = system.submit("py", json!({}));
    assert!(!agent.log().contains("the replica is ready"));
    assert_eq!(system.show(&run)["results"], json!([]));
    system.write("loaded", "");
    assert_unharmed(system.watch(&run));
    agent.stop().expect(0);
}

#[test]
fn a_worker_that_never_gets_ready_stops_its_host_and_says_why() {
    let system = project("", "sync", "");
    system.write("obedient.py", "import no_such_module");
    assert_has(&system.spawn_agent("py").finish().expect(1).stderr, &["never got ready", "no_such_module"]);
    system.write("obedient.py", r#"print('{"type": "ready", "protocol": 2}', flush=True); input()"#);
    assert_has(&system.spawn_agent("py").finish().expect(2).stderr, &["speaks protocol 2"]);
}

#[test]
fn only_the_task_that_kills_the_worker_fails() {
    let system = project("", "sync", "concurrency = 4\nmax_attempts = 2");
    let _all = system.start(&["py"]);
    let neighbours: Vec<String> = (0..3).map(|_| system.submit("py", json!({"wait_for": "go"}))).collect();
    system.await_starts("py", 3);
    let culprit = system.submit("py", json!({"die": true}));
    eventually("the worker is started again", || (pids(&system).len() > 1).then_some(()));
    system.write("go", "");
    let report = system.watch(&culprit);
    assert_eq!(each(&report["results"], "/status"), json!(["failed", "failed"]), "{report:#}");
    assert_has(report["errors"][0]["message"].as_str().unwrap(), &["exited with 3", "last words"]);
    neighbours.iter().for_each(|run| assert_unharmed(system.watch(run)));
}

#[test]
fn a_worker_that_is_killed_costs_its_tasks_no_attempt() {
    let system = project("", "async", "concurrency = 2\nmax_attempts = 1");
    let _all = system.start(&["py"]);
    let runs = [0, 1].map(|_| system.submit("py", json!({"wait_for": "go"})));
    let pid = system.await_starts("py", 2)[0]["pid"].as_i64().unwrap();
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    system.await_starts("py", 3);
    system.write("go", "");
    runs.iter().for_each(|run| assert_unharmed(system.watch(run)));
    assert_eq!(pids(&system).len(), 2);
}

#[test]
fn a_cancel_and_a_timeout_stop_the_handler_and_spare_the_worker() {
    for (mode, times_out) in [("sync", false), ("sync", true), ("async", false), ("async", true)] {
        let system = project("", mode, if times_out { "max_attempts = 1\ntimeout = \"2s\"" } else { "" });
        let _all = system.start(&["py"]);
        let run = system.submit("py", json!({"wait_for": "never"}));
        system.await_starts("py", 1);
        if times_out {
            assert_eq!(system.watch(&run)["errors"][0]["code"], "timeout");
        } else {
            system.muster(&["runs", "cancel", &run]).expect(0);
        }
        eventually("the handler is cancelled", || system.ran("py", "cancelled").pop());
        system.submit("py", json!({"wait_for": "never"}));
        system.await_starts("py", 2);
        assert_eq!(pids(&system).len(), 1);
    }
}

#[test]
fn a_handler_that_ignores_a_cancel_costs_a_restart_and_fails_no_neighbour() {
    let system = project("limits.drain = \"1s\"", "sync", "concurrency = 2\nmax_attempts = 1");
    let _all = system.start(&["py"]);
    let deaf = system.submit("py", json!({"wait_for": "never", "deaf": true}));
    let neighbour = system.submit("py", json!({"wait_for": "go"}));
    system.await_starts("py", 2);
    system.muster(&["runs", "cancel", &deaf]).expect(0);
    assert_eq!(system.await_starts("py", 3)[2]["run"], neighbour);
    system.write("go", "");
    assert_unharmed(system.watch(&neighbour));
}

#[test]
fn what_a_worker_answers_while_the_host_ends_it_is_no_result() {
    // As a released SDK does, it tells its handlers to stop when its input ends, and one returns what it has.
    let worker = r#"
import json, os, sys
is_first, held = not os.path.exists("second"), []
def answer(id, output): print(json.dumps({"type": "result", "id": id, "output": output}), flush=True)
print(json.dumps({"type": "ready", "protocol": 1}), flush=True)
for line in map(json.loads, sys.stdin):
    if line["type"] == "task":
        open(line["input"], "w").close()
        held.append(line["id"]) if is_first else answer(line["id"], "whole")
for id in held:
    answer(id, "half")
"#;
    let system =
        System::new("limits.drain = \"1s\"\nagents.py = { worker = [\"python3\", \"worker.py\"], concurrency = 2 }");
    system.write("worker.py", worker);
    let _all = system.start(&["py"]);
    let [deaf, neighbour] = ["first", "second"].map(|name| system.submit("py", json!(name)));
    eventually("both tasks have started", || {
        ["first", "second"].iter().all(|name| system.path(name).exists()).then_some(())
    });
    system.muster(&["runs", "cancel", &deaf]).expect(0);
    assert_eq!(completed(system.watch(&neighbour)), "whole");
}

#[test]
fn stray_output_goes_to_the_log_and_a_large_payload_gets_through() {
    let system = project("", "sync", "");
    let all = system.start(&["py"]);
    let text = "é\n".repeat(200_000);
    system.write("input.json", json!({"noise": true, "text": text}).to_string());
    let report = system.muster(&["run", "py", "--input", "@input.json", "--json"]).expect(0).json();
    assert!(report["output"]["text"] == text);
    assert_eq!(report["confidence"], 0.75);
    all[1].await_log("from a subprocess");
}

#[test]
fn progress_failures_and_state_reach_the_run() {
    let system = project("", "sync", "");
    let _all = system.start(&["py"]);
    let client = system.spawn(&["run", "py", "--input", r#"{"wait_for": "go"}"#]);
    client.await_log("halfway");
    system.write("go", "");
    client.finish().expect(0);

    let classes = |input: Value| each(&system.run("py", input)["results"], "/error/class");
    assert_eq!(classes(json!({"fail": true})), json!(["permanent"]));
    assert_eq!(classes(json!({"fail_until": 2})), json!(["retryable", null]));
    assert_eq!(classes(json!("no object")), json!(["contract_violation"]));

    for count in [1, 2] {
        let args = ["run", "py", "--input", r#"{"count": true}"#, "--session", "s", "--json"];
        assert_eq!(completed(system.muster(&args).json()), count);
    }
}

#[test]
fn a_checkpoint_outlives_the_worker() {
    let system = project("", "sync", "");
    let _all = system.start(&["py"]);
    let kept = completed(system.run("py", json!({"once": true})));
    assert_eq!(kept, system.ran("py", "start")[0]["pid"]);
    assert_eq!(pids(&system).len(), 2);
}

#[test]
fn a_task_awaits_the_reply_of_another_worker() {
    let echo = "talks_to = [\"echo\"]\n[agents.echo]\nworker = [\"python3\", \"obedient.py\"]\ntalks_to = [\"py\"]";
    let system = project("", "sync", echo);
    let _all = system.start(&["py", "echo"]);
    assert_eq!(completed(system.run("py", json!({"ask": "anyone?"}))), "ANYONE?");
    assert_eq!(each(&system.run("py", json!({"ask": " "}))["results"], "/error/code"), json!(["length"]));
}

fn shell_worker() -> String {
    let page = std::fs::read_to_string("docs/reference/workers.md").unwrap();
    page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap().to_owned()
}

#[test]
fn a_worker_needs_no_sdk() {
    let system = System::with_files("agents.w.worker = [\"sh\", \"worker.sh\"]", &[("worker.sh", &shell_worker())]);
    let _all = system.start(&["w"]);
    assert_eq!(completed(system.run("w", json!({}))), "hello");
}

const ITEMS: usize = 40;
const EACH: &str = r#"workflows.each.steps = [
    { id = "each", agent = "py", for_each = "input.records", input = { look_up = "{{ item.n }}" } },
]"#;

/// Too large to travel inline.
fn large_request() -> Value {
    json!({"records": (0..ITEMS).map(|n| json!({"n": n, "text": "x".repeat(500)})).collect::<Vec<_>>()})
}

/// What the host has written to a worker behind `tee heard`, once that has this many tasks.
fn heard(system: &System, tasks: usize) -> Vec<Value> {
    eventually("the tasks are in the file", || {
        let lines: Vec<Value> = system.read("heard").lines().filter_map(|line| line.parse().ok()).collect();
        (lines.iter().filter(|line| line["type"] == "task").count() == tasks).then_some(lines)
    })
}

#[test]
fn a_large_request_is_sent_once_and_no_task_sees_what_another_did_to_it() {
    for mode in ["sync", "async"] {
        let worker = format!("agents.py.worker = ['sh', '-c', 'tee heard | python3 obedient.py {mode}']");
        let system = with_sdk(&format!("{worker}\n{EACH}"));
        let _all = system.start(&["py"]);
        let found: Value = (0..ITEMS).map(|n| json!({"n": n, "first": 0, "steps": []})).collect();
        assert_eq!(completed(system.run("each", large_request())), found);
        assert_eq!(heard(&system, ITEMS).iter().filter(|line| line.to_string().contains("xxx")).count(), 1);
    }
}

#[test]
fn a_worker_that_is_started_again_is_sent_the_request_again() {
    let system = project(EACH, "sync", "max_attempts = 1");
    let _all = system.start(&["py"]);
    let before = completed(system.run("each", large_request()));
    assert_eq!(system.run("py", json!({"die": true}))["status"], "failed");
    assert_eq!(completed(system.run("each", large_request())), before);
}

#[test]
fn large_steps_are_sent_once_too() {
    let cite = r#"print('{"type": "ready", "protocol": 1}', flush=True); input()
import json; print(json.dumps({"type": "result", "id": 1, "sources": [f"{n:x>200}" for n in range(100)]}), flush=True); input()"#;
    let flow = EACH.replace("steps = [", "steps = [{ id = 'cite', agent = 'cite' },");
    let system = with_sdk(&format!(
        "agents.py.worker = ['sh', '-c', 'tee heard | python3 obedient.py']\nagents.cite.worker = ['python3', 'cite.py']\n{flow}"
    ));
    system.write("cite.py", cite);
    let _all = system.start(&["py", "cite"]);
    assert_eq!(each(&completed(system.run("each", large_request())), "/steps"), json!(vec![["cite"]; ITEMS]));
    assert_eq!(heard(&system, ITEMS).iter().filter(|line| line.to_string().contains("xxx")).count(), 2);
}

#[test]
fn a_worker_with_no_cache_gets_the_request_in_every_task_unless_it_declines() {
    for (setting, request) in [("", large_request()), ("agents.py.request = false", Value::Null)] {
        let manifest = format!("agents.py.worker = ['sh', '-c', 'tee heard | sh worker.sh']\n{setting}\n{EACH}");
        let system = System::with_files(&manifest, &[("worker.sh", &shell_worker())]);
        let _all = system.start(&["py"]);
        completed(system.run("each", large_request()));
        assert!(heard(&system, ITEMS).iter().all(|line| line.get("request") == Some(&request)));
    }
}

#[test]
fn a_rust_a_python_and_an_exec_agent_make_one_trace() {
    let others = r#"
[agents.rust]
binary = "test-agent"
[agents.cat]
exec = ["cat"]
[workflows.flow]
steps = [{ id = "a", agent = "rust" }, { id = "b", agent = "py" }, { id = "c", agent = "cat" }]
"#;
    let mut system = project("", "sync", others);
    let spans = crate::traces::collect(&mut system);
    let all = system.start(&["rust", "py", "cat"]);
    let report = system.run("flow", json!({}));
    all.into_iter().for_each(|process| _ = process.stop().expect(0));
    let services = BTreeSet::from(["cat", "leader", "py", "rust"].map(String::from));
    eventually("every process has sent its spans", || {
        let seen: BTreeSet<String> = spans.lock().unwrap().values().map(|(service, _)| service.clone()).collect();
        seen.is_superset(&services).then_some(())
    });

    let spans = spans.lock().unwrap();
    assert!(spans.values().all(|(_, span)| report["trace_id"] == hex::encode(&span.trace_id)));
    let roots = spans.values().filter(|(_, span)| !spans.contains_key(&span.parent_span_id));
    assert_eq!(roots.map(|(_, span)| span.parent_span_id.len()).collect::<Vec<_>>(), [0]);
    let output = completed(report);
    let given = hex::decode(output["traceparent"].as_str().unwrap().split('-').nth(2).unwrap()).unwrap();
    assert_eq!(spans[&given].0, "py");
}

#[test]
fn the_python_template_runs_as_it_is_and_its_types_are_held_to_its_contracts() {
    let system = System::empty();
    let advice = system.muster(&["init", "--template", "python"]).expect(0).stdout;
    let run = ["run", "summarize", "--input", advice.split('\'').nth(1).unwrap(), "--json"];
    assert_eq!(completed(system.muster(&run).json()), json!({"text": "The dance tells other bees where to fly."}));

    let python = |args: &[&str]| {
        let mut command = std::process::Command::new("python3");
        crate::support::Process::spawn("python3", command.args(args).current_dir(system.path(""))).finish().expect(0)
    };
    assert_has(&python(&["-S", "-m", "unittest"]).stderr, &["Ran 2 tests"]);
    assert_eq!(python(&["agent.py", "--contract", "accepts"]).stdout, system.read("contracts/article/1.0.0.json"));

    system.write("agent.py", system.read("agent.py").replace("body: str", "body: int"));
    assert_has(&system.spawn_agent("summarize").finish().expect(2).stderr, &["disagrees with article@1.0.0"]);
}
