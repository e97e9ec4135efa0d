//! The errors of model servers and MCP servers, classified by what the caller can do about them.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::chat::RawJson;
use crate::protocol::TaskError;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum ModelError {
    #[error("{0}")]
    Retryable(String),
    #[error("{0}")]
    Permanent(String),
    #[error("{message}")]
    RateLimited { wait: Option<Duration>, message: String },
    /// The server says that this model cannot call tools.
    #[error("{0}")]
    NoTools(String),
    /// The server refuses to constrain the answer, at all or to this schema.
    #[error("{0}")]
    NoSchema(String),
}

impl ModelError {
    pub fn into_task_error(self, code: &str) -> TaskError {
        match self {
            Self::Retryable(message) | Self::RateLimited { message, .. } => TaskError::retryable(code, message),
            Self::Permanent(message) | Self::NoTools(message) | Self::NoSchema(message) => {
                TaskError::permanent(code, message)
            }
        }
    }

    pub(super) fn reword(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        let (Self::Retryable(message)
        | Self::Permanent(message)
        | Self::RateLimited { message, .. }
        | Self::NoTools(message)
        | Self::NoSchema(message)) = &mut self;
        *message = reword(message);
        self
    }
}

/// Phrases that mean that the account is out of money. The bare word "quota" is not among them, since some servers use
/// it for a limit per minute.
const OUT_OF_CREDIT: &[&str] = &["insufficient_quota", "spend_limit", "usage_limit", "credit_balance", "billing_"];
const UNSUPPORTED: &[&str] = &[
    "unsupported",
    "not support",
    "n't support",
    "unknown",
    "unrecognized",
    "not permitted",
    "not allowed",
    "may not be",
    "deprecated",
    "requires --",
];
const NO_TOOLS: &[&str] = &[
    "not support tool",
    "not support function",
    "that support tool use",
    "tools is not supported",
    "tools are not supported",
    "'tools' is not supported",
    "calling is not supported",
    "calling is not enabled",
    "tool use is not supported",
    "argument supplied: tools",
    "unsupported param: tools",
    "tools param requires",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
];
const NO_SCHEMA: &[&str] = &[
    "response_format",
    "response format",
    "output_config",
    "output format",
    "json_schema",
    "json schema conversion",
    "structured output",
    "grammar",
    "schema is too complex",
];

/// An error as a server reports it, either in a reply of its own or in the middle of a stream.
pub(super) struct ServerError {
    status: Option<u16>,
    message: String,
    /// The message with the error's type and code, in lower case, in which to search for phrases.
    searchable: String,
}

impl ServerError {
    pub fn from_reply(status: u16, body: &[u8]) -> Self {
        Self { status: Some(status), ..Self::from_text(String::from_utf8_lossy(body).trim()) }
    }

    pub fn from_text(text: &str) -> Self {
        let event = RawJson::new(text).and_then(RawJson::to_shown).unwrap_or_else(|_| text.into());
        let event = event.get(0).unwrap_or(&event);
        let error = event.get("error").filter(|error| error.is_object()).unwrap_or(event);
        let message = [&error["message"], &error["detail"], &error["error"], error].into_iter().find_map(Value::as_str);
        let message = message.map_or_else(|| error.to_string(), str::to_owned);
        let (kind, code) = (&error["type"], &error["code"]);
        let searchable = format!("{message} {kind} {code} {}", error["details"]["error_code"]).to_lowercase();
        let status = code.as_u64().and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code));
        Self { status, message, searchable }
    }

    /// Whether the server says that it does not take this parameter, as opposed to objecting to its value.
    pub fn rejects(&self, parameter: &str) -> bool {
        matches!(self.status, Some(400 | 422 | 500))
            && self.searchable.contains(parameter)
            && self.mentions(UNSUPPORTED)
    }

    /// The result is `NoTools` or `NoSchema` only if `sent`, the request's body, had tools or a schema.
    pub fn classify(&self, sent: &Value, wait: Option<Duration>) -> ModelError {
        let message = match self.status {
            Some(status) if self.message.is_empty() => format!("HTTP {status}"),
            Some(status) => format!("HTTP {status}: {}", self.message),
            None => self.message.clone(),
        };
        let has = |key: &str| sent.get(key).is_some();
        match self.status.unwrap_or_else(|| self.implied_status()) {
            _ if self.mentions(OUT_OF_CREDIT) => ModelError::Permanent(message),
            429 => ModelError::RateLimited { wait, message },
            // llama.cpp reports some errors in the request as 500.
            400 | 404 | 422 | 500 | 501 if has("tools") && self.mentions(NO_TOOLS) => ModelError::NoTools(message),
            400 | 422 | 500 | 501 if (has("response_format") || has("output_config")) && self.mentions(NO_SCHEMA) => {
                ModelError::NoSchema(message)
            }
            300..400 => ModelError::Permanent(format!("{message} (redirects are not followed; correct `base_url`)")),
            408 | 409 | 425 | 500.. => ModelError::Retryable(message),
            _ => ModelError::Permanent(message),
        }
    }

    /// Guesses a status for an error in a stream, which has none. The server had accepted the request, so an unknown
    /// error is taken to be the server's fault.
    fn implied_status(&self) -> u16 {
        let client_errors =
            ["invalid_request", "authentication_error", "permission_error", "not_found_error", "too_large"];
        if self.mentions(&["rate_limit"]) {
            429
        } else if self.mentions(&client_errors) {
            400
        } else {
            500
        }
    }

    fn mentions(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.searchable.contains(phrase))
    }
}

