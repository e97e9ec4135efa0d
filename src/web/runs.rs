//! The handlers that start, list, show and cancel runs.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::body::Body;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use crate::client::listing::{RunFilter, RunPage};
use crate::client::{Client, Request};
use crate::error::{Error, UsageKind};
use crate::protocol::Timestamp;
use crate::run::{Report, RunStatus};
use crate::telemetry::trace_link;

/// How long a cancel request waits for the run to end, before it answers 202.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// The characters that are escaped in one segment of a URL's path.
const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Everything that a run's log says, and a link to its trace.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Report")]
pub(super) struct ReportBody<'a> {
    #[serde(flatten)]
    report: &'a Report,
    trace_url: Option<String>,
}

impl<'a> ReportBody<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self { report, trace_url: report.trace_id.as_deref().and_then(trace_link) }
    }
}

/// Answers a request such as a cancel, an answer or a signal with the run's report. The status is 200 once a leader has
/// acted on the request, and 202 while the request is only stored.
pub(super) fn action_response(has_effect: bool, report: &Report) -> Response {
    let status = if has_effect { StatusCode::OK } else { StatusCode::ACCEPTED };
    (status, Json(ReportBody::new(report))).into_response()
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

pub(super) fn no_input() -> Value {
    json!({})
}

pub(super) async fn submit(
    Connected(client): Connected,
    headers: HeaderMap,
    Body(Submission { target, input, session_id }, memory): Body<Submission>,
) -> ApiResult<Response> {
    let mut request = Request::new(&target, input);
    if let Some(session_id) = session_id {
        request = request.session(session_id);
    }
    if let Some(key) = headers.get("idempotency-key") {
        // A URL cannot name a run whose id is `.` or `..`.
        let key = str::from_utf8(key.as_bytes()).ok().filter(|key| !matches!(*key, "." | ".."));
        request = request.id(key.ok_or_else(|| bad_request("that Idempotency-Key cannot be the id of a run"))?);
    }
    if let Some(parent) = headers.get("traceparent").and_then(|parent| parent.to_str().ok()) {
        request = request.traceparent(parent);
    }
    let explain = |error: Error| match error.usage_kind() {
        Some(UsageKind::InvalidInput) => ApiError::from(error.help("correct the input")),
        Some(UsageKind::Conflict) => error.help("give a new run another Idempotency-Key").into(),
        _ => error.into(),
    };
    let run = client.submit(request).await.map_err(explain)?.run_id().to_owned();
    drop(memory);
    Ok(accepted_response(&client, &run, &target).await)
}

/// Answers a request that has submitted a run.
pub(super) async fn accepted_response(client: &Client, run: &str, target: &str) -> Response {
    let respond = |report: Report| Json(ReportBody::new(&report)).into_response();
    // The run has been accepted by now, so the response must say so even if its report cannot be read.
    let respond_pending = |_| respond(Report::pending(run, target, Value::Null, Timestamp::now()));
    let report = client.with_report(run, respond).await.unwrap_or_else(respond_pending);
    let location = format!("/api/v1/runs/{}", utf8_percent_encode(run, PATH_SEGMENT));
    (StatusCode::ACCEPTED, [(header::LOCATION, location)], report).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunQuery {
    status: Option<RunStatus>,
    target: Option<String>,
    before: Option<u64>,
    limit: Option<usize>,
}

pub(super) async fn list(Connected(client): Connected, Query(query): Query<RunQuery>) -> ApiResult<Json<RunPage>> {
    let RunQuery { status, target, before, limit } = query;
    let filter = RunFilter { status, target, ..RunFilter::default() };
    Ok(Json(client.runs(&filter, before, page_size(limit)?).await?))
}

pub(super) async fn show(Connected(client): Connected, Path(run): Path<String>) -> ApiResult<Response> {
    client
        .with_report(&run, |report| Json(ReportBody::new(&report)).into_response())
        .await
        .map_err(ApiError::from_run_lookup)
}

pub(super) async fn task(
    Connected(client): Connected,
    Path((run, task)): Path<(String, String)>,
) -> ApiResult<Response> {
    let (log, found) = client.find(&run).await.map_err(ApiError::from_run_lookup)?;
    let started = found.started();
    let input = started.as_ref().and_then(|started| started.task_input(&task)).cloned();
    let _held = client.bus.hold_in_memory(log.root(), "the task's input", input).await?;
    let Some(report) = started.and_then(|started| started.task_report(&task)) else {
        let cause = format!("run `{run}` has no task `{task}`");
        return Err(ApiError::new(StatusCode::NOT_FOUND, cause, "use the `task_id` of one of its results"));
    };
    Ok(Json(report).into_response())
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
) -> ApiResult<Response> {
    let reason = reason.map_or_else(|| "cancelled".to_owned(), |reason| format!("cancelled: {reason}"));
    client.cancel(&run, &reason).await.map_err(ApiError::from_run_lookup)?;
    let ending = client.watch(&run).await?.through_waits().finish();
    let respond = |report: Report| action_response(report.status.is_finished(), &report);
    match tokio::time::timeout(CANCEL_TIMEOUT, ending).await {
        Ok(ended) => Ok(respond(ended?)),
        Err(_) => Ok(client.with_report(&run, respond).await?),
    }
}
