//! What a collector answered to one request.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use reqwest::StatusCode;
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    /// The collector took the batch, except for `rejected` spans. It may have a `message` even if it took them all.
    Accepted { rejected: u64, message: String },
    /// The collector refused the batch, or was not reached. The text says why.
    Failed(String),
}

/// A `google.rpc.Status`, in which a collector explains a failure.
#[derive(Message)]
pub(super) struct Status {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    pub details: Vec<Detail>,
}

/// A `google.protobuf.Any`.
#[derive(Message)]
pub(super) struct Detail {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

impl Answer {
    /// Reads a response of OTLP over HTTP. The body is read by its looks, because a proxy in front of the collector
    /// answers in a format of its own.
    pub fn of_http(status: StatusCode, body: &[u8]) -> Self {
        let json = crate::json::parse::<Value>(body).ok().filter(Value::is_object);
        if status.is_success() {
            return json.map_or_else(|| Self::of_protobuf(body), |json| Self::of_json(&json));
        }
        let message = match json {
            Some(json) => json["message"].as_str().map(str::to_owned),
            None => Status::decode(body).ok().map(|status| status.message),
        };
        let message = message.filter(|message| !message.is_empty());
        let message = message.unwrap_or_else(|| String::from_utf8_lossy(body).into_owned());
        Self::refusal(&format!("HTTP {status}"), &message)
    }

    /// Reads the response to a request that succeeded. An empty one means that every span was taken.
    pub fn of_protobuf(body: &[u8]) -> Self {
        let partial = ExportTraceServiceResponse::decode(body).unwrap_or_default().partial_success.unwrap_or_default();
        Self::Accepted { rejected: partial.rejected_spans.try_into().unwrap_or(0), message: partial.error_message }
    }

    fn of_json(response: &Value) -> Self {
        let partial = &response["partialSuccess"];
        // Protobuf's JSON has a 64-bit number either as a string or as a number.
        let rejected = match &partial["rejectedSpans"] {
            Value::String(digits) => digits.parse().ok(),
            other => other.as_u64(),
        };
        let message = partial["errorMessage"].as_str().unwrap_or_default().to_owned();
        Self::Accepted { rejected: rejected.unwrap_or(0), message }
    }

    pub fn refusal(status: &str, message: &str) -> Self {
        match message.trim() {
            "" => Self::Failed(format!("it answered {status}")),
            message => Self::Failed(format!("it answered {status}: {message}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_has_the_collectors_words_in_any_format() {
        let protobuf = Status { message: "no key".to_owned(), details: Vec::new() }.encode_to_vec();
        for body in [&protobuf[..], br#"{"code": 16, "message": "no key"}"#, b"no key\n"] {
            let expected = Answer::Failed("it answered HTTP 401 Unauthorized: no key".to_owned());
            assert_eq!(Answer::of_http(StatusCode::UNAUTHORIZED, body), expected);
        }
    }

    #[test]
    fn a_success_rejects_only_the_spans_that_it_counts() {
        let bodies = [
            (r#"{"partialSuccess": {"rejectedSpans": "2"}}"#, 2),
            (r#"{"partialSuccess": {"rejectedSpans": 3}}"#, 3),
            (r#"{"partialSuccess": {"rejectedSpans": -1}}"#, 0),
            ("{}", 0),
            ("", 0),
            ("OK", 0),
        ];
        for (body, rejected) in bodies {
            let expected = Answer::Accepted { rejected, message: String::new() };
            assert_eq!(Answer::of_http(StatusCode::OK, body.as_bytes()), expected, "{body}");
        }
    }
}
