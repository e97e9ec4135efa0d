//! Order, inputs, lists, failures and time.

use super::*;

#[test]
fn a_join_fires_once_with_an_object_of_its_needs() {
    let mut sim = Sim::new(
        "steps = [{ id = 'left', agent = 'a' }, { id = 'right', agent = 'b', needs = [] }, { id = 'join', agent = 'c', needs = ['left', 'right'] }]",
        |agent, task, _| with_confidence(if agent == "b" { 0.7 } else { 0.9 }, json!({agent: task.input.value()})),
    );
    let report = sim.play(json!(1));
    assert_eq!(sim.inputs_of("c"), [json!({"left": {"a": 1}, "right": {"b": 1}})]);
    assert_eq!((report.status, report.confidence), (RunStatus::Complete, Some(0.7)));
    assert_eq!(report.summary, "complete: 3 of 3 steps done, 3 results, 0 decisions, 0 errors");
}

#[test]
fn a_task_sees_the_request_and_what_it_builds_on() {
    let mut sim = Sim::new("steps = [{ id = 'one', agent = 'a' }, { id = 'two', agent = 'b' }]", |_, task, _| {
        let context = task.context.as_ref().unwrap();
        Outcome {
            sources: vec!["a.md:1".to_owned()],
            ..with_confidence(0.5, json!([context.request.value(), context.steps.value()]))
        }
    });
    assert_eq!(
        sim.play(json!("q")).output,
        json!(["q", {"one": {"status": "complete", "confidence": 0.5, "sources": ["a.md:1"]}}])
    );
}

#[test]
fn a_skipped_step_is_done_and_the_output_is_of_the_last_that_ran() {
    let steps = "steps = [{ id = 'one', agent = 'a' }, { id = 'each', agent = 'b', when = 'input.list is defined', for_each = 'input.list' }]";
    let report = Sim::echoing(steps).play(json!({"n": 1}));
    assert_eq!(
        (report.status, report.output, report.steps[1].status),
        (RunStatus::Complete, json!({"n": 1}), "skipped")
    );
}

#[test]
fn items_keep_their_order_and_tolerated_failures_are_null() {
    let steps = "output = { all = '{{ steps.each.output }}', failed = '{{ steps.each.errors[0].item }}' }
        steps = [{ id = 'each', agent = 'a', for_each = 'input', when = 'item != 3', on_error = 'continue', max_parallel = 2 }]";
    let mut sim = Sim::new(steps, |_, task, attempt| match task.input.value().as_u64() {
        Some(1) if attempt == 1 => Outcome::failed(TaskError::retryable("busy", "later")),
        Some(2) => failed("no twos"),
        _ => Outcome::complete(task.input.clone()),
    });
    let report = sim.play(json!([1, 2, 3, 4]));
    assert_eq!((report.status, &report.output), (RunStatus::Partial, &json!({"all": [1, null, null, 4], "failed": 1})));
    assert_eq!(
        (report.errors.len(), report.errors[0].item, report.errors[0].message.as_str()),
        (1, Some(1), "no twos")
    );
    assert_eq!(sim.begin(json!([1, 2, 4, 5])).effects().len(), 2);
    assert_eq!(
        Sim::echoing("steps = [{ id = 'each', agent = 'a', for_each = 'input' }]").play(json!([])).output,
        json!([])
    );
}

#[test]
fn one_failure_too_many_ends_the_run_and_starts_nothing_more() {
    let steps = "steps = [{ id = 'each', agent = 'a', for_each = 'input', on_error = 'continue', max_failures = 1, max_parallel = 1 }]";
    let mut sim = Sim::new(steps, |_, _, _| failed("no"));
    assert_eq!(sim.play(json!([1, 2, 3, 4])).status, RunStatus::Failed);
    assert_eq!(sim.inputs_of("a"), [1, 2]);
}

#[test]
fn a_failed_list_has_the_same_status_whether_or_not_the_default_is_written_out() {
    for on_error in ["", ", on_error = 'fail'"] {
        let steps = format!("steps = [{{ id = 'each', agent = 'a', for_each = 'input', max_parallel = 1{on_error} }}]");
        let report = Sim::new(&steps, |_, _, _| failed("no")).play(json!([1, 2]));
        assert_eq!(report.steps[0].status, "failed", "{steps}");
    }
}

