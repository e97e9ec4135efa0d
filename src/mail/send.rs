//! Sending a message.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Mailer, MessageEvent, Occasion};
use crate::bus::retry_forever;
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Address, Body, Message, MessageKind, Origin, Timestamp, new_id};
use crate::spec::Objection;
use crate::telemetry::{Span, TraceParent};
use crate::text::clip;

/// Something to tell another agent. It is delivered at once, unless a time or a tick is set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Talk {
    pub(crate) to: String,
    #[serde(default)]
    pub(crate) kind: MessageKind,
    pub(crate) content: String,
    pub(crate) reply_to: Option<String>,
    pub(crate) after_seconds: Option<f64>,
    pub(crate) after_ticks: Option<u64>,
    pub(crate) at_tick: Option<u64>,
}

impl Talk {
    /// Tells an agent something.
    pub fn inform(to: impl Into<String>, content: impl Into<String>) -> Self {
        Self { to: to.into(), content: content.into(), ..Self::default() }
    }

    /// Asks an agent something.
    pub fn question(to: impl Into<String>, content: impl Into<String>) -> Self {
        Self { kind: MessageKind::Question, ..Self::inform(to, content) }
    }

    /// Answers a message that this agent has received.
    pub fn reply(message: &Message, content: impl Into<String>) -> Self {
        Self { kind: MessageKind::Reply, reply_to: Some(message.id.clone()), ..Self::inform(&message.sender, content) }
    }

    /// Holds it back for this long.
    pub fn after(self, delay: Duration) -> Self {
        Self { after_seconds: Some(delay.as_secs_f64()), ..self }
    }

    /// Holds it back until the logical clock has moved on this far.
    pub fn after_ticks(self, ticks: u64) -> Self {
        Self { after_ticks: Some(ticks), at_tick: None, ..self }
    }

    /// Holds it back until the logical clock says this.
    pub fn at_tick(self, tick: u64) -> Self {
        Self { at_tick: Some(tick), after_ticks: None, ..self }
    }

    /// The message as it would be at `tick`, not checked yet.
    pub(crate) fn draft(&self, id: &str, sender: &str, tick: u64) -> Message {
        let delay = self.after_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        Message {
            id: id.to_owned(),
            sender: sender.to_owned(),
            recipient: self.to.clone(),
            kind: self.kind,
            content: self.content.clone(),
            reply_to: self.reply_to.clone(),
            sent_tick: tick,
            deliver_tick: self.at_tick.unwrap_or(tick.saturating_add(self.after_ticks.unwrap_or(0))),
            hops: 1,
            deliver_at: delay.map(|delay| Timestamp::now() + delay.min(LONGEST_DELAY)),
        }
    }

    fn check(&self) -> Result<(), Objection> {
        if self.after_seconds.is_some_and(|seconds| !(0.0..=LONGEST_DELAY.as_secs_f64()).contains(&seconds)) {
            return Err(("format", "the delay must be between nothing and ten years".to_owned()));
        }
        match self.at_tick.and(self.after_ticks) {
            Some(_) => Err(("format", "give `at_tick` or `after_ticks`, not both".to_owned())),
            None => Ok(()),
        }
    }
}

const LONGEST_DELAY: Duration = Duration::from_secs(3653 * 86_400);

/// The work that a message is sent from.
pub(crate) struct SendContext<'a> {
    pub cause: Occasion,
    pub origin: Option<&'a Origin>,
    pub trace: Option<TraceParent>,
    /// In a team's task: the agents that only the leader may address.
    pub fellows: &'a [String],
}

impl Mailer {
    /// Queues a message under an id, unless one is queued under it already. `talk` is as JSON, since a model or a
    /// worker may have written it. The inner error is a refusal, which has left only its event.
    pub async fn talk(&self, id: &str, talk: &Value, speaker: &SendContext<'_>) -> Result<Result<Message, Objection>> {
        let message = match self.recorded(id, "queued").await?.and_then(|event| event.message) {
            Some(sent) => sent,
            None => {
                let parsed = Talk::deserialize(talk)
                    .map_err(|error| ("format", format!("{error}; the runtime sets the id, the sender and the ticks")));
                let text = |key: &str| talk[key].as_str().unwrap_or_default();
                let mut message = parsed.clone().unwrap_or_else(|_| Talk::inform(text("to"), text("content"))).draft(
                    id,
                    self.name(),
                    self.tick().await?,
                );
                let sent = match parsed.and_then(|talk| talk.check()) {
                    Ok(()) => self.send(&mut message, speaker).await?,
                    refused => refused,
                };
                if let Err(objection) = sent {
                    return self.reject(&message, &speaker.cause, &objection).await.map(|()| Err(objection));
                }
                // After the send, so that no event claims what is not so. A crash in between sends a copy.
                self.record(MessageEvent::of("queued", &message, &speaker.cause)).await?;
                message
            }
        };
        self.record_consequence("sent", id, speaker).await?;
        Ok(Ok(message))
    }

