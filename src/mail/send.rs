//! Sending a message: checking it against the rules, and putting it in the recipient's inbox.
//!
//! In a nested `Result` here, the inner error refuses the message, and the outer one is a failure of the broker.

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;
use serde::Deserialize;
use serde_json::Value;

use super::{Mailer, MessageEvent, Occasion, Talk};
use crate::bus::retry_forever;
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Body, Frame, Message, Origin, Timestamp, new_id};
use crate::spec::MessageRefusal;
use crate::telemetry::{Span, TraceParent, messaging};
use crate::text::clip;

/// The work from which a message is sent.
pub(crate) struct SendContext<'a> {
    pub cause: Occasion,
    /// The message that led to this work, if one did.
    pub origin: Option<&'a Origin>,
    pub trace: Option<TraceParent>,
    /// In a team's task: the members of the team, which only the leader may address.
    pub teammates: &'a [String],
}

impl Mailer {
    /// Queues a message under an id, unless one is queued under that id already. `talk` is a [`Talk`] as JSON, since a
    /// model or a worker may have written it. A refused message leaves nothing behind but its `rejected` event.
    pub async fn talk(
        &self,
        id: &str,
        talk: &Value,
        context: &SendContext<'_>,
    ) -> Result<Result<Message, MessageRefusal>> {
        let message = match self.find_event(id, "queued").await?.and_then(|event| event.message) {
            Some(sent) => sent,
            None => {
                let parsed = Talk::deserialize(talk)
                    .map_err(|error| ("format", format!("{error}; the runtime sets the id, the sender and the ticks")));
                let tick = self.tick().await?;
                let mut message = match &parsed {
                    Ok(talk) => talk.draft(id, self.name(), tick),
                    // The `rejected` event shows as much of a malformed message as can be read.
                    Err(_) => {
                        let text = |key: &str| talk[key].as_str().unwrap_or_default();
                        Talk::inform(text("to"), text("content")).draft(id, self.name(), tick)
                    }
                };
                let sent = match parsed.and_then(|talk| talk.check_delay()) {
                    Ok(()) => self.check_and_send(&mut message, context).await?,
                    Err(refusal) => Err(refusal),
                };
                if let Err(refusal) = sent {
                    self.record_rejection(&message, &context.cause, &refusal).await?;
                    return Ok(Err(refusal));
                }
                // The event follows the send, so that it is never untrue. After a crash in between, a copy is sent.
                self.record(MessageEvent::with_message("queued", &message, &context.cause)).await?;
                message
            }
        };
        self.record_consequence("sent", id, context).await?;
        Ok(Ok(message))
    }

    /// Sets the message's count of hops, checks the message, and sends it.
    async fn check_and_send(
        &self,
        message: &mut Message,
        context: &SendContext<'_>,
    ) -> Result<Result<(), MessageRefusal>> {
        let replied_to = match &message.reply_to {
            Some(id) if id.len() <= Frame::MAX_ID && !id.is_empty() => {
                self.find_event(id, "delivered").await?.and_then(|event| event.message)
            }
            _ => None,
        };
        let hops_of_replied_to = replied_to.as_ref().map_or(0, |replied_to| replied_to.hops);
        let hops_of_origin = context.origin.map_or(0, |origin| origin.hops);
        message.hops = hops_of_replied_to.max(hops_of_origin).saturating_add(1);
        if let Err(refusal) = self.check_rules(message, replied_to.as_ref(), context) {
            return Ok(Err(refusal));
        }
        let rate = self.project.system.messages.per_minute;
        if !retry_forever("count a message", || self.bus.rate_limits().admit_message(rate)).await? {
            let why = format!("`messages.per_minute` is {rate}, and `{}` has used that up; try later", self.name());
            return Ok(Err(("rate_limit", why)));
        }
        self.send_to_inbox(message, context).await
    }

    /// `replied_to` is the delivered message that `message.reply_to` names, if there is one.
    fn check_rules(
        &self,
        message: &Message,
        replied_to: Option<&Message>,
        context: &SendContext<'_>,
    ) -> Result<(), MessageRefusal> {
        self.project.system.admit_message(message)?;
        let to = &message.recipient;
        if context.teammates.contains(to) && to != self.name() {
            return Err((
                "in_team",
                format!("`{to}` is in the same team, whose leader mediates; put it in your answer"),
            ));
        }
        if message.reply_to.is_some() && replied_to.is_none_or(|replied_to| replied_to.sender != *to) {
            return Err(("unknown_reply_to", format!("`reply_to` is not the id of a message that came from `{to}`")));
        }
        Ok(())
    }

    async fn send_to_inbox(&self, message: &Message, context: &SendContext<'_>) -> Result<Result<(), MessageRefusal>> {
        let to = &message.recipient;
        let start = Timestamp::now();
        let span_id = TraceParent::derive(context.trace, &new_id());
        let trace_header = context.trace.is_some().then(|| span_id.to_string());
        let lane = Lane::mail();
        let address = Address::default();
        let sent = retry_forever("send a message", || async {
            let body = Body::Message(Box::new(message.clone()));
            match self.bus.inboxes().send(to, &lane, &address, body, trace_header.as_deref(), Some(&message.id)).await {
                Ok(_) => Ok(Ok(())),
                Err(full) if full.kind() == ErrorKind::InboxFull => Ok(Err(("inbox_full", full.message().to_owned()))),
                Err(error) => Err(error),
            }
        })
        .await?;
        Span::emit(|| {
            let mut attributes = messaging("send", to, &message.id);
            attributes.push(KeyValue::new("muster.message.kind", message.kind.to_string()));
            Some(Span {
                id: span_id,
                parent: Some(context.trace?),
                name: format!("send {to}"),
                kind: SpanKind::Producer,
                start,
                end: Timestamp::now(),
                attributes,
                error: None,
            })
        });
        Ok(sent)
    }

    /// A refused message may be of any size, so its event holds only the start of each text.
    pub(super) async fn record_rejection(
        &self,
        message: &Message,
        cause: &Occasion,
        (code, why): &MessageRefusal,
    ) -> Result<()> {
        let clipped = Message {
            recipient: clip(&message.recipient, 80),
            content: clip(&message.content, 1000),
            reply_to: message.reply_to.as_ref().map(|id| clip(id, 200)),
            ..message.clone()
        };
        self.record(MessageEvent::with_message("rejected", &clipped, cause).with_reason(code, why)).await
    }

    /// If a message led to this work, records on that message that the work has `sent` a message or `started` a run.
    pub async fn record_consequence(&self, event: &str, id: &str, context: &SendContext<'_>) -> Result<()> {
        let Some(origin) = context.origin else { return Ok(()) };
        let event = MessageEvent {
            detail: Some(id.to_owned()),
            ..MessageEvent::new(event, &origin.message_id, &context.cause)
        };
        self.record_keyed(event, id).await
    }

    /// Reads the logical clock.
    pub async fn tick(&self) -> Result<u64> {
        retry_forever("read the clock", || self.bus.logical_clock().now()).await
    }
}
