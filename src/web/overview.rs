//! The handlers for the queues of keys, and for what the agents have done in the last day.

use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use crate::client::overview::activity::Activity;
use crate::client::overview::queues::{KeyQueue, KeyQueues};

pub(super) async fn activity(State(app): State<App>, Connected(client): Connected) -> ApiResult<Json<Activity>> {
    Ok(Json(client.activity(&app.activity).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueuePage {
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
}

pub(super) async fn key_queues(
    State(app): State<App>,
    Connected(client): Connected,
    Query(page): Query<QueuePage>,
) -> ApiResult<Json<KeyQueues>> {
    Ok(Json(client.key_queues(&app.key_texts, page.offset, page_size(page.limit)?).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TicketPage {
    after: Option<u64>,
    limit: Option<usize>,
}

pub(super) async fn key_queue(
    State(app): State<App>,
    Connected(client): Connected,
    Path(id): Path<String>,
    Query(page): Query<TicketPage>,
) -> ApiResult<Json<KeyQueue>> {
    let queue = client.key_queue(&app.key_texts, &id, page.after, page_size(page.limit)?).await?;
    queue.map(Json).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "no run has this key or waits for it", "see the list of keys for others")
    })
}
