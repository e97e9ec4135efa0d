//! Tests of the model and MCP clients, and the helpers that they share.

mod bodies;
mod http;
mod streams;
mod toolbox;

use std::time::Duration;

use serde_json::{Value, json};

use super::client::{Endpoint, ModelClient};
use super::error::ModelError;
use super::*;
use crate::chat::{Chat, Completion, Message, Tool, ToolCall};
use crate::spec::Provider;

const LONG: Duration = Duration::from_secs(20);

fn endpoint(provider: Provider, base_url: &str) -> Endpoint {
    let base_url = base_url.to_owned();
    let model = "m".to_owned();
    Endpoint { provider, base_url, model, api_key: None, max_tokens: None, temperature: None, stall_after: LONG }
}

fn ask(text: &str) -> Chat {
    Chat { messages: vec![Message::User(text.into())], ..Chat::default() }
}

fn call(id: &str, name: &str, arguments: Value) -> ToolCall {
    ToolCall { id: id.into(), name: name.into(), arguments: Ok(arguments), reasoning: None }
}

fn stream(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn delta(delta: Value) -> Value {
    json!({"choices": [{"delta": delta, "finish_reason": null}]})
}

fn finish(reason: &str) -> Value {
    json!({"choices": [{"delta": {}, "finish_reason": reason}]})
}
