//! `/healthz`, `/readyz` and `/metrics`, on `MUSTER_HTTP_ADDR`.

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

use super::Replica;
use crate::error::{Error, Result};
use crate::manifest::env;
use crate::protocol::LEADER;
use crate::sync::lock;
use crate::telemetry::{METRICS, metrics};
use crate::text::printable;

/// The replica of this process, once it takes work.
static SERVING: Mutex<Weak<Replica>> = Mutex::new(Weak::new());

pub(super) fn ready(replica: &Arc<Replica>) {
    *lock(&SERVING) = Arc::downgrade(replica);
}

/// Starts serving, if there is an address and this process does not yet. A process that is slow to start calls it early.
pub(crate) async fn listen() -> Result<()> {
    static BOUND: OnceCell<SocketAddr> = OnceCell::const_new();
    if let Some(address) = env::var("MUSTER_HTTP_ADDR") {
        // At each call, since logging may not be set up at the first.
        let address = BOUND.get_or_try_init(|| super::thread::run(serve(address))).await?;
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
    let places = Arc::new(Semaphore::new(64));
    tokio::spawn(async move {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let service = hyper::service::service_fn(|request: Request<_>| async move {
                Ok::<_, Infallible>(answer(request.uri().path()).await)
            });
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { (timeout(Duration::from_secs(5), connection).await, place) });
        }
    });
    Ok(address)
}

/// Health does not depend on the broker: a restart would not bring it back, and would cut tasks short.
async fn answer(path: &str) -> Response<String> {
    let replica = lock(&SERVING).upgrade();
    let problem = replica.as_ref().and_then(|replica| replica.bus.problem());
    let not_ready = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
    let (status, body) = match (path, &replica) {
        ("/readyz", None) => not_ready("starting"),
        ("/readyz", Some(replica)) if replica.stopping.is_cancelled() => not_ready("draining"),
        ("/readyz", Some(replica)) if !replica.bus.link().up => not_ready("no broker"),
        ("/readyz", _) if problem.is_some() => not_ready(&printable(&problem.unwrap_or_default())),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok\n".to_owned()),
        ("/metrics", replica) => (StatusCode::OK, measure(replica.as_deref()).await),
        _ => (StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let kind = if path == "/metrics" { metrics::CONTENT_TYPE } else { "text/plain" };
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}

/// A leader reports every inbox, since that of an agent with no replica matters most.
async fn measure(replica: Option<&Replica>) -> String {
    let Some(replica) = replica else { return metrics::render() };
    let (bus, up) = (&replica.bus, replica.bus.link().up);
    let depths =
        if up { timeout(Duration::from_secs(2), bus.inboxes().depths()).await.ok().and_then(Result::ok) } else { None };
    let lanes = lock(&replica.lanes).clone();
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = lock(&ALONE);
    METRICS.connected.set(up.into());
    METRICS.in_flight.set(lock(&replica.leases).len() as i64);
    METRICS.inbox_depth.clear();
    if let Some(depths) = depths {
        let own = lanes.into_iter().map(|lane| ((bus.identity().to_owned(), lane), 0));
        for ((agent, lane), depth) in own.chain(bus.lanes().opened().into_iter().map(|key| (key, 0))).chain(depths) {
            let lane = lane.to_string();
            // Anybody can store a message under any name.
            let plain =
                agent.bytes().chain(lane.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_-@".contains(&byte));
            if plain && [LEADER, &agent].contains(&bus.identity()) {
                METRICS
                    .inbox_depth
                    .get_or_create(&metrics::labels(&[("agent", &agent), ("lane", &lane)]))
                    .set(depth as i64);
            }
        }
    }
    metrics::render()
}
