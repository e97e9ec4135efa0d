//! [`Server`], which listens, puts the routes together and stops gracefully. It also answers the probes and `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header;
use axum::routing::get;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::app::App;
use super::error::ApiError;
use super::extract::Connected;
use super::guard::{self, Guard};
use super::{api, page};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::telemetry::metrics;

/// How long open requests may take to finish when the server stops. It is longer than any request waits for a leader.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(12);

/// The HTTP server.
///
/// [`Server::bind`] checks the settings and takes the address, so that a mistake shows before anything else starts, and
/// [`Server::url`] is known from then on. Requests are answered only once [`Server::run`] is called.
pub(crate) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: Guard,
}

impl Server {
    /// Listens on `address`. `hosts` are the names, besides `localhost`, under which the server may be reached.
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

    /// Answers requests until `stopping` is cancelled. Then it ends the event streams, and lets the other requests
    /// finish.
    pub async fn run(self, client: watch::Receiver<Option<Client>>, stopping: CancellationToken) {
        let render_metrics = async || ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render());
        let router = Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(render_metrics))
            .merge(page::router())
            .merge(api::router())
            .fallback(api::no_route)
            .method_not_allowed_fallback(api::no_method)
            .layer(middleware::from_fn_with_state(Arc::new(self.guard), guard::admit))
            .with_state(App::new(client, stopping.clone()));
        let serving = axum::serve(self.listener, router).with_graceful_shutdown(stopping.clone().cancelled_owned());
        let overdue = async {
            stopping.cancelled().await;
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            // axum retries a failed accept, so this future ends only after `stopping`, and never with an error.
            _ = serving.into_future() => {}
            () = overdue => {}
        }
    }
}

/// The server is ready if a submit would be accepted now.
async fn ready(Connected(client): Connected) -> Result<&'static str, ApiError> {
    client.await_ready(Duration::ZERO).await?;
    Ok("ready\n")
}
