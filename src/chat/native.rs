//! A model's turn in its provider's own form.

use serde::{Deserialize, Serialize};

/// A turn as the server sent it, so that it can be sent back unchanged. Only `crate::model` and `reasoning` look
/// inside. It is a stored format, as a part of [`Completion`](super::Completion) and of a session's history.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NativeTurn {
    /// The version of this format. A turn of any other version is rebuilt from its text and its calls.
    pub version: u32,
    /// The API that the turn came through.
    pub api: String,
    /// A digest of the server's address and the model's name.
    pub origin: String,
    /// A digest of the system message, the tools and the messages that the model had been sent.
    pub prefix: String,
    /// The form in which the turns before this one had been sent. They keep it, or `prefix` would change.
    pub earlier: TurnForm,
    pub has_reasoning: bool,
    /// JSON text. It is empty if the turn cannot go back as it came, for example because it was cut off.
    pub content: String,
}

impl NativeTurn {
    pub const VERSION: u32 = 1;

    /// Keeps only where the turn came from.
    pub fn without_content(&self) -> Self {
        Self { content: String::new(), has_reasoning: false, ..self.clone() }
    }
}

/// How a turn is sent back. Each form loses more than the one before it, and more servers accept it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TurnForm {
    /// As it came, wherever that is still valid.
    #[default]
    Native,
    /// Its text and its calls, without its reasoning.
    Rebuilt,
    /// Its calls and their results as plain text.
    Text,
}
