//! One exchange with a model server over HTTP.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, Response, Url};
use serde_json::Value;

use super::error::{ModelError, ServerError, retry_after};
use super::reader::Reader;
use super::secrets::Secrets;
use super::{anthropic, openai, schema};
use crate::chat::{Chat, Completion};
use crate::error::{Error, Result};
use crate::outgoing::{self, causes};
use crate::spec::Provider;

const MAX_ERROR_BYTES: usize = 64 << 10;

/// The parameters that a request can do without, each with the name to try in its place.
const OPTIONAL_PARAMETERS: [(&str, Option<&str>); 4] = [
    ("stream_options", None),
    ("max_tokens", Some("max_completion_tokens")),
    ("temperature", None),
    ("tool_choice", None),
];

/// Where a model is, and how to call it. It does not implement `Debug`, since it holds the key.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub provider: Provider,
    pub base_url: String,
    pub model: String,
    pub api_key: Option<String>,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    /// How long the server may send nothing, which includes the time that it takes to load the model.
    pub stall_after: Duration,
}

/// The HTTP client of one model. It lives as long as the process, and any number of calls of `chat` may run at once. It
/// remembers the parameters that the server has rejected, and leaves them out of later requests.
pub(super) struct ModelClient {
    endpoint: Endpoint,
    http: Client,
    url: Url,
    headers: HeaderMap,
    secrets: Secrets,
    /// Which of [`OPTIONAL_PARAMETERS`] the server has rejected.
    rejected: [AtomicBool; OPTIONAL_PARAMETERS.len()],
}

impl ModelClient {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        // The URL is not shown, since it may hold a password.
        let mut url = outgoing::parse_url(&endpoint.base_url).ok_or_else(|| {
            Error::usage(format!("the `base_url` of model `{}` is not an HTTP URL", endpoint.model))
                .help("write it like http://127.0.0.1:11434/v1")
        })?;
        url.set_path(&path(endpoint.provider, url.path()));
        let http = outgoing::client(&url)?;
        let (mut headers, mut secrets) = (HeaderMap::new(), Secrets::default());
        secrets.add_url(&http, &url);
        if endpoint.provider == Provider::Anthropic {
            headers.insert("anthropic-version", HeaderValue::from_static(anthropic::VERSION));
        }
        // A key that was read from a file often ends in a line feed.
        if let Some(key) = endpoint.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty()) {
            let (name, value) = match endpoint.provider {
                Provider::OpenAi => (AUTHORIZATION.as_str(), format!("Bearer {key}")),
                Provider::Anthropic => ("x-api-key", key.to_owned()),
            };
            let mut value = HeaderValue::try_from(value).map_err(|_| {
                Error::usage(format!("the key of model `{}` holds a control character", endpoint.model))
            })?;
            value.set_sensitive(true);
            headers.insert(name, value);
            secrets.add(key);
        }
        Ok(Self { endpoint, http, url, headers, secrets, rejected: Default::default() })
    }

    /// Passes the text to `on_text` as the model writes it. Dropping the future closes the connection.
    ///
    /// A request is repeated only to leave out a parameter that the server rejects, once for each such parameter.
    pub async fn chat(&self, request: &Chat, on_text: &mut (dyn FnMut(&str) + Send)) -> Result<Completion, ModelError> {
        match self.exchange(&schema::prepare(request), on_text).await {
            Ok(completion) => Ok(schema::restore(request, completion)),
            Err(error) => Err(error.reword(|message| {
                let origin = self.url.origin().ascii_serialization();
                format!("model `{}` at {origin}: {}", self.endpoint.model, self.secrets.scrub(message))
            })),
        }
    }

    async fn exchange(&self, chat: &Chat, on_text: &mut (dyn FnMut(&str) + Send)) -> Result<Completion, ModelError> {
        let (sent, mut response) = self.send_request(chat).await?;
        let mut reader = Reader::new(self.endpoint.provider, &sent, chat);
        while !reader.is_closed() {
            match self.unless_stalled(response.chunk()).await {
                Ok(Some(bytes)) => reader.push(&bytes, on_text)?,
                Ok(None) => break,
                // The answer is complete and paid for, so it is kept although its token counts are lost.
                Err(_) if reader.has_answer() => break,
                Err(error) => return Err(error),
            }
        }
        reader.finish(on_text)
    }

    /// Returns the body that the server accepted, and its reply.
    async fn send_request(&self, chat: &Chat) -> Result<(Value, Response), ModelError> {
        loop {
            let body = self.body(chat);
            let request = self.http.post(self.url.clone()).headers(self.headers.clone()).json(&body);
            let mut response = self.unless_stalled(request.send()).await?;
            if response.status().is_success() {
                return Ok((body, response));
            }
            let mut error_body = Vec::new();
            while error_body.len() < MAX_ERROR_BYTES
                && let Ok(Some(bytes)) = self.unless_stalled(response.chunk()).await
            {
                error_body.extend_from_slice(&bytes);
            }
            let server_error = ServerError::from_reply(response.status().as_u16(), &error_body);
            let error = server_error.classify(&body, retry_after(response.headers(), SystemTime::now()));
            let rejected_parameter = OPTIONAL_PARAMETERS.iter().position(|(name, substitute)| {
                body.get(name).is_some()
                    && server_error.rejects(name)
                    && substitute.is_none_or(|substitute| server_error.rejects(substitute))
            });
            match rejected_parameter.filter(|_| !matches!(error, ModelError::NoTools(_))) {
                Some(at) => {
                    tracing::warn!(
                        model = self.endpoint.model,
                        "the server does not take `{}`",
                        OPTIONAL_PARAMETERS[at].0
                    );
                    self.rejected[at].store(true, Ordering::Relaxed);
                }
                None => return Err(error),
            }
        }
    }

    fn body(&self, chat: &Chat) -> Value {
        let mut body = match self.endpoint.provider {
            Provider::OpenAi => openai::body(&self.endpoint, chat),
            Provider::Anthropic => anthropic::body(&self.endpoint, chat),
        };
        for ((name, substitute), rejected) in OPTIONAL_PARAMETERS.iter().zip(&self.rejected) {
            if rejected.load(Ordering::Relaxed)
                && let Some(value) = body.as_object_mut().and_then(|fields| fields.shift_remove(*name))
                && let Some(substitute) = substitute
            {
                body[substitute] = value;
            }
        }
        body
    }

    async fn unless_stalled<T>(&self, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, ModelError> {
        let limit = self.endpoint.stall_after;
        match tokio::time::timeout(limit, step).await {
            Ok(done) => done.map_err(|error| ModelError::Retryable(causes(&error.without_url()))),
            Err(_) => {
                Err(ModelError::Retryable(format!("stalled: nothing came for {}", humantime::format_duration(limit))))
            }
        }
    }
}

/// The path for requests. An OpenAI-style base that has a path gets no `/v1` added, since not every server uses one.
pub(super) fn path(provider: Provider, base: &str) -> String {
    let base = base.trim_end_matches('/');
    match provider {
        Provider::OpenAi if base.is_empty() => "/v1/chat/completions".to_owned(),
        Provider::OpenAi => format!("{}/chat/completions", base.trim_end_matches("/chat/completions")),
        Provider::Anthropic => format!("{}/v1/messages", base.trim_end_matches("/messages").trim_end_matches("/v1")),
    }
}
