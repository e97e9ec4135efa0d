//! The handlers that signal and wake runs.

use axum::http::HeaderMap;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::body::Body;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path};
use super::runs::{action_response, no_input};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Signal {
    /// The payload, which becomes the output of the `wait_for` that takes the signal.
    #[serde(default = "no_input")]
    input: Value,
}

pub(super) async fn send(
    Connected(client): Connected,
    Path((run, name)): Path<(String, String)>,
    headers: HeaderMap,
    Body(Signal { input }, memory): Body<Signal>,
) -> ApiResult<Response> {
    let key = headers.get("idempotency-key").map(|key| str::from_utf8(key.as_bytes())).transpose();
    let key = key.map_err(|_| bad_request("the Idempotency-Key is not UTF-8"))?;
    let is_logged = client.signal(&run, &name, input, key).await.map_err(ApiError::from_run_lookup)?;
    drop(memory);
    Ok(client.with_report(&run, |report| action_response(is_logged, &report)).await?)
}

pub(super) async fn wake(Connected(client): Connected, Path(run): Path<String>) -> ApiResult<Response> {
    let is_logged = client.wake(&run).await.map_err(ApiError::from_run_lookup)?;
    Ok(client.with_report(&run, |report| action_response(is_logged, &report)).await?)
}
