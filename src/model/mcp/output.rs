//! What a tool returned, as text that a model can take.

use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde::{Deserialize, Serialize};

/// About 16,000 tokens. The output is paid for again in every later request of the conversation.
const MAX_CHARS: usize = 64_000;

/// A stored format: checkpoints hold it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ToolOutput {
    pub content: String,
    pub is_error: bool,
}

impl ToolOutput {
    pub fn error(message: &str) -> Self {
        Self { content: bounded(message), is_error: true }
    }

    pub(super) fn from_result(result: CallToolResult) -> Self {
        let mut parts: Vec<String> = result.content.into_iter().map(describe).collect();
        // Servers usually repeat the structured result as text.
        if parts.is_empty() {
            parts.extend(result.structured_content.map(|value| value.to_string()));
        }
        Self { content: bounded(&parts.join("\n")), is_error: result.is_error.unwrap_or(false) }
    }
}

fn describe(block: ContentBlock) -> String {
    match block {
        ContentBlock::Text(block) => block.text,
        ContentBlock::ResourceLink(link) => format!("[link: {}]", link.uri),
        ContentBlock::Resource(block) => match block.resource {
            ResourceContents::TextResourceContents { text, .. } => text,
            _ => "[a binary file, left out]".to_owned(),
        },
        _ => "[content that is not text, left out]".to_owned(),
    }
}

fn bounded(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}\n[cut off: {} more bytes]", &text[..end], text.len() - end),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn every_result_becomes_bounded_text() {
        let content = |result: Value| ToolOutput::from_result(serde_json::from_value(result).unwrap()).content;
        assert_eq!(content(json!({"content": [], "structuredContent": {"a": 1}})), r#"{"a":1}"#);
        assert!(
            content(json!({"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}))
                .contains("left out")
        );
        let long = content(json!({"content": [{"type": "text", "text": "é".repeat(MAX_CHARS + 2)}]}));
        assert!(long.ends_with("é\n[cut off: 4 more bytes]"));
    }
}
