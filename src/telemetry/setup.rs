//! Installs the log subscriber and, where the environment names a collector, the OTLP exporter.

use std::sync::OnceLock;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracer, SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use super::{logs, var};
use crate::outgoing::{self, causes};

pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Flushes the spans that are left when it is dropped.
pub(crate) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// For a long-running process: its logs, and its spans as one service.
    pub fn for_service(system: &str, service: &str) -> Self {
        let provider = provider(system, service);
        let tracer = provider.as_ref().ok().and_then(Option::as_ref).map(|provider| provider.tracer("muster"));
        // A handler's own spans go into the trace. The runtime makes its spans by hand, with ids from the log.
        let ours = |target: &str| target.starts_with("muster::") || target.starts_with("async_nats");
        let exported = filter_fn(move |meta| *meta.level() <= Level::INFO && !ours(meta.target()));
        let spans =
            tracer.clone().map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer).with_filter(exported));
        // A program that has installed a subscriber of its own keeps it.
        let _ = tracing_subscriber::registry().with(logs::layer("info", service)).with(spans).try_init();
        if let Some(tracer) = tracer {
            TRACER.get_or_init(|| tracer);
        }
        Self(provider.unwrap_or_else(|error| {
            tracing::warn!("traces are off: {error}");
            None
        }))
    }

    /// For a command: warnings only.
    #[cfg(feature = "cli")]
    pub fn for_command() {
        let _ = tracing_subscriber::registry().with(logs::layer("warn", "muster")).try_init();
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            let _ = provider.shutdown_with_timeout(Duration::from_millis(750));
        }
    }
}

/// The standard five seconds is that much more to lose to `kill -9`.
const BATCH_EVERY: Duration = Duration::from_millis(500);

/// How long a span may still be only in this process. `None` if none is exported.
pub(crate) fn export_lag() -> Option<Duration> {
    TRACER.get().map(|_| BATCH_EVERY * 2)
}

pub(super) fn collector() -> Option<String> {
    var("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| var("OTEL_EXPORTER_OTLP_ENDPOINT"))
}

fn exporter() -> Result<SpanExporter, String> {
    let url = collector().as_deref().and_then(outgoing::parse_url);
    let url = url.ok_or("the OTLP endpoint is not an HTTP URL; write it like http://127.0.0.1:4318")?;
    // The exporter applies these only to a client that it builds itself.
    let timeout = ["OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "OTEL_EXPORTER_OTLP_TIMEOUT"]
        .into_iter()
        .find_map(|name| var(name)?.parse().ok())
        .map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
    let client = outgoing::blocking_client(&url, timeout).map_err(|error| error.to_string())?;
    SpanExporter::builder().with_http().with_http_client(client).build().map_err(|error| causes(&error))
}

fn provider(system: &str, service: &str) -> Result<Option<SdkTracerProvider>, String> {
    let disabled = var("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if collector().is_none() || disabled || var("OTEL_TRACES_EXPORTER").is_some_and(|exporter| exporter == "none") {
        return Ok(None);
    }
    let exporter = exporter()?;
    let mut batches = BatchConfigBuilder::default();
    if var("OTEL_BSP_SCHEDULE_DELAY").is_none() {
        batches = batches.with_scheduled_delay(BATCH_EVERY);
    }
    if var("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
        // A span that finds the queue full is dropped, and one `for_each` can end thousands at once.
        batches = batches.with_max_queue_size(16_384);
    }
    let resource = Resource::builder()
        .with_service_name(var("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned()))
        .with_attribute(KeyValue::new("service.namespace", system.to_owned()));
    let provider = SdkTracerProvider::builder()
        .with_span_processor(BatchSpanProcessor::builder(exporter).with_batch_config(batches.build()).build())
        .with_id_generator(super::span::Ids::default())
        .with_resource(resource.build());
    Ok(Some(provider.build()))
}
