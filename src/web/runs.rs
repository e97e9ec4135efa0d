//! The handlers that start, list, show, cancel and retry runs.

use std::collections::BTreeMap;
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
use crate::client::arguments::{cancel_reason, parse_labels, parse_since, parse_time};
use crate::client::{Client, LogPage, Request, RunFilter, RunPage};
use crate::error::{Error, UsageKind};
use crate::protocol::{Priority, Timestamp};
use crate::run::Report;
use crate::spec::HumanDuration;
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
    /// Names and values by which the run can be found.
    #[serde(default)]
    labels: BTreeMap<String, String>,
    priority: Option<Priority>,
    /// Delays the start by a duration such as `48h`.
    after: Option<String>,
    /// Delays the start until an RFC 3339 time.
    at: Option<String>,
}

fn delayed(request: Request, after: Option<String>, at: Option<String>) -> Result<Request, String> {
    match (after, at) {
        (None, None) => Ok(request),
        (Some(after), None) => {
            Ok(request.after(HumanDuration::parse(&after).map_err(|why| format!("`after`: {why}"))?.0))
        }
        (None, Some(at)) => Ok(request.at(parse_time(&at).map_err(|why| format!("`at`: {why}"))?)),
        (Some(_), Some(_)) => Err("a run takes `after` or `at`, and this one has both".to_owned()),
    }
}

pub(super) fn no_input() -> Value {
    json!({})
}

pub(super) async fn submit(
    Connected(client): Connected,
    headers: HeaderMap,
    Body(Submission { target, input, session_id, labels, priority, after, at }, memory): Body<Submission>,
) -> ApiResult<Response> {
    let request = Request::new(&target, input).priority(priority.unwrap_or_default());
    let mut request = delayed(request, after, at).map_err(bad_request)?;
    for (name, value) in labels {
        request = request.label(name, value);
    }
    if let Some(session_id) = session_id {
        request = request.session(session_id);
    }
    let run = submit_with_headers(&client, request, &headers).await?;
    drop(memory);
    Ok(accepted_response(&client, &run, &target).await)
}

/// The id that the caller has chosen for a new run.
fn chosen_id(headers: &HeaderMap) -> ApiResult<Option<&str>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    // A URL cannot name a run whose id is `.` or `..`.
    let key = str::from_utf8(key.as_bytes()).ok().filter(|key| !matches!(*key, "." | ".."));
    Ok(Some(key.ok_or_else(|| bad_request("that Idempotency-Key cannot be the id of a run"))?))
}

/// Submits a request with the id and the trace that the headers give. Returns the run's id.
async fn submit_with_headers(client: &Client, mut request: Request, headers: &HeaderMap) -> ApiResult<String> {
    if let Some(id) = chosen_id(headers)? {
        request = request.id(id);
    }
    if let Some(parent) = headers.get("traceparent").and_then(|parent| parent.to_str().ok()) {
        request = request.traceparent(parent);
    }
    let explain = |error: Error| match error.usage_kind() {
        Some(UsageKind::InvalidInput) => ApiError::from(error.help("correct the input")),
        Some(UsageKind::Conflict) => error.help("give a new run another Idempotency-Key").into(),
        _ => error.into(),
    };
    Ok(client.submit(request).await.map_err(explain)?.run_id().to_owned())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Retry")]
pub(super) struct RetryBody {
    /// A step that runs again, with all that follow from it.
    from: Option<String>,
}

pub(super) async fn retry(
    Connected(client): Connected,
    Path(run): Path<String>,
    headers: HeaderMap,
    Body(RetryBody { from }, _): Body<RetryBody>,
) -> ApiResult<Response> {
    // The earlier run has the retry's target and input, so the request would join it.
    if chosen_id(&headers)? == Some(run.as_str()) {
        let cause = format!("the Idempotency-Key is the id of the retry, and `{run}` is that of the earlier run");
        return Err(ApiError::new(StatusCode::CONFLICT, cause, "give the retry a key of its own"));
    }
    let (_, earlier) = client.find(&run).await.map_err(ApiError::from_run_lookup)?;
    let request = client.retry_request(&run, earlier, from.as_deref()).await?;
    let target = request.target().to_owned();
    let retry = submit_with_headers(&client, request, &headers).await?;
    Ok(accepted_response(&client, &retry, &target).await)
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

/// The query is read as pairs, because `label` may be repeated.
pub(super) async fn list(
    Connected(client): Connected,
    Query(query): Query<Vec<(String, String)>>,
) -> ApiResult<Json<RunPage>> {
    let mut filter = RunFilter::new();
    let mut labels = Vec::new();
    let mut before = None;
    let mut limit = None;
    for (name, value) in query {
        let wrong = |why: &dyn std::fmt::Display| bad_request(format!("the parameter `{name}` is wrong: {why}"));
        let is_repeated = match name.as_str() {
            "status" => {
                filter.status.replace(serde_json::from_value(value.into()).map_err(|why| wrong(&why))?).is_some()
            }
            "target" => filter.target.replace(value).is_some(),
            "session_id" => filter.session.replace(value).is_some(),
            "since" => filter.since.replace(parse_since(&value).map_err(|why| wrong(&why))?.into()).is_some(),
            "until" => filter.until.replace(parse_since(&value).map_err(|why| wrong(&why))?.into()).is_some(),
            "before" => before.replace(value.parse::<u64>().map_err(|why| wrong(&why))?).is_some(),
            "limit" => limit.replace(value.parse::<usize>().map_err(|why| wrong(&why))?).is_some(),
            "label" => {
                labels.push(value);
                false
            }
            _ => return Err(wrong(&"use status, target, session_id, label, since, until, before or limit")),
        };
        if is_repeated {
            return Err(wrong(&"it is given twice"));
        }
    }
    filter.labels = parse_labels(&labels)?;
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
    let report = started.and_then(|started| started.task_report(&task)).ok_or_else(|| no_task(&run, &task))?;
    Ok(Json(report).into_response())
}

pub(super) fn no_task(run: &str, task: &str) -> ApiError {
    let cause = format!("run `{run}` has no task `{task}`");
    ApiError::new(StatusCode::NOT_FOUND, cause, "use the `task_id` of one of its results")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LogFilter {
    step: Option<String>,
    after: Option<String>,
}

pub(super) async fn logs(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(LogFilter { step, after }): Query<LogFilter>,
) -> ApiResult<Json<LogPage>> {
    Ok(Json(client.logs(&run, step.as_deref(), after.as_deref()).await.map_err(ApiError::from_run_lookup)?))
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
    client.cancel(&run, &cancel_reason(reason)).await.map_err(ApiError::from_run_lookup)?;
    let ending = client.watch(&run).await?.through_waits().finish();
    let respond = |report: Report| action_response(report.status.is_finished(), &report);
    match tokio::time::timeout(CANCEL_TIMEOUT, ending).await {
        Ok(ended) => Ok(respond(ended?)),
        Err(_) => Ok(client.with_report(&run, respond).await?),
    }
}
