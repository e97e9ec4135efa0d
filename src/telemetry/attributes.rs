//! The attributes that several kinds of span share, named by OpenTelemetry's semantic conventions.

use opentelemetry::KeyValue;

use super::settings::CAPTURES_CONTENT;
use crate::protocol::{File, Usage};
use crate::text::clip;

/// The most characters of one payload or message in a span.
pub(crate) const MAX_CONTENT_CHARS: usize = 16_000;

/// Whether the operator has asked for payloads and prompts in spans.
pub(crate) fn captures_content() -> bool {
    *CAPTURES_CONTENT
}

/// Builds an attribute that holds a payload, with each file as its outline. Returns `None` unless the operator has
/// asked for payloads in spans.
pub(crate) fn content(key: &'static str, payload: &impl serde::Serialize) -> Option<KeyValue> {
    if !captures_content() {
        return None;
    }
    let outline = File::without_content(&crate::json::to_value(payload).ok()?);
    Some(KeyValue::new(key, clip(&outline.to_string(), MAX_CONTENT_CHARS)))
}

/// Builds the attributes of a message in an inbox. `operation` is `send` or `process`, and `inbox` is the name of the
/// agent that owns the inbox.
pub(crate) fn messaging(operation: &'static str, inbox: &str, message_id: &str) -> Vec<KeyValue> {
    vec![
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", operation),
        KeyValue::new("messaging.destination.name", inbox.to_owned()),
        KeyValue::new("messaging.message.id", message_id.to_owned()),
    ]
}

/// Builds the attributes that count a model's input and output tokens, and those parts of them that are not 0.
pub(crate) fn tokens(usage: &Usage) -> impl Iterator<Item = KeyValue> + use<> {
    let totals =
        [("gen_ai.usage.input_tokens", usage.input_tokens), ("gen_ai.usage.output_tokens", usage.output_tokens)];
    let parts = [
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
        ("gen_ai.usage.cache_write.input_tokens", usage.cache_write_tokens),
        ("gen_ai.usage.reasoning.output_tokens", usage.thinking_tokens),
    ];
    let counts = totals.into_iter().chain(parts.into_iter().filter(|(_, count)| *count > 0));
    counts.map(|(key, count)| KeyValue::new(key, i64::try_from(count).unwrap_or(i64::MAX)))
}
