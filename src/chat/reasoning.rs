//! Finds the readable part of a model's reasoning in its native turn. What is signed or encrypted is left out.

use serde_json::Value;

use super::Completion;

impl Completion {
    /// The reasoning or its summary, as far as the server has sent any as text.
    pub(crate) fn readable_reasoning(&self) -> String {
        let native = self.native.as_ref().and_then(|native| crate::json::parse::<Value>(&native.content).ok());
        let mut parts = match &native {
            Some(Value::Array(items)) => items.iter().flat_map(of_item).collect(),
            Some(message) => of_message(message),
            None => self.calls.iter().filter_map(|call| call.reasoning.as_ref()?.as_str()).take(1).collect(),
        };
        parts.retain(|part| !part.trim().is_empty());
        parts.into_iter().map(str::trim).collect::<Vec<_>>().join("\n\n")
    }
}

/// A block of Anthropic's API, or an item of Responses.
fn of_item(item: &Value) -> Vec<&str> {
    match item["type"].as_str() {
        Some("thinking") => Vec::from_iter(item["thinking"].as_str()),
        Some("reasoning") => texts(&item["summary"], "text").chain(texts(&item["content"], "text")).collect(),
        Some("text") => Vec::from_iter(think_block(&item["text"])),
        _ => Vec::new(),
    }
}

/// A message of Chat Completions, whose servers have several names for reasoning, and may repeat it under each.
fn of_message(message: &Value) -> Vec<&str> {
    let named = ["reasoning_content", "reasoning"].into_iter().filter_map(|name| message[name].as_str());
    let details = &message["reasoning_details"];
    match named.chain(think_block(&message["content"])).find(|text| !text.is_empty()) {
        Some(text) => vec![text],
        None => texts(details, "text").chain(texts(details, "summary")).collect(),
    }
}

fn texts<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a str> {
    list.as_array().into_iter().flatten().filter_map(move |part| part[key].as_str())
}

fn think_block(text: &Value) -> Option<&str> {
    Some(text.as_str()?.trim_start().strip_prefix("<think>")?.split_once("</think>")?.0)
}
