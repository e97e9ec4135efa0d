//! Follows each span from its end to the collector's answer. The SDK's batch processor drops spans without telling its
//! caller, so [`Queue`] stands before it and [`Exporter`] behind it, and they keep the count between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use opentelemetry::Context;
use opentelemetry_otlp::{Compression, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{BatchConfigBuilder, BatchSpanProcessor, Span, SpanData, SpanExporter, SpanProcessor};
use tokio::runtime::Handle;

use super::answer::Answer;
use super::collector::{Collector, Protocol};
use super::limits::Limits;
use super::losses::{Cause, Losses};
use super::transport::Transport;
use crate::error::{Error, Result};
use crate::outgoing::causes;
use crate::telemetry::variables::{Variable, Warnings};
use crate::text::{clip, printable};

/// How often spans are exported. With the SDK's default of five seconds, `kill -9` would lose ten times as many.
pub(crate) const EXPORT_INTERVAL: Duration = Duration::from_millis(500);

/// More than the SDK's default, because one `for_each` can end thousands of spans at once.
const DEFAULT_CAPACITY: u32 = 16_384;
/// The SDK allocates its whole queue at the start.
const MAX_CAPACITY: u32 = 10_000_000;
const DEFAULT_BATCH_SIZE: u32 = 512;

/// The most characters of a collector's answer in a warning.
const MAX_ANSWER_CHARS: usize = 500;

#[derive(Debug)]
pub(super) struct Queue {
    batches: BatchSpanProcessor,
    capacity: u64,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    limits: Limits,
    runtime: Handle,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    /// The spans that wait for a batch.
    queued: AtomicU64,
    /// The spans of the batch that is under way. Whoever sets it to 0 accounts for them.
    exporting: AtomicU64,
    transport: Arc<Transport>,
    losses: Losses,
}

impl Queue {
    pub fn start(collector: Collector, limits: Limits, warnings: &mut Warnings) -> Result<Self> {
        let mut size = |name: &str| warnings.number(Variable::read(name), 1..=MAX_CAPACITY);
        let capacity = size("OTEL_BSP_MAX_QUEUE_SIZE").unwrap_or(DEFAULT_CAPACITY);
        let batch_size = size("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").unwrap_or(DEFAULT_BATCH_SIZE);
        let interval = warnings.duration(Variable::read("OTEL_BSP_SCHEDULE_DELAY")).unwrap_or(EXPORT_INTERVAL);
        let config = BatchConfigBuilder::default()
            .with_max_queue_size(capacity as usize)
            .with_max_export_batch_size(batch_size as usize)
            // With no delay at all, the SDK's thread would spin.
            .with_scheduled_delay(interval.max(Duration::from_millis(1)));
        let shared = Arc::new(Shared {
            queued: AtomicU64::new(0),
            exporting: AtomicU64::new(0),
            transport: Arc::new(Transport::new(collector)),
            losses: Losses::new(),
        });
        let otlp = otlp_exporter(&shared.transport)?;
        let exporter = Exporter { otlp, limits, runtime: start_runtime(shared.clone())?, shared: shared.clone() };
        let batches = BatchSpanProcessor::builder(exporter).with_batch_config(config.build()).build();
        Ok(Self { batches, capacity: capacity.into(), shared })
    }
}

fn otlp_exporter(transport: &Arc<Transport>) -> Result<opentelemetry_otlp::SpanExporter> {
    let collector = &transport.collector;
    let encoding = match collector.protocol {
        Protocol::HttpJson => opentelemetry_otlp::Protocol::HttpJson,
        Protocol::HttpProtobuf | Protocol::Grpc => opentelemetry_otlp::Protocol::HttpBinary,
    };
    let mut builder = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_shared_http_client(transport.clone())
        .with_protocol(encoding)
        // The transport has the whole URL. This only keeps the exporter from reading the variables in its own way.
        .with_endpoint(collector.url.origin().ascii_serialization())
        .with_timeout(collector.timeout);
    if collector.gzip {
        builder = builder.with_compression(Compression::Gzip);
    }
    builder.build().map_err(|error| setup_error(&error))
}

/// Starts the thread that drives the connection and writes the warnings. The process's own runtime will not do, since
/// the last export blocks one of its threads, which may be the only one.
fn start_runtime(shared: Arc<Shared>) -> Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| setup_error(&error))?;
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(shared.losses.warn_forever()));
    Ok(handle)
}

