//! The handlers that show what `muster replay` has found.

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use crate::client::replay::{Case, CaseDetail, Finding, ReplayReport};
use crate::error::{Error, UsageKind};
use crate::text::suggest;

#[derive(Serialize, JsonSchema)]
pub(super) struct Replays {
    /// Newest first.
    replays: Vec<ReplayReport>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CaseFilter {
    finding: Option<String>,
    field: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ReplayCases {
    /// The worst first.
    cases: Vec<Case>,
    /// How many match the filter.
    total: usize,
}

pub(super) async fn list(Connected(client): Connected) -> ApiResult<Json<Replays>> {
    Ok(Json(Replays { replays: client.replays().await? }))
}

pub(super) async fn show(Connected(client): Connected, Path(id): Path<String>) -> ApiResult<Json<ReplayReport>> {
    Ok(Json(client.replay_report(&id).await.map_err(lookup_error)?))
}

pub(super) async fn cases(
    Connected(client): Connected,
    Path(id): Path<String>,
    Query(filter): Query<CaseFilter>,
) -> ApiResult<Json<ReplayCases>> {
    let limit = page_size(filter.limit)?;
    let names: Vec<String> = Finding::ALL.iter().map(ToString::to_string).chain(["same".to_owned()]).collect();
    if let Some(unknown) = filter.finding.as_ref().filter(|finding| !names.contains(finding)) {
        return Err(bad_request(format!("there is no finding `{unknown}`; {}", suggest(unknown, &names))));
    }
    let has_finding = |case: &Case| match filter.finding.as_deref() {
        None => true,
        Some("same") => case.findings.is_empty(),
        Some(name) => case.findings.iter().any(|finding| finding.to_string() == name),
    };
    let mut cases = client.replay_cases(&id).await.map_err(lookup_error)?;
    cases.retain(|case| has_finding(case) && filter.field.as_ref().is_none_or(|field| case.fields.contains(field)));
    let total = cases.len();
    Ok(Json(ReplayCases { cases: cases.into_iter().skip(filter.offset.unwrap_or(0)).take(limit).collect(), total }))
}

pub(super) async fn case(
    Connected(client): Connected,
    Path((id, run)): Path<(String, String)>,
) -> ApiResult<Json<CaseDetail>> {
    Ok(Json(client.replay_case(&id, &run).await.map_err(lookup_error)?))
}

fn lookup_error(error: Error) -> ApiError {
    match error.usage_kind() {
        Some(UsageKind::NotFound) => ApiError::from(error).with_status(StatusCode::NOT_FOUND),
        _ => error.into(),
    }
}
