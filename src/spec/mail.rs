//! Who may tell whom what. The sender checks this, and the recipient again.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Value, json};

use super::template::{Scope, names_in_expression};
use super::{DefinitionError, Limits, System};
use crate::protocol::{Message, MessageKind, owner_of};
use crate::text::{clip, suggest};

/// The `[messages]` table.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MessageLimits {
    pub max_length: NonZeroU32,
    pub per_minute: NonZeroU32,
    pub max_hops: NonZeroU32,
    /// How many of its newest memories a model agent is shown.
    pub recall: usize,
}

impl Default for MessageLimits {
    fn default() -> Self {
        let [max_length, per_minute, max_hops] = [300, 60, 8].map(|n| NonZeroU32::new(n).unwrap_or(NonZeroU32::MIN));
        Self { max_length, per_minute, max_hops, recall: 50 }
    }
}

/// An agent's keys about messages.
#[derive(Debug, Clone, Default)]
pub(crate) struct MessagePolicy {
    pub talks_to: Vec<String>,
    pub may_start: Vec<String>,
    /// A condition on `message`.
    pub remember: Option<String>,
}

impl MessagePolicy {
    /// Without a condition, an agent keeps everything, unless it has a handler to decide.
    pub fn keeps(&self, message: &Message, has_handler: bool) -> Result<bool, String> {
        let Some(condition) = &self.remember else { return Ok(!has_handler) };
        let scope = Scope::default().with("message", &json!(message));
        scope.holds(condition, &Limits::default()).map_err(|error| error.to_string())
    }

    fn check(&self, system: &System) -> Result<(), DefinitionError> {
        if let Some(name) = self.talks_to.iter().find(|name| *name != "*" && !system.agents.contains_key(*name)) {
            return Err(DefinitionError::new(
                &["talks_to"],
                format!("`{name}` is not an agent"),
                suggest(name, system.agents.keys()),
            ));
        }
        if let Some(error) = self.may_start.iter().find_map(|name| system.target(name).err()) {
            return Err(DefinitionError { path: vec!["may_start".to_owned()], error });
        }
        let Some(condition) = &self.remember else { return Ok(()) };
        let problem = |cause, remedy| DefinitionError::new(&["remember"], cause, remedy);
        let example = || "write true, false, or a condition such as \"message.sender == 'adam'\"".to_owned();
        let Value::Object(fields) = json!(Message::default()) else { unreachable!("a message is a struct") };
        for name in names_in_expression(condition).map_err(|cause| problem(cause, example()))? {
            let remedy = match name.keys()[..] {
                ["message", field, ..] if !fields.contains_key(field) => suggest(field, fields.keys()),
                ["message", ..] => continue,
                _ => example(),
            };
            return Err(problem(format!("`remember` reads `{name}`, which is not there"), name.remedy(remedy)));
        }
        Ok(())
    }
}

/// Why a message is refused: a word to match on, and the cause with its remedy.
pub(crate) type Objection = (&'static str, String);

impl System {
    pub(super) fn check_message_policies(&self) -> Result<(), DefinitionError> {
        // Four bytes a character, with room to spare in one NATS message.
        if self.messages.max_length.get() > 100_000 {
            let remedy = "make it at most 100000; larger things are the inputs of tasks";
            return Err(DefinitionError::new(
                &["messages", "max_length"],
                "`messages.max_length` is out of range",
                remedy,
            ));
        }
        self.agents
            .iter()
            .try_for_each(|(name, agent)| agent.message_policy.check(self).map_err(|p| p.within(&["agents", name])))
    }

    /// The agents that one may talk to. `*` is every other.
    pub fn audience<'a>(&'a self, sender: &'a str) -> impl Iterator<Item = &'a String> {
        let listed = self.agents.get(sender).map_or(&[][..], |agent| &agent.message_policy.talks_to);
        self.agents
            .keys()
            .filter(move |name| listed.iter().any(|entry| entry == *name || (entry == "*" && *name != sender)))
    }

    /// Whether anybody may talk to an agent.
    pub fn is_listener(&self, name: &str) -> bool {
        self.agents.keys().any(|sender| self.audience(sender).any(|listener| listener == name))
    }

    /// Everything that the message alone can show to be wrong.
    pub fn admit_message(&self, message: &Message) -> Result<(), Objection> {
        let Message { sender, recipient, content, sent_tick, deliver_tick, hops, .. } = message;
        let (MessageLimits { max_length, max_hops, .. }, length) = (&self.messages, content.chars().count());
        if !self.agents.contains_key(recipient) {
            let remedy = suggest(recipient, self.agents.keys());
            return Err(("unknown_recipient", format!("there is no agent `{}`; {remedy}", clip(recipient, 80))));
        }
        Err(if self.audience(sender).all(|allowed| allowed != recipient) {
            ("not_allowed", format!("`{sender}` may not talk to `{recipient}`; that takes an entry in its `talks_to`"))
        } else if content.trim().is_empty() {
            ("length", "the content is empty; say something".to_owned())
        } else if length > max_length.get() as usize {
            (
                "length",
                format!("the content has {length} characters, and `messages.max_length` is {max_length}; shorten it"),
            )
        } else if (message.kind == MessageKind::Reply) != message.reply_to.is_some() {
            ("format", "a reply needs `reply_to`, and no other kind has it".to_owned())
        } else if owner_of(&message.id) != Some(sender) || *hops == 0 {
            ("format", format!("its id must be `{sender}-` and a part with no hyphen, and its hops count from 1"))
        } else if deliver_tick < sent_tick {
            ("past_tick", format!("tick {deliver_tick} is past, since the clock is at {sent_tick}; name a later one"))
        } else if *hops > max_hops.get() {
            ("hop_limit", format!("it would be message {hops} of a chain, and `messages.max_hops` is {max_hops}"))
        } else {
            return Ok(());
        })
    }
}
