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
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> Result<Self, Problem> {
        let limit = app.connected()?.project.system.limits.payload;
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
        }
        if !is_json && !bytes.is_empty() {
            let remedy = "send `Content-Type: application/json`";
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body is not marked as JSON", remedy));
        }
        let parsed = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes.as_slice() });
        parsed.map(Self).map_err(|error| malformed(format!("the body is wrong: {error}")))
    }
}
