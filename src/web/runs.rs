//! Starting, listing, showing and cancelling runs.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::extract::{Body, Connected, Path, Query, malformed, page_size};
use super::json::Json;
use super::problem::{Problem, Reply};
use crate::client::Request;
use crate::client::listing::RunPage;
use crate::error::{Error, UsageKind};
use crate::protocol::Timestamp;
use crate::run::{Report, RunStatus};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Everything that a run's log says, and a link to its trace.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Report")]
pub(super) struct Linked<'a> {
    #[serde(flatten)]
    report: &'a Report,
    trace_url: Option<String>,
}

pub(super) fn linked(report: &Report) -> Linked<'_> {
    Linked { report, trace_url: report.trace_id.as_deref().and_then(crate::telemetry::trace_link) }
}

/// 200 once a leader has acted on a request, and 202 while it is only stored.
pub(super) fn acted(has_effect: bool, report: &Report) -> Response {
    (if has_effect { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(linked(report))).into_response()
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Submission {
    /// An agent, a workflow or a team.
    target: String,
    #[serde(default = "no_input")]
    input: Value,
    session_id: Option<String>,
}

fn no_input() -> Value {
    json!({})
}

pub(super) async fn submit(
    Connected(client): Connected,
    headers: HeaderMap,
    Body(Submission { target, input, session_id }, room): Body<Submission>,
) -> Reply<Response> {
    let mut request = session_id.into_iter().fold(Request::new(&target, input), Request::session);
    if let Some(key) = headers.get("idempotency-key") {
        // A URL cannot name a run whose id is `.` or `..`.
        let key = str::from_utf8(key.as_bytes()).ok().filter(|key| !matches!(*key, "." | ".."));
        request = request.id(key.ok_or_else(|| malformed("that Idempotency-Key cannot be the id of a run"))?);
    }
    if let Some(parent) = headers.get("traceparent").and_then(|parent| parent.to_str().ok()) {
        request = request.traceparent(parent);
    }
    let explain = |error: Error| match error.usage_kind() {
        Some(UsageKind::InvalidInput) => Problem::from(error.help("correct the input")),
        Some(UsageKind::Conflict) => error.help("give a new run another Idempotency-Key").into(),
        _ => error.into(),
    };
    let run = client.submit(request).await.map_err(explain)?.run_id().to_owned();
    drop(room);
    let respond = |report: Report| Json(linked(&report)).into_response();
    // The run is accepted by now, so the answer must say so even if it cannot be read back.
    let unread = |_| respond(Report::pending(&run, &target, Value::Null, Timestamp::now()));
    let report = client.with_report(&run, respond).await.unwrap_or_else(unread);
    let location = format!("/api/v1/runs/{}", utf8_percent_encode(&run, SEGMENT));
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, location)], report).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    status: Option<RunStatus>,
    target: Option<String>,
    before: Option<u64>,
    limit: Option<usize>,
}

pub(super) async fn list(Connected(client): Connected, Query(filter): Query<Filter>) -> Reply<Json<RunPage>> {
    Ok(Json(client.runs(filter.status, filter.target.as_deref(), filter.before, page_size(filter.limit)?).await?))
}

pub(super) async fn show(Connected(client): Connected, Path(run): Path<String>) -> Reply<Response> {
    client.with_report(&run, |report| Json(linked(&report)).into_response()).await.map_err(Problem::unknown_run)
}

pub(super) async fn task(Connected(client): Connected, Path((run, task)): Path<(String, String)>) -> Reply<Response> {
    let (log, found) = client.find(&run).await.map_err(Problem::unknown_run)?;
    let started = found.started();
    let input = started.as_ref().and_then(|started| started.task_input(&task)).cloned();
    let _held = client.bus.hold(log.root(), "the task's input", input).await?;
    started.and_then(|started| started.task_report(&task)).map(|report| Json(report).into_response()).ok_or_else(|| {
        let cause = format!("run `{run}` has no task `{task}`");
        Problem::new(StatusCode::NOT_FOUND, cause, "use the `task_id` of one of its results")
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Cancellation {
    reason: Option<String>,
}

pub(super) async fn cancel(
    Connected(client): Connected,
    Path(run): Path<String>,
    Body(Cancellation { reason }, _): Body<Cancellation>,
) -> Reply<Response> {
    let reason = reason.map_or_else(|| "cancelled".to_owned(), |reason| format!("cancelled: {reason}"));
    client.cancel(&run, &reason).await.map_err(Problem::unknown_run)?;
    let ending = client.watch(&run).await?.through_waits().finish();
    let respond = |report: Report| acted(report.status.is_finished(), &report);
    match tokio::time::timeout(Duration::from_secs(10), ending).await {
        Ok(ended) => Ok(respond(ended?)),
        Err(_) => Ok(client.with_report(&run, respond).await?),
    }
}
