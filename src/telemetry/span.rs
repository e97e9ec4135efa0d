//! Spans whose ids and times are known before they are made.
//!
//! An exporter sees a span only when it ends, so a process that is killed takes its open spans with it. The spans of
//! a run and of its attempts therefore have ids that follow from the log, and whoever closes one emits it.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt, TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue, SpanId, TraceFlags, TraceId};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Config, IdGenerator, RandomIdGenerator, SamplingDecision, ShouldSample};

use super::setup::TRACER;
use crate::protocol::{TaskError, Timestamp, Usage, digest};

/// One span's place in a trace; as text, a W3C `traceparent`.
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

    /// The span that `seed` names: under `parent`, or else the root of a new trace that the sampler has judged.
    pub fn derive(parent: Option<Self>, seed: &str) -> Self {
        static SAMPLER: LazyLock<Box<dyn ShouldSample>> = LazyLock::new(|| Config::default().sampler);
        let hash = digest(seed.as_bytes());
        let span = SpanId::from_hex(&hash[..16]).unwrap_or(SpanId::INVALID);
        parent.map(|parent| Self { span, ..parent }).unwrap_or_else(|| {
            let trace = TraceId::from_hex(&hash[32..]).unwrap_or(TraceId::INVALID);
            let verdict = SAMPLER.should_sample(None, trace, "", &SpanKind::Internal, &[], &[]);
            Self { trace, span, sampled: verdict.decision == SamplingDecision::RecordAndSample }
        })
    }

    pub fn trace_id(self) -> String {
        self.trace.to_string()
    }

    /// A span below this one, whose id anybody can work out from the same name.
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

pub(crate) struct Span {
    pub id: TraceParent,
    pub parent: Option<TraceParent>,
    pub name: String,
    pub kind: SpanKind,
    pub start: Timestamp,
    pub end: Timestamp,
    pub attributes: Vec<KeyValue>,
    pub fault: Option<TaskError>,
}

impl Span {
    /// Exports a span. Without a collector, it is not even described.
    pub fn emit(describe: impl FnOnce() -> Option<Self>) {
        let Some(tracer) = TRACER.get() else { return };
        let Some(Self { id, parent, name, kind, start, end, attributes, fault }) = describe() else { return };
        let builder = SpanBuilder::from_name(name).with_kind(kind).with_start_time(start).with_attributes(attributes);
        CHOSEN.set(Some(id));
        let mut span = tracer.build_with_context(builder, &parent.map(TraceParent::context).unwrap_or_default());
        CHOSEN.set(None);
        if let Some(fault) = fault {
            span.set_attribute(KeyValue::new("error.type", fault.code.clone()));
            // The message may quote a payload.
            span.set_status(Status::error(if *CAPTURES { fault.message } else { fault.code }));
        }
        span.end_with_timestamp(end.into());
    }
}

static CAPTURES: LazyLock<bool> = LazyLock::new(|| {
    let asked = super::var("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").unwrap_or_default();
    ["true", "span_only", "span_and_event"].contains(&asked.to_lowercase().as_str())
});

/// A payload as an attribute, only if the operator has asked for that.
pub(crate) fn content(key: &'static str, payload: &impl serde::Serialize) -> Option<KeyValue> {
    CAPTURES.then(|| KeyValue::new(key, crate::text::clip(&serde_json::to_string(payload).unwrap_or_default(), 16_000)))
}

/// `operation` is `send` or `process`, and `inbox` the agent whose it is.
pub(crate) fn messaging(operation: &'static str, inbox: &str, message_id: &str) -> Vec<KeyValue> {
    vec![
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", operation),
        KeyValue::new("messaging.destination.name", inbox.to_owned()),
        KeyValue::new("messaging.message.id", message_id.to_owned()),
    ]
}

pub(crate) fn tokens(usage: &Usage) -> [KeyValue; 2] {
    [("gen_ai.usage.input_tokens", usage.input_tokens), ("gen_ai.usage.output_tokens", usage.output_tokens)]
        .map(|(key, count)| KeyValue::new(key, i64::try_from(count).unwrap_or(i64::MAX)))
}

thread_local! {
    static CHOSEN: Cell<Option<TraceParent>> = const { Cell::new(None) };
}

/// The SDK takes ids only from its generator. This one gives the ids of the span being emitted, else random ones.
#[derive(Debug, Default)]
pub(super) struct Ids(RandomIdGenerator);

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        CHOSEN.get().map_or_else(|| self.0.new_trace_id(), |chosen| chosen.trace)
    }

    fn new_span_id(&self) -> SpanId {
        CHOSEN.get().map_or_else(|| self.0.new_span_id(), |chosen| chosen.span)
    }
}
