//! [`Talk`]: a message as its sender describes it, before the runtime adds the id, the sender and the ticks.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Message, MessageKind, Timestamp};
use crate::spec::MessageRefusal;

/// Ten years.
const MAX_DELAY: Duration = Duration::from_secs(3653 * 86_400);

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

    /// Delays the delivery by this long.
    pub fn after(self, delay: Duration) -> Self {
        Self { after_seconds: Some(delay.as_secs_f64()), ..self }
    }

    /// Delays the delivery until the logical clock has advanced by this many ticks.
    pub fn after_ticks(self, ticks: u64) -> Self {
        Self { after_ticks: Some(ticks), at_tick: None, ..self }
    }

    /// Delays the delivery until the logical clock has reached this tick.
    pub fn at_tick(self, tick: u64) -> Self {
        Self { at_tick: Some(tick), after_ticks: None, ..self }
    }

    /// Builds the message as it would be if sent at `tick`, without checking it.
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
            deliver_at: delay.map(|delay| Timestamp::now() + delay.min(MAX_DELAY)),
        }
    }

    pub(super) fn check_delay(&self) -> Result<(), MessageRefusal> {
        if self.after_seconds.is_some_and(|seconds| !(0.0..=MAX_DELAY.as_secs_f64()).contains(&seconds)) {
            return Err(("format", "the delay must be between nothing and ten years".to_owned()));
        }
        if self.at_tick.is_some() && self.after_ticks.is_some() {
            return Err(("format", "give `at_tick` or `after_ticks`, not both".to_owned()));
        }
        Ok(())
    }
}
