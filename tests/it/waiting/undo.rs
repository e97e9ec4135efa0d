//! The undo of a run that fails, is cancelled or passes its deadline.

use serde_json::{Value, json};

use super::{await_entries, ended, signal};
use crate::support::{Process, System, assert_has, completed, each, eventually};

/// Notes what it has undone. It waits while there is a file `hold`, and fails for an input that has a file `broken-…`.
pub(super) const REFUND: &str = r#"
given=$(cat)
echo "$given" >> tried.jsonl
while [ -e hold ]; do sleep 0.02; done
for file in broken-*; do
  case "$given" in *"\"${file#broken-}\""*) echo "the bank is closed" >&2; exit 1;; esac
done
echo "$given" >> undone.jsonl
echo null
"#;

fn start(workflows: &str) -> (System, Vec<Process>) {
    let system =
        super::system(&format!("agents.refund = {{ exec = ['sh', 'refund.sh'], max_attempts = 2 }}\n{workflows}"));
    system.write("refund.sh", REFUND);
    let replicas = system.start(&["echo", "refund"]);
    (system, replicas)
}

/// A step with an undo, whose input and output are its id.
fn paid(id: &str) -> String {
    format!("{{ id = '{id}', agent = 'echo', input = '{id}', undo = 'refund' }}")
}

const FAILING: &str = "{ id = 'fail', agent = 'echo', input.fail = true }";
const WAITING: &str = "{ id = 'wait', wait_for = 'go' }";

fn lines(system: &System, file: &str) -> Value {
    system.read(file).lines().map(|line| line.parse::<Value>().unwrap()).collect()
}

fn undone(system: &System) -> Value {
    each(&lines(system, "undone.jsonl"), "/output")
}

#[test]
fn a_failure_undoes_the_finished_steps_last_first_and_a_success_undoes_nothing() {
    let (system, _replicas) = start(&format!(
        "workflows.flow.steps = [
          {{ id = 'a', agent = 'echo', input.output = 'A', undo = 'refund' }},
          {{ id = 'skipped', agent = 'echo', when = 'false', undo = 'refund' }},
          {{ id = 'each', agent = 'echo', for_each = '[1, 2]', max_parallel = 1, undo = 'refund' }},
          {},
          {{ id = 'last', agent = 'echo', input = '{{{{ input }}}}', undo = 'refund' }},
        ]",
        paid("b")
    ));
    completed(system.run("flow", json!({})));
    assert_eq!(undone(&system), json!([]));

    let report = system.run("flow", json!({"fail": true}));
    assert_eq!((&report["status"], undone(&system)), (&json!("failed"), json!(["b", 2, 1, "A"])));
    assert_eq!(lines(&system, "undone.jsonl")[3], json!({"input": {"output": "A"}, "output": "A"}));
    let steps = &report["steps"].as_array().unwrap()[5..];
    assert_eq!(each(&json!(steps), "/id"), json!(["undo:b", "undo:each", "undo:each.2", "undo:a"]));
    assert!(steps.iter().all(|step| step["kind"] == "undo" && step["status"] == "complete"));
    assert_eq!(report["interrupted"], json!([]));
}

#[test]
fn a_deadline_undoes_and_does_not_cut_the_undo_short() {
    let (system, _replicas) = start(&format!(
        "workflows.slowly.steps = [{{ id = 'nap', sleep = '1s' }}, {{ id = 'refund', agent = 'refund' }}]
        workflows.flow = {{ deadline = '4s', steps = [{}, {}, {WAITING}] }}",
        paid("a"),
        paid("b").replace("refund", "slowly"),
    ));
    let report = ended(&system, &system.submit("flow", json!({})));
    assert_eq!((&report["status"], undone(&system)), (&json!("failed"), json!(["b", "a"])));
    assert_has(&each(&report["errors"], "/code").to_string(), &["deadline"]);
}

