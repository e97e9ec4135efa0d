//! The parts of a request. Unlike axum's own extractors, these refuse with a cause and a remedy, as JSON.

use std::time::Duration;

use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use super::App;
use super::problem::Problem;
use crate::client::Client;
use crate::error::Error;
use crate::memory::{Budget, LIGHT, MemoryLimits, Reservation, Weight};
use crate::protocol::Shape;

/// Room for what a body holds besides its payload.
const ENVELOPE: u64 = 64 * 1024;
const BODY_PAUSE: Duration = Duration::from_secs(30);

/// A client whose broker is there. Without one the refusal is quick, where a call would wait for its timeout.
pub(super) struct Connected(pub Client);

impl App {
    fn connected(&self) -> Result<Client, Problem> {
        let client = self.client.borrow().clone().filter(Client::is_connected);
        client.ok_or_else(|| Error::broker("the broker cannot be reached").help("try again; nothing is lost").into())
    }
}

impl FromRequestParts<App> for Connected {
    type Rejection = Problem;

    async fn from_request_parts(_: &mut Parts, app: &App) -> Result<Self, Problem> {
        app.connected().map(Self)
    }
}

pub(super) fn malformed(cause: impl Into<String>) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, cause, "correct the request; /api/v1/openapi.json describes it")
}

pub(super) struct Path<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<App> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Problem> {
        let found = extract::Path::<T>::from_request_parts(parts, app).await;
        found.map(|path| Self(path.0)).map_err(|rejection| malformed(rejection.body_text()))
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self, Problem> {
        let found = extract::Query::<T>::try_from_uri(&parts.uri);
        found.map(|query| Self(query.0)).map_err(|rejection| malformed(rejection.body_text()))
    }
}

/// The `limit` of a list.
pub(super) fn page_size(asked: Option<usize>) -> Result<usize, Problem> {
    match asked.unwrap_or(50) {
        limit @ 1..=1000 => Ok(limit),
        limit => Err(malformed(format!("`limit` is {limit}, and must be from 1 to 1000"))),
    }
}

/// A JSON body of bounded size. No body at all is `{}`.
///
/// It counts against the server's memory for as long as the [`Room`] is kept.
pub(super) struct Body<T>(pub T, pub Room);

pub(super) struct Room {
    _text: Option<Reservation>,
    _parsed: Option<Reservation>,
}

/// The memory for requests as they come in. A request takes from `text` and then from `parsed`, and may then go on to
/// load payloads, which have a budget of their own. Always in that order, so that none waits for another in a circle.
pub(super) struct BodyBudget {
    text: Budget,
    parsed: Budget,
}

impl BodyBudget {
    fn new(memory_limits: &MemoryLimits) -> Self {
        Self { text: Budget::new(memory_limits.budget / 4), parsed: Budget::new(memory_limits.budget / 4) }
    }
}

impl<T: DeserializeOwned> FromRequest<App> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> Result<Self, Problem> {
        let client = app.connected()?;
        let (limit, memory_limits) = (client.project.system.limits.payload, &client.bus.memory_limits);
        let (budget, mut text) = (app.bodies.get_or_init(|| BodyBudget::new(memory_limits)), None);
        let announced =
            request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let media =
            request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        let is_json = media.is_some_and(|media| media.trim().eq_ignore_ascii_case("application/json"));
        let stalled = |_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not come", "send the request again")
        };

        let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
        while let Some(chunk) = tokio::time::timeout(BODY_PAUSE, chunks.next()).await.map_err(stalled)? {
            bytes.extend_from_slice(&chunk.map_err(|error| malformed(format!("cannot read the body: {error}")))?);
            if bytes.len() as u64 > limit.0.saturating_add(ENVELOPE) {
                let cause = format!("the body is too large: `limits.payload` is {limit}");
                return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, cause, "send less, or raise the limit"));
            }
            if text.is_none() && bytes.len() as u64 > LIGHT {
                let most = announced.unwrap_or(u64::MAX).min(limit.0.saturating_add(ENVELOPE));
                text = Some(budget.text.reserve(most).await);
            }
        }
        if !is_json && !bytes.is_empty() {
            let remedy = "send `Content-Type: application/json`";
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body is not marked as JSON", remedy));
        }
        crate::json::check(&bytes).map_err(|unkept| unkept.into_error("the body is wrong"))?;
        let mut weight = Weight::default();
        let wrong = |error| malformed(format!("the body is wrong: {error}"));
        weight.add(bytes.len() as u64, Shape::of_text(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(wrong)?);
        memory_limits.admit(&weight).map_err(|why| {
            Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body {why}"),
                "send less, or give the server more memory",
            )
        })?;
        let room = Room {
            _text: text,
            _parsed: if weight.most() > LIGHT { Some(budget.parsed.reserve(weight.most()).await) } else { None },
        };
        let parsed = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes.as_slice() });
        parsed.map(|body| Self(body, room)).map_err(wrong)
    }
}
