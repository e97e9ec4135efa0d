//! The connection to one MCP server.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::{CallToolRequestParams, ClientCapabilities, ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{ClientInitializeError, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError};
use rmcp::{RoleClient, ServiceError, ServiceExt};
use serde_json::{Map, Value};
use tokio::io::AsyncReadExt;
use tokio::process::ChildStderr;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::{ToolOutput, ToolServer};
use crate::manifest::command::UserCommand;
use crate::model::remote::{self, Secrets, causes};
use crate::model::{ModelError, Tool};
use crate::process::Tethered;

/// Long enough for `npx` or `uvx` to download a server.
const START_WITHIN: Duration = Duration::from_secs(120);
const LAST_WORDS_BYTES: usize = 1000;

type Service = RunningService<RoleClient, ClientConfig>;

pub(super) struct Server {
    config: ToolServer,
    secrets: OnceLock<Secrets>,
    current: Mutex<Option<Arc<Connection>>>,
}

pub(super) struct Connection {
    pub tools: Vec<Tool>,
    service: Service,
    _process: Option<Tethered>,
}

impl Server {
    pub fn new(config: ToolServer) -> Self {
        Self { config, secrets: OnceLock::new(), current: Mutex::default() }
    }

    pub fn name(&self) -> &str {
        let (ToolServer::Stdio { name, .. } | ToolServer::Http { name, .. }) = &self.config;
        name
    }

    /// The lock is held while connecting, so that tasks which arrive together start one server.
    pub async fn connection(&self) -> Result<Arc<Connection>, ModelError> {
        let mut current = self.current.lock().await;
        if let Some(live) = current.take().filter(|connection| !connection.service.is_transport_closed()) {
            return Ok(current.insert(live).clone());
        }
        let silent = |_| Err(ModelError::Retryable(format!("it did not answer within {}s", START_WITHIN.as_secs())));
        let connection = timeout(START_WITHIN, self.connect()).await.unwrap_or_else(silent);
        Ok(current.insert(Arc::new(connection.map_err(|error| self.blame(error))?)).clone())
    }

    /// A call that is lost with its connection is not repeated, since the tool may have run.
    pub async fn call(&self, tool: &str, arguments: Map<String, Value>) -> Result<ToolOutput, ModelError> {
        let connection = self.connection().await?;
        let mut request = CallToolRequestParams::new(tool.to_owned());
        request.arguments = Some(arguments);
        match connection.service.call_tool(request).await {
            Ok(result) => Ok(ToolOutput::from_result(result)),
            Err(ServiceError::McpError(error)) => Ok(ToolOutput::error(&self.scrub(&error.message))),
            Err(
                error @ (ServiceError::TransportSend(_)
                | ServiceError::TransportClosed
                | ServiceError::Cancelled { .. }),
            ) => {
                self.current.lock().await.take_if(|current| Arc::ptr_eq(current, &connection));
                Err(self.blame(service_failure(&error)))
            }
            Err(error) => Ok(ToolOutput::error(&self.scrub(&error.to_string()))),
        }
    }

    /// Says which server an error is about, and hides its credentials.
    pub fn blame(&self, error: ModelError) -> ModelError {
        error.reword(|words| format!("MCP server `{}`: {}", self.name(), self.scrub(words)))
    }

    fn scrub(&self, words: &str) -> String {
        self.secrets.get().unwrap_or(&Secrets::default()).scrub(words)
    }

    async fn connect(&self) -> Result<Connection, ModelError> {
        let (service, process) = match &self.config {
            ToolServer::Stdio { command, .. } => {
                self.spawn(command).await.map(|(service, process)| (service, Some(process)))?
            }
            ToolServer::Http { url, headers, .. } => (self.dial(url, headers).await?, None),
        };
        let tools = service.list_all_tools().await.map_err(|error| service_failure(&error))?;
        let tools = tools.into_iter().map(|tool| Tool {
            name: tool.name.into_owned(),
            description: tool.description.unwrap_or_default().into_owned(),
            parameters: Value::Object(Arc::unwrap_or_clone(tool.input_schema)),
        });
        Ok(Connection { tools: tools.collect(), service, _process: process })
    }

