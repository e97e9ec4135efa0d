//! What a retry runs again.

use super::handler::{call, request};
use super::*;

const STEPS: &str = "steps = [
    { id = 'first', agent = 'a' },
    { id = 'each', agent = 'b', for_each = 'steps.first.output', on_error = 'continue' },
    { id = 'last', agent = 'c' },
]";

/// Retries a run in which item 2 failed, under a workflow that may have changed since.
fn retried(steps: &str, from: Option<&str>) -> Sim {
    let fails_on_2 = |agent: &str, task: &TaskBody, _| match (agent, task.input.value().as_u64()) {
        ("b", Some(2)) => failed("no twos"),
        _ => Outcome::complete(task.input.clone()),
    };
    let earlier = Sim::new(STEPS, fails_on_2).play_run(json!([1, 2, 3]));
    let mut sim = Sim::echoing(steps);
    sim.reused = Some(earlier.reusable(&sim.system.workflows["w"], from, Undone::Nothing, &|_, _| None).unwrap());
    let report = sim.play(json!([1, 2, 3]));
    assert_eq!((report.status, report.output), (RunStatus::Complete, json!([1, 2, 3])));
    assert_eq!(report.results.iter().filter(|result| result.attempt == 0).count() + sim.calls.len(), 5);
    sim
}

#[test]
fn only_the_failed_item_and_what_it_feeds_run_again() {
    assert_eq!(retried(STEPS, None).calls, [("b".to_owned(), json!(2)), ("c".to_owned(), json!([1, 2, 3]))]);
}

#[test]
fn from_runs_a_finished_step_again() {
    let sim = retried(STEPS, Some("each"));
    assert_eq!((sim.inputs_of("a").len(), sim.inputs_of("b").len()), (0, 3));
}

#[test]
fn a_changed_step_runs_again_and_later_items_are_reused_if_their_input_is_the_same() {
    let sim = retried(&STEPS.replace("agent = 'a'", "agent = 'a', input = '{{ input }}'"), None);
    assert_eq!((sim.inputs_of("a").len(), sim.inputs_of("b")), (1, vec![json!(2)]));
}

/// Plays a run whose first step is a handler with one call, and whose second step fails. Returns its retry, as it
/// begins.
fn retry_after_handler(steps: &str, call_undo: Option<&str>, call_result: Outcome) -> (Sim, Run) {
    let mut sim = Sim::echoing(steps);
    let mut earlier = sim.begin(json!(1));
    sim.step(&mut earlier, 1, vec![charge(call_undo)]);
    for (task, outcome) in [(1, call_result), (0, ok(json!("done"))), (2, failed("no")), (3, ok(json!("undone")))] {
        let returned = Input::Returned { task, attempt: 1, outcome: Box::new(outcome), message_id: String::new() };
        sim.step(&mut earlier, 2, vec![returned]);
    }
    assert_eq!(earlier.status(), RunStatus::Failed);
    sim.reused = Some(earlier.reusable(&sim.system.workflows["w"], None, Undone::Nothing, &|_, _| None).unwrap());
    let retry = sim.begin(json!(1));
    (sim, retry)
}

fn charge(undo: Option<&str>) -> Input {
    Input::Requested { task: 0, attempt: 1, requests: vec![request("x", "charge", 0, call("a", json!(5), undo))] }
}

#[test]
fn a_call_is_made_again_if_it_was_undone_by_itself_or_with_its_handler() {
    let plain = "steps = [{ id = 'h', agent = 'h' }, { id = 'last', agent = 'c' }]";
    let with_undo = plain.replace("agent = 'h'", "agent = 'h', undo = 'b'");
    for (steps, call_undo) in [(plain, Some("b")), (&with_undo, None)] {
        let (sim, mut retry) = retry_after_handler(steps, call_undo, ok(json!("paid")));
        sim.step(&mut retry, 1, vec![charge(call_undo)]);
        assert_eq!([retry.agent_of(0), retry.agent_of(1)], ["h", "a"]);
    }
}

#[test]
fn a_handler_that_is_reused_brings_what_its_calls_had_added_to_the_run() {
    let changes = Some(Payload::new(json!({"states": {"session_state": {"paid": 5}}})));
    let result = Outcome { changes, caveats: vec!["late".to_owned()], ..ok(json!("paid")) };
    let (sim, mut retry) =
        retry_after_handler("steps = [{ id = 'h', agent = 'h' }, { id = 'last', agent = 'c' }]", None, result);
    assert_eq!(retry.agent_of(0), "c");
    let returned = Input::Returned { task: 0, attempt: 1, outcome: Box::new(ok(json!(1))), message_id: String::new() };
    sim.step(&mut retry, 1, vec![returned]);
    sim.step(&mut retry, 1, vec![Input::SessionSaved]);
    let report = retry.report();
    assert_eq!((&report.state["session_state"], report.caveats), (&json!({"paid": 5}), vec!["late".to_owned()]));
}
