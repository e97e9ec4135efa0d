//! The definition of a model. Its strings still hold `${VAR}`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{DefinitionError, HumanDuration, System, check_variable};
use crate::text::{clip, suggest};

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The fields of a request that carry the conversation, or decide how its answer is read.
const OWN_FIELDS: [&str; 9] =
    ["model", "messages", "input", "system", "instructions", "tools", "stream", "previous_response_id", "conversation"];

/// The headers that describe the request's body or its connection.
const OWN_HEADERS: [&str; 4] = ["content-length", "content-type", "transfer-encoding", "connection"];

/// The family of APIs that a model's server speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Provider {
    /// Any server that speaks Chat Completions or Responses.
    OpenAi,
    Anthropic,
}

impl Provider {
    pub fn parse(name: &str) -> Result<Self, DefinitionError> {
        match name {
            "openai" => Ok(Self::OpenAi),
            "anthropic" => Ok(Self::Anthropic),
            _ => Err(DefinitionError::new(
                &["provider"],
                format!("unknown provider `{name}`"),
                "write `anthropic`, or `openai` for any OpenAI-compatible server, such as Ollama",
            )),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Api {
    /// OpenAI's Chat Completions.
    Chat,
    /// OpenAI's Responses.
    Responses,
    /// Anthropic's Messages.
    Messages,
}

impl Api {
    /// Reads the `api` of a model. An empty one leaves the choice to Muster.
    pub fn parse(provider: Provider, name: &str) -> Result<Option<Self>, DefinitionError> {
        match (provider, name) {
            (_, "") => Ok(None),
            (Provider::OpenAi, "chat") => Ok(Some(Self::Chat)),
            (Provider::OpenAi, "responses") => Ok(Some(Self::Responses)),
            (Provider::OpenAi, _) => {
                Err(DefinitionError::new(&["api"], format!("unknown API `{name}`"), "write `responses` or `chat`"))
            }
            (Provider::Anthropic, _) => Err(DefinitionError::new(
                &["api"],
                "the provider `anthropic` has only one API",
                "remove `api`, or set `provider` to `openai`",
            )),
        }
    }

    /// The name that is stored with a turn.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Responses => "responses",
            Self::Messages => "messages",
        }
    }
}

/// Checks the `effort` of a model. An empty one leaves the choice to the server.
pub(crate) fn check_effort(effort: &str) -> Result<(), DefinitionError> {
    if effort.is_empty() || EFFORTS.contains(&effort) {
        return Ok(());
    }
    let remedy = format!("write one of {}; any other value goes in `extra`", EFFORTS.join(", "));
    Err(DefinitionError::new(&["effort"], format!("unknown effort `{effort}`"), remedy))
}

/// A `[models.NAME]` table.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Model {
    /// `"openai"`, which covers compatible servers too, or `"anthropic"`.
    pub provider: String,
    /// For the provider `openai`: `"responses"` or `"chat"`.
    pub api: Option<String>,
    /// The server's URL. The default is the provider's own.
    pub base_url: Option<String>,
    /// The provider's name for the model. If this expands to an empty string, no model is set.
    pub model: String,
    /// The environment variable that holds the API key.
    pub api_key_env: Option<String>,
    /// More headers for each request.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Merged into the body of each request.
    #[serde(default)]
    pub extra: Map<String, Value>,
    /// The name of the model to call while this one is down.
    pub fallback: Option<String>,
    /// A rate limit for all replicas together.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The longest answer, with its thinking.
    pub max_tokens: Option<NonZeroU32>,
    /// The sampling temperature.
    pub temperature: Option<f64>,
    /// How much the model thinks: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub effort: Option<String>,
    /// How long the server may send nothing. The default is `"2m"`.
    pub stall_timeout: Option<HumanDuration>,
    /// False for a server that cannot call tools. The default is to detect it.
    pub tool_calling: Option<bool>,
    /// The price of a million input tokens.
    pub input_price: Option<f64>,
    /// The price of a million output tokens.
    pub output_price: Option<f64>,
    /// The price of a million tokens that are read from the prompt cache.
    pub cached_input_price: Option<f64>,
    /// The price of a million tokens that are written to the prompt cache.
    pub cache_write_price: Option<f64>,
}

impl Model {
    /// `name` is this model's name in `system`.
    pub fn check(&self, name: &str, system: &System) -> Result<(), DefinitionError> {
        // A setting that comes from a variable is checked later, by the process that expands it.
        let is_literal = |text: &&str| !text.contains("${");
        let provider = Some(self.provider.as_str()).filter(is_literal).map(Provider::parse).transpose()?;
        if let Some(api) = self.api.as_deref().filter(is_literal) {
            Api::parse(provider.unwrap_or(Provider::OpenAi), api)?;
        }
        self.effort.as_deref().filter(is_literal).map_or(Ok(()), check_effort)?;
        if let Some(name) = &self.api_key_env {
            check_variable("api_key_env", name)?;
        }
        self.check_numbers()?;
        self.headers.keys().try_for_each(|name| check_header(name))?;
        if let Some(field) = OWN_FIELDS.iter().find(|field| self.extra.contains_key(**field)) {
            let cause = format!("`extra` cannot set `{field}`, since Muster is in charge of the conversation");
            return Err(DefinitionError::new(&["extra", field], cause, "remove it"));
        }
        self.check_fallback(name, system)
    }

