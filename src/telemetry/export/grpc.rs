//! OTLP over gRPC, which is one unary call: the protobuf of OTLP over HTTP behind a prefix of five bytes, with the
//! status in the trailers of HTTP/2.
//!
//! The gRPC exporter of `opentelemetry-otlp` does not tell its caller how many spans a collector rejected. So this
//! module translates the requests of its HTTP exporter, and all protocols share their TLS, proxies and retries.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use opentelemetry_http::Response;
use percent_encoding::percent_decode;
use prost::Message;
use reqwest::StatusCode;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER, TE};

use super::answer::{Answer, Status};

pub(super) const EXPORT_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

/// A message follows one byte that says whether it is compressed, and four with its length.
const PREFIX_BYTES: usize = 5;

/// The names of the status codes, by number.
const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// A `google.rpc.RetryInfo`.
#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    delay: Option<Delay>,
}

/// A `google.protobuf.Duration`.
#[derive(Message)]
struct Delay {
    #[prost(uint64, tag = "1")]
    seconds: u64,
    #[prost(uint32, tag = "2")]
    nanos: u32,
}

/// Turns a request of OTLP over HTTP into a call, and returns its new body.
pub(super) fn request(headers: &mut HeaderMap, message: &[u8]) -> Bytes {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert(TE, HeaderValue::from_static("trailers"));
    let encoding = headers.remove(CONTENT_ENCODING);
    let is_compressed = u8::from(encoding.is_some());
    if let Some(encoding) = encoding {
        headers.insert("grpc-encoding", encoding);
    }
    // The exporter sends no more than 64 MiB, so the length fits.
    [&[is_compressed][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// Reads the response to a call, whose headers include its trailers. It then gives the response the HTTP status that
/// makes the exporter retry in the cases for which OTLP asks that.
pub(super) fn answer(response: &mut Response<Bytes>) -> Answer {
    let headers = response.headers();
    let Some(code) = headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse::<usize>().ok()) else {
        if !response.status().is_success() {
            return Answer::of_http(response.status(), response.body());
        }
        return Answer::Failed("its answer is not gRPC; check OTEL_EXPORTER_OTLP_PROTOCOL and the port".to_owned());
    };
    let code = *CODES.get(code).unwrap_or(&"UNKNOWN");
    if code == "OK" {
        return Answer::of_protobuf(&message(response.body()));
    }
    let words = headers.get("grpc-message").map(HeaderValue::as_bytes).unwrap_or_default();
    let answer = Answer::refusal(&format!("gRPC {code}"), &percent_decode(words).decode_utf8_lossy());
    let delay = retry_delay_seconds(headers);
    let may_pass = match code {
        "CANCELLED" | "DEADLINE_EXCEEDED" | "ABORTED" | "OUT_OF_RANGE" | "UNAVAILABLE" | "DATA_LOSS" => true,
        "RESOURCE_EXHAUSTED" => delay.is_some(),
        _ => false,
    };
    *response.status_mut() = if may_pass { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST };
    if let Some(delay) = delay {
        response.headers_mut().insert(RETRY_AFTER, delay.into());
    }
    answer
}

/// The message in the body of a response. A server may answer a compressed call with a compressed message.
fn message(body: &[u8]) -> Vec<u8> {
    /// Far more than a count and an explanation need.
    const MAX_BYTES: u64 = 1 << 20;
    match body.split_at_checked(PREFIX_BYTES) {
        Some(([0, ..], message)) => message.to_vec(),
        Some((_, compressed)) => {
            let mut message = Vec::new();
            let read = flate2::read::GzDecoder::new(compressed).take(MAX_BYTES).read_to_end(&mut message);
            if read.is_ok() { message } else { Vec::new() }
        }
        None => Vec::new(),
    }
}

/// How long the collector asks its client to wait, rounded up.
fn retry_delay_seconds(headers: &HeaderMap) -> Option<u64> {
    let encoded = headers.get("grpc-status-details-bin")?.to_str().ok()?;
    let status = Status::decode(&STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?[..]).ok()?;
    let detail = status.details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let delay = RetryInfo::decode(&detail.value[..]).ok()?.delay.unwrap_or_default();
    Some(delay.seconds.saturating_add(u64::from(delay.nanos > 0)))
}

#[cfg(test)]
mod tests {
    use super::super::answer::Detail;
    use super::*;

    #[test]
    fn an_exhausted_collector_is_tried_again_only_if_it_says_when() {
        let exhausted = || Response::builder().header("grpc-status", "8").header("grpc-message", "too%20much");
        let mut response = exhausted().body(Bytes::new()).unwrap();
        assert_eq!(answer(&mut response), Answer::Failed("it answered gRPC RESOURCE_EXHAUSTED: too much".to_owned()));
        assert_eq!(response.status(), StatusCode::BAD_REQUEST);

        let value = RetryInfo { delay: Some(Delay { seconds: 1, nanos: 5 }) }.encode_to_vec();
        let mut status = Status::default();
        status.details.push(Detail { type_url: "type.googleapis.com/google.rpc.RetryInfo".to_owned(), value });
        let details = STANDARD_NO_PAD.encode(status.encode_to_vec());
        let mut response = exhausted().header("grpc-status-details-bin", details).body(Bytes::new()).unwrap();
        answer(&mut response);
        assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(response.headers()[RETRY_AFTER], "2");
    }
}
