//! The handlers that cancel or retry all the runs that match a filter.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::Body;
use super::error::{ApiResult, bad_request};
use super::extract::Connected;
use super::json::Json;
use crate::client::arguments::{cancel_reason, parse_since};
use crate::client::{Bulk, BulkResult, RunFilter};
use crate::protocol::Timestamp;
use crate::run::RunStatus;

/// A run must match every key that is given, and at least one must be.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RunFilter")]
struct Filter {
    status: Option<RunStatus>,
    target: Option<String>,
    session_id: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// A duration before now, such as `1d`, or an RFC 3339 time.
    since: Option<String>,
    /// Likewise. Only runs that were submitted before it match.
    until: Option<String>,
}

impl Filter {
    fn read(self) -> ApiResult<RunFilter> {
        let Self { status, target, session_id, labels, since, until } = self;
        let since = read_time("since", since)?;
        let until = read_time("until", until)?;
        Ok(RunFilter { status, target, session: session_id, labels, since, until, ..RunFilter::new() })
    }
}

fn read_time(key: &str, text: Option<String>) -> ApiResult<Option<Timestamp>> {
    let Some(text) = text else { return Ok(None) };
    Ok(Some(parse_since(&text).map_err(|why| bad_request(format!("`{key}`: {why}")))?.into()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BulkCancel {
    filter: Filter,
    reason: Option<String>,
    /// Without this, the runs are only counted.
    #[serde(default)]
    confirm: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BulkRetry {
    filter: Filter,
    /// A step that runs again, with all that follow from it.
    from: Option<String>,
    /// Also retries the runs that an earlier retry by filter has made.
    #[serde(default)]
    again: bool,
    /// Without this, the runs are only counted.
    #[serde(default)]
    confirm: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct BulkResults {
    matched: usize,
    /// Oldest first. It is empty without `confirm`.
    runs: Vec<BulkResult>,
    /// The filter's `since`, as a time.
    since: Option<Timestamp>,
    /// The filter's `until` as a time, or else the time of the search. Confirm a count with this and `since` in the
    /// filter, and runs that are submitted in the meantime are left alone.
    until: Timestamp,
}

pub(super) async fn cancel(
    Connected(client): Connected,
    Body(BulkCancel { filter, reason, confirm }, _): Body<BulkCancel>,
) -> ApiResult<Json<BulkResults>> {
    let filter = filter.read()?;
    respond(client.bulk_cancel(&filter, &cancel_reason(reason)).await?, &filter, confirm).await
}

pub(super) async fn retry(
    Connected(client): Connected,
    Body(BulkRetry { filter, from, again, confirm }, _): Body<BulkRetry>,
) -> ApiResult<Json<BulkResults>> {
    let filter = filter.read()?;
    let bulk = client.bulk_retry(&filter, from.as_deref()).await?;
    respond(if again { bulk.again() } else { bulk }, &filter, confirm).await
}

async fn respond(bulk: Bulk, filter: &RunFilter, confirm: bool) -> ApiResult<Json<BulkResults>> {
    // A submit is dated by another clock, which may be ahead. And a time is written without its microseconds.
    let after_last_submit = bulk.last_submit().unwrap_or_default() + Duration::from_millis(1);
    let until = filter.until.unwrap_or_else(|| Timestamp::now().max(after_last_submit));
    let runs = if confirm { bulk.apply(|_| ()).await? } else { Vec::new() };
    Ok(Json(BulkResults { matched: bulk.run_ids().count(), runs, since: filter.since, until }))
}
