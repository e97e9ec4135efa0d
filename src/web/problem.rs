//! An error as an HTTP response.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use super::json::Json;
use crate::error::{Error, ErrorKind, UsageKind};

/// What a handler returns.
pub(super) type Reply<T> = Result<T, Problem>;

pub(super) struct Problem {
    status: StatusCode,
    error: Error,
}

/// The body of every response that reports an error.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Problem")]
pub(super) struct ProblemBody<'a> {
    error: ErrorDetail<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail<'a> {
    kind: ErrorKind,
    message: &'a str,
    remedy: Option<&'a str>,
}

impl Problem {
    /// Something is wrong with the request.
    pub fn new(status: StatusCode, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let is_denial = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let kind = if is_denial { ErrorKind::Denied } else { ErrorKind::Usage };
        Self { status, error: Error::new(kind, cause).help(remedy) }
    }

    /// For a call that looks up the run in the path. Its remedy names no command.
    pub fn unknown_run(error: Error) -> Self {
        match error.usage_kind() {
            Some(UsageKind::NotFound) => {
                Self::from(error.help("check the id against the list of runs; old runs expire"))
                    .with_status(StatusCode::NOT_FOUND)
            }
            _ => error.into(),
        }
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn body(&self) -> ProblemBody<'_> {
        let error = &self.error;
        ProblemBody { error: ErrorDetail { kind: error.kind(), message: error.message(), remedy: error.remedy() } }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Usage if error.usage_kind() == Some(UsageKind::Conflict) => StatusCode::CONFLICT,
            ErrorKind::Usage => StatusCode::BAD_REQUEST,
            ErrorKind::InboxFull => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Broker => StatusCode::SERVICE_UNAVAILABLE,
            // It is the broker that denies this server, and not this server its caller.
            ErrorKind::Denied | ErrorKind::Unreadable | ErrorKind::System => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if self.error.is_retryable() {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
