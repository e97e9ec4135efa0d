//! Listing and settling approvals and escalations.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::extract::{Body, Connected, Path, Query, malformed, page_size};
use super::problem::{Problem, Reply};
use super::runs::acted;
use crate::client::{Answer, Client};
use crate::error::{Error, ErrorKind, UsageKind};
use crate::protocol::OPERATOR;
use crate::run::{Report, Waiting};

/// A page ends early once it is this long.
const LONG_PAGE: usize = 8 << 20;

#[derive(Deserialize)]
pub(super) struct Page {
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

/// With no `limit` and no `after`, it lists them all.
pub(super) async fn list(Connected(client): Connected, Query(Page { limit, after }): Query<Page>) -> Reply<Response> {
    let is_paged = limit.is_some() || after.is_some();
    let mut page = client.wait_page(after.unwrap_or(0), if is_paged { page_size(limit)? } else { usize::MAX }).await?;
    if !is_paged {
        page.waits.sort_by_key(|(_, wait)| wait.since);
    }
    // Each is written as soon as it is loaded, so that only one payload at a time is parsed.
    let (mut body, mut next) = (br#"{"waiting":["#.to_vec(), None);
    for (number, (cursor, wait)) in page.waits.iter().enumerate() {
        body.extend((number > 0).then_some(b','));
        client
            .with_wait(wait, |waiting| serde_json::to_writer(&mut body, &waiting).expect("a wait is valid JSON"))
            .await?;
        next = (page.has_more || number + 1 < page.waits.len()).then_some(*cursor);
        if is_paged && body.len() > LONG_PAGE {
            break;
        }
    }
    body.extend(format!(r#"],"total":{},"next":{}}}"#, page.total, json!(next)).bytes());
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Approval")]
pub(super) struct Verdict {
    reason: Option<String>,
    by: Option<String>,
}

pub(super) async fn approve(
    Connected(client): Connected,
    Path(id): Path<String>,
    Body(verdict, _): Body<Verdict>,
) -> Reply<Response> {
    settle(&client, &id, "approval", Answer::approve(), verdict).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rejection {
    // Optional here, so that a missing reason and a blank one get the same error.
    #[schemars(required)]
    reason: Option<String>,
    by: Option<String>,
}

pub(super) async fn reject(
    Connected(client): Connected,
    Path(id): Path<String>,
    Body(Rejection { reason, by }, _): Body<Rejection>,
) -> Reply<Response> {
    let verdict = Verdict { reason, by };
    let reason = verdict.reason.clone().filter(|reason| !reason.trim().is_empty());
    let answer = Answer::reject(reason.ok_or_else(|| malformed("a rejection needs a `reason`"))?);
    settle(&client, &id, "approval", answer, verdict).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Resolution {
    action: Action,
    /// With `supply`, and with no other action.
    #[serde(default, deserialize_with = "even_null")]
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

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

pub(super) async fn resolve(
    Connected(client): Connected,
    Path(id): Path<String>,
    Body(Resolution { action, payload, reason, by }, _room): Body<Resolution>,
) -> Reply<Response> {
    let answer = match (action, payload) {
        (Action::Supply, Some(payload)) => Answer::supply(payload),
        (Action::Retry, None) => Answer::retry(),
        (Action::Accept, None) => Answer::approve(),
        (Action::Fail, None) => Answer::fail(),
        _ => return Err(malformed("the action `supply` needs a `payload`, and no other takes one")),
    };
    settle(&client, &id, "escalation", answer, Verdict { reason, by }).await
}

async fn settle(client: &Client, id: &str, kind: &str, answer: Answer, verdict: Verdict) -> Reply<Response> {
    let Some((run, _)) = id.rsplit_once(':').filter(|(_, number)| number.parse::<u32>().is_ok()) else {
        let cause = format!("`{id}` is not the id of a wait");
        return Err(Problem::new(StatusCode::NOT_FOUND, cause, "use an `id` from the run's `waiting`"));
    };
    let look_up = |report: Report| {
        let wait = report.waiting.into_iter().find(|wait| wait.id == id);
        (report.status, wait.map(|wait| Waiting { payload: Value::Null, ..wait }))
    };
    let (status, wait) = client.with_report(run, look_up).await.map_err(Problem::unknown_run)?;
    let look = "look at the run to see where it stands";
    let Some(wait) = &wait else {
        let cause = format!("{id} is not open: the run is {status}");
        return Err(Problem::new(StatusCode::CONFLICT, cause, look));
    };
    if wait.kind != kind {
        let remedy = "approve or reject an approval, and resolve an escalation";
        return Err(Problem::new(StatusCode::BAD_REQUEST, format!("{id} is an {}", wait.kind), remedy));
    }
    // Without a name the log would get the login name of whoever started this server.
    let answer = verdict.reason.into_iter().fold(answer, Answer::reason).by(verdict.by.as_deref().unwrap_or(OPERATOR));
    let explain = |error: Error| match error.usage_kind() {
        Some(UsageKind::Conflict) => Problem::from(error.help(look)),
        Some(UsageKind::NotFound) => Problem::unknown_run(error),
        _ if error.kind() == ErrorKind::Usage => {
            error.help("supply a payload that fits, retry or fail; it still waits").into()
        }
        _ => error.into(),
    };
    let is_logged = client.answer(wait, answer).await.map_err(explain)?;
    Ok(client.with_report(run, |report| acted(is_logged, &report)).await?)
}
