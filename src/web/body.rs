//! The extractor for a JSON request body, which bounds the body's size and counts it against the server's memory.

use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use super::app::{App, BodyBudget};
use super::error::{ApiError, bad_request};
use crate::memory::{Budget, MemoryEstimate, Reservation, UNBUDGETED_BYTES};
use crate::protocol::Shape;
use crate::spec::Size;

/// How many bytes a body may have beyond `limits.payload`, for the fields around its payload.
const ENVELOPE_BYTES: u64 = 64 * 1024;
/// How long to wait for the next chunk of a body.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to go on reading a body that is too large.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// A JSON body of bounded size. An empty body is read as `{}`.
///
/// The body counts against the server's memory for as long as the handler keeps the [`BodyMemory`].
pub(super) struct Body<T>(pub T, pub BodyMemory);

/// The memory that is reserved for one body. A small body needs no reservation.
pub(super) struct BodyMemory {
    _text: Option<Reservation>,
    _parsed: Option<Reservation>,
}

impl<T: DeserializeOwned> FromRequest<App> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &App) -> Result<Self, ApiError> {
        let client = app.connected_client()?;
        let memory_limits = &client.bus.memory_limits;
        let budget = app.body_budget.get_or_init(|| BodyBudget::new(memory_limits));
        let is_json = is_marked_as_json(request.headers());

        let (text_memory, bytes) = read_body(request, client.project.system.limits.payload, &budget.text).await?;
        if !is_json && !bytes.is_empty() {
            let remedy = "send `Content-Type: application/json`";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body is not marked as JSON", remedy));
        }
        crate::json::check(&bytes).map_err(|lossy| lossy.into_error("the body is wrong"))?;

        let text: &[u8] = if bytes.is_empty() { b"{}" } else { &bytes };
        let invalid = |error| bad_request(format!("the body is wrong: {error}"));
        let mut weight = MemoryEstimate::default();
        weight.add(bytes.len() as u64, Shape::of_text(text).map_err(invalid)?);
        memory_limits.admit(&weight).map_err(|why| {
            let remedy = "send less, or give the server more memory";
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body {why}"), remedy)
        })?;
        let memory = BodyMemory {
            _text: text_memory,
            _parsed: if weight.with_all_parsed() > UNBUDGETED_BYTES {
                Some(budget.parsed.reserve(weight.with_all_parsed()).await)
            } else {
                None
            },
        };
        let body = serde_json::from_slice(text).map_err(invalid)?;
        Ok(Self(body, memory))
    }
}

fn is_marked_as_json(headers: &HeaderMap) -> bool {
    let media_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json"))
}

/// Reads the bytes of a body. As soon as the body is no longer small, this reserves memory for all of it: its announced
/// length, or else the largest length that is allowed.
async fn read_body(request: Request, limit: Size, budget: &Budget) -> Result<(Option<Reservation>, Vec<u8>), ApiError> {
    let max_length = limit.0.saturating_add(ENVELOPE_BYTES);
    let announced = request.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let stalled =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not come", "send the request again");

    let mut reservation = None;
    let mut chunks = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = tokio::time::timeout(CHUNK_TIMEOUT, chunks.next()).await.map_err(stalled)? {
        bytes.extend_from_slice(&chunk.map_err(|error| bad_request(format!("cannot read the body: {error}")))?);
        if bytes.len() as u64 > max_length {
            // Some clients drop the answer if the connection closes while they are still sending.
            drop((bytes, reservation));
            let discard_rest = async { while let Some(Ok(_)) = chunks.next().await {} };
            let _ = tokio::time::timeout(DISCARD_TIMEOUT, discard_rest).await;
            let cause = format!("the body is too large: `limits.payload` is {limit}");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, cause, "send less, or raise the limit"));
        }
        if reservation.is_none() && bytes.len() as u64 > UNBUDGETED_BYTES {
            reservation = Some(budget.reserve(announced.unwrap_or(u64::MAX).min(max_length)).await);
        }
    }
    Ok((reservation, bytes))
}
