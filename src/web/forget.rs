//! The handler that erases runs and sessions.

use schemars::JsonSchema;
use serde::Deserialize;

use super::body::Body;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::Connected;
use super::json::Json;
use crate::client::{Forget, Forgotten};
use crate::protocol::Labels;

/// It has exactly one of `run_id`, `session_id` and `labels`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ForgetRequest {
    /// One run.
    run_id: Option<String>,
    /// Every run of this session, and the session's state and history.
    session_id: Option<String>,
    /// Every run that has all of these labels.
    labels: Option<Labels>,
    /// Erases them, for good. Without it, the answer only lists them.
    #[serde(default)]
    confirm: bool,
}

pub(super) async fn forget(
    Connected(client): Connected,
    Body(ForgetRequest { run_id, session_id, labels, confirm }, _): Body<ForgetRequest>,
) -> ApiResult<Json<Forgotten>> {
    let what = match (run_id, session_id, labels) {
        (Some(run), None, None) => Forget::run(run),
        (None, Some(session), None) => Forget::session(session),
        (None, None, Some(labels)) => Forget::labels(labels),
        _ => return Err(bad_request("the body needs exactly one of `run_id`, `session_id` and `labels`")),
    };
    let what = if confirm { what } else { what.dry_run() };
    Ok(Json(client.forget(what).await.map_err(ApiError::from_run_lookup)?))
}