/// The wait that the headers ask for. It is capped at a day, so that no header can overflow the caller's clock.
pub(super) fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok().map(str::trim);
    let duration =
        |text: &str, per_second: f64| Duration::try_from_secs_f64(text.parse::<f64>().ok()? / per_second).ok();
    let wait = header("retry-after-ms").and_then(|text| duration(text, 1000.0)).or_else(|| {
        let text = header("retry-after")?;
        duration(text, 1.0)
            .or_else(|| Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default()))
    });
    wait.map(|wait| wait.min(Duration::from_secs(24 * 60 * 60)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn replies_are_sorted_by_what_would_help() {
        let spend_cap = r#"{"error":{"type":"rate_limit_error","message":"x",
            "details":{"error_code":"enforced_spend_limit_reached"}}}"#;
        let cases = [
            (401, r#"{"error":{"message":"bad key"}}"#, "Permanent(\"HTTP 401: bad key"),
            (429, r#"{"error":{"message":"x","code":"insufficient_quota"}}"#, "Permanent"),
            (429, spend_cap, "Permanent"),
            (429, r#"[{"error":{"message":"Quota exceeded for requests per minute"}}]"#, "RateLimited"),
            (529, r#"{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}"#, "Retryable"),
            (502, "<h1>Bad Gateway</h1>", "Retryable(\"HTTP 502: <h1>"),
            (400, r#"{"error":"smol does not support tools"}"#, "NoTools"),
            (500, r#"{"error":{"message":"tools param requires --jinja flag"}}"#, "NoTools"),
            (400, r#"{"message":"This response_format type is unavailable"}"#, "NoSchema"),
            (400, r#"{"error":{"message":"Invalid schema for function 'add'"}}"#, "Permanent"),
        ];
        let sent = json!({"tools": [], "response_format": {}});
        for (status, body, expected) in cases {
            let error = ServerError::from_reply(status, body.as_bytes()).classify(&sent, None);
            assert!(format!("{error:?}").starts_with(expected), "{body}: {error:?}");
        }
        let unasked = ServerError::from_reply(400, b"does not support tools").classify(&json!({}), None);
        assert!(matches!(unasked, ModelError::Permanent(_)));
    }

    #[test]
    fn retry_after_is_read_in_each_form() {
        let now = httpdate::parse_http_date("Fri, 25 Dec 2026 09:00:00 GMT").unwrap();
        let cases = [
            ("retry-after", "1.5", Some(1500)),
            ("retry-after-ms", "250", Some(250)),
            ("retry-after", "Fri, 25 Dec 2026 09:00:07 GMT", Some(7000)),
            ("retry-after", "Fri, 25 Dec 2026 08:00:00 GMT", Some(0)),
            ("retry-after", "1e18", Some(86_400_000)),
            ("retry-after", "-1", None),
            ("retry-after", "NaN", None),
        ];
        for (name, value, millis) in cases {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), millis.map(Duration::from_millis), "{value}");
        }
    }
}
