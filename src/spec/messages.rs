//! The rules for messages between agents: who may talk to whom, and what a message may hold. The sender checks a
//! message against them, and the recipient checks it again.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::template::{Scope, names_in_expression};
use super::{DefinitionError, Limits, System};
use crate::protocol::{Message, MessageKind, owner_of};
use crate::text::{clip, suggest};

/// The `[messages]` table.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MessageLimits {
    /// The longest message, in characters.
    pub max_length: NonZeroU32,
    /// How many messages an agent may send in a minute, over all its replicas.
    pub per_minute: NonZeroU32,
    /// The longest chain in which each message causes the next.
    pub max_hops: NonZeroU32,
    /// How many of its newest memories a model agent is shown.
    pub recall: usize,
}

impl Default for MessageLimits {
    fn default() -> Self {
        Self {
            max_length: const { NonZeroU32::new(300).unwrap() },
            per_minute: const { NonZeroU32::new(60).unwrap() },
            max_hops: const { NonZeroU32::new(8).unwrap() },
            recall: 50,
        }
    }
}

/// The keys of an agent's table that are about messages.
#[derive(Debug, Clone, Default)]
pub(crate) struct MessagePolicy {
    pub talks_to: Vec<String>,
    pub may_start: Vec<String>,
    /// A condition on `message` that says which messages the agent keeps as memories.
    pub remember: Option<String>,
}

impl MessagePolicy {
    /// Whether the manifest has the agent keep this message as a memory. Without a `remember` condition, an agent keeps
    /// every message, unless it has a handler that can decide for itself.
    pub fn keeps(&self, message: &Message, has_handler: bool) -> Result<bool, String> {
        let Some(condition) = &self.remember else { return Ok(!has_handler) };
        let scope = Scope::default().with("message", &json!(message));
        scope.holds(condition, &Limits::default()).map_err(|error| error.to_string())
    }

    fn check(&self, system: &System) -> Result<(), DefinitionError> {
        if let Some(name) = self.talks_to.iter().find(|name| *name != "*" && !system.agents.contains_key(*name)) {
            let remedy = suggest(name, system.agents.keys());
            return Err(DefinitionError::new(&["talks_to"], format!("`{name}` is not an agent"), remedy));
        }
        if let Some(error) = self.may_start.iter().find_map(|name| system.target(name).err()) {
            return Err(DefinitionError { path: vec!["may_start".to_owned()], error });
        }
        let Some(condition) = &self.remember else { return Ok(()) };
        let invalid = |cause, remedy| DefinitionError::new(&["remember"], cause, remedy);
        let example = || "write true, false, or a condition such as \"message.sender == 'adam'\"".to_owned();
        let Value::Object(fields) = json!(Message::default()) else { unreachable!("a message is a struct") };
        for name in names_in_expression(condition).map_err(|cause| invalid(cause, example()))? {
            let remedy = match name.keys()[..] {
                ["message", field, ..] if !fields.contains_key(field) => suggest(field, fields.keys()),
                ["message", ..] => continue,
                _ => example(),
            };
            return Err(invalid(format!("`remember` reads `{name}`, which is not there"), name.remedy(remedy)));
        }
        Ok(())
    }
}

/// Why a message is refused: a code to match on, such as `not_allowed`, and a text with the cause and its remedy.
pub(crate) type MessageRefusal = (&'static str, String);

impl System {
    pub(super) fn check_message_policies(&self) -> Result<(), DefinitionError> {
        // At up to four bytes a character, this length still fits well into one NATS message.
        if self.messages.max_length.get() > 100_000 {
            let remedy = "make it at most 100000; larger things are the inputs of tasks";
            return Err(DefinitionError::new(
                &["messages", "max_length"],
                "`messages.max_length` is out of range",
                remedy,
            ));
        }
        for (name, agent) in &self.agents {
            agent.message_policy.check(self).map_err(|error| error.within(&["agents", name]))?;
        }
        Ok(())
    }

    /// The agents that `sender` may talk to. In `talks_to`, `*` stands for every other agent.
    pub fn audience<'a>(&'a self, sender: &'a str) -> impl Iterator<Item = &'a String> {
        let listed = self.agents.get(sender).map_or(&[][..], |agent| &agent.message_policy.talks_to);
        self.agents
            .keys()
            .filter(move |name| listed.iter().any(|entry| entry == *name || (entry == "*" && *name != sender)))
    }

    /// Whether any agent may talk to the agent `name`.
    pub fn is_listener(&self, name: &str) -> bool {
        self.agents.keys().any(|sender| self.audience(sender).any(|listener| listener == name))
    }

    /// Checks everything that can be judged from the message and the manifest alone. The callers check the rate limit,
    /// and the message that a reply refers to.
    pub fn admit_message(&self, message: &Message) -> Result<(), MessageRefusal> {
        let Message { sender, recipient, content, sent_tick, deliver_tick, hops, .. } = message;
        let MessageLimits { max_length, max_hops, .. } = &self.messages;
        if !self.agents.contains_key(recipient) {
            let remedy = suggest(recipient, self.agents.keys());
            return Err(("unknown_recipient", format!("there is no agent `{}`; {remedy}", clip(recipient, 80))));
        }
        if self.audience(sender).all(|allowed| allowed != recipient) {
            let text = format!("`{sender}` may not talk to `{recipient}`; that takes an entry in its `talks_to`");
            return Err(("not_allowed", text));
        }
        if content.trim().is_empty() {
            return Err(("length", "the content is empty; say something".to_owned()));
        }
        let length = content.chars().count();
        if length > max_length.get() as usize {
            let text =
                format!("the content has {length} characters, and `messages.max_length` is {max_length}; shorten it");
            return Err(("length", text));
        }
        if (message.kind == MessageKind::Reply) != message.reply_to.is_some() {
            return Err(("format", "a reply needs `reply_to`, and no other kind has it".to_owned()));
        }
        if owner_of(&message.id) != Some(sender) || *hops == 0 {
            let text = format!("its id must be `{sender}-` and a part with no hyphen, and its hops count from 1");
            return Err(("format", text));
        }
        if deliver_tick < sent_tick {
            let text = format!("tick {deliver_tick} is past, since the clock is at {sent_tick}; name a later one");
            return Err(("past_tick", text));
        }
        if *hops > max_hops.get() {
            let text = format!("it would be message {hops} of a chain, and `messages.max_hops` is {max_hops}");
            return Err(("hop_limit", text));
        }
        Ok(())
    }
}
