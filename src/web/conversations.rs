//! The handlers that show what models were sent and have said, what one task has printed, and a run as one turn
//! of its session.

use serde::Deserialize;

use super::error::{ApiError, ApiResult};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use super::runs::no_task;
use crate::client::conversation::ConversationQuery;
use crate::client::{Client, LogPage};
use crate::run::conversation::exchange::RunExchange;
use crate::run::conversation::view::ConversationPage;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Part {
    #[serde(default)]
    from: u64,
    limit: Option<usize>,
    #[serde(default)]
    history: bool,
    #[serde(default)]
    text: bool,
}

pub(super) async fn of_team(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(part): Query<Part>,
) -> ApiResult<Json<ConversationPage>> {
    read(&client, &run, None, part).await
}

pub(super) async fn of_task(
    Connected(client): Connected,
    Path((run, task)): Path<(String, String)>,
    Query(part): Query<Part>,
) -> ApiResult<Json<ConversationPage>> {
    read(&client, &run, Some(&task), part).await
}

async fn read(client: &Client, run: &str, task: Option<&str>, part: Part) -> ApiResult<Json<ConversationPage>> {
    let limit = page_size(part.limit)?;
    let query = ConversationQuery { from: part.from, limit, with_history: part.history, with_text: part.text };
    let page = client.conversation(run, task, &query).await.map_err(ApiError::from_run_lookup)?;
    page.map(Json).ok_or_else(|| no_task(run, task.unwrap_or_default()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LogsPart {
    after: Option<String>,
}

pub(super) async fn task_logs(
    Connected(client): Connected,
    Path((run, task)): Path<(String, String)>,
    Query(LogsPart { after }): Query<LogsPart>,
) -> ApiResult<Json<LogPage>> {
    let page = client.task_logs(&run, &task, after.as_deref()).await.map_err(ApiError::from_run_lookup)?;
    page.map(Json).ok_or_else(|| no_task(&run, &task))
}

pub(super) async fn exchange(Connected(client): Connected, Path(run): Path<String>) -> ApiResult<Json<RunExchange>> {
    Ok(Json(client.exchange(&run).await.map_err(ApiError::from_run_lookup)?))
}
