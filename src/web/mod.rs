//! The HTTP API and the web page. The server is an ordinary client of the broker, and keeps no state about runs.
//!
//! A request passes through these files:
//!
//! 1. `server` accepts it, and `guard` checks its host, its origin and its token.
//! 2. `api` routes it to a handler in `runs`, `events`, `outline`, `conversations`, `waits`, `signals`, `schedules`,
//!    `bulk`, `forget`, `replays`, `overview` or `lists`. `page` serves the web page.
//! 3. `extract` and `body` give the handler its arguments, from the request and from the shared state in `app`.
//! 4. The handler answers with `json`, or with an `ApiError` from `error`.
//!
//! To add a route, write its handler, list it in `api`, describe it in `openapi.json`, name its request and response
//! types in `openapi`, and add it to docs/reference/http.md. Call it in `tests/it/http.rs`, which fails unless every
//! operation is exercised. The guard protects a new route without any change.

mod api;
mod app;
mod body;
mod bulk;
mod conversations;
mod error;
mod events;
mod extract;
mod forget;
mod guard;
mod json;
mod lists;
mod openapi;
mod outline;
mod overview;
mod page;
mod replays;
mod runs;
mod schedules;
mod server;
mod signals;
mod waits;

pub(crate) use server::Server;