fn setup_error(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::system(format!("cannot set up the export of traces: {}", causes(error)))
        .help("check the OTEL_ variables, or set OTEL_SDK_DISABLED=true")
}

impl Shared {
    /// Records a loss with words that may come from the collector, as one line that has no secret.
    fn lose(&self, cause: Cause, spans: u64, words: &str) {
        let collector = &self.transport.collector;
        let words = collector.secrets().redact(words);
        let line = clip(&words, MAX_ANSWER_CHARS).split_whitespace().collect::<Vec<_>>().join(" ");
        let origin = collector.url.origin().ascii_serialization();
        self.losses.add(cause, spans, format!("the collector at {origin}: {}", printable(&line)));
    }
}

impl SpanProcessor for Queue {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        // The SDK's queue never holds more than this count, so it has room for every span that passes.
        if self.shared.queued.fetch_add(1, Ordering::SeqCst) < self.capacity {
            return self.batches.on_end(span);
        }
        self.shared.queued.fetch_sub(1, Ordering::SeqCst);
        let reason = "they end faster than the collector takes them; check it, or raise OTEL_BSP_MAX_QUEUE_SIZE";
        self.shared.losses.add(Cause::QueueFull, 1, reason.to_owned());
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        let result = self.batches.shutdown_with_timeout(timeout);
        let shared = &self.shared;
        let left = shared.queued.load(Ordering::SeqCst) + shared.exporting.swap(0, Ordering::SeqCst);
        if left > 0 {
            let words = match shared.transport.take_answer() {
                Some(Answer::Failed(words)) => words,
                _ => "it had not answered when this process stopped".to_owned(),
            };
            shared.lose(Cause::Shutdown, left, &words);
        }
        shared.losses.warn_now();
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.batches.set_resource(resource);
    }
}

impl SpanExporter for Exporter {
    /// The SDK calls this on a thread of its own, which may block.
    async fn export(&self, mut batch: Vec<SpanData>) -> OTelSdkResult {
        let shared = &self.shared;
        shared.exporting.store(batch.len() as u64, Ordering::SeqCst);
        shared.queued.fetch_sub(batch.len() as u64, Ordering::SeqCst);
        batch.iter_mut().for_each(|span| self.limits.truncate_values(span));
        let answer = self.runtime.block_on(self.send(batch));
        let spans = shared.exporting.swap(0, Ordering::SeqCst);
        match answer {
            // The shutdown has stopped waiting for this batch, and has counted it.
            _ if spans == 0 => {}
            Answer::Accepted { rejected: 0, message } if message.is_empty() => {}
            Answer::Accepted { rejected, message } => {
                let words = if message.is_empty() { "it gave no reason" } else { &message };
                shared.lose(Cause::Rejected, rejected.min(spans), words);
            }
            Answer::Failed(words) => shared.lose(Cause::ExportFailed, spans, &words),
        }
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

impl Exporter {
    /// Sends a batch with its retries, and returns the last answer.
    async fn send(&self, batch: Vec<SpanData>) -> Answer {
        let transport = &self.shared.transport;
        let timeout = transport.collector.timeout;
        let sent = tokio::time::timeout(timeout, self.otlp.export(batch)).await;
        transport.take_answer().unwrap_or_else(|| match sent {
            // The exporter sent nothing, as it does with a batch that is too large.
            Ok(Err(error)) => Answer::Failed(error.to_string()),
            _ => Answer::Failed(format!("it did not answer within {}", humantime::format_duration(timeout))),
        })
    }
}
