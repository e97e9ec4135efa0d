//! An MCP server over streamable HTTP. `rmcp` keeps the session; this makes its requests, so that every reply passes
//! through [`Pending`].

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStream, TryStreamExt, stream};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::common::client_side_sse::{BoxedSseResponse, ExponentialBackoff};
use rmcp::transport::streamable_http_client::{
    SseError, StreamableHttpClient, StreamableHttpClientTransportConfig, StreamableHttpError,
    StreamableHttpPostResponse as Posted,
};
use serde_json::json;

use super::incoming::{MAX_MESSAGE_BYTES, Pending, id_of};
use crate::chat::RawJson;
use crate::model::sse::{Event, Events};

const SESSION: &str = "mcp-session-id";
const JSON: &str = "application/json";
const EVENT_STREAM: &str = "text/event-stream";

pub(super) type Headers = HashMap<HeaderName, HeaderValue>;
type Result<T> = std::result::Result<T, StreamableHttpError<HttpError>>;
type RmcpEvent = <BoxedSseResponse as TryStream>::Ok;

#[derive(Debug, thiserror::Error)]
pub(super) enum HttpError {
    #[error(transparent)]
    Network(reqwest::Error),
    #[error("HTTP {status}{}{words}", if words.is_empty() { "" } else { ": " })]
    Status { status: StatusCode, words: String },
    #[error("it answers with the content type `{0}`, which MCP does not use; check its `url`")]
    ContentType(String),
}

impl HttpError {
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Network(_) => false,
            Self::Status { status, .. } => !matches!(status.as_u16(), 408 | 409 | 425 | 429 | 500..),
            Self::ContentType(_) => true,
        }
    }
}

#[derive(Clone)]
pub(super) struct Http {
    client: Client,
    pending: Pending,
}

pub(super) fn transport(client: Client, url: &Url, headers: Headers) -> StreamableHttpClientTransport<Http> {
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str()).custom_headers(headers);
    // By default a stream that broke is resumed without end, so a call to a dead server would wait for its timeout.
    let mut resuming = ExponentialBackoff::default();
    (resuming.max_times, resuming.base_duration) = (Some(3), Duration::from_millis(500));
    config.retry_config = Arc::new(resuming);
    StreamableHttpClientTransport::with_client(Http { client, pending: Pending::default() }, config)
}

impl Http {
    fn request(&self, method: Method, uri: &str, session: Option<&str>, headers: Headers) -> RequestBuilder {
        let request = self.client.request(method, uri).headers(headers.into_iter().collect());
        let request = request.header(ACCEPT, format!("{EVENT_STREAM}, {JSON}"));
        session.into_iter().fold(request, |request, session| request.header(SESSION, session))
    }

    fn reply_in(&self, body: &[u8], asked: &RequestId) -> Option<ServerJsonRpcMessage> {
        let text = String::from_utf8_lossy(body);
        let mut messages = match body.len() > MAX_MESSAGE_BYTES {
            true => self.pending.refuse_oversized("", Some(asked)),
            false => self.pending.read(&text, Some(asked)),
        };
        // The request still waits only if the body held no reply.
        messages.extend(self.pending.refuse("", Some(asked), &format!("it is no JSON-RPC reply: {text}")));
        let is_reply = |message: &ServerJsonRpcMessage| {
            matches!(message, ServerJsonRpcMessage::Response(_) | ServerJsonRpcMessage::Error(_))
        };
        messages.into_iter().find(is_reply)
    }

    fn events(&self, response: Response, asked: Option<RequestId>) -> BoxedSseResponse {
        let (pending, mut events) = (self.pending.clone(), Events::default());
        let chunks = response.bytes_stream().map_ok(Some).chain(stream::iter([Ok(None)]));
        let passed = chunks.map_err(|error| SseError::Body(error.into())).map_ok(move |chunk| {
            let whole = match chunk {
                Some(bytes) => events.push(&bytes),
                None => events.finish().filter(|event| RawJson::new(&event.data).is_ok()).into_iter().collect(),
            };
            let mut passed: Vec<_> =
                whole.into_iter().flat_map(|event| pass(event, &pending, asked.as_ref())).collect();
            if events.unfinished_bytes() > MAX_MESSAGE_BYTES {
                let start = std::mem::take(&mut events).finish().unwrap_or_default().data;
                passed.extend(pending.refuse_oversized(&start, asked.as_ref()).into_iter().map(as_event));
            }
            stream::iter(passed).map(Ok)
        });
        passed.try_flatten().boxed()
    }
}

