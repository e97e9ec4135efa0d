//! What the topic `overview` lists.

use axum::routing::get;

use crate::client::overview::activity::Activity;
use crate::client::overview::queues::KeyQueues;

#[path = "../overview.rs"]
pub mod overview;

pub(super) fn routes() -> super::Routes {
    vec![
        ("/api/v1/activity", get(overview::activity)),
        ("/api/v1/keys", get(overview::key_queues)),
        ("/api/v1/keys/{key}", get(overview::key_queue)),
    ]
}

pub(super) fn files() -> super::Files {
    files!["activity.js", "bulk.js", "chart.js", "filters.js", "keys.js", "schedules.js"]
}

pub(super) fn schemas(generator: &mut schemars::SchemaGenerator) {
    generator.subschema_for::<Activity>();
    generator.subschema_for::<KeyQueues>();
}
