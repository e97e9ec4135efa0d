//! Installs the log subscriber and, where the environment names a collector, the OTLP exporter.

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use super::export::{self, EXPORT_INTERVAL};
use super::logs;
use super::span::TRACER;
use super::variables::Warnings;
use crate::error::Result;

/// The logs and traces of a process. A service creates one when it starts, and keeps it until it exits. Dropping it
/// exports the spans that are still waiting.
pub(crate) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Sets up a long-running process: logs from the level `info`, and spans under the name `service`.
    ///
    /// It fails if an `OTEL_` variable has a value with which spans would be lost or sampled wrongly.
    pub fn for_service(system: &str, service: &str) -> Result<Self> {
        let mut warnings = Warnings::default();
        let provider = export::provider(system, service, &mut warnings)?;
        let tracer = provider.as_ref().map(|provider| provider.tracer("muster"));
        // Only the `tracing` spans of the user's code are exported. Muster emits its own through `Span::emit`, with ids
        // from the run's log.
        let is_internal = |target: &str| ["muster::", "async_nats", "rmcp"].iter().any(|own| target.starts_with(own));
        let exported = filter_fn(move |meta| *meta.level() <= Level::INFO && !is_internal(meta.target()));
        let spans =
            tracer.clone().map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer).with_filter(exported));
        // A program that has installed a subscriber of its own keeps it.
        let _ = tracing_subscriber::registry().with(logs::layer("info", service)).with(spans).try_init();
        if let Some(tracer) = tracer {
            TRACER.get_or_init(|| tracer);
        }
        warnings.log();
        Ok(Self(provider))
    }

    /// Sets up a short command: logs from the level `warn`, and no traces.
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

/// How long an emitted span may wait in this process before it is exported. Returns `None` if traces are off.
pub(crate) fn export_lag() -> Option<Duration> {
    TRACER.get().map(|_| EXPORT_INTERVAL * 2)
}
