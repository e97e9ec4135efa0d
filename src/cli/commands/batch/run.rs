//! Runs one input of a batch, and makes the row that reports its result.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::turn::Turn;
use crate::cli::output::describe;
use crate::client::{Client, Request};
use crate::error::{ErrorKind, Result, UsageKind};
use crate::run::Report;

/// How long a line is retried while the broker is unavailable. Its run has a fixed id, so submitting it again is safe.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// What is printed for a line. It is kept as text, since it may have to wait for the lines before it.
pub(super) struct Row {
    pub line: usize,
    pub status: String,
    pub error: Option<String>,
    pub json: String,
}

impl From<Value> for Row {
    fn from(row: Value) -> Self {
        Self {
            line: row["line"].as_u64().unwrap_or_default() as usize,
            status: row["status"].as_str().unwrap_or_default().to_owned(),
            error: row["error"].as_str().map(str::to_owned),
            json: row.to_string(),
        }
    }
}

/// Runs one line, and returns its row. An invalid request gives a row too. An error means that the broker has stayed
/// unavailable, so every later line would fail as well.
pub(super) async fn run_line(
    client: &Client,
    line: usize,
    run_id: &str,
    request: Result<Request, String>,
    turn: &mut Turn,
) -> Result<Value> {
    let without_report = |run_id: Option<&str>, status: &str, why: &str| json!({"line": line, "run_id": run_id, "status": status, "output": null, "confidence": null, "caveats": [], "error": why});
    let invalid = |why: &str| without_report(None, "invalid", why);
    let request = match request {
        Ok(request) => request,
        Err(why) => return Ok(invalid(&why)),
    };
    let mut failing_since = None;
    let mut is_stored = false;
    let report = loop {
        let stored = || {
            is_stored = true;
            turn.pass_on();
        };
        match client.run_indexed(request.clone(), stored).await {
            Ok(report) => break report,
            Err(error) if error.kind() == ErrorKind::InboxFull => {
                failing_since = None;
                tokio::time::sleep(RETRY_DELAY).await
            }
            Err(error) if error.is_retryable() => {
                let since = failing_since.get_or_insert_with(|| {
                    tracing::warn!("cannot submit line {line} yet, and will keep trying: {}", error.message());
                    Instant::now()
                });
                if since.elapsed() > OUTAGE_TIMEOUT {
                    return Err(error);
                }
                tokio::time::sleep(RETRY_DELAY).await
            }
            Err(error) if is_stored && error.usage_kind() != Some(UsageKind::Conflict) => {
                return Ok(without_report(Some(run_id), "unknown", error.message()));
            }
            Err(error) => return Ok(invalid(error.message())),
        }
    };
    let Report { status, output, confidence, caveats, errors, waiting, .. } = report;
    let error = errors
        .last()
        .map(describe::error)
        .or(waiting.first().map(|wait| format!("{} {}: {}", wait.kind, wait.id, wait.reason)));
    let mut row = json!({"line": line, "run_id": run_id, "status": status, "output": null, "confidence": confidence, "caveats": caveats, "error": error});
    row["output"] = output;
    Ok(row)
}
