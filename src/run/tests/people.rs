//! Approvals and escalations.

use super::*;
use crate::protocol::{Mismatch, Side, Violation};

#[test]
fn approval_before_holds_the_task_and_approval_after_holds_its_result() {
    let steps =
        "steps = [{ id = 'one', agent = 'a', approve = 'before' }, { id = 'two', agent = 'b', approve = 'after' }]";
    for (approvals, status, calls) in
        [(0, RunStatus::Waiting, 0), (1, RunStatus::Waiting, 2), (2, RunStatus::Complete, 2)]
    {
        let mut sim = Sim::echoing(steps).answering(vec![answer(Ruling::Approve, "fine", None); approvals]);
        let report = sim.play(json!("text"));
        assert_eq!((report.status, sim.calls.len()), (status, calls));
        assert!(report.waiting.iter().all(|wait| wait.payload == "text"));
        assert_eq!(decisions(&report).iter().filter(|text| **text == "editor approved it: fine").count(), approvals);
    }
}

#[test]
fn a_rejection_feeds_the_loop_and_fails_the_step_when_there_is_none_left() {
    let no = answer(Ruling::Reject, "too long", None);
    let steps = "steps = [{ id = 'one', agent = 'a', input = '{{ revision.feedback }}', approve = 'after', revise = { max = 1, exhausted = 'continue' } }]";
    let mut sim = Sim::echoing(steps).answering([no.clone(), no.clone()]);
    assert_eq!(
        (sim.play(json!(0)).status, sim.inputs_of("a")),
        (RunStatus::Failed, vec![json!(null), json!("too long")])
    );
    let report =
        Sim::echoing("steps = [{ id = 'one', agent = 'a', approve = 'after' }]").answering([no]).play(json!(0));
    assert_eq!((report.status, report.errors[0].message.as_str()), (RunStatus::Failed, "editor rejected it: too long"));
}

#[test]
fn a_wait_holds_up_only_its_own_item_and_branch() {
    let mut sim = Sim::echoing(
        "steps = [{ id = 'each', agent = 'strict', for_each = 'input', max_parallel = 1 }, { id = 'other', agent = 'b', needs = [] }]",
    );
    let report = sim.play(json!([{"title": "no body"}, {"body": "fine"}]));
    assert_eq!((report.status, report.waiting.len(), report.waiting[0].item), (RunStatus::Waiting, 1, Some(0)));
    assert_eq!((sim.inputs_of("strict"), sim.inputs_of("b").len()), (vec![json!({"body": "fine"})], 1));
}

#[test]
fn a_bad_handoff_starts_nobody_and_a_corrected_one_is_checked_again() {
    let steps = "steps = [{ id = 'one', agent = 'a' }, { id = 'two', agent = 'strict' }]";
    let mut sim = Sim::echoing(steps);
    let wait = sim.play(json!({"title": "t"})).waiting.remove(0);
    assert_eq!(
        (wait.producer.as_deref(), wait.consumer.as_deref(), &wait.mismatches[0]["path"]),
        (Some("a"), Some("strict"), &json!("$.body"))
    );
    assert_eq!(sim.calls.len(), 1);

    let supply = |payload| answer(Ruling::Supply, "mended", Some(payload));
    let mut sim = Sim::echoing(steps).answering([
        answer(Ruling::Retry, "", None),
        supply(json!({"body": 1})),
        supply(json!({"body": "b"})),
    ]);
    assert_eq!((sim.play(json!({"title": "t"})).output, sim.calls.len()), (json!({"body": "b"}), 2));
    assert_eq!(
        Sim::echoing(steps).answering([answer(Ruling::Fail, "", None)]).play(json!({})).status,
        RunStatus::Failed
    );
}

#[test]
fn a_bad_output_is_never_retried_unasked() {
    let violation = || {
        Outcome::failed(Violation::new(Side::Output, None, vec![Mismatch::new("$.body", "a string", "nothing")]).into())
    };
    let mut sim = Sim::new("steps = [{ id = 'one', agent = 'a' }]", move |_, _, _| violation());
    assert_eq!((sim.play(json!(0)).status, sim.calls.len()), (RunStatus::Waiting, 1));
    sim = sim.answering([answer(Ruling::Retry, "", None), answer(Ruling::Supply, "", Some(json!("by hand")))]);
    let report = sim.play(json!(0));
    assert_eq!((report.output, sim.calls.len()), (json!("by hand"), 2));
    assert_ne!(report.results[0].task_id, report.results[1].task_id);
}

#[test]
fn the_output_of_a_workflow_is_held_to_its_contract() {
    let steps = "produces = 'article@1'\nsteps = [{ id = 'one', agent = 'a' }]";
    assert_eq!(Sim::echoing(steps).play(json!({})).waiting[0].mismatches[0]["path"], "$.body");
    let report =
        Sim::echoing(steps).answering([answer(Ruling::Supply, "", Some(json!({"body": "b"})))]).play(json!({}));
    assert_eq!((report.status, report.output), (RunStatus::Complete, json!({"body": "b"})));
}

#[test]
fn an_answer_that_settles_nothing_is_logged_and_changes_nothing() {
    let sim = Sim::echoing("steps = [{ id = 'one', agent = 'strict' }]");
    let mut run = sim.begin(json!({}));
    let wrong = [
        answer(Ruling::Approve, "", None),
        answer(Ruling::Supply, "", None),
        Answer { wait: 5, ..answer(Ruling::Fail, "", None) },
    ];
    sim.step(&mut run, 1, wrong.map(|answer| Input::Answer(Box::new(answer))).to_vec());
    let report = run.report();
    assert_eq!(
        (report.waiting.len(), decisions(&report).iter().filter(|text| text.contains("no effect")).count()),
        (1, 3)
    );
}
