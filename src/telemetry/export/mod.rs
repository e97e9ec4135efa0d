//! Exports spans over OTLP, as the standard `OTEL_` variables say.
//!
//! A span that ends goes into the `queue`. The SDK's batch processor takes it from there, and the exporter of
//! `opentelemetry-otlp` encodes, compresses and retries each batch. That exporter sends through our `transport`, which
//! is how Muster learns the collector's `answer`. Whatever does not arrive is counted in `losses`.
//!
//! | Module | Job |
//! |---|---|
//! | `collector`, `tls`, `resource`, `limits` | read the variables |
//! | `queue` | follows each span from its end to the collector's answer |
//! | `transport`, `grpc`, `answer` | send one request, and read its response |
//! | `losses` | the metric and the warnings |

mod answer;
mod collector;
mod grpc;
mod limits;
mod losses;
mod queue;
mod resource;
mod tls;
mod transport;

use opentelemetry_sdk::trace::SdkTracerProvider;

use self::collector::Collector;
use self::limits::Limits;
pub(super) use self::queue::EXPORT_INTERVAL;
use self::queue::Queue;
use super::sampler;
use super::span::PresetIds;
use super::variables::{Variable, Warnings};
use crate::error::Result;

/// Builds the provider of tracers. Returns `None` if traces are off, and then checks no further variable.
pub(super) fn provider(system: &str, service: &str, warnings: &mut Warnings) -> Result<Option<SdkTracerProvider>> {
    if !is_on(warnings) {
        return Ok(None);
    }
    warn_of_unsupported(warnings);
    let sampler = sampler::from_env()?;
    let limits = Limits::from_env(warnings);
    let queue = Queue::start(Collector::from_env(warnings)?, limits, warnings)?;
    let provider = SdkTracerProvider::builder()
        .with_span_processor(queue)
        .with_sampler(sampler)
        .with_span_limits(limits.counts)
        .with_id_generator(PresetIds::default())
        .with_resource(resource::from_env(system, service, warnings));
    Ok(Some(provider.build()))
}

/// Traces are on if the environment names a collector or asks for OTLP, and does not turn them off.
fn is_on(warnings: &mut Warnings) -> bool {
    if warnings.flag(Variable::read("OTEL_SDK_DISABLED")) {
        return false;
    }
    for variable in ["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"].into_iter().filter_map(Variable::read) {
        warnings.ignore(&variable, "Muster reads no such file, so use variables such as OTEL_EXPORTER_OTLP_ENDPOINT");
    }
    let has_endpoint = Variable::otlp("ENDPOINT").is_some();
    let Some(exporters) = Variable::read("OTEL_TRACES_EXPORTER") else { return has_endpoint };
    if exporters.word() == "none" {
        return false;
    }
    let is_otlp = |exporter: &str| exporter.eq_ignore_ascii_case("otlp");
    for other in exporters.items().filter(|exporter| !is_otlp(exporter)) {
        warnings.add(&exporters, &format!("{other:?} is ignored"), "Muster exports only OTLP, so use `otlp` or `none`");
    }
    has_endpoint || exporters.items().any(is_otlp)
}

fn warn_of_unsupported(warnings: &mut Warnings) {
    if let Some(propagators) = Variable::read("OTEL_PROPAGATORS") {
        // The standard's default has `baggage`, so that gets no warning, although Muster has none to pass on.
        let is_default = |name: &str| ["tracecontext", "baggage"].contains(&name.to_lowercase().as_str());
        for other in propagators.items().filter(|name| !is_default(name)) {
            let remedy = "Muster always passes on the W3C `traceparent` and nothing else, so use `tracecontext`";
            warnings.add(&propagators, &format!("{other:?} is ignored"), remedy);
        }
    }
    if let Some(level) = Variable::read("OTEL_LOG_LEVEL").filter(|level| level.word() != "info") {
        warnings.ignore(&level, "use RUST_LOG");
    }
    if let Some(entities) = Variable::read("OTEL_ENTITIES") {
        warnings.ignore(&entities, "use OTEL_RESOURCE_ATTRIBUTES");
    }
}
