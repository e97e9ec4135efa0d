//! A worker's memory of its session. Each task may add one turn, which is any JSON value.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agent::host::job::Job;
use crate::agent::host::turns::Turns;
use crate::protocol::{Changes, Outcome, TaskError, Transcript, code};

const VERSION: u32 = 1;

/// A stored format.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    turn: Value,
}

fn read(text: &str) -> Option<Value> {
    crate::json::parse::<Stored>(text).ok().filter(|stored| stored.version == VERSION).map(|stored| stored.turn)
}

/// The last `count` turns, oldest first.
pub(super) async fn recall(job: &Job, count: usize) -> Result<Vec<Value>, TaskError> {
    let Some(turns) = Turns::of(job) else { return Ok(Vec::new()) };
    let turns = turns.recall(count, read).await?;
    if turns.iter().any(Option::is_none) {
        let warning = "an earlier turn of the session cannot be read, and is left out";
        tracing::warn!("{warning}");
        job.report_progress(None, warning);
    }
    Ok(turns.into_iter().flatten().collect())
}

/// Adds a turn to the outcome's changes. Outside a session, it is dropped.
pub(super) async fn add_turn(job: &Job, outcome: Outcome, turn: Option<Value>) -> Outcome {
    let Some((turns, turn)) = Turns::of(job).zip(turn) else { return outcome };
    let text = serde_json::to_string(&Stored { version: VERSION, turn }).expect("a turn is JSON");
    if text.len() as u64 > Transcript::MAX_TEXT_BYTES {
        let why = format!("the turn has {} bytes, and a session's history holds 4 MiB; keep less in it", text.len());
        return Outcome::failed(TaskError::permanent(code::LIMIT, why));
    }
    let mut changes: Changes = outcome.changes.as_ref().and_then(|changes| changes.parse().ok()).unwrap_or_default();
    match job.unless_cancelled(turns.record(text, None)).await {
        Ok(turn) => changes.history.push(turn),
        Err(error) => return Outcome::failed(error),
    }
    Outcome { changes: changes.pack(), ..outcome }
}
