//! What is asked of a model and what it answers, in the same terms for every provider.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// One request to a model: the whole conversation so far, and the tools that the model may call.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub(crate) struct Chat {
    pub system: String,
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Some servers ignore this, so the answer may still hold no call.
    pub require_tool: bool,
    /// The schema of the answer. The model is shown it, and the server enforces it as far as it can. The answer must
    /// still be validated.
    pub schema: Option<Value>,
    /// The answer will be read as JSON, even if this request has no `schema`.
    #[serde(skip)]
    pub expects_json: bool,
}

impl Chat {
    pub(crate) fn tool_names(&self) -> impl Iterator<Item = &str> {
        self.tools.iter().map(|tool| tool.name.as_str())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    User(String),
    Assistant { text: String, calls: Vec<ToolCall> },
    ToolResult { call_id: String, content: String, is_error: bool },
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Tool {
    pub name: String,
    pub description: String,
    pub parameters: Value,
}

/// A model's request to call a tool. It is a stored format, as a part of [`Completion`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ToolCall {
    /// Unique within the conversation.
    pub id: String,
    pub name: String,
    /// The arguments, or why they cannot be read. The error is written for the model.
    pub arguments: Result<Value, String>,
    /// The reasoning that led to the call, in the provider's own form. Reasoning models need it back with the result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<Value>,
}

impl ToolCall {
    /// Servers refuse a history whose arguments are not an object, so anything else goes back as an empty one.
    pub(crate) fn sendable_arguments(&self) -> Value {
        self.arguments.clone().ok().filter(Value::is_object).unwrap_or_else(|| json!({}))
    }
}

/// A model's answer to one request. It is a stored format: checkpoints and the logs of teams hold it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Completion {
    /// The answer's text, without the model's reasoning.
    pub text: String,
    /// The tool calls. A call that was cut off is left out.
    pub calls: Vec<ToolCall>,
    /// The answer hit the token limit.
    pub cut_off: bool,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
}

/// Stands in for a message with no text, which servers refuse.
pub(crate) fn or_placeholder(text: &str) -> &str {
    if text.trim().is_empty() { "(empty)" } else { text }
}
