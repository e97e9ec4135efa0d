//! The handlers that list, run, pause and resume schedules.

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;

use super::error::{ApiError, ApiResult};
use super::extract::{Connected, Path};
use super::json::Json;
use super::runs::accepted_response;
use crate::client::{Client, ScheduleReport};
use crate::spec::Schedule;

#[derive(Serialize, JsonSchema)]
pub(super) struct Schedules {
    schedules: Vec<ScheduleReport>,
}

pub(super) async fn list(Connected(client): Connected) -> ApiResult<Json<Schedules>> {
    Ok(Json(Schedules { schedules: client.schedules().await? }))
}

pub(super) async fn run(Connected(client): Connected, Path(name): Path<String>) -> ApiResult<Response> {
    let schedule = find(&client, &name)?;
    let run = client.run_schedule(&name).await?.run_id().to_owned();
    Ok(accepted_response(&client, &run, &schedule.target).await)
}

pub(super) async fn pause(Connected(client): Connected, Path(name): Path<String>) -> ApiResult<Json<ScheduleReport>> {
    find(&client, &name)?;
    Ok(Json(client.pause_schedule(&name).await?))
}

pub(super) async fn resume(Connected(client): Connected, Path(name): Path<String>) -> ApiResult<Json<ScheduleReport>> {
    find(&client, &name)?;
    Ok(Json(client.resume_schedule(&name).await?))
}

fn find<'a>(client: &'a Client, name: &str) -> ApiResult<&'a Schedule> {
    client.project.system.schedule(name).map_err(|error| ApiError::from(error).with_status(StatusCode::NOT_FOUND))
}
