//! The events that record what has happened to a message.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Mailer;
use crate::bus::{MailRecordKind, retry_forever};
use crate::error::Result;
use crate::protocol::{Message, Timestamp, id_of};
use crate::telemetry::METRICS;
use crate::text::clip;

/// One thing that happened to a message. Times are RFC 3339.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct MessageEvent {
    /// `queued`, `rejected`, `delivered`, `remembered`, `ignored`, `consumed`, `verified` or `refuted`. Or what the
    /// recipient did because of the message: `sent` another, or `started` a run.
    pub event: String,
    /// The message that it is about.
    pub message_id: String,
    /// The agent that did it.
    pub by: String,
    /// When.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// The work in which it happened.
    pub cause: Occasion,
    /// For `rejected`, and for a `consumed` whose handler failed: a word to match on.
    pub code: Option<String>,
    /// The reason in words. For `sent` and `started`, the id of the message or the run.
    pub detail: Option<String>,
    /// With `queued`, `rejected` and `delivered`: the message itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub(crate) message: Option<Message>,
}

/// The work in which something happened to a message.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Occasion {
    /// The run, if it was in one.
    pub run_id: Option<String>,
    /// The task. The handling of a message is a task with that message's id.
    pub task_id: Option<String>,
    /// The model's tool call.
    pub tool_call_id: Option<String>,
    /// The message that led to this work.
    pub message_id: Option<String>,
    /// The OpenTelemetry trace.
    pub trace_id: Option<String>,
}

impl MessageEvent {
    pub(crate) fn new(event: &str, message_id: &str, cause: &Occasion) -> Self {
        Self { event: event.to_owned(), message_id: message_id.to_owned(), cause: cause.clone(), ..Self::default() }
    }

    /// An event that holds the message itself.
    pub(super) fn with_message(event: &str, message: &Message, cause: &Occasion) -> Self {
        Self { message: Some(message.clone()), ..Self::new(event, &message.id, cause) }
    }

    pub(crate) fn with_reason(self, code: &str, detail: &str) -> Self {
        Self { code: Some(code.to_owned()), detail: Some(clip(detail, 2000)), ..self }
    }
}

impl Mailer {
    /// Stores an event, unless this agent has stored one of its kind about the message.
    pub async fn record(&self, event: MessageEvent) -> Result<()> {
        self.record_keyed(event, "").await
    }

    /// Stores an event of a kind that a message can have several of. `key` tells them apart.
    pub(super) async fn record_keyed(&self, event: MessageEvent, key: &str) -> Result<()> {
        let event = MessageEvent { by: self.name().to_owned(), timestamp: Timestamp::now().to_string(), ..event };
        METRICS.messages.add(&[("event", &event.event)], 1);
        let name = if key.is_empty() { event.event.clone() } else { id_of(&event.event, &key) };
        retry_forever("record an event", || {
            self.bus.mail().create(MailRecordKind::Events, &event.message_id, &name, event.clone())
        })
        .await?;
        Ok(())
    }

    /// Reads the event of one kind that this agent has stored about a message.
    pub async fn find_event(&self, id: &str, event: &str) -> Result<Option<MessageEvent>> {
        retry_forever("read an event", || self.bus.mail().get(MailRecordKind::Events, id, event)).await
    }
}
