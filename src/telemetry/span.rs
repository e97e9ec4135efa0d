//! Trace spans that are emitted in one piece, with ids and times that the caller gives.
//!
//! An exporter sees a span only when it ends, so the open spans of a killed process would be lost. The ids of the spans
//! of a run and of its attempts are therefore derived from the run's log, and the process that sees the work end emits
//! the whole span.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::{LazyLock, OnceLock};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt, TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, Sampler, SamplingDecision, SdkTracer, ShouldSample};

use super::sampler;
use super::settings::CAPTURES_CONTENT;
use crate::protocol::{TaskError, Timestamp, digest};

/// The tracer of this process. It is set at the start, and only if traces are exported.
pub(super) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// The ids of one span and of its trace. Its text form is a W3C `traceparent`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TraceParent {
    trace: TraceId,
    span: SpanId,
    sampled: bool,
}

impl TraceParent {
    pub fn parse(text: &str) -> Option<Self> {
        let carrier = HashMap::from([("traceparent".to_owned(), text.to_owned())]);
        let context = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let span = context.span().span_context().clone();
        span.is_valid().then(|| Self { trace: span.trace_id(), span: span.span_id(), sampled: span.is_sampled() })
    }

    /// Derives a span's id from `seed`, so that the same seed always gives the same id. Without a `parent`, the span is
    /// the root of a new trace, whose id also comes from the seed, and the sampler decides whether that trace is
    /// recorded.
    pub fn derive(parent: Option<Self>, seed: &str) -> Self {
        // A process that exports has refused a bad sampler at its start.
        static SAMPLER: LazyLock<Sampler> = LazyLock::new(|| sampler::from_env().unwrap_or(Sampler::AlwaysOn));
        let hash = digest(seed.as_bytes());
        let span = SpanId::from_hex(&hash[..16]).unwrap_or(SpanId::INVALID);
        if let Some(parent) = parent {
            return Self { span, ..parent };
        }
        let trace = TraceId::from_hex(&hash[32..]).unwrap_or(TraceId::INVALID);
        let sampling = SAMPLER.should_sample(None, trace, "", &SpanKind::Internal, &[], &[]);
        Self { trace, span, sampled: sampling.decision == SamplingDecision::RecordAndSample }
    }

    pub fn trace_id(self) -> String {
        self.trace.to_string()
    }

    /// Derives a child of this span. Every process gets the same id for the same `name`.
    pub fn child(self, name: &str) -> Self {
        Self::derive(Some(self), &format!("{}/{name}", self.span))
    }

    pub fn is_sampled(self) -> bool {
        self.sampled
    }

    /// A context in which new spans are children of this one.
    pub fn context(self) -> Context {
        let flags = TraceFlags::default().with_sampled(self.sampled);
        Context::new().with_remote_span_context(SpanContext::new(self.trace, self.span, flags, true, TraceState::NONE))
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-{:02x}", self.trace, self.span, u8::from(self.sampled))
    }
}

/// A span that has ended. The caller builds it inside [`Span::emit`], which hands it to the exporter at once.
pub(crate) struct Span {
    pub id: TraceParent,
    pub parent: Option<TraceParent>,
    pub name: String,
    pub kind: SpanKind,
    pub start: Timestamp,
    pub end: Timestamp,
    pub attributes: Vec<KeyValue>,
    /// The error with which the work ended, if it failed.
    pub error: Option<TaskError>,
}

impl Span {
    /// Exports the span that `describe` builds. If traces are off, `describe` is not called.
    pub fn emit(describe: impl FnOnce() -> Option<Self>) {
        let Some(tracer) = TRACER.get() else { return };
        let Some(Self { id, parent, name, kind, start, end, attributes, error }) = describe() else { return };
        let builder = SpanBuilder::from_name(name).with_kind(kind).with_start_time(start).with_attributes(attributes);
        PRESET.set(Some(id));
        let mut span = tracer.build_with_context(builder, &parent.map(TraceParent::context).unwrap_or_default());
        PRESET.set(None);
        if let Some(error) = error {
            span.set_attribute(KeyValue::new("error.type", error.code.clone()));
            // The message may quote a payload, so it is exported only if payloads are.
            span.set_status(Status::error(if *CAPTURES_CONTENT { error.message } else { error.code }));
        }
        span.end_with_timestamp(end.into());
    }
}

thread_local! {
    /// The ids of the span that this thread is emitting.
    static PRESET: Cell<Option<TraceParent>> = const { Cell::new(None) };
}

/// Gives the SDK the ids of the span that is being emitted, since the SDK takes ids only from its generator. Any other
/// span gets random ids.
#[derive(Debug, Default)]
pub(super) struct PresetIds(RandomIdGenerator);

impl IdGenerator for PresetIds {
    fn new_trace_id(&self) -> TraceId {
        PRESET.get().map_or_else(|| self.0.new_trace_id(), |preset| preset.trace)
    }

    fn new_span_id(&self) -> SpanId {
        PRESET.get().map_or_else(|| self.0.new_span_id(), |preset| preset.span)
    }
}
