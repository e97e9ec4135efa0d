use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures_util::future::{join, join_all};
use serde_json::json;

use super::matching::Matcher;
use super::{Asked, Operations, Ticket};
use crate::protocol::{Action, JournalEntry, JournalPage, OperationRequest, OperationResult, Payload};
use crate::spec::Limits;

fn call(name: &str, input: u64) -> Asked {
    let action = Action::Call { target: "echo".to_owned(), input: Payload::new(json!(input)), undo: None };
    Asked::new(name.to_owned(), action, &Limits::default()).unwrap()
}

fn sleep(name: &str, duration_ms: u64) -> Asked {
    Asked::new(name.to_owned(), Action::Sleep { duration_ms }, &Limits::default()).unwrap()
}

fn opened(asked: &Asked, repeats: u32) -> JournalEntry {
    JournalEntry::Opened { id: asked.id(repeats), name: asked.name.clone(), subject: asked.subject.clone() }
}

fn ended(asked: &Asked, repeats: u32, output: u64) -> JournalEntry {
    let result = OperationResult { output: Payload::new(json!(output)), ..OperationResult::default() };
    JournalEntry::Ended { id: asked.id(repeats), result: Box::new(result) }
}

fn append(matcher: &mut Matcher, entries: Vec<JournalEntry>) {
    let from = matcher.seen();
    matcher.receive(JournalPage { from, total: from + entries.len(), entries });
}

/// A matcher whose journal has these operations, with their repeat counts. The outputs count from 0.
fn replaying(operations: &[(Asked, u32)]) -> Matcher {
    let mut matcher = Matcher::default();
    for ((asked, repeats), output) in operations.iter().zip(0..) {
        append(&mut matcher, vec![opened(asked, *repeats), ended(asked, *repeats, output)]);
    }
    matcher
}

fn outputs(matcher: &mut Matcher) -> Vec<(Ticket, u64)> {
    matcher.ended.drain(..).map(|ended| (ended.ticket, ended.result.output.parse().unwrap())).collect()
}

fn ordinals(requests: Vec<OperationRequest>) -> Vec<(String, usize)> {
    requests.into_iter().map(|request| (request.id, request.ordinal)).collect()
}

#[test]
fn new_requests_are_numbered_by_name_and_sent_until_they_are_confirmed() {
    let mut matcher = Matcher::default();
    for asked in [call("a", 1), call("b", 1), call("a", 1)] {
        matcher.ask(asked);
    }
    let all = [(call("a", 1).id(0), 0), (call("b", 1).id(0), 0), (call("a", 1).id(1), 1)];
    assert_eq!(ordinals(matcher.take_requests(false)), all);
    assert_eq!(matcher.take_requests(false), []);
    append(&mut matcher, vec![opened(&call("a", 1), 0), ended(&call("a", 1), 0, 7)]);
    assert_eq!(ordinals(matcher.take_requests(true)), all[1..]);
    assert_eq!(outputs(&mut matcher), [(0, 7)]);
    assert!(!matcher.is_confirmed());
}

#[test]
fn nothing_is_new_before_the_journal_is_complete_and_pages_may_repeat_or_be_lost() {
    let entries = [opened(&call("a", 1), 0), ended(&call("a", 1), 0, 7), opened(&call("c", 1), 0)];
    let page = |from: usize, to: usize| JournalPage { from, total: 3, entries: entries[from..to].to_vec() };
    let mut matcher = Matcher::new(2);
    matcher.ask(call("a", 1));
    matcher.ask(call("b", 1));
    for page in [page(2, 3), page(0, 1), page(0, 2), page(0, 2)] {
        matcher.receive(page);
        assert!(matcher.settle_held().is_ok() && !matcher.is_complete() && !matcher.has_unsent());
    }
    matcher.receive(page(1, 3));
    assert_eq!(outputs(&mut matcher), [(0, 7)]);
    assert_eq!(ordinals(matcher.take_requests(false)), [(call("b", 1).id(0), 0)]);
}

#[test]
fn two_branches_with_one_name_are_told_apart_by_input() {
    let mut matcher = replaying(&[(call("a", 1), 0), (call("a", 2), 0)]);
    matcher.ask(call("a", 3));
    matcher.ask(call("a", 2));
    assert!(!matcher.has_unsent());
    matcher.ask(call("a", 1));
    assert_eq!(outputs(&mut matcher), [(2, 0), (1, 1)]);
    assert_eq!(ordinals(matcher.take_requests(false)), [(call("a", 3).id(0), 2)]);
}

