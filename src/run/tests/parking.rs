//! When a run parks, what is to wake it, and what a wake-up costs.

use super::*;
use crate::contract::Lane;

fn stalled(task: usize) -> Vec<Input> {
    let reason = Some("no replica".to_owned());
    vec![Input::Queued { task, attempt: 1, message: 7 + task as u64 }, Input::Stalled { task, attempt: 1, reason }]
}

#[test]
fn a_run_whose_tasks_nobody_takes_parks_after_a_while_and_is_still_running() {
    let sim = Sim::echoing("steps = [{ id = 's', agent = 'a', for_each = 'input' }]");
    let mut run = sim.begin(json!([1, 2]));
    sim.step(&mut run, 1, stalled(1));
    sim.step(&mut run, 20, stalled(0));
    assert!(run.is_active());

    sim.step(&mut run, 30, Vec::new());
    assert_eq!((run.parked_for(), run.status()), (Some(ParkedFor::Replica), RunStatus::Running));
    assert_eq!(run.timers().untaken, [UnservedTask { agent: "a".to_owned(), lane: Lane::any(), message: 7 }]);

    sim.step(&mut run, 100, vec![claim()]);
    assert_eq!((run.is_active(), run.effects().len()), (true, 2));
}

#[test]
fn a_nested_run_that_was_slow_to_send_does_not_park_its_parent() {
    let sim =
        Sim::echoing("steps = [{ id = 's', agent = 'inner' }]\n[workflows.inner]\nsteps = [{ id = 'i', agent = 'a' }]");
    let mut run = sim.begin(json!(1));
    let stall = |reason: &str| vec![Input::Stalled { task: 0, attempt: 1, reason: Some(reason.to_owned()) }];
    sim.step(&mut run, 1, stall("the task cannot be sent"));
    sim.step(&mut run, 30, vec![Input::Queued { task: 0, attempt: 1, message: 7 }]);
    assert!(run.is_active());

    sim.step(&mut run, 31, stall("the nested run has no replica"));
    sim.step(&mut run, 60, Vec::new());
    assert_eq!(run.parked_for(), Some(ParkedFor::Replica));
}

#[test]
fn a_long_pause_between_attempts_is_a_stored_timer() {
    let mut sim = Sim::echoing("steps = [{ id = 's', agent = 'a' }]");
    sim.system.agents["a"].max_attempts = 9;
    let (mut run, mut parked_after) = (sim.begin(json!(1)), Vec::new());
    for attempt in 1..9 {
        let (outcome, now) =
            (Box::new(Outcome::failed(TaskError::retryable("busy", "later"))), u64::from(attempt) * 1000);
        sim.step(&mut run, now, vec![Input::Returned { task: 0, attempt, outcome, message_id: String::new() }]);
        if run.parked_for() == Some(ParkedFor::Time) {
            assert_eq!(run.timers().at, run.next_alarm(Duration::ZERO));
            parked_after.push(attempt);
        }
        sim.step(&mut run, now + 100, vec![claim()]);
    }
    assert!(parked_after.ends_with(&[7, 8]) && parked_after[0] > 4, "{parked_after:?}");
}

#[test]
fn a_wake_up_unblocks_only_the_nested_run_that_it_names() {
    let sim = Sim::echoing(
        "steps = [{ id = 's', agent = 'inner', for_each = 'input', max_parallel = 50 }]\n\
         [workflows.inner]\nsteps = [{ id = 'i', agent = 'a' }]",
    );
    let mut run = sim.begin(json!(vec![0; 50]));
    sim.step(&mut run, 1, (0..50).map(|task| Input::Blocked { task, attempt: 1, suspended: false }).collect());
    assert_eq!((run.status(), run.effects()), (RunStatus::Waiting, Vec::new()));

    let wake = |unblocks| vec![Input::Claim { replica: "leader-1".to_owned(), message: 2, unblocks }];
    sim.step(&mut run, 2, wake(Some(vec![3])));
    assert_eq!(run.effects(), [Effect::SendTask { task: 3, attempt: 1 }]);
    sim.step(&mut run, 3, wake(None));
    assert_eq!(run.effects().len(), 50);
}

#[test]
fn a_run_with_no_room_parks_unless_it_is_ending() {
    let sim = Sim::echoing("steps = [{ id = 's', agent = 'a' }]");
    let mut run = sim.begin(json!(1));
    sim.step(&mut run, 1, vec![Input::NoPermit]);
    assert_eq!((run.parked_for(), run.status()), (Some(ParkedFor::Room), RunStatus::Running));
    sim.step(&mut run, 2, vec![claim(), Input::Cancel { reason: "stop".to_owned() }, Input::NoPermit]);
    assert_eq!((run.is_active(), run.effects()), (true, vec![Effect::CancelAttempt { task: 0, attempt: 1 }]));
}