#[test]
fn a_cancel_undoes_finished_and_running_nested_runs_and_every_round_of_a_loop() {
    let round = "{{ revision.round }}";
    let (system, _replicas) = start(&format!(
        "workflows.finished.steps = [{}, {}]
        workflows.running.steps = [{}, {WAITING}]
        workflows.flow.steps = [
          {{ id = 'loop', agent = 'echo', input = '{round}', revise.while = 'output < 2', undo = 'refund' }},
          {{ id = 'finished', agent = 'finished' }},
          {},
          {{ id = 'running', agent = 'running' }},
        ]",
        paid("f1"),
        paid("f2"),
        paid("r"),
        paid("own"),
    ));
    let run = system.submit("flow", json!({}));
    await_entries(&system, &run, "suspended", 1);
    system.muster(&["runs", "cancel", &run]).expect(0);
    assert_eq!(ended(&system, &run)["status"], "cancelled");
    assert_eq!(undone(&system), json!(["r", "own", "f2", "f1", 2, 1, 0]));
}

#[test]
fn an_undo_that_fails_goes_to_a_person_and_the_others_go_on() {
    let steps = ["a", "b", "c", "d"].map(paid).join(", ");
    let (system, _replicas) = start(&format!("workflows.flow.steps = [{steps}, {FAILING}]"));
    ["b", "c", "d"].iter().for_each(|id| system.write(&format!("broken-{id}"), ""));
    let stuck = system.muster(&["run", "flow", "--id", "r"]).expect(3);
    assert_has(&stuck.stderr, &["undo:d", "the bank is closed", "--accept  (it was done by hand)"]);
    assert_eq!(each(&lines(&system, "tried.jsonl"), "/output"), json!(["d", "d"]));
    let resolve = |ruling: &[&str]| system.muster(&[&["escalations", "resolve", "r"], ruling].concat());
    resolve(&["--payload", "1"]).expect(2);
    assert_has(&system.muster(&["runs", "retry", "r"]).expect(2).stderr, &["not ended"]);

    std::fs::remove_file(system.path("broken-d")).unwrap();
    for (step, ruling) in [("undo:d", "--retry"), ("undo:c", "--accept"), ("undo:b", "--fail")] {
        let wait = system.watch("r")["waiting"][0].take();
        assert_eq!((&wait["cause"], &wait["step"]), (&json!("undo_failed"), &json!(step)));
        resolve(&[ruling]).expect(0);
    }
    let report = ended(&system, "r");
    assert_eq!((&report["status"], undone(&system)), (&json!("failed"), json!(["d", "a"])));
    assert_eq!(report["caveats"].as_array().unwrap().len(), 1, "only the undo that was given up: {report:#}");
}

#[test]
fn a_retry_does_not_repeat_work_whose_undo_was_given_up() {
    let (system, _replicas) = start(&format!("workflows.flow.steps = [{}, {}, {FAILING}]", paid("a"), paid("b")));
    system.write("broken-b", "");
    system.muster(&["run", "flow", "--id", "r"]).expect(3);
    system.muster(&["escalations", "resolve", "r", "--fail"]).expect(0);
    ended(&system, "r");
    let report = system.muster(&["runs", "retry", "r", "--json"]).expect(1).json();
    let results = report["results"].as_array().unwrap();
    let attempt_of = |step: &str| &results.iter().find(|result| result["step"] == step).unwrap()["attempt"];
    assert_eq!([attempt_of("a"), attempt_of("b")], [1, 0], "{report:#}");
}