#[test]
fn a_result_waits_for_the_operations_that_were_opened_before_it_came() {
    let [slow, quick, same] = [sleep("slow", 9), sleep("quick", 1), call("same", 0)];
    let mut matcher = Matcher::default();
    let journal = vec![
        opened(&slow, 0),
        opened(&quick, 0),
        ended(&quick, 0, 1),
        opened(&same, 0),
        ended(&slow, 0, 2),
        opened(&same, 1),
        ended(&same, 0, 3),
    ];
    append(&mut matcher, journal);
    let [slow, quick] = [slow, quick].map(|asked| matcher.ask(asked));
    assert_eq!(outputs(&mut matcher), [(quick, 1)]);
    let of_quick_branch = matcher.ask(same);
    assert_eq!(outputs(&mut matcher), [(slow, 2)]);
    // The slow branch asks for nothing more, as after a deploy.
    assert!(matcher.settle_held().is_ok());
    assert_eq!(outputs(&mut matcher), [(of_quick_branch, 3)]);
}

#[test]
fn a_changed_duration_keeps_the_recorded_operation() {
    let mut matcher = replaying(&[(sleep("nap", 1), 0), (sleep("nap", 1), 1)]);
    matcher.ask(sleep("nap", 2));
    assert!(matcher.ended.is_empty() && matcher.settle_held().is_ok());
    // The id of this one is that of the operation which the first has taken.
    matcher.ask(sleep("nap", 1));
    assert_eq!(outputs(&mut matcher), [(0, 0), (1, 1)]);
    matcher.ask(sleep("nap", 1));
    assert_eq!(ordinals(matcher.take_requests(false)), [(sleep("nap", 1).id(2), 2)]);
}

#[test]
fn another_input_is_a_change_until_a_person_accepts_the_recorded_one() {
    let mut matcher = replaying(&[(call("a", 1), 0), (call("a", 2), 1)]);
    matcher.ask(call("a", 2));
    matcher.restart();
    let ticket = matcher.ask(call("a", 9));
    assert_eq!(matcher.settle_held().err().unwrap().id, call("a", 1).id(0));
    assert!(!matcher.has_unsent());
    append(&mut matcher, vec![JournalEntry::Accepted { id: call("a", 1).id(0) }]);
    assert!(matcher.settle_held().is_ok());
    assert_eq!(outputs(&mut matcher), [(ticket, 0)]);

    // The accepted one comes first even if a later one has the same subject.
    matcher.restart();
    let ticket = matcher.ask(call("a", 2));
    assert!(matcher.settle_held().is_ok());
    matcher.ask(call("a", 2));
    assert_eq!(outputs(&mut matcher), [(ticket, 0), (ticket + 1, 1)]);
}

#[test]
fn what_another_copy_has_opened_sends_requests_back_to_matching() {
    let mut matcher = Matcher::default();
    for input in 1..=3 {
        matcher.ask(call("a", input));
    }
    matcher.take_requests(false);
    append(&mut matcher, vec![opened(&call("a", 4), 0), opened(&call("a", 2), 0)]);
    assert_eq!(matcher.take_requests(true), []);
    matcher.ask(call("a", 4));
    assert_eq!(ordinals(matcher.take_requests(false)), [(call("a", 1).id(0), 2), (call("a", 3).id(0), 3)]);
}

async fn perform(operations: &Operations, asked: Asked) -> Arc<OperationResult> {
    let ticket = operations.ask(asked).unwrap();
    std::future::poll_fn(|context| operations.poll_result(ticket, context)).await
}

fn is_idle_in<T>(operations: &Operations, handler: impl Future<Output = T>) -> bool {
    let mut watched = pin!(operations.watch(handler));
    // The first poll of a large `join_all` wakes itself.
    for _ in 0..3 {
        assert!(watched.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    operations.state().idle_since.is_some()
}

#[test]
fn a_rust_handler_is_idle_only_if_every_branch_waits_for_an_operation() {
    let fresh: [Operations; 6] = Default::default();
    let [pair, many, nothing, channel, yielding, working] = &fresh;
    assert!(is_idle_in(pair, join(perform(pair, call("a", 1)), perform(pair, sleep("b", 1)))));
    assert!(is_idle_in(many, join_all((0..100).map(|n| perform(many, call("a", n))))));
    assert!(!is_idle_in(nothing, std::future::pending::<()>()));

    let (_sender, receiver) = tokio::sync::oneshot::channel::<()>();
    assert!(!is_idle_in(channel, join(perform(channel, call("a", 1)), receiver)));
    let spin = std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        std::task::Poll::<()>::Pending
    });
    assert!(!is_idle_in(yielding, join(perform(yielding, call("a", 1)), spin)));
    let _other_work = working.other_work();
    assert!(!is_idle_in(working, perform(working, call("a", 1))));
}

#[test]
fn a_worker_that_says_it_waits_for_what_it_has_been_given_is_not_idle() {
    let operations = Operations::default();
    let tickets = [call("a", 1), call("b", 1)].map(|asked| operations.ask(asked).unwrap());
    operations.wait_for(&tickets);
    assert!(operations.state().idle_since.is_some());
    let entries = vec![opened(&call("a", 1), 0), ended(&call("a", 1), 0, 7)];
    operations.receive(JournalPage { from: 0, total: 2, entries });
    operations.wait_for(&tickets);
    assert!(operations.state().idle_since.is_none());
    operations.close();
    assert!(operations.ask(call("c", 1)).is_err());
}
