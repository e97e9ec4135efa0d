//! What a server has said that it does not take, and how a request's body is changed to suit it.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::endpoint::Endpoint;
use super::server_error::ServerError;

/// The limit on an answer that nearly every server of Anthropic's protocol takes.
const MODEST_MAX_TOKENS: u64 = 8192;

/// A parameter that a request can do without.
struct Optional {
    name: &'static str,
    /// What an error about it contains.
    mention: &'static str,
    /// The name to try in its place.
    substitute: Option<&'static str>,
}

const OPTIONAL: [Optional; 6] = [
    Optional { name: "stream_options", mention: "stream_options", substitute: None },
    Optional { name: "max_tokens", mention: "max_tokens", substitute: Some("max_completion_tokens") },
    Optional { name: "temperature", mention: "temperature", substitute: None },
    Optional { name: "tool_choice", mention: "tool_choice", substitute: None },
    Optional { name: "cache_control", mention: "cache_control", substitute: None },
    // The bare word is too common.
    Optional { name: "include", mention: "\"include\"", substitute: None },
];

/// A request starts from the adjustments of its client, and calls `learn` with each refusal. The client keeps the
/// result only if the server then accepts the request, so a wrong guess does not outlast its request.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Adjustments {
    /// Each rejected parameter with its value. A server that cannot force a tool call may still be able to forbid one.
    rejected: BTreeSet<(&'static str, String)>,
    /// What replaces Muster's default for `max_tokens`.
    max_tokens: Option<u64>,
    /// The same, if the default was too much only beside this request's input.
    max_tokens_once: Option<u64>,
    /// The server refuses fields of the turns that it has sent itself.
    pub rebuilds_turns: bool,
    pub dialect: Dialect,
}

/// Where Gemini departs from Chat Completions. It may be behind any address, so its errors are what shows it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Dialect {
    pub needs_signatures: bool,
    pub takes_pdf_as_image: bool,
}

impl Adjustments {
    /// What the settings already show, which spares the first refusal.
    pub fn new(endpoint: &Endpoint) -> Self {
        let is_google = endpoint.base_url.host_str().is_some_and(|host| host.ends_with(".googleapis.com"));
        let is_gemini = endpoint.model.to_lowercase().contains("gemini");
        let dialect = Dialect { needs_signatures: is_gemini, takes_pdf_as_image: is_gemini && is_google };
        Self { dialect, ..Self::default() }
    }

    /// Returns whether the request is worth repeating. `has_default_limit` says that its `max_tokens` is not the
    /// user's.
    pub fn learn(&mut self, error: &ServerError, body: &Value, has_default_limit: bool) -> bool {
        let before = self.dialect;
        self.dialect.needs_signatures |= error.wants_thought_signature();
        self.dialect.takes_pdf_as_image |= error.rejects_file_part();
        if self.dialect != before {
            return true;
        }
        for Optional { name, mention, substitute } in OPTIONAL {
            if (body.get(name).is_some() || body["system"][0].get(name).is_some())
                && error.rejects(mention)
                && substitute.is_none_or(|substitute| error.rejects(substitute))
                && self.rejected.insert(key(name, body))
            {
                tracing::warn!(model = body["model"].as_str(), "the server does not take `{name}`");
                return true;
            }
        }
        let sent_limit = body["max_tokens"].as_u64().filter(|_| has_default_limit && error.objects_to_max_tokens());
        let lower = error.stated_max_tokens().unwrap_or(MODEST_MAX_TOKENS);
        if sent_limit.is_some_and(|sent| lower < sent) && self.max_tokens_once.is_none() {
            self.max_tokens_once = Some(lower);
            if !error.is_about_context() {
                self.max_tokens = Some(lower);
            }
            return true;
        }
        false
    }

    /// What holds for later requests too.
    pub fn lasting(self) -> Self {
        Self { max_tokens_once: None, ..self }
    }

    pub fn apply(&self, body: &mut Value) {
        if let Some(limit) = self.max_tokens_once.or(self.max_tokens) {
            body["max_tokens"] = limit.into();
        }
        for Optional { name, substitute, .. } in OPTIONAL {
            if !self.rejected.contains(&key(name, body)) {
                continue;
            }
            if let Some(system) = body.pointer_mut("/system/0").and_then(Value::as_object_mut) {
                system.shift_remove(name);
            }
            let value = body.as_object_mut().and_then(|fields| fields.shift_remove(name));
            if let Some((substitute, value)) = substitute.zip(value) {
                body[substitute] = value;
            }
        }
    }
}

fn key(name: &'static str, body: &Value) -> (&'static str, String) {
    (name, if name == "tool_choice" { body[name].to_string() } else { String::new() })
}

/// Merges the manifest's `extra` into a body. Tables are merged key by key, and any other value replaces Muster's.
pub(super) fn add_extra(body: &mut Value, extra: &Map<String, Value>) {
    for (name, value) in extra {
        match value {
            Value::Object(inner) if body[name].is_object() => add_extra(&mut body[name], inner),
            _ => body[name] = value.clone(),
        }
    }
}
