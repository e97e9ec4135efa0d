//! Handlers with operations in a unit test.

use std::time::Duration;

use muster::testing::Trial;
use muster::{Failure, Reply, Task};
use serde_json::json;

use crate::support::assert_has;

async fn order(task: Task<u64>) -> Result<Reply<Vec<String>>, Failure> {
    let (a, b) = tokio::try_join!(task.call::<u64>("quote", "a", 1), task.call::<u64>("quote", "b", 2))?;
    task.emit("quoted");
    task.record_usage(10, 1, Some(0.5));
    let receipt = match task.call("charge", "pay", a.min(b) * task.input).undo("refund").await {
        Err(failure) if failure.code() == "declined" && !failure.is_retryable() => "none".to_owned(),
        receipt => receipt?,
    };
    let contenders = [
        task.sleep("long", "48h").map(|()| "long".to_owned()),
        task.sleep("short", Duration::from_secs(3600)).map(|()| "short".to_owned()),
        task.wait_for::<String>("stop").map(Option::unwrap_or_default),
    ];
    let winner = task.first("race", contenders).await?;
    let answer = task.ask::<String>("ship", "Ship?").show(&receipt).timeout("3d").await?;
    Ok(Reply::new(vec![receipt, winner, answer.unwrap_or_else(|| "unanswered".to_owned())]))
}

fn quoted() -> Trial<u64> {
    Trial::new(2).answer("quote", 7).answer("quote", 5)
}

#[tokio::test]
async fn answers_are_given_by_name_and_the_outcome_lists_what_was_asked() {
    let outcome = quoted().answer("charge", "r-1").answer("stop", "stopped").answer("ship", "yes").run(order).await;
    assert_eq!(outcome.result.unwrap().output, ["r-1", "stopped", "yes"]);
    let names: Vec<&str> = outcome.operations.iter().map(|operation| operation.name.as_str()).collect();
    assert_eq!(names, ["quote", "quote", "charge", "race", "long", "short", "stop", "ship"]);
    let charge = &outcome.operations[2];
    assert_eq!((&charge.input, charge.undo.as_deref()), (&json!(10), Some("refund")));
    assert_eq!(
        (outcome.chunks, outcome.usage.input_tokens, outcome.usage.cost),
        (vec!["quoted".into()], 10, Some(0.5))
    );
}

#[tokio::test]
async fn failures_are_given_and_timers_end_by_themselves() {
    let declined = || quoted().failure("charge", Failure::retryable("no funds").with_code("declined"));
    assert_eq!(declined().run(order).await.result.unwrap().output, ["none", "short", "unanswered"]);
    let outcome = declined().timeout("long").timeout("ship").run(order).await;
    assert_eq!(outcome.result.unwrap().output, ["none", "long", "unanswered"]);
}

#[tokio::test]
async fn a_missing_or_wrong_answer_is_named() {
    assert_has(&quoted().run(order).await.result.unwrap_err().to_string(), &["add `.answer(\"charge\", …)`"]);
    let wrong = quoted().answer("charge", 1).run(order).await.result.unwrap_err();
    assert_eq!(wrong.code(), "unreadable_result");
    assert_has(&wrong.to_string(), &["`charge`", "at $, expected a string"]);
}

#[tokio::test]
async fn an_operation_starts_only_when_it_is_awaited_and_not_inside_a_checkpoint() {
    let handler = async |task: Task<()>| {
        drop(task.sleep("unused", "1s"));
        tokio::spawn(task.sleep("spawned", "1s")).await??;
        task.once("work", task.sleep("inside", "1s")).await.map(Reply::new)
    };
    let outcome = Trial::new(()).run(handler).await;
    assert_eq!((outcome.operations.len(), outcome.result.unwrap_err().code()), (1, "invalid_operation"));
}