#[test]
fn what_cannot_be_worked_out_fails_the_run_by_name() {
    for (step, input, said) in [
        ("input = '{{ input.gone }}'", json!({}), "`input.gone` is undefined"),
        ("for_each = 'input'", json!("text"), "not a list"),
        ("for_each = 'input'", json!(vec![0; 10_001]), "`limits.items` is 10000"),
    ] {
        let report = Sim::echoing(&format!("steps = [{{ id = 'one', agent = 'a', {step} }}]")).play(input);
        assert!(report.status == RunStatus::Failed && report.errors[0].message.contains(said), "{:?}", report.errors);
    }
}

#[test]
fn only_a_retryable_error_gets_more_attempts_under_one_task_id() {
    let steps = "steps = [{ id = 'one', agent = 'a' }]";
    let report = Sim::new(steps, |_, _, _| Outcome::failed(TaskError::retryable("busy", "later"))).play(json!(1));
    assert_eq!(
        (report.status, report.results.iter().map(|result| result.attempt).collect()),
        (RunStatus::Failed, vec![1, 2, 3])
    );
    assert!(report.results.iter().all(|result| result.task_id == report.results[0].task_id));
    assert!(report.results.is_sorted_by(|a, b| a.timestamp < b.timestamp), "there was no pause");
    assert_eq!(Sim::new(steps, |_, _, _| failed("no")).play(json!(1)).results.len(), 1);
}

#[test]
fn the_timeout_runs_from_the_start_of_a_task_not_from_its_queueing() {
    let sim = Sim::echoing("steps = [{ id = 'one', agent = 'a' }]");
    let mut run = sim.begin(json!(1));
    assert_eq!(sim.step(&mut run, 10_000, Vec::new()), []);
    sim.step(&mut run, 10_000, vec![Input::Acked { task: 0, attempt: 1, replica: "a-1".to_owned(), extensions: 0 }]);
    assert_eq!(sim.step(&mut run, 10_304, Vec::new()), []);
    sim.step(&mut run, 10_305, Vec::new());
    assert_eq!(
        (run.effects(), run.cancellation(0).timed_out),
        (vec![Effect::CancelAttempt { task: 0, attempt: 1 }], true)
    );
}

#[test]
fn a_cancel_or_a_deadline_ends_the_run_once_its_attempts_have_stopped() {
    let mut sim = Sim::echoing("deadline = '1m'\nsteps = [{ id = 'one', agent = 'a' }, { id = 'two', agent = 'b' }]");
    for (secs, inputs, status) in [
        (1, vec![Input::Cancel { reason: "stop".to_owned() }], RunStatus::Cancelled),
        (60, Vec::new(), RunStatus::Failed),
    ] {
        let mut run = sim.begin(json!(1));
        sim.step(&mut run, secs, inputs);
        assert_eq!(
            (run.status(), run.effects()),
            (RunStatus::Running, vec![Effect::CancelAttempt { task: 0, attempt: 1 }])
        );
        // The agent's result reaches the result slot before the cancel does.
        let success = sim.perform(&run, Effect::SendTask { task: 0, attempt: 1 });
        sim.step(&mut run, secs, vec![success]);
        assert_eq!((run.status(), run.task_count()), (status, 1));
    }
}

#[test]
fn an_event_that_cannot_follow_is_refused() {
    let at = event::UnitId { step: 0, item: None };
    for event in [
        Event::Accepted { at },
        Event::Attempted { task: 0 },
        Event::Overdue { task: 7 },
        Event::Expanded { count: None, step: 9, items: Payload::default() },
    ] {
        let mut run = Some(Sim::echoing("steps = [{ id = 'one', agent = 'a' }]").begin(json!(1)));
        assert!(Run::fold(&mut run, Timestamp::default(), &event).is_err(), "{event:?}");
    }
    assert!(Run::fold(&mut None, Timestamp::default(), &Event::Parked { reason: ParkedFor::Person }).is_err());
}