    fn check_numbers(&self) -> Result<(), DefinitionError> {
        let numbers = [
            ("temperature", self.temperature),
            ("input_price", self.input_price),
            ("output_price", self.output_price),
            ("cached_input_price", self.cached_input_price),
            ("cache_write_price", self.cache_write_price),
        ];
        for (key, number) in numbers {
            if number.is_some_and(|number| !(0.0..f64::INFINITY).contains(&number)) {
                return Err(DefinitionError::new(&[key], format!("`{key}` is out of range"), "make it 0 or more"));
            }
        }
        Ok(())
    }

    fn check_fallback(&self, name: &str, system: &System) -> Result<(), DefinitionError> {
        let Some(fallback) = &self.fallback else { return Ok(()) };
        if !system.models.contains_key(fallback) {
            let others: Vec<_> = system.models.keys().filter(|other| *other != name).collect();
            let remedy =
                if others.is_empty() { format!("add a table [models.{fallback}]") } else { suggest(fallback, others) };
            return Err(DefinitionError::new(&["fallback"], format!("the manifest has no model `{fallback}`"), remedy));
        }
        let chain = system.with_fallbacks(name);
        if chain.last().is_some_and(|(_, last)| last.fallback.as_deref() == Some(name)) {
            let names: Vec<&str> = chain.iter().map(|(name, _)| name.as_str()).chain([name]).collect();
            let cause = format!("the fallbacks form a circle: {}", names.join(" -> "));
            return Err(DefinitionError::new(&["fallback"], cause, "remove `fallback` from one of these models"));
        }
        Ok(())
    }
}

fn check_header(name: &str) -> Result<(), DefinitionError> {
    let path = ["headers", name];
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)) {
        let cause = format!("{:?} is not the name of an HTTP header", clip(name, 80));
        return Err(DefinitionError::new(&path, cause, "use letters, digits and `-`, as in X-Team"));
    }
    if OWN_HEADERS.contains(&name.to_lowercase().as_str()) {
        return Err(DefinitionError::new(&path, format!("Muster sets the header `{name}` itself"), "remove it"));
    }
    Ok(())
}

impl System {
    /// The model of this name, and then each model that it falls back to, in order. No model is listed twice.
    pub fn with_fallbacks(&self, name: &str) -> Vec<(&String, &Model)> {
        let mut chain: Vec<(&String, &Model)> = Vec::new();
        let mut next = self.models.get_key_value(name);
        while let Some((name, model)) = next.filter(|(name, _)| chain.iter().all(|(seen, _)| seen != name)) {
            chain.push((name, model));
            next = model.fallback.as_ref().and_then(|fallback| self.models.get_key_value(fallback));
        }
        chain
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wrong_setting_is_refused_with_its_cause() {
        let cases = [
            ("models.a.api = 'completions'", "unknown API `completions`"),
            ("models.b.api = 'chat'", "has only one API"),
            ("models.a.effort = 'hgih'", "unknown effort `hgih`"),
            ("models.a.headers = { 'X Team' = 'a' }", "is not the name of an HTTP header"),
            ("models.a.headers = { Content-Length = '1' }", "sets the header `Content-Length` itself"),
            ("models.a.extra = { stream = false }", "`extra` cannot set `stream`"),
            ("models.a.cached_input_price = -1", "`cached_input_price` is out of range"),
            ("models.a.fallback = 'd'", "the manifest has no model `d`"),
            ("models.a.fallback = 'a'", "a circle: a -> a"),
            ("models.a.fallback = 'b'\nmodels.b.fallback = 'c'\nmodels.c.fallback = 'b'", "a circle: b -> c -> b"),
        ];
        let load = |lines: &str| {
            let table =
                |(name, provider)| format!("models.{name}.provider = '{provider}'\nmodels.{name}.model = 'm'\n");
            let tables = [("a", "openai"), ("b", "anthropic"), ("c", "openai")].map(table).concat();
            crate::manifest::from_text(&format!("name = 's'\n{tables}{lines}"), Default::default())
        };
        for (lines, cause) in cases {
            let error = load(lines).err().unwrap_or_else(|| panic!("{lines} is accepted")).to_string();
            assert!(error.contains(cause), "{lines}: {error}");
        }
        let system = load("models.a.api = '${API}'\nmodels.a.fallback = 'c'\nmodels.c.fallback = 'b'").unwrap();
        assert_eq!(system.with_fallbacks("a").iter().map(|(name, _)| *name).collect::<Vec<_>>(), ["a", "c", "b"]);
    }
}
