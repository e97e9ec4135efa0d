//! Listing and settling approvals and escalations.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::api::Reply;
use super::extract::{Body, Connected, Path, malformed};
use super::problem::Problem;
use super::runs::acted;
use crate::client::{Answer, Client};
use crate::protocol::OPERATOR;

pub(super) async fn list(Connected(client): Connected) -> Reply {
    Ok(Json(json!({"waiting": client.open_waits().await?})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Verdict {
    reason: Option<String>,
    by: Option<String>,
}

pub(super) async fn approve(
    Connected(client): Connected,
    Path(id): Path<String>,
    Body(verdict): Body<Verdict>,
) -> Reply<Response> {
    settle(&client, &id, "approval", Answer::approve(), verdict).await
}

pub(super) async fn reject(
    Connected(client): Connected,
    Path(id): Path<String>,
    Body(verdict): Body<Verdict>,
) -> Reply<Response> {
    let reason = verdict.reason.clone().filter(|reason| !reason.trim().is_empty());
    let answer = Answer::reject(reason.ok_or_else(|| malformed("a rejection needs a `reason`"))?);
    settle(&client, &id, "approval", answer, verdict).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Resolution {
    action: Action,
    #[serde(default, deserialize_with = "even_null")]
    payload: Option<Value>,
    reason: Option<String>,
    by: Option<String>,
}

#[derive(Deserialize)]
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
    Body(Resolution { action, payload, reason, by }): Body<Resolution>,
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
    let report = client.report(run).await.map_err(Problem::unknown_run)?;
    let look = "look at the run to see where it stands";
    let Some(wait) = report.waiting.iter().find(|wait| wait.id == id) else {
        let cause = format!("{id} is not open: the run is {}", report.status);
        return Err(Problem::new(StatusCode::CONFLICT, cause, look));
    };
    if wait.kind != kind {
        let remedy = "approve or reject an approval, and resolve an escalation";
        return Err(Problem::new(StatusCode::BAD_REQUEST, format!("{id} is an {}", wait.kind), remedy));
    }
    // Without a name the log would get the login name of whoever started this server.
    let answer = verdict.reason.into_iter().fold(answer, Answer::reason).by(verdict.by.as_deref().unwrap_or(OPERATOR));
    let unfit = Problem::usage_as(StatusCode::BAD_REQUEST, "supply a payload that fits, retry or fail; it still waits");
    client.check_answer(wait, &answer).map_err(unfit)?;
    let is_logged = client.answer(wait, answer).await.map_err(Problem::usage_as(StatusCode::CONFLICT, look))?;
    Ok(acted(is_logged, &client.report(run).await?))
}