/// An event as `rmcp` gets it: what it needs to resume the stream, and then each message.
fn pass(event: Event, pending: &Pending, asked: Option<&RequestId>) -> Vec<RmcpEvent> {
    let is_message = matches!(event.name.as_str(), "" | "message");
    let messages = if is_message { pending.read(&event.data, asked) } else { Vec::new() };
    let mut position = RmcpEvent::default();
    (position.id, position.retry) = (event.id, event.retry);
    [position].into_iter().chain(messages.into_iter().map(as_event)).collect()
}

fn as_event(message: ServerJsonRpcMessage) -> RmcpEvent {
    RmcpEvent::default().data(json!(message).to_string())
}

/// No call sets `rmcp`'s own token: a key is among the headers.
impl StreamableHttpClient for Http {
    type Error = HttpError;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<Posted> {
        let asked = self.pending.note(&message);
        let request = self.request(Method::POST, &uri, session.as_deref(), headers).json(&message);
        let response = send(request, session.is_some()).await?;
        let (status, kind, session) = (response.status(), content_type(&response), header(&response, SESSION));
        let (asked, body) = match asked {
            _ if matches!(status, StatusCode::ACCEPTED | StatusCode::NO_CONTENT) => return Ok(Posted::Accepted),
            None if status.is_success() => return Ok(Posted::Accepted),
            Some(asked) if status.is_success() => match kind.as_str() {
                EVENT_STREAM => return Ok(Posted::Sse(self.events(response, Some(asked)), session)),
                JSON => (asked, read_body(response).await?),
                _ => return Err(StreamableHttpError::Client(HttpError::ContentType(kind))),
            },
            asked => {
                let body = read_body(response).await.unwrap_or_default();
                match asked.filter(|asked| !matches!(status.as_u16(), 401 | 403 | 429) && is_error_for(&body, asked)) {
                    Some(asked) => (asked, body),
                    None => return Err(refusal(status, &body)),
                }
            }
        };
        Ok(self.reply_in(&body, &asked).map_or(Posted::Accepted, |reply| Posted::Json(reply, session)))
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse> {
        let mut request = self.request(Method::GET, &uri, session.as_deref(), headers);
        if let Some(id) = last_event {
            request = request.header("last-event-id", id);
        }
        let response = send(request, session.is_some()).await?;
        match (response.status(), content_type(&response)) {
            (StatusCode::METHOD_NOT_ALLOWED, _) => Err(StreamableHttpError::ServerDoesNotSupportSse),
            (status, _) if !status.is_success() => Err(refusal(status, b"")),
            (_, kind) if kind == EVENT_STREAM || kind == JSON => Ok(self.events(response, None)),
            (_, kind) => Err(StreamableHttpError::Client(HttpError::ContentType(kind))),
        }
    }

    /// A server is free to refuse.
    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _token: Option<String>,
        headers: Headers,
    ) -> Result<()> {
        send(self.request(Method::DELETE, &uri, Some(&session), headers), false).await.map(drop)
    }
}

async fn send(request: RequestBuilder, needs_session: bool) -> Result<Response> {
    match request.send().await.map_err(network)? {
        response if needs_session && response.status() == StatusCode::NOT_FOUND => {
            Err(StreamableHttpError::SessionExpired)
        }
        response => Ok(response),
    }
}

/// Stops once it has more than a message may hold.
async fn read_body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() <= MAX_MESSAGE_BYTES
        && let Some(bytes) = response.chunk().await.map_err(network)?
    {
        body.extend_from_slice(&bytes);
    }
    Ok(body)
}

fn is_error_for(body: &[u8], asked: &RequestId) -> bool {
    RawJson::new(&String::from_utf8_lossy(body))
        .is_ok_and(|reply| reply.get("error").is_given() && id_of(reply.get("id")).as_ref() == Some(asked))
}

fn header(response: &Response, name: &str) -> Option<String> {
    response.headers().get(name)?.to_str().ok().map(str::to_owned)
}

/// Without its parameters.
fn content_type(response: &Response) -> String {
    let value = header(response, CONTENT_TYPE.as_str()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

fn network(error: reqwest::Error) -> StreamableHttpError<HttpError> {
    StreamableHttpError::Client(HttpError::Network(error.without_url()))
}

fn refusal(status: StatusCode, body: &[u8]) -> StreamableHttpError<HttpError> {
    StreamableHttpError::Client(HttpError::Status { status, words: String::from_utf8_lossy(body).trim().to_owned() })
}
