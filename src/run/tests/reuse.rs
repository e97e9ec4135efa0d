//! What a retry runs again.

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
    sim.reused = Some(earlier.reusable(&sim.system.workflows["w"], from, false, &|_, _| None).unwrap());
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
