//! The handlers that give a run in parts. Unlike the report, none of them costs more as the run gains results.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use crate::client::Client;
use crate::client::outline::{OpenWaits, ReadRun};
use crate::protocol::Timestamp;
use crate::run::Run;
use crate::run::view::outline::detail::Detail;
use crate::run::view::outline::items::{ItemPage, STATUSES};
use crate::run::view::outline::timeline::TimelinePage;
use crate::run::view::outline::{DecisionPage, Outline, UnitId, Window};
use crate::telemetry::trace_link;

async fn read(client: &Client, run: &str) -> ApiResult<Option<ReadRun>> {
    client.read_run(run).await.map_err(ApiError::from_run_lookup)
}

fn window(offset: Option<usize>, limit: Option<usize>) -> ApiResult<Window> {
    Ok(Window { offset: offset.unwrap_or(0), limit: page_size(limit)? })
}

fn not_found(cause: String) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, cause, "look at the run's outline to see what it has")
}

fn no_step(step: &str) -> ApiError {
    not_found(format!("the run has no step `{step}`"))
}

/// The step or the item that a query names. It is `None` if the query is about the run as a whole.
fn find_unit(run: Option<&Run>, step: Option<&str>, item: Option<usize>) -> ApiResult<Option<UnitId>> {
    let Some(step) = step else {
        return if item.is_some() { Err(bad_request("`item` needs a `step`")) } else { Ok(None) };
    };
    let (run, index) = run.and_then(|run| Some((run, run.find_step(step)?))).ok_or_else(|| no_step(step))?;
    let no_item = || not_found(format!("the step `{step}` has no item {}", item.unwrap_or_default()));
    run.find_unit(index, item).map(Some).ok_or_else(no_item)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OutlineQuery {
    from: Option<usize>,
}

pub(super) async fn outline(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(OutlineQuery { from }): Query<OutlineQuery>,
) -> ApiResult<Json<Outline>> {
    let outline = match read(&client, &run).await? {
        Some(started) => started.outline(from.unwrap_or(0), Timestamp::now()),
        None => client.with_report(&run, |report| Outline::before_start(report, Timestamp::now())).await?,
    };
    Ok(Json(outline.with_trace_url(trace_link)))
}

pub(super) async fn waits(Connected(client): Connected, Path(run): Path<String>) -> ApiResult<Response> {
    let respond = |open: &OpenWaits| Json(open).into_response();
    match read(&client, &run).await? {
        Some(run) => Ok(client.with_open_waits(&run, respond).await?),
        None => Ok(respond(&OpenWaits::default())),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ItemQuery {
    step: String,
    status: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

pub(super) async fn items(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(ItemQuery { step, status, offset, limit }): Query<ItemQuery>,
) -> ApiResult<Json<ItemPage>> {
    let window = window(offset, limit)?;
    if let Some(status) = status.as_deref().filter(|status| !STATUSES.contains(status)) {
        return Err(bad_request(format!("`status` is `{status}`, and must be one of {}", STATUSES.join(", "))));
    }
    let run = read(&client, &run).await?.ok_or_else(|| no_step(&step))?;
    let index = run.find_step(&step).ok_or_else(|| no_step(&step))?;
    Ok(Json(run.item_page(index, status.as_deref(), window)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TimelineQuery {
    step: Option<String>,
    item: Option<usize>,
    offset: Option<usize>,
    limit: Option<usize>,
}

pub(super) async fn timeline(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(TimelineQuery { step, item, offset, limit }): Query<TimelineQuery>,
) -> ApiResult<Json<TimelinePage>> {
    let window = window(offset, limit)?;
    let run = read(&client, &run).await?;
    let parent = find_unit(run.as_deref(), step.as_deref(), item)?;
    Ok(Json(run.map(|run| run.timeline_page(parent, window)).unwrap_or_default()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DecisionQuery {
    offset: Option<usize>,
    limit: Option<usize>,
}

pub(super) async fn decisions(
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(DecisionQuery { offset, limit }): Query<DecisionQuery>,
) -> ApiResult<Json<DecisionPage>> {
    let window = window(offset, limit)?;
    Ok(Json(read(&client, &run).await?.map(|run| run.decision_page(window)).unwrap_or_default()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DetailQuery {
    step: Option<String>,
    item: Option<usize>,
    attempt: Option<usize>,
    #[serde(default)]
    whole: bool,
}

pub(super) async fn detail(
    Connected(client): Connected,
    Path(run_id): Path<String>,
    Query(DetailQuery { step, item, attempt, whole }): Query<DetailQuery>,
) -> ApiResult<Response> {
    if step.is_none() && attempt.is_some() {
        return Err(bad_request("`attempt` needs a `step`"));
    }
    let started = read(&client, &run_id).await?;
    let run = started.as_deref();
    let no_attempt = || not_found(format!("attempt {} is not one of that step", attempt.unwrap_or_default()));
    let detail = match (run, find_unit(run, step.as_deref(), item)?) {
        (Some(run), Some(at)) => run.unit_detail(at, attempt).ok_or_else(no_attempt)?,
        (Some(run), None) => run.run_detail(),
        (None, _) => client.with_report(&run_id, Detail::before_start).await?,
    };
    Ok(client.with_detail(run, detail, whole, |detail| Json(detail).into_response()).await?)
}
