//! The handlers that cancel or retry all the runs that match a filter.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::Body;
use super::error::{ApiResult, bad_request};
use super::extract::Connected;
use super::json::Json;
use crate::client::arguments::{cancel_reason, parse_since};
use crate::client::{Bulk, BulkResult, RunFilter};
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
}

impl Filter {
    fn read(self) -> ApiResult<RunFilter> {
        let Self { status, target, session_id, labels, since } = self;
        let since =
            since.as_deref().map(parse_since).transpose().map_err(|why| bad_request(format!("`since`: {why}")))?;
        Ok(RunFilter { status, target, session: session_id, labels, since: since.map(Into::into), ..RunFilter::new() })
    }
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
}

pub(super) async fn cancel(
    Connected(client): Connected,
    Body(BulkCancel { filter, reason, confirm }, _): Body<BulkCancel>,
) -> ApiResult<Json<BulkResults>> {
    respond(client.bulk_cancel(&filter.read()?, &cancel_reason(reason)).await?, confirm).await
}

pub(super) async fn retry(
    Connected(client): Connected,
    Body(BulkRetry { filter, from, again, confirm }, _): Body<BulkRetry>,
) -> ApiResult<Json<BulkResults>> {
    let bulk = client.bulk_retry(&filter.read()?, from.as_deref()).await?;
    respond(if again { bulk.again() } else { bulk }, confirm).await
}

async fn respond(bulk: Bulk, confirm: bool) -> ApiResult<Json<BulkResults>> {
    let runs = if confirm { bulk.apply(|_| ()).await? } else { Vec::new() };
    Ok(Json(BulkResults { matched: bulk.run_ids().count(), runs }))
}
