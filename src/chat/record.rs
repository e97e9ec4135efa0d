//! What is kept of a request to a model, so that a person can see later what it was sent.
//!
//! A record rides in the checkpoint or the result that holds the model's answer, so it costs no write of its own. It
//! has only what is stored nowhere else: the task's input and the session's history are referred to. Nothing depends on
//! a record, so every part is bounded, and one that cannot be read counts as absent.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Chat, Message, split_files};
use crate::protocol::{File, Timestamp, digest};
use crate::text::clip;

const VERSION: u32 = 1;
/// The most that is kept of the system message, of the request, and of all the tools' descriptions together.
const MAX_PART_BYTES: usize = 32 << 10;
/// The most that is kept of a schema, and of each message that Muster adds between turns.
const MAX_DETAIL_BYTES: usize = 8 << 10;
/// An input up to this size is copied, which is cheaper than to load it for each reader.
const MAX_COPIED_INPUT_BYTES: usize = 1024;
const MAX_FILES: usize = 50;
const MAX_TOOLS: usize = 256;
/// JSON's escapes can make a text six times as long, and the record must fit into one message beside the answer.
const MAX_RECORD_BYTES: usize = 256 << 10;

/// The record of one call to a model. It is a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CallRecord {
    version: u32,
    /// The model that has answered, which may be a fallback.
    pub model: String,
    pub ended_at: Timestamp,
    /// The number of the turn within its conversation.
    pub turn: u32,
    /// What Muster has told the model since its last turn, such as a request to repair its answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub told: Vec<String>,
    /// For each tool that this turn calls: how often the earlier turns have called it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub earlier_calls: BTreeMap<String, u32>,
    pub setup_digest: String,
    /// Left out if it is the same as in the turn before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Setup>,
}

/// The parts of a request that stay the same from turn to turn, unless a deploy or a tool's server changes them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Setup {
    /// With `${NAME}` in place of each variable's value. A team has this and `request` in its log instead.
    pub system: String,
    pub request: Request,
    /// How many of the agent's last turns in the session came before the request.
    pub history_turns: usize,
    pub tools: Vec<OfferedTool>,
    /// The schema of the answer, as JSON text.
    pub schema: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Request {
    /// Set if the task's input, as text with this digest, comes before `text`.
    pub input_digest: Option<String>,
    pub text: String,
    pub files: Vec<FileReference>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct FileReference {
    pub outline: Value,
    /// The digest of the content as base64.
    pub digest: String,
}

/// A tool that a model was offered.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct OfferedTool {
    pub name: String,
    pub description: String,
}

impl CallRecord {
    /// The record of a call that has just ended. `earlier_digest` is the `setup_digest` of the turn before.
    pub fn new(model: String, ended_at: Timestamp, setup: Setup, earlier_digest: Option<&str>) -> Self {
        let setup_digest = digest(serde_json::json!(setup).to_string().as_bytes())[..16].to_owned();
        let setup = (earlier_digest != Some(&setup_digest)).then_some(setup);
        Self { version: VERSION, model, ended_at, setup_digest, setup, ..Self::default() }
    }

    /// Keeps what Muster itself has said among these messages.
    pub fn add_told(&mut self, messages: &[Message]) {
        for message in messages {
            if let Message::User(text) = message {
                self.told.push(keep(text, MAX_DETAIL_BYTES));
            }
        }
    }

    pub fn into_text(mut self) -> String {
        let text = serde_json::json!(self).to_string();
        if text.len() <= MAX_RECORD_BYTES {
            return text;
        }
        self.setup = None;
        self.earlier_calls.clear();
        serde_json::json!(self).to_string()
    }

    /// `None` for a record in a later format.
    pub fn read(text: &str) -> Option<Self> {
        crate::json::parse::<Self>(text).ok().filter(|record| record.version == VERSION)
    }

    /// The record in the result of a call to a team's model.
    pub fn in_result(output: &Value) -> Option<Self> {
        Self::deserialize(output.get(Self::KEY)?).ok().filter(|record| record.version == VERSION)
    }

