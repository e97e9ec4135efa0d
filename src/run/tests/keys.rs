//! Keys and delayed starts.

use super::*;
use crate::protocol::{KeyNotice, KeyTicket, Shared};
use crate::spec::{PerKey, WhenFull};

/// What the leader reports when no other run wants the key.
pub(super) fn perform_unopposed(run: &Run, effect: Effect) -> Input {
    match effect {
        Effect::QueueForKey { request } => Input::Key(KeyInput::Queued { request, sequence: sequence_of(request) }),
        Effect::CheckKey { request } => notice(request, None),
        Effect::LeaveKey { request } => Input::Key(KeyInput::Left { request }),
        _ => {
            let shared = run.start.shared.clone().unwrap_or_else(|| Payload::of(&Shared::default()));
            Input::SessionRead { shared, position: 0 }
        }
    }
}

fn sequence_of(request: usize) -> u64 {
    100 + request as u64
}

fn notice(request: usize, replaced_by: Option<&str>) -> Input {
    let replaced_by = replaced_by.map(str::to_owned);
    Input::Key(KeyInput::Notice(KeyNotice { request, sequence: sequence_of(request), replaced_by }))
}

fn checked(request: usize, standing: Standing) -> Input {
    Input::Key(KeyInput::Checked { request, sequence: sequence_of(request), standing })
}

impl Sim {
    pub(super) fn with_key(mut self, target: &str, key: &str) -> Self {
        let per_key = PerKey { key: key.to_owned(), max: 1, when_full: WhenFull::Queue };
        self.system.interfaces.get_mut(target).unwrap().per_key = Some(per_key);
        self
    }

    /// Performs the run's first effect.
    fn go_on(&mut self, run: &mut Run) {
        let input = self.perform(run, run.effects()[0]);
        self.step(run, 0, vec![input]);
    }
}

const ONE_STEP: &str = "steps = [{ id = 'a', agent = 'a' }]";

#[test]
fn a_run_parks_behind_its_key_and_reads_its_session_only_once_it_has_it() {
    let mut sim = Sim::echoing(ONE_STEP).with_key("w", "input.customer");
    let mut run = sim.begin(json!({"customer": 7}));
    sim.go_on(&mut run);
    sim.step(&mut run, 0, vec![checked(0, Standing::Behind)]);
    assert_eq!((run.status(), run.parked_for()), (RunStatus::Pending, Some(ParkedFor::Suspension)));
    let report = run.report();
    assert_eq!((report.key.as_deref(), report.suspended[0].kind), (Some("7"), "key"));

    sim.step(&mut run, 1, vec![claim(), notice(0, None)]);
    assert_eq!(run.effects(), [Effect::ReadSession]);
    sim.go_on(&mut run);
    assert_eq!(run.effects(), [Effect::SendTask { task: 0, attempt: 1 }]);
    assert_eq!(sim.play(json!({"customer": 7})).status, RunStatus::Complete);
}

#[test]
fn a_key_without_a_value_fails_the_run_by_name() {
    for input in [json!({}), json!({"customer": null}), json!({"customer": ""}), json!({"customer": ["a", null]})] {
        let report = Sim::echoing(ONE_STEP).with_key("w", "input.customer").play(input);
        let error = &report.errors[0];
        assert!(error.code == "no_key" && error.message.contains("`input.customer`"), "{error:?}");
    }
}

#[test]
fn a_number_is_the_same_key_however_it_is_written() {
    let key = |input| Sim::echoing(ONE_STEP).with_key("w", "input").begin(input).key_request(0).key.clone();
    assert_eq!([key(json!("70")), key(json!(70.0))], [key(json!(70)), key(json!(70))]);
    assert_eq!(key(json!(["a", 9])), key(json!(["a", "9"])));
    assert_ne!(key(json!(7)), key(json!(70.0)));
}

#[test]
fn a_lost_ticket_is_taken_again_and_a_long_wait_checks_for_that() {
    let mut sim = Sim::echoing(ONE_STEP).with_key("w", "session_id");
    let mut run = sim.begin(json!(1));
    sim.go_on(&mut run);
    sim.step(&mut run, 0, vec![checked(0, Standing::Behind)]);
    sim.step(&mut run, 60, vec![claim()]);
    assert!(!run.is_active());
    sim.step(&mut run, 3600, vec![claim()]);
    assert_eq!(run.effects(), [Effect::CheckKey { request: 0 }]);
    sim.step(&mut run, 3600, vec![checked(0, Standing::Missing), notice(0, None)]);
    assert_eq!(run.effects(), [Effect::QueueForKey { request: 0 }]);
}

#[test]
fn a_task_keeps_its_key_through_a_retry_and_until_its_cancel_has_ended() {
    let fails = |_: &str, _: &TaskBody, _| Outcome::failed(TaskError::retryable("agent_error", "not now"));
    let mut sim = Sim::new(ONE_STEP, fails).with_key("a", "input");
    let mut run = sim.begin(json!("k"));
    (0..3).for_each(|_| sim.go_on(&mut run));
    let ticket = run.key_request(0).ticket().unwrap();
    assert_eq!((run.attempts.len(), run.use_of(&ticket, 0)), (1, TicketUse::Used));
    sim.step(&mut run, 2, vec![]);
    sim.step(&mut run, 2, vec![notice(0, Some("later"))]);
    assert_eq!(run.effects(), [Effect::CancelAttempt { task: 0, attempt: 2 }]);
    assert!(run.is_under_key(0) && run.use_of(&ticket, 0) == TicketUse::Used);
    assert_eq!(run.use_of(&KeyTicket { sequence: 1, ..ticket.clone() }, 0), TicketUse::Stray);
    sim.go_on(&mut run);
    assert_eq!((run.status(), &*run.report().errors[0].code), (RunStatus::Cancelled, "replaced"));
    assert_eq!(run.remaining_tickets(), [("a", ticket)]);
}

#[test]
fn a_refused_item_fails_alone() {
    let steps = "steps = [{ id = 'a', agent = 'a', for_each = 'input', on_error = 'continue' }]";
    let mut sim = Sim::echoing(steps).with_key("a", "input");
    let mut run = sim.begin(json!(["x", "y"]));
    sim.go_on(&mut run);
    sim.step(&mut run, 0, vec![checked(0, Standing::Refused { held_by: "other".to_owned() })]);
    while run.is_active() {
        sim.go_on(&mut run);
    }
    let report = run.report();
    assert_eq!((report.output, &*report.errors[0].code), (json!([null, "y"]), "key_busy"));
}

#[test]
fn a_delayed_run_waits_for_its_time_and_its_deadline_counts_from_there() {
    let sim = Sim::echoing(&format!("deadline = '1m'\n{ONE_STEP}"));
    let start_at = Timestamp::default() + Duration::from_secs(600);
    let Event::Started(start) = sim.first_event(json!(1)).remove(0).1 else { unreachable!() };
    let mut run = Run::new(Start { start_at: Some(start_at), has_prelude: true, session: None, ..*start }).unwrap();
    sim.step(&mut run, 0, vec![claim()]);
    assert_eq!((run.status(), run.timers().at), (RunStatus::Pending, Some(start_at)));
    assert_eq!(run.deadline(), Some(start_at + Duration::from_secs(60)));
    sim.step(&mut run, 599, vec![claim()]);
    assert_eq!((run.effects(), run.is_active()), (vec![], true));
    sim.step(&mut run, 600, vec![]);
    assert_eq!(run.effects(), [Effect::SendTask { task: 0, attempt: 1 }]);
}
