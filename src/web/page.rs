//! Serves the files of the web page, which are embedded from `page/` with no build step. A new file must be listed
//! here.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::app::App;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        [$((concat!("/page/", $name), include_str!(concat!("page/", $name)))),*]
    };
}

/// The path and the text of each file.
fn files() -> impl Iterator<Item = (&'static str, &'static str)> {
    let files = files![
        "activity.js",
        "api.js",
        "bulk.js",
        "chart.js",
        "conversation.css",
        "conversation.js",
        "conversation/calls.js",
        "conversation/content.js",
        "conversation/exchange.js",
        "conversation/stream.js",
        "conversation/turns.js",
        "dom.js",
        "files.js",
        "filters.js",
        "fleet.js",
        "form.js",
        "format.js",
        "graph.css",
        "graph.js",
        "graph/card.js",
        "graph/fold.js",
        "graph/icons.js",
        "graph/keys.js",
        "graph/layout.js",
        "graph/nested.js",
        "graph/scene.js",
        "graph/tree.js",
        "graph/viewport.js",
        "icon.svg",
        "json.js",
        "keys.js",
        "logs.js",
        "main.js",
        "messages.js",
        "payload.css",
        "pictures.js",
        "replays.css",
        "replays.js",
        "replays/align.js",
        "replays/case.js",
        "replays/cases.js",
        "replays/diff.js",
        "replays/findings.js",
        "replays/summary.js",
        "run.css",
        "run.js",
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
        "runs.js",
        "schedules.js",
        "session.js",
        "start.js",
        "suspended.js",
        "theme.css",
        "timeline.js",
        "views.css",
        "waits.js",
    ];
    files.into_iter().chain([("/", include_str!("page/index.html"))])
}

pub(super) fn has_file(path: &str) -> bool {
    files().any(|(known, _)| known == path)
}

pub(super) fn router() -> Router<App> {
    let mut router = Router::new();
    for (path, text) in files() {
        let media = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        router = router.route(path, get(move || async move { ([(header::CONTENT_TYPE, media)], text) }));
    }
    router
}
