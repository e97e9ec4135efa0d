//! The HTTP API and the web page.

mod api;
mod events;
mod extract;
mod guard;
mod json;
mod lists;
mod openapi;
mod page;
mod problem;
mod runs;
mod waits;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::header;
use axum::routing::get;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::extract::Connected;
use self::guard::Guard;
use self::problem::Problem;
use crate::client::Client;
use crate::error::{Error, Result};

/// Longer than a request waits for a leader.
const DRAIN: Duration = Duration::from_secs(12);

/// What every handler is given.
#[derive(Clone)]
struct App {
    /// `None` until the broker has been reached. `muster dev` replaces it when the manifest changes.
    client: watch::Receiver<Option<Client>>,
    stopping: CancellationToken,
    bodies: Arc<OnceLock<extract::BodyBudget>>,
}

/// An address that is listened on, and not answered yet.
pub(crate) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: Guard,
}

impl Server {
    /// `hosts` are the names, besides `localhost`, under which it may be reached.
    pub async fn bind(address: SocketAddr, token: Option<String>, hosts: &[String]) -> Result<Self> {
        let guard = Guard::new(address.ip(), token, hosts)?;
        let refused = |error| {
            Error::system(format!("cannot listen on {address}: {error}")).help("name another address with --listen")
        };
        let listener = TcpListener::bind(address).await.map_err(refused)?;
        Ok(Self { address: listener.local_addr().map_err(refused)?, listener, guard })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Answers until `stopping`. Then it ends the event streams, and lets the other requests finish.
    pub async fn run(self, client: watch::Receiver<Option<Client>>, stopping: CancellationToken) {
        let metrics = async || {
            let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
            ([(header::CONTENT_TYPE, format)], crate::telemetry::metrics::render())
        };
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .merge(page::router())
            .merge(api::router())
            .fallback(api::no_route)
            .method_not_allowed_fallback(api::no_method)
            .layer(middleware::from_fn_with_state(Arc::new(self.guard), guard::admit))
            .with_state(App { client, stopping: stopping.clone(), bodies: Arc::default() });
        let serving = axum::serve(self.listener, router).with_graceful_shutdown(stopping.clone().cancelled_owned());
        let overdue = async {
            stopping.cancelled().await;
            tokio::time::sleep(DRAIN).await;
        };
        tokio::select! {
            // It retries a failed accept, so it ends only when it is asked to.
            _ = serving.into_future() => {}
            () = overdue => {}
        }
    }
}

/// Ready means that a submit would be taken now.
async fn ready(Connected(client): Connected) -> Result<&'static str, Problem> {
    client.await_ready(Duration::ZERO).await?;
    Ok("ready\n")
}
