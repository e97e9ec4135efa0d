//! What the topic `run` lists.

use axum::routing::get;

use crate::client::outline::OpenWaits;
use crate::run::view::outline::detail::Detail;
use crate::run::view::outline::items::ItemPage;
use crate::run::view::outline::timeline::TimelinePage;
use crate::run::view::outline::{DecisionPage, Outline};
use crate::web::events;

#[path = "../outline.rs"]
pub mod outline;

pub(super) fn routes() -> super::Routes {
    vec![
        ("/api/v1/runs/{run}/outline", get(outline::outline)),
        ("/api/v1/runs/{run}/waits", get(outline::waits)),
        ("/api/v1/runs/{run}/items", get(outline::items)),
        ("/api/v1/runs/{run}/timeline", get(outline::timeline)),
        ("/api/v1/runs/{run}/decisions", get(outline::decisions)),
        ("/api/v1/runs/{run}/detail", get(outline::detail)),
        ("/api/v1/runs/{run}/changes", get(events::changes)),
    ]
}

pub(super) fn files() -> super::Files {
    files![
        "run/actions.js",
        "run/attempts.js",
        "run/bars.js",
        "run/choice.js",
        "run/decisions.js",
        "run/details.js",
        "run/header.js",
        "run/items.js",
        "run/loader.js",
        "run/pages.js",
        "run/panel.js",
        "run/rows.js",
    ]
}

pub(super) fn schemas(generator: &mut schemars::SchemaGenerator) {
    generator.subschema_for::<Outline>();
    generator.subschema_for::<OpenWaits>();
    generator.subschema_for::<ItemPage>();
    generator.subschema_for::<TimelinePage>();
    generator.subschema_for::<DecisionPage>();
    generator.subschema_for::<Detail>();
}
