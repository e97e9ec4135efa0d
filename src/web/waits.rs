//! The handlers that list and settle approvals, questions and escalations.

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::body::Body;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query, page_size};
use super::runs::action_response;
use crate::client::{Answer, Client};
use crate::error::{Error, ErrorKind, UsageKind};
use crate::protocol::OPERATOR;
use crate::run::{Report, WaitKind, Waiting};

/// A page ends early once its body has more than this many bytes.
const MAX_PAGE_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
pub(super) struct PageQuery {
    limit: Option<usize>,
    after: Option<u64>,
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "`list` writes this shape piece by piece, to bound its memory")]
pub(super) struct Waits {
    waiting: Vec<Waiting>,
    /// On all pages.
    total: u64,
    /// The `after` of the next page.
    next: Option<u64>,
}

/// Lists a page of the open waits. With no `limit` and no `after`, it lists them all.
pub(super) async fn list(
    Connected(client): Connected,
    Query(PageQuery { limit, after }): Query<PageQuery>,
) -> ApiResult<Response> {
    let is_paged = limit.is_some() || after.is_some();
    let limit = if is_paged { page_size(limit)? } else { usize::MAX };
    let mut page = client.wait_page(after.unwrap_or(0), limit).await?;
    if !is_paged {
        page.waits.sort_by_key(|(_, wait)| wait.since);
    }
    // Each wait is written as soon as it is loaded, so that only one payload at a time is parsed.
    let mut body = br#"{"waiting":["#.to_vec();
    let mut next = None;
    for (number, (cursor, wait)) in page.waits.iter().enumerate() {
        let write = |waiting| {
            if !body.ends_with(b"[") {
                body.push(b',');
            }
            serde_json::to_writer(&mut body, &waiting).expect("a wait is valid JSON");
        };
        if client.with_wait(wait, write).await?.is_none() {
            page.total = page.total.saturating_sub(1);
        }
        next = (page.has_more || number + 1 < page.waits.len()).then_some(*cursor);
        if is_paged && body.len() > MAX_PAGE_BYTES {
            break;
        }
    }
    body.extend(format!(r#"],"total":{},"next":{}}}"#, page.total, json!(next)).bytes());
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// What any answer may have for the log.
struct Verdict {
    reason: Option<String>,
    by: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Approval {
    /// For a tool call: the arguments to use in place of the model's, which must fit the wait's `schema`.
    #[serde(default, deserialize_with = "keep_null")]
    input: Option<Value>,
    reason: Option<String>,
    by: Option<String>,
}

pub(super) async fn approve(
    Connected(client): Connected,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(Approval { input, reason, by }, _memory): Body<Approval>,
) -> ApiResult<Response> {
    let answer = input.map_or_else(Answer::approve, Answer::approve_with);
    settle(&client, &id, &headers, "approval", answer, Verdict { reason, by }).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rejection {
    // The field is optional for serde, so that a missing reason and a blank one get the same error.
    #[schemars(required)]
    reason: Option<String>,
    by: Option<String>,
}

pub(super) async fn reject(
    Connected(client): Connected,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(Rejection { reason, by }, _): Body<Rejection>,
) -> ApiResult<Response> {
    let verdict = Verdict { reason, by };
    let reason = verdict.reason.clone().filter(|reason| !reason.trim().is_empty());
    let answer = Answer::reject(reason.ok_or_else(|| bad_request("a rejection needs a `reason`"))?);
    settle(&client, &id, &headers, "approval", answer, verdict).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Answer")]
pub(super) struct AnswerBody {
    /// The answer, which must fit the question's `schema`.
    // With a function of its own, serde refuses a missing answer. It would otherwise read that as null.
    #[serde(deserialize_with = "Value::deserialize")]
    input: Value,
    by: Option<String>,
}

pub(super) async fn answer(
    Connected(client): Connected,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(AnswerBody { input, by }, _memory): Body<AnswerBody>,
) -> ApiResult<Response> {
    settle(&client, &id, &headers, "question", Answer::value(input), Verdict { reason: None, by }).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Resolution {
    action: Action,
    /// With `supply`, and with no other action.
    #[serde(default, deserialize_with = "keep_null")]
    payload: Option<Value>,
    reason: Option<String>,
    by: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    Retry,
    Supply,
    Accept,
    Fail,
}

/// Reads `null` as `Some(Value::Null)`, since null is a payload that a person may supply.
fn keep_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

pub(super) async fn resolve(
    Connected(client): Connected,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(Resolution { action, payload, reason, by }, _memory): Body<Resolution>,
) -> ApiResult<Response> {
    let answer = match (action, payload) {
        (Action::Supply, Some(payload)) => Answer::supply(payload),
        (Action::Retry, None) => Answer::retry(),
        (Action::Accept, None) => Answer::approve(),
        (Action::Fail, None) => Answer::fail(),
        _ => return Err(bad_request("the action `supply` needs a `payload`, and no other takes one")),
    };
    settle(&client, &id, &headers, "escalation", answer, Verdict { reason, by }).await
}

/// Gives `answer` to the wait `id`, if that wait is open and is of the given `kind`.
async fn settle(
    client: &Client,
    id: &str,
    headers: &HeaderMap,
    kind: &str,
    answer: Answer,
    verdict: Verdict,
) -> ApiResult<Response> {
    let key = headers.get("idempotency-key").map(|key| key.as_bytes());
    let Some((run, number)) = id.rsplit_once(':').and_then(|(run, number)| Some((run, number.parse().ok()?))) else {
        let cause = format!("`{id}` is not the id of a wait");
        return Err(ApiError::new(StatusCode::NOT_FOUND, cause, "use an `id` from the run's `waiting`"));
    };
    let look_up = |report: Report| {
        let wait = report.waiting.into_iter().find(|wait| wait.id == id);
        (report.status, wait.map(|wait| Waiting { payload: Value::Null, ..wait }))
    };
    let (status, wait) = client.with_report(run, look_up).await.map_err(ApiError::from_run_lookup)?;
    let see_run = "look at the run to see where it stands";
    let Some(wait) = &wait else {
        if let Some(key) = key
            && client.has_answered(run, number, key).await?
        {
            return Ok(client.with_report(run, |report| action_response(true, &report)).await?);
        }
        let cause = format!("{id} is not open: the run is {status}");
        return Err(ApiError::new(StatusCode::CONFLICT, cause, see_run));
    };
    if wait.kind != kind {
        let remedy = "approve or reject an approval, answer a question, and resolve an escalation";
        let article = if wait.kind == "question" { "a" } else { "an" };
        return Err(ApiError::new(StatusCode::BAD_REQUEST, format!("{id} is {article} {}", wait.kind), remedy));
    }
    let answer = match verdict.reason {
        Some(reason) => answer.reason(reason),
        None => answer,
    };
    // Without a name, the log would get the login name of whoever started this server.
    let answer = answer.by(verdict.by.as_deref().unwrap_or(OPERATOR)).key(key);
    let explain = |error: Error| match error.usage_kind() {
        Some(UsageKind::Conflict) => ApiError::from(error.help(see_run)),
        Some(UsageKind::NotFound) => ApiError::from_run_lookup(error),
        _ if error.kind() == ErrorKind::Usage => {
            let remedy = match wait.wait_kind {
                WaitKind::Question => "correct the answer; the question is still open",
                WaitKind::ApproveCall => "correct the `input`; the call still waits",
                WaitKind::ApproveInput | WaitKind::ApproveOutput => "only a tool call takes an `input`; it still waits",
                WaitKind::UndoFailed | WaitKind::ChangedOperation => "retry, accept or fail; it still waits",
                WaitKind::UnreadableResult => "retry or fail; it still waits",
                _ => "supply a payload that fits, retry or fail; it still waits",
            };
            error.help(remedy).into()
        }
        _ => error.into(),
    };
    let is_logged = client.answer(wait, answer).await.map_err(explain)?;
    Ok(client.with_report(run, |report| action_response(is_logged, &report)).await?)
}
