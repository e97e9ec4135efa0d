//! Installs the log subscriber and, where the environment names a collector, the OTLP exporter.

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracer, SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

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
        let _ = tracing_subscriber::registry().with(logs("info")).with(spans).try_init();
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
        let _ = tracing_subscriber::registry().with(logs("warn")).try_init();
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(provider) = &self.0 {
            let _ = provider.shutdown_with_timeout(Duration::from_millis(750));
        }
    }
}

fn logs(level: &str) -> impl tracing_subscriber::Layer<tracing_subscriber::Registry> {
    let default = || EnvFilter::new(format!("{level},async_nats=error,opentelemetry=off,opentelemetry_sdk=off"));
    let format =
        fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).with_target(false);
    format.with_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| default()))
}

fn provider(system: &str, service: &str) -> Result<Option<SdkTracerProvider>, String> {
    let var = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let has_collector =
        var("OTEL_EXPORTER_OTLP_ENDPOINT").or_else(|| var("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")).is_some();
    let disabled = var("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if !has_collector || disabled || var("OTEL_TRACES_EXPORTER").is_some_and(|exporter| exporter == "none") {
        return Ok(None);
    }
    let exporter = SpanExporter::builder().with_http().build().map_err(|error| error.to_string())?;
    let mut batches = BatchConfigBuilder::default();
    if var("OTEL_BSP_SCHEDULE_DELAY").is_none() {
        // The standard five seconds is that much more to lose to `kill -9`.
        batches = batches.with_scheduled_delay(Duration::from_millis(500));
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
