//! A handler with operations, which follows a script. `scripted.py` is the same as a worker without an SDK.
//!
//! A script is a list of steps, and its output is the list of their values.
//!
//! | Step | Optional keys | Does |
//! |---|---|---|
//! | `{"call": NAME, "target": T}` | `input`, `undo`, `number` | `number` reads the result as an integer |
//! | `{"sleep": NAME, "for": "1s"}` | | |
//! | `{"wait_for": NAME}` | `timeout` | |
//! | `{"ask": NAME, "question": Q}` | `show`, `timeout` | |
//! | `{"first": NAME, "of": [STEP]}` | | gives `[the winner's name, its value]` |
//! | `{"all": [SCRIPT]}` | | follows these side by side |
//! | `{"repeat": N, "do": SCRIPT}` | `together` | follows it N times, in a row or side by side |
//! | `{"once": NAME, "do": SCRIPT}` | | follows it as the work of a checkpoint |
//! | `{"emit": TEXT}`, `{"usage": [IN, OUT]}` | | |
//! | `{"model": QUESTION}` | | asks the agent's model; not in `scripted.py` |
//! | `{"until": FILE}` | | works until the file exists |
//! | `{"mark": EVENT}` | | writes that event to `ran.log` |
//! | `{"fail": true}`, `{"fail_until": ATTEMPT}` | | fails for good, or for now |
//!
//! With `"catch": true`, a step that fails gives `{"failed": CODE}`. The input `"$n"` stands for the round of the
//! nearest `repeat`, and `"$random"` for a value that differs on every replay.

use std::time::Duration;

use futures_util::future::{LocalBoxFuture, try_join_all};
use muster::operation::Operation;
use muster::{Failure, Task};
use serde_json::{Value, json};

use crate::record;

pub fn follow<'a>(task: &'a Task<Value>, script: &'a Value, round: u64) -> LocalBoxFuture<'a, Result<Value, Failure>> {
    Box::pin(async move {
        let mut values = Vec::new();
        for step in list(script) {
            values.push(match take_step(task, step, round).await {
                Err(failure) if step["catch"] == true => json!({"failed": failure.code()}),
                value => value?,
            });
        }
        Ok(values.into())
    })
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

async fn take_step(task: &Task<Value>, step: &Value, round: u64) -> Result<Value, Failure> {
    if let Some(operation) = operation(task, step, round) {
        return operation.await;
    }
    if let Some(scripts) = step.get("all") {
        return Ok(try_join_all(list(scripts).iter().map(|script| follow(task, script, round))).await?.into());
    }
    if let Some(rounds) = step["repeat"].as_u64() {
        let rounds = (0..rounds).map(|round| follow(task, &step["do"], round));
        if step["together"] == true {
            return Ok(try_join_all(rounds).await?.into());
        }
        let mut values = Vec::new();
        for round in rounds {
            values.push(round.await?);
        }
        return Ok(values.into());
    }
    if let Some(name) = step["once"].as_str() {
        return task.once(name, follow(task, &step["do"], round)).await;
    }
    #[cfg(feature = "model")]
    if let (Some(question), Some(model)) = (step["model"].as_str(), task.model()) {
        return model.ask::<String>(question, &()).await.map(Value::from);
    }
    if let Some(text) = step["emit"].as_str() {
        task.emit(text.replace("$n", &round.to_string()));
    }
    if let (Some(input), Some(output)) = (step["usage"][0].as_u64(), step["usage"][1].as_u64()) {
        task.record_usage(input, output, None);
    }
    while step["until"].as_str().is_some_and(|file| !task.dir().join(file).exists()) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    if let Some(event) = step["mark"].as_str() {
        record(task, event);
    }
    if step["fail_until"].as_u64().is_some_and(|attempt| u64::from(task.attempt()) < attempt) {
        return Err(Failure::retryable("asked to fail for now"));
    }
    if step["fail"] == true {
        return Err(Failure::permanent("asked to fail"));
    }
    Ok(Value::Null)
}

fn operation(task: &Task<Value>, step: &Value, round: u64) -> Option<Operation<Value>> {
    let text = |key: &str| step[key].as_str();
    if let Some(name) = text("call") {
        let input = match text("input") {
            Some("$n") => json!({"n": round}),
            Some("$random") => json!({"random": fastrand::u32(..)}),
            _ => step.get("input").cloned().unwrap_or_else(|| json!({})),
        };
        let target = text("target")?;
        return Some(match text("undo") {
            Some(undo) => task.call(name, target, input).undo(undo).map(|output| output),
            None if step["number"] == true => task.call::<u64>(name, target, input).map(Value::from),
            None => task.call(name, target, input).map(|output| output),
        });
    }
    if let Some(name) = text("sleep") {
        return Some(task.sleep(name, text("for")?).map(Value::from));
    }
    if let Some(name) = text("wait_for") {
        let wait = task.wait_for::<Value>(name);
        return Some(if let Some(timeout) = text("timeout") { wait.timeout(timeout) } else { wait }.map(Value::from));
    }
    if let Some(name) = text("ask") {
        let ask = task.ask::<Value>(name, text("question")?).show(&step["show"]);
        return Some(if let Some(timeout) = text("timeout") { ask.timeout(timeout) } else { ask }.map(Value::from));
    }
    let name = text("first")?;
    let contenders = list(&step["of"]).iter().filter_map(|step| {
        let name = ["call", "sleep", "wait_for", "ask", "first"].iter().find_map(|kind| step.get(kind))?.clone();
        Some(operation(task, step, round)?.map(move |value| json!([name, value])))
    });
    Some(task.first(name, contenders))
}
