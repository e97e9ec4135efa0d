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
        "api.js",
        "dom.js",
        "files.js",
        "fleet.js",
        "form.js",
        "format.js",
        "graph.js",
        "icon.svg",
        "json.js",
        "main.js",
        "messages.js",
        "run.js",
        "runs.js",
        "start.js",
        "suspended.js",
        "theme.css",
        "timeline.js",
        "views.css",
        "waits.js",
        "payload.css",
        "graph.css",
        "run.css",
        "conversation.css",
        "replays.css",
    ];
    files.into_iter().chain(super::added::files()).chain([("/", include_str!("page/index.html"))])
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
