//! The attributes that several kinds of span share, named by OpenTelemetry's semantic conventions.

use opentelemetry::KeyValue;

use super::settings::CAPTURES_CONTENT;
use crate::protocol::Usage;
use crate::text::clip;

/// Builds an attribute that holds a payload. Returns `None` unless the operator has asked for payloads in spans.
pub(crate) fn content(key: &'static str, payload: &impl serde::Serialize) -> Option<KeyValue> {
    if !*CAPTURES_CONTENT {
        return None;
    }
    let text = serde_json::to_string(payload).unwrap_or_default();
    Some(KeyValue::new(key, clip(&text, 16_000)))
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

/// Builds the attributes that count a model's input and output tokens.
pub(crate) fn tokens(usage: &Usage) -> [KeyValue; 2] {
    [("gen_ai.usage.input_tokens", usage.input_tokens), ("gen_ai.usage.output_tokens", usage.output_tokens)]
        .map(|(key, count)| KeyValue::new(key, i64::try_from(count).unwrap_or(i64::MAX)))
}
