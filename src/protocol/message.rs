//! The body of a MESSAGE: what one agent tells another.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Frame, Timestamp, codec, digest};

/// What one agent has told another. The runtime sets everything but the kind, the content and `reply_to`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Message {
    /// The sender's name, a hyphen, and a suffix with no hyphen. So no agent can take an id that belongs to another.
    pub id: String,
    /// The agent that signed it.
    pub sender: String,
    /// The agent that it is for.
    pub recipient: String,
    /// What it asks of the recipient.
    pub kind: MessageKind,
    /// The sender's words. Nobody has checked that they are true.
    pub content: String,
    /// For a reply: the id of the message that it answers.
    #[serde(default)]
    pub reply_to: Option<String>,
    /// The system's logical clock when it was sent.
    pub sent_tick: u64,
    /// The message is not delivered before the logical clock reaches this tick.
    pub deliver_tick: u64,
    /// 1, or one more than the message that led to it.
    pub hops: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Timestamp")]
    pub(crate) deliver_at: Option<Timestamp>,
}

/// What a message asks of its recipient.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MessageKind {
    /// Nothing.
    #[default]
    Inform,
    /// A reply, which the recipient is free not to give.
    Question,
    /// Nothing; it answers an earlier message.
    Reply,
}

impl fmt::Display for MessageKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The message that led to a piece of work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub message_id: String,
    pub hops: u32,
}

/// Makes a message id that belongs to `agent`. The same `seed` gives the same id.
pub(crate) fn id_of(agent: &str, seed: &impl Serialize) -> String {
    format!("{agent}-{}", &digest(&codec::encode(seed))[..20])
}

/// The agent that a message id belongs to, or `None` if the id is not valid.
pub(crate) fn owner_of(id: &str) -> Option<&str> {
    let (agent, _) = id.rsplit_once('-')?;
    (id.len() <= Frame::MAX_ID).then_some(agent)
}