#[test]
fn neither_a_second_cancel_nor_a_killed_leader_stops_or_repeats_an_undo() {
    let (system, mut replicas) = start(&format!("workflows.flow.steps = [{}, {}, {WAITING}]", paid("a"), paid("b")));
    system.write("hold", "");
    let run = system.submit("flow", json!({}));
    await_entries(&system, &run, "suspended", 1);
    let first = system.spawn(&["runs", "cancel", &run]);
    eventually("the undo has begun", || (!system.read("tried.jsonl").is_empty()).then_some(()));
    let second = system.spawn(&["runs", "cancel", &run]);
    replicas[0] = system.leader();
    for cancel in [first, second] {
        assert_has(&cancel.finish().expect(0).stderr, &["is still undoing"]);
    }
    assert_eq!(system.show(&run)["status"], "running");
    assert_has(&system.muster(&["runs", "retry", &run]).expect(2).stderr, &["not ended"]);

    std::fs::remove_file(system.path("hold")).unwrap();
    assert_eq!(ended(&system, &run)["status"], "cancelled");
    assert_eq!(each(&lines(&system, "tried.jsonl"), "/output"), json!(["b", "a"]));
}

#[test]
fn a_step_that_was_cut_off_is_named_as_interrupted_and_is_not_undone() {
    let charge = "{ id = 'charge', agent = 'echo', input.wait_for = 'never', undo = 'refund' }";
    let (system, _replicas) = start(&format!("workflows.flow.steps = [{}, {charge}]", paid("a")));
    let run = system.submit("flow", json!({}));
    system.await_starts("echo", 2);
    system.muster(&["runs", "cancel", &run]).expect(0);
    let report = ended(&system, &run);
    assert_eq!(report["interrupted"], json!([{"step": "charge", "item": null, "agent": "echo", "undo": "refund"}]));
    assert_has(&report["caveats"].to_string(), &["charge", "`refund` was not called"]);
    assert_eq!(undone(&system), json!(["a"]));
    assert_has(&system.muster(&["runs", "show", &run]).expect(0).stdout, &["Interrupted", "outcome unknown"]);
}

#[test]
fn a_retry_repeats_what_was_undone_and_reuses_what_came_before_it() {
    let (system, _replicas) = start(&format!(
        "agents.last.exec = ['sh', '-c', 'test -e mended && cat']
        agents.last.max_attempts = 1
        workflows.flow.steps = [
          {{ id = 'plain', agent = 'echo' }}, {{ id = 'before', wait_for = 'go' }}, {},
          {{ id = 'after', wait_for = 'go' }}, {{ id = 'last', agent = 'last' }},
        ]",
        paid("pay")
    ));
    let _last = system.agent("last");
    let run = system.submit("flow", json!({}));
    (1..=2).for_each(|payload| drop(signal(&system, &run, "go", json!(payload)).expect(0)));
    assert_eq!((&ended(&system, &run)["status"], undone(&system)), (&json!("failed"), json!(["pay"])));

    system.write("mended", "");
    let retry = system.muster(&["runs", "retry", &run, "--detach"]).expect(0).stdout.trim().to_owned();
    assert_eq!(await_entries(&system, &retry, "suspended", 1)[0]["step"], "after");
    signal(&system, &retry, "go", json!(3)).expect(0);
    let report = ended(&system, &retry);
    assert_eq!(each(&report["results"], "/attempt"), json!([0, 0, 1, 1, 1]));
    assert_eq!((completed(report), undone(&system)), (json!(3), json!(["pay"])));
}

#[test]
fn a_retry_never_undoes_what_it_reused_from_a_run_that_completed() {
    let (system, _replicas) = start(&format!(
        "agents.last = {{ exec = ['sh', '-c', 'test ! -e broken && cat'], max_attempts = 1 }}
        workflows.flow.steps = [{}, {}, {{ id = 'last', agent = 'last' }}]",
        paid("a"),
        paid("b")
    ));
    let _last = system.agent("last");
    let run = system.run("flow", json!({}))["run_id"].as_str().unwrap().to_owned();
    system.write("broken", "");
    let report = system.muster(&["runs", "retry", &run, "--from", "b", "--json"]).expect(1).json();
    assert_eq!((&report["results"][0]["attempt"], undone(&system)), (&json!(0), json!(["b"])));
}
