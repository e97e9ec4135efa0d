//! Confidence gates and revise loops.

use super::*;

fn gated(gate: &str, of_a: f64, of_b: f64) -> (Report, Sim) {
    let steps =
        format!("steps = [{{ id = 'one', agent = 'a', gate = {{ retry_below = 0.6, caveat_below = 0.8{gate} }} }}]");
    let mut sim =
        Sim::new(&steps, move |agent, _, _| with_confidence(if agent == "a" { of_a } else { of_b }, json!(agent)));
    (sim.play(json!("q")), sim)
}

#[test]
fn a_gate_passes_warns_or_halts() {
    let (report, _) = gated("", 0.8, 0.0);
    assert_eq!((decisions(&report), report.caveats.len()), (vec!["confidence 0.8 passes the gate"], 0));
    let (report, _) = gated("", 0.6, 0.0);
    assert_eq!(
        (report.status, report.caveats),
        (RunStatus::Complete, vec!["one: confidence 0.6 is below 0.8".to_owned()])
    );
    let (report, _) = gated("", 0.59, 0.0);
    assert_eq!(
        (report.status, report.errors[0].message.as_str()),
        (RunStatus::Failed, "confidence 0.59 is below 0.6 after 2 tries")
    );
    assert_ne!(report.results[0].task_id, report.results[1].task_id);
}

#[test]
fn a_fallback_gets_the_second_try_and_only_the_accepted_result_counts() {
    let (report, sim) = gated(", fallback = { agent = 'b', input = 'wider {{ input }}' }", 0.1, 0.9);
    assert_eq!((report.output, report.confidence, sim.inputs_of("b")), (json!("b"), Some(0.9), vec![json!("wider q")]));
}

#[test]
fn a_gate_that_continues_takes_the_best_try() {
    let (report, _) = gated(", fallback = 'b', exhausted = 'continue'", 0.5, 0.2);
    assert_eq!((report.status, report.output, report.confidence), (RunStatus::Partial, json!("a"), Some(0.5)));
}

/// The reviewer approves the draft of round `good`. `aside` needs the writer, and is not in the loop.
fn revised(good: u64, exhausted: &str) -> Sim {
    let steps = format!(
        "steps = [
            {{ id = 'write', agent = 'a', input = '{{{{ revision }}}}' }},
            {{ id = 'aside', agent = 'c' }},
            {{ id = 'review', agent = 'b', needs = ['write'], revise = {{ from = 'write', while = 'not output.fine', max = 2, exhausted = '{exhausted}' }} }},
        ]"
    );
    Sim::new(&steps, move |agent, task, _| match (agent, task.input.value()) {
        ("a", revision) => ok(revision["round"].clone()),
        (_, draft) => ok(json!({"fine": *draft == good, "of": draft})),
    })
}

#[test]
fn a_revision_goes_back_with_the_reasons_and_nothing_outside_sees_a_draft() {
    let mut sim = revised(1, "fail");
    assert_eq!(sim.play(json!(null)).status, RunStatus::Complete);
    let second = json!({"round": 1, "feedback": {"fine": false, "of": 0}, "previous": 0});
    assert_eq!(sim.inputs_of("a"), [json!({"round": 0, "feedback": null, "previous": null}), second]);
    assert_eq!(sim.inputs_of("c"), [1]);
}

#[test]
fn an_exhausted_loop_fails_escalates_or_continues() {
    for (exhausted, status) in
        [("fail", RunStatus::Failed), ("escalate", RunStatus::Waiting), ("continue", RunStatus::Partial)]
    {
        let mut sim = revised(9, exhausted);
        assert_eq!((sim.play(json!(null)).status, sim.inputs_of("a").len()), (status, 3));
    }
    let report = revised(3, "escalate").answering([answer(Ruling::Retry, "once more", None)]).play(json!(null));
    assert_eq!((report.status, report.output), (RunStatus::Complete, json!({"fine": true, "of": 3})));
}

#[test]
fn each_item_has_a_loop_of_its_own() {
    let steps = "steps = [{ id = 'cut', agent = 'a', for_each = 'input', input = '{{ revision.previous or item }}', revise = { while = 'output > 1' } }]";
    let mut sim = Sim::new(steps, |_, task, _| ok(json!(task.input.value().as_u64().unwrap() - 1)));
    assert_eq!(sim.play(json!([2, 4])).output, json!([1, 1]));
    assert_eq!(sim.inputs_of("a"), [2, 4, 3, 2]);
}

/// The bytes are a log as format 1 wrote it. They are never written again: every later release must read them.
#[test]
fn a_log_of_format_1_replays() {
    let bytes = hex::decode(include_str!("log-1.hex").split_whitespace().collect::<String>()).unwrap();
    insta::assert_snapshot!(format!("{:#}", json!(replay(&bytes).report())));
}
