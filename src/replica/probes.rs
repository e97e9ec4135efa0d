//! The HTTP server for `/healthz`, `/readyz` and `/metrics`, which listens on `MUSTER_HTTP_ADDR`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{sleep, timeout};

use super::{Replica, thread};
use crate::error::{Error, Result};
use crate::manifest::env;
use crate::protocol::LEADER;
use crate::sync::lock;
use crate::telemetry::{METRICS, metrics};
use crate::text::printable;

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// The replica of this process, once it takes work.
static SERVING: Mutex<Weak<Replica>> = Mutex::new(Weak::new());

pub(super) fn set_ready(replica: &Arc<Replica>) {
    *lock(&SERVING) = Arc::downgrade(replica);
}

/// Starts the server, if an address is set and the server is not running yet. A process that is slow to start calls
/// this before it has a replica.
pub(crate) async fn listen() -> Result<()> {
    static BOUND: OnceCell<SocketAddr> = OnceCell::const_new();
    if let Some(address) = env::var("MUSTER_HTTP_ADDR") {
        let address = BOUND.get_or_try_init(|| thread::run(serve(address))).await?;
        // This is logged at each call, since logging may not be set up at the first.
        tracing::info!("probes and metrics are at http://{address}");
    }
    Ok(())
}

async fn serve(address: String) -> Result<SocketAddr> {
    let bound = TcpListener::bind(&address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = bound.map_err(|error| {
        Error::usage(format!("cannot listen on MUSTER_HTTP_ADDR {address:?}: {error}"))
            .help("give each process a free address, such as 0.0.0.0:9090")
    })?;
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    tokio::spawn(async move {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let service = hyper::service::service_fn(|request: Request<_>| async move {
                Ok::<_, Infallible>(respond(request.uri().path()).await)
            });
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _ = timeout(CONNECTION_TIMEOUT, connection).await;
                drop(permit);
            });
        }
    });
    Ok(address)
}

/// `/healthz` does not depend on the broker: restarting the replica would not bring the broker back, and would
/// interrupt tasks.
async fn respond(path: &str) -> Response<String> {
    let replica = lock(&SERVING).upgrade();
    let problem = replica.as_ref().and_then(|replica| replica.bus.problem());
    let not_ready = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
    let (status, body) = match (path, &replica) {
        ("/readyz", None) => not_ready("starting"),
        ("/readyz", Some(replica)) if replica.stopping.is_cancelled() => not_ready("draining"),
        ("/readyz", Some(replica)) if !replica.bus.link().up => not_ready("no broker"),
        ("/readyz", _) if problem.is_some() => not_ready(&printable(&problem.unwrap_or_default())),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok\n".to_owned()),
        ("/metrics", replica) => (StatusCode::OK, render_metrics(replica.as_deref()).await),
        _ => (StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let content_type = if path == "/metrics" { metrics::CONTENT_TYPE } else { "text/plain" };
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

/// An agent reports the depth of its own inbox. A leader reports that of every inbox, because the one that matters most
/// is that of an agent with no replica.
async fn render_metrics(replica: Option<&Replica>) -> String {
    let Some(replica) = replica else { return metrics::render() };
    let bus = &replica.bus;
    let up = bus.link().up;
    let depths =
        if up { timeout(Duration::from_secs(2), bus.inboxes().depths()).await.ok().and_then(Result::ok) } else { None };
    let lanes = lock(&replica.lanes).clone();
    // The gauges are cleared and filled again, so another request must not render them in between.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _guard = lock(&ONE_AT_A_TIME);
    METRICS.connected.set(up.into());
    METRICS.in_flight.set(lock(&replica.leases).len() as i64);
    METRICS.inbox_depth.clear();
    if let Some(depths) = depths {
        // Known lanes are set to zero first, so that an empty lane is reported too.
        let own = lanes.into_iter().filter(|lane| lane.priority().is_normal());
        let own = own.map(|lane| (bus.identity().to_owned(), lane));
        let known = own.chain(bus.lanes().opened()).map(|key| (key, 0));
        for ((agent, lane), depth) in known.chain(depths) {
            let lane = lane.to_string();
            let is_reported = bus.identity() == LEADER || bus.identity() == agent;
            if is_reported && is_safe_label(&agent) && is_safe_label(&lane) {
                let labels = metrics::labels(&[("agent", &agent), ("lane", &lane)]);
                METRICS.inbox_depth.get_or_create(&labels).set(depth as i64);
            }
        }
    }
    metrics::render()
}

/// Anybody can store a message under any name, so a name from the broker may hold any characters.
fn is_safe_label(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-@".contains(&byte))
}
