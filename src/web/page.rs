//! The files of the web page, as they are in `page/`.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::App;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        [$((concat!("/page/", $name), include_str!(concat!("page/", $name)))),*]
    };
}

pub(super) fn router() -> Router<App> {
    let files = files![
        "api.js",
        "dom.js",
        "fleet.js",
        "format.js",
        "graph.js",
        "icon.svg",
        "json.js",
        "main.js",
        "messages.js",
        "run.js",
        "runs.js",
        "start.js",
        "theme.css",
        "timeline.js",
        "views.css",
        "waits.js",
    ];
    files.into_iter().chain([("/", include_str!("page/index.html"))]).fold(Router::new(), |router, (path, text)| {
        let media = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        router.route(path, get(move || async move { ([(header::CONTENT_TYPE, media)], text) }))
    })
}
