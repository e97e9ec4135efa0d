//! The limits on what one span may hold. The SDK applies those on counts, and has none on the length of a value.

use opentelemetry::{Array, StringValue, Value};
use opentelemetry_sdk::trace::{SpanData, SpanLimits};

use crate::telemetry::variables::{Variable, Warnings};

/// The standard's default for every count.
const DEFAULT_COUNT: u32 = 128;

#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub counts: SpanLimits,
    value_chars: Option<u32>,
}

impl Limits {
    pub fn from_env(warnings: &mut Warnings) -> Self {
        let mut limit = |name: &str| warnings.number(Variable::read(name), 0..=u32::MAX);
        let attributes = limit("OTEL_ATTRIBUTE_COUNT_LIMIT").unwrap_or(DEFAULT_COUNT);
        let counts = SpanLimits {
            max_attributes_per_span: limit("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT").unwrap_or(attributes),
            max_attributes_per_event: limit("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT").unwrap_or(attributes),
            max_attributes_per_link: limit("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT").unwrap_or(attributes),
            max_events_per_span: limit("OTEL_SPAN_EVENT_COUNT_LIMIT").unwrap_or(DEFAULT_COUNT),
            max_links_per_span: limit("OTEL_SPAN_LINK_COUNT_LIMIT").unwrap_or(DEFAULT_COUNT),
        };
        let value_chars =
            limit("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT").or_else(|| limit("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"));
        Self { counts, value_chars }
    }

    /// Cuts the texts in the attributes of a span, of its events and of its links.
    pub fn truncate_values(&self, span: &mut SpanData) {
        let Some(chars) = self.value_chars else { return };
        let of_events = span.events.events.iter_mut().flat_map(|event| &mut event.attributes);
        let of_links = span.links.links.iter_mut().flat_map(|link| &mut link.attributes);
        for attribute in span.attributes.iter_mut().chain(of_events).chain(of_links) {
            match &mut attribute.value {
                Value::String(text) => truncate(text, chars),
                Value::Array(Array::String(texts)) => texts.iter_mut().for_each(|text| truncate(text, chars)),
                _ => {}
            }
        }
    }
}

fn truncate(text: &mut StringValue, chars: u32) {
    if let Some((end, _)) = text.as_str().char_indices().nth(chars as usize) {
        *text = text.as_str()[..end].to_owned().into();
    }
}