    async fn send(&self, message: &mut Message, speaker: &SendContext<'_>) -> Result<Result<(), Objection>> {
        let answered = match &message.reply_to {
            Some(id) if id.len() <= crate::protocol::Frame::MAX_ID && !id.is_empty() => {
                self.recorded(id, "delivered").await?.and_then(|event| event.message)
            }
            _ => None,
        };
        let earlier = answered.iter().map(|answered| answered.hops).chain(speaker.origin.map(|origin| origin.hops));
        message.hops = earlier.max().unwrap_or(0).saturating_add(1);
        let (system, to) = (&self.project.system, &message.recipient);
        if let Err(objection) = system.admit_message(message) {
            return Ok(Err(objection));
        }
        if speaker.fellows.contains(to) && to != self.name() {
            return Ok(Err((
                "in_team",
                format!("`{to}` is in the same team, whose leader mediates; put it in your answer"),
            )));
        }
        if message.reply_to.is_some() && answered.is_none_or(|answered| answered.sender != *to) {
            return Ok(Err((
                "unknown_reply_to",
                format!("`reply_to` is not the id of a message that came from `{to}`"),
            )));
        }
        let rate = system.messages.per_minute;
        if !retry_forever("count a message", || self.bus.rate_limits().admit_message(rate)).await? {
            return Ok(Err((
                "rate_limit",
                format!("`messages.per_minute` is {rate}, and `{}` has used that up; try later", self.name()),
            )));
        }
        let (start, trace) = (Timestamp::now(), TraceParent::derive(speaker.trace, &new_id()));
        let (lane, address, header) = (Lane::mail(), Address::default(), speaker.trace.map(|_| trace.to_string()));
        let sent = retry_forever("send a message", || async {
            let body = Body::Message(Box::new(message.clone()));
            match self.bus.inboxes().send(to, &lane, &address, body, header.as_deref(), Some(&message.id)).await {
                Err(full) if full.kind() == ErrorKind::InboxFull => Ok(Err(("inbox_full", full.message().to_owned()))),
                sent => sent.map(|_| Ok::<_, Objection>(())),
            }
        });
        let sent = sent.await?;
        Span::emit(|| {
            let mut attributes = crate::telemetry::messaging("send", to, &message.id);
            attributes.push(KeyValue::new("muster.message.kind", message.kind.to_string()));
            let (name, kind, end) = (format!("send {to}"), SpanKind::Producer, Timestamp::now());
            Some(Span { id: trace, parent: Some(speaker.trace?), name, kind, start, end, attributes, fault: None })
        });
        Ok(sent)
    }

    /// What was refused may be of any size, so the event holds only its start.
    pub(super) async fn reject(&self, message: &Message, cause: &Occasion, (code, why): &Objection) -> Result<()> {
        let (recipient, content) = (clip(&message.recipient, 80), clip(&message.content, 1000));
        let reply_to = message.reply_to.as_ref().map(|id| clip(id, 200));
        let shown = Message { recipient, content, reply_to, ..message.clone() };
        self.record(MessageEvent::of("rejected", &shown, cause).because(code, why)).await
    }

    /// Notes on the message that led to this work that the work has `sent` a message or `started` a run.
    pub async fn record_consequence(&self, event: &str, id: &str, speaker: &SendContext<'_>) -> Result<()> {
        let Some(origin) = speaker.origin else { return Ok(()) };
        let event = MessageEvent {
            detail: Some(id.to_owned()),
            ..MessageEvent::new(event, &origin.message_id, &speaker.cause)
        };
        self.record_nth(event, id).await
    }

    pub async fn tick(&self) -> Result<u64, Error> {
        retry_forever("read the clock", || self.bus.logical_clock().now()).await
    }
}