    async fn spawn(&self, user: &UserCommand) -> Result<(Service, Tethered), ModelError> {
        let mut command = user.build();
        self.secrets.get_or_init(|| {
            let mut secrets = Secrets::default();
            let values = command.as_std().get_envs().filter_map(|(_, value)| value?.to_str());
            values.for_each(|value| secrets.add_setting(value));
            secrets
        });
        let mut process = Tethered::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()))
            .map_err(|error| ModelError::Permanent(format!("cannot start `{}`: {error}", user.program())))?;
        let child = &mut process.child;
        let (Some(input), Some(output), Some(log)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let last_words = tokio::spawn(last_words(log));
        match introduction().serve((output, input)).await {
            Ok(service) => Ok((service, process)),
            Err(error) => {
                process.stop(Duration::from_secs(1)).await;
                let said = timeout(Duration::from_secs(1), last_words).await.ok().and_then(Result::ok);
                let said = said.unwrap_or_default();
                Err(start_failure(&error).reword(|words| format!("{words}\n{said}").trim_end().to_owned()))
            }
        }
    }

    async fn dial(&self, url: &str, headers: &BTreeMap<String, String>) -> Result<Service, ModelError> {
        let url = remote::parse_url(url).ok_or_else(|| ModelError::Permanent("its `url` is not an HTTP URL".into()))?;
        let client = remote::client(&url).map_err(|error| ModelError::Permanent(causes(&error)))?;
        self.secrets.get_or_init(|| {
            let mut secrets = Secrets::default();
            secrets.add_url(&client, &url);
            headers.values().for_each(|value| secrets.add_setting(value.trim()));
            secrets
        });
        let mut custom = HashMap::new();
        for (name, value) in headers {
            let (Ok(header), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value.trim())) else {
                return Err(ModelError::Permanent(format!("the header `{name}` holds a character that HTTP forbids")));
            };
            value.set_sensitive(true);
            custom.insert(header, value);
        }
        let config = StreamableHttpClientTransportConfig::with_uri(url.as_str()).custom_headers(custom);
        let transport = StreamableHttpClientTransport::with_client(client, config);
        introduction().serve(transport).await.map_err(|error| start_failure(&error))
    }
}

fn introduction() -> ClientConfig {
    let mut config =
        ClientConfig::new(ClientCapabilities::default(), Implementation::new("muster", env!("CARGO_PKG_VERSION")));
    config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
    config
}

/// Reads the server's standard error to its end, as a full pipe would block the server, and keeps the last lines.
async fn last_words(mut log: ChildStderr) -> String {
    let (mut kept, mut clipped) = (Vec::new(), false);
    while log.read_buf(&mut kept).await.is_ok_and(|count| count > 0) {
        clipped |= kept.drain(..kept.len().saturating_sub(LAST_WORDS_BYTES)).len() > 0;
    }
    // Half a line could hold half a secret, which would not be recognised.
    String::from_utf8_lossy(&kept).lines().skip(clipped.into()).collect::<Vec<_>>().join("\n")
}

fn start_failure(error: &ClientInitializeError) -> ModelError {
    match error {
        ClientInitializeError::TransportError { error, .. } => transport_failure(&*error.error),
        ClientInitializeError::ConnectionClosed(_) => ModelError::Retryable("it ended before it was ready".into()),
        _ => ModelError::Permanent(causes(error)),
    }
}

fn service_failure(error: &ServiceError) -> ModelError {
    match error {
        ServiceError::TransportSend(error) => transport_failure(&*error.error),
        ServiceError::TransportClosed | ServiceError::Cancelled { .. } => {
            ModelError::Retryable("the connection was lost".into())
        }
        _ => ModelError::Permanent(causes(error)),
    }
}

fn transport_failure(error: &(dyn Error + Send + Sync + 'static)) -> ModelError {
    let refused = |status: u16| (300..500).contains(&status) && !matches!(status, 408 | 409 | 425 | 429);
    let permanent = match error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        Some(StreamableHttpError::Client(error)) => return ModelError::Retryable(causes(error)),
        Some(StreamableHttpError::HttpStatus(error)) => refused(error.status),
        Some(StreamableHttpError::UnexpectedServerResponse(words)) => {
            words.strip_prefix("HTTP ").and_then(|rest| rest.get(..3)?.parse().ok()).is_some_and(refused)
        }
        Some(
            StreamableHttpError::AuthRequired(_)
            | StreamableHttpError::InsufficientScope(_)
            | StreamableHttpError::ReservedHeaderConflict(_)
            | StreamableHttpError::ResponseBodyTooLarge { .. }
            | StreamableHttpError::UnexpectedContentType(_),
        ) => true,
        _ => false,
    };
    if permanent { ModelError::Permanent(causes(error)) } else { ModelError::Retryable(causes(error)) }
}
