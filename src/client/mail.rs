//! Reading agents' messages and memories, and advancing the logical clock.

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

use super::{BROKER_TIMEOUT, Client};
use crate::error::{Error, Result};
use crate::mail::{Memory, MemoryCache, MessageEvent};
use crate::protocol::{Message, owner_of};

/// A message, and what has become of it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Message")]
pub struct MessageReport {
    /// The message. Of one that was rejected, only the start is kept.
    #[serde(flatten)]
    pub message: Message,
    /// The furthest that it has come: `rejected`, `queued`, `delivered` or `consumed`.
    #[schemars(extend("enum" = ["rejected", "queued", "delivered", "consumed"]))]
    pub status: String,
    /// In the order in which they happened.
    pub events: Vec<MessageEvent>,
}

impl Client {
    /// Advances the system's logical clock, and returns the new tick. With `by` as 0, it only reads the clock.
    pub async fn tick(&self, by: u64) -> Result<u64> {
        self.bus.provisioning().wait_until_done(BROKER_TIMEOUT).await?;
        if by == 0 { self.bus.logical_clock().now().await } else { self.bus.logical_clock().advance(by).await }
    }

    /// What an agent has kept of its messages, oldest first.
    pub async fn memories(&self, agent: &str) -> Result<Vec<Memory>> {
        self.project.system.agent(agent)?;
        let mut cache = MemoryCache::default();
        if self.bus.provisioning().is_done().await? {
            cache.catch_up(&self.bus, agent).await?;
        }
        Ok(cache.memories.into_values().collect())
    }

    /// The `limit` messages with the most recent events, oldest first. With `agent`, only the messages from or to that
    /// agent.
    pub async fn messages(&self, agent: Option<&str>, limit: usize) -> Result<Vec<MessageReport>> {
        if let Some(agent) = agent {
            self.project.system.agent(agent)?;
        }
        let mut ids = IndexSet::new();
        let collect_id = |event: MessageEvent| {
            let parties =
                [owner_of(&event.message_id), event.message.as_ref().map(|message| message.recipient.as_str())];
            if ids.len() < limit && (agent.is_none() || parties.contains(&agent)) {
                ids.insert(event.message_id);
            }
            ids.len() < limit
        };
        if self.bus.provisioning().is_done().await? {
            self.bus.mail().visit_recent_events(collect_id).await?;
        }
        let mut reports = Vec::new();
        for id in &ids {
            reports.extend(self.find_message(id).await?);
        }
        reports.sort_by(|a, b| a.events[0].timestamp.cmp(&b.events[0].timestamp));
        Ok(reports)
    }

    /// One message, with what has become of it.
    pub async fn message(&self, id: &str) -> Result<MessageReport> {
        let possible = owner_of(id).is_some() && self.bus.provisioning().is_done().await?;
        let found = if possible { self.find_message(id).await? } else { None };
        found.ok_or_else(|| {
            Error::not_found(format!("there is no message `{id}`")).help("`muster messages` shows those that are kept")
        })
    }

    async fn find_message(&self, id: &str) -> Result<Option<MessageReport>> {
        let stored = self.bus.mail().events_of::<MessageEvent>(id).await?.into_iter();
        let mut events: Vec<_> = stored
            .filter(|(writer, event)| *writer == event.by && event.message_id == id)
            .map(|(_, event)| event)
            .collect();
        // The sender's own event is put first. The sender records it after sending, so the recipient's events may have
        // been stored earlier.
        let sender = owner_of(id).unwrap_or_default();
        events.sort_by_key(|event| !(event.by == sender && matches!(event.event.as_str(), "queued" | "rejected")));
        let queued = events.iter().find(|event| event.by == sender && event.event == "queued");
        let Some(message) = queued.into_iter().chain(&events).find_map(|event| event.message.clone()) else {
            return Ok(None);
        };
        // An event counts only if the party that it concerns has recorded it. Any agent may record `sent`, which says
        // that work which this message led to has sent a further message.
        events.retain(|event| match event.event.as_str() {
            "sent" => true,
            "queued" => event.by == sender,
            "rejected" => event.by == sender || event.by == message.recipient,
            _ => event.by == message.recipient,
        });
        let has = |name: &str, by: &str| events.iter().any(|event| event.event == name && event.by == by);
        // The status is the first of these that has happened.
        let stages = [
            ("consumed", &*message.recipient),
            ("delivered", &message.recipient),
            ("rejected", &message.recipient),
            ("queued", sender),
            ("rejected", sender),
        ];
        let Some((status, _)) = stages.into_iter().find(|(name, by)| has(name, by)) else { return Ok(None) };
        for event in &mut events {
            event.message = None;
        }
        Ok(Some(MessageReport { status: status.to_owned(), message, events }))
    }

    /// Whether no message is due and unconsumed, and no run is pending or running.
    #[cfg(feature = "cli")]
    pub(crate) async fn is_settled(&self) -> Result<bool> {
        use crate::contract::Lane;
        use crate::protocol::{Body, LEADER, Timestamp};

        // New work is stored before the message that caused it is acknowledged. So if no inbox has had a new message
        // by the end of this check, the check has missed no work.
        let before = self.bus.inboxes().last_sequence().await?;
        let tick = self.bus.logical_clock().now().await?;
        for (agent, lane) in self.bus.inboxes().depths().await?.into_keys() {
            if agent == LEADER {
                return Ok(false);
            }
            if lane != Lane::mail() {
                continue;
            }
            for queued in self.bus.inboxes().peek(&agent, usize::MAX).await? {
                let Ok(Body::Message(message)) = queued.frame.map(|frame| frame.body) else { continue };
                let is_due = message.deliver_tick <= tick && message.deliver_at.is_none_or(|at| at <= Timestamp::now());
                // A broker that was killed can restart with an acknowledged message and keep it for a long time, so the
                // message's events are checked too.
                let is_done = |known: MessageReport| ["consumed", "rejected"].contains(&known.status.as_str());
                if is_due && !self.find_message(&message.id).await?.is_some_and(is_done) {
                    return Ok(false);
                }
            }
        }
        Ok(before == self.bus.inboxes().last_sequence().await?)
    }
}