    /// The key that holds the record in such a result, beside those of the [`Completion`](super::Completion).
    pub const KEY: &str = "record";
}

impl Setup {
    /// The setup of a conversation that has yet to begin. `system` is the system message without its secrets, and
    /// `input` is the task's input, if the request may begin with it.
    pub fn of_prompt(system: &str, chat: &Chat, input: Option<&Value>, redact: impl Fn(&str) -> String) -> Self {
        let own = &chat.messages[chat.remembered..];
        let mut text = if let Some(Message::User(text)) = own.first() { text.as_str() } else { "" };
        let mut input_digest = None;
        if let Some((input, _)) = input.filter(|_| text.len() > MAX_COPIED_INPUT_BYTES).map(split_files)
            && let Some(rest) = text.strip_prefix(&input)
        {
            input_digest = Some(digest(input.as_bytes()));
            text = rest;
        }
        let files = own.iter().flat_map(Message::files).take(MAX_FILES).map(FileReference::to).collect();
        Self {
            system: keep(&redact(system), MAX_PART_BYTES),
            request: Request { input_digest, text: keep(&redact(text), MAX_PART_BYTES), files },
            ..Self::default()
        }
    }

    /// Adds the tools and the schema of a request.
    pub fn with_offer(self, chat: &Chat) -> Self {
        let share = MAX_PART_BYTES / chat.tools.len().clamp(1, MAX_TOOLS);
        let tools = chat.tools.iter().take(MAX_TOOLS);
        let tools =
            tools.map(|tool| OfferedTool { name: clip(&tool.name, 200), description: keep(&tool.description, share) });
        let schema = chat.schema.as_ref().map(|schema| keep(&schema.to_string(), MAX_DETAIL_BYTES));
        Self { tools: tools.collect(), schema, ..self }
    }
}

impl FileReference {
    fn to(file: &File) -> Self {
        Self { outline: file.outline(), digest: digest(file.base64().as_bytes()) }
    }

    pub fn refers_to(&self, file: &File) -> bool {
        file.outline() == self.outline && digest(file.base64().as_bytes()) == self.digest
    }
}

fn keep(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let end = (0..=max_bytes).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
    format!("{}\n[{} more bytes were sent, and are not kept]", &text[..end], text.len() - end)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chat::Tool;

    fn record(system: &str, request: &str, input: &Value, earlier_digest: Option<&str>) -> String {
        let tool = Tool { name: "look".into(), description: system.into(), parameters: json!({}) };
        let chat = Chat { messages: vec![Message::User(request.into())], tools: vec![tool; 3], ..Chat::default() };
        let setup = Setup::of_prompt(system, &chat, Some(input), str::to_owned).with_offer(&chat);
        CallRecord::new("m".into(), Timestamp::default(), setup, earlier_digest).into_text()
    }

    #[test]
    fn a_large_input_is_referred_to_and_an_unchanged_setup_is_left_out() {
        let input = "x".repeat(100_000);
        let first = record("Be brief.", &format!("{input}\n\nextra"), &json!(input), None);
        assert!(first.len() < 1000, "{first}");
        let first = CallRecord::read(&first).unwrap();
        assert_eq!(first.setup.unwrap().request.text, "\n\nextra");
        let again = |system| record(system, &format!("{input}\n\nextra"), &json!(input), Some(&first.setup_digest));
        assert!(CallRecord::read(&again("Be brief.")).unwrap().setup.is_none());
        assert!(CallRecord::read(&again("Be kind.")).unwrap().setup.is_some());
    }

    #[test]
    fn a_record_is_bounded_whatever_was_sent() {
        for long in ["é".repeat(1 << 20), "\u{1}".repeat(1 << 20)] {
            let text = record(&long, &long, &Value::Null, None);
            assert!(text.len() <= MAX_RECORD_BYTES);
            assert_eq!(CallRecord::read(&text).unwrap().model, "m");
        }
        assert!(CallRecord::read(r#"{"version": 2, "model": "m"}"#).is_none());
    }
}
