//! The routes under `/api/v1`. Programs depend on them, so add new ones and never change an existing one.

use axum::Router;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodRouter, get, post};

use super::app::App;
use super::error::ApiError;
use super::{
    bulk, conversations, events, forget, lists, openapi, outline, overview, replays, runs, schedules, signals, waits,
};

fn routes() -> Vec<(&'static str, MethodRouter<App>)> {
    vec![
        ("/api/v1/runs", get(runs::list).post(runs::submit)),
        ("/api/v1/runs/{run}", get(runs::show)),
        ("/api/v1/runs/{run}/events", get(events::stream)),
        ("/api/v1/runs/{run}/tasks/{task}", get(runs::task)),
        ("/api/v1/runs/{run}/logs", get(runs::logs)),
        ("/api/v1/runs/{run}/outline", get(outline::outline)),
        ("/api/v1/runs/{run}/waits", get(outline::waits)),
        ("/api/v1/runs/{run}/items", get(outline::items)),
        ("/api/v1/runs/{run}/timeline", get(outline::timeline)),
        ("/api/v1/runs/{run}/decisions", get(outline::decisions)),
        ("/api/v1/runs/{run}/detail", get(outline::detail)),
        ("/api/v1/runs/{run}/changes", get(events::changes)),
        ("/api/v1/runs/{run}/conversation", get(conversations::of_team)),
        ("/api/v1/runs/{run}/tasks/{task}/conversation", get(conversations::of_task)),
        ("/api/v1/runs/{run}/tasks/{task}/logs", get(conversations::task_logs)),
        ("/api/v1/runs/{run}/exchange", get(conversations::exchange)),
        ("/api/v1/runs/{run}/cancel", post(runs::cancel)),
        ("/api/v1/runs/{run}/retry", post(runs::retry)),
        ("/api/v1/runs/{run}/signals/{name}", post(signals::send)),
        ("/api/v1/runs/{run}/wake", post(signals::wake)),
        ("/api/v1/bulk/cancel", post(bulk::cancel)),
        ("/api/v1/bulk/retry", post(bulk::retry)),
        ("/api/v1/forget", post(forget::forget)),
        ("/api/v1/waits", get(waits::list)),
        ("/api/v1/waits/{wait}/approve", post(waits::approve)),
        ("/api/v1/waits/{wait}/reject", post(waits::reject)),
        ("/api/v1/waits/{wait}/answer", post(waits::answer)),
        ("/api/v1/waits/{wait}/resolve", post(waits::resolve)),
        ("/api/v1/schedules", get(schedules::list)),
        ("/api/v1/schedules/{schedule}/run", post(schedules::run)),
        ("/api/v1/schedules/{schedule}/pause", post(schedules::pause)),
        ("/api/v1/schedules/{schedule}/resume", post(schedules::resume)),
        ("/api/v1/replays", get(replays::list)),
        ("/api/v1/replays/{replay}", get(replays::show)),
        ("/api/v1/replays/{replay}/cases", get(replays::cases)),
        ("/api/v1/replays/{replay}/cases/{run}", get(replays::case)),
        ("/api/v1/activity", get(overview::activity)),
        ("/api/v1/keys", get(overview::key_queues)),
        ("/api/v1/keys/{key}", get(overview::key_queue)),
        ("/api/v1/dead-letters", get(lists::dead_letters)),
        ("/api/v1/targets", get(lists::targets)),
        ("/api/v1/agents", get(lists::agents)),
        ("/api/v1/agents/{agent}/memories", get(lists::memories)),
        ("/api/v1/messages", get(lists::messages)),
        ("/api/v1/openapi.json", get(openapi::document)),
    ]
}

pub(super) fn router() -> Router<App> {
    let mut router = Router::new();
    for (path, methods) in routes() {
        router = router.route(path, methods);
    }
    router
}

pub(super) async fn no_route() -> ApiError {
    let paths: Vec<&str> = routes().into_iter().map(|(path, _)| path).collect();
    ApiError::new(StatusCode::NOT_FOUND, "there is no such route", format!("the routes are: {}", paths.join(", ")))
}

pub(super) async fn no_method(method: Method) -> ApiError {
    let cause = format!("this route does not take {method}");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, cause, "use a method from the Allow header")
}
