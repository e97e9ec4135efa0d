//! [`ApiError`], which turns an error into an HTTP response.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use super::json::Json;
use crate::error::{Error, ErrorKind, UsageKind};

/// What a handler returns.
pub(super) type ApiResult<T> = Result<T, ApiError>;

/// An error, with the HTTP status that reports it.
pub(super) struct ApiError {
    status: StatusCode,
    error: Error,
}

/// The body of every response that reports an error.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Problem")]
pub(super) struct ErrorBody<'a> {
    error: ErrorDetail<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail<'a> {
    kind: ErrorKind,
    message: &'a str,
    remedy: Option<&'a str>,
}

impl ApiError {
    /// Builds the error for a request that is wrong or not allowed.
    pub fn new(status: StatusCode, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let is_denial = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let kind = if is_denial { ErrorKind::Denied } else { ErrorKind::Usage };
        Self { status, error: Error::new(kind, cause).help(remedy) }
    }

    /// Converts the error of a call that looks up the run in the request's path. If there is no such run, the status is
    /// 404, and the remedy is replaced by one that names no `muster` command.
    pub fn from_run_lookup(error: Error) -> Self {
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

    pub fn body(&self) -> ErrorBody<'_> {
        let error = &self.error;
        ErrorBody { error: ErrorDetail { kind: error.kind(), message: error.message(), remedy: error.remedy() } }
    }
}

/// Builds the error for a request that does not follow the API.
pub(super) fn bad_request(cause: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, cause, "correct the request; /api/v1/openapi.json describes it")
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Usage if error.usage_kind() == Some(UsageKind::Conflict) => StatusCode::CONFLICT,
            ErrorKind::Usage => StatusCode::BAD_REQUEST,
            ErrorKind::InboxFull => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Broker => StatusCode::SERVICE_UNAVAILABLE,
            // `Denied` means that the broker has refused this server's credentials, which is not the caller's fault.
            ErrorKind::Denied | ErrorKind::Unreadable | ErrorKind::System => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error }
    }
}

impl IntoResponse for ApiError {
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
