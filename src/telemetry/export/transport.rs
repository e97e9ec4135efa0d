//! The HTTP client of the OTLP exporter. It keeps the collector's last answer, which the exporter would discard.

use std::fmt;
use std::sync::Mutex;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use opentelemetry_http::{HttpClient, HttpError, Request, Response};

use super::answer::Answer;
use super::collector::{Collector, Protocol};
use super::grpc;
use crate::outgoing::causes;
use crate::sync::lock;

const MAX_RESPONSE_BYTES: usize = 4 << 20;

pub(super) struct Transport {
    pub collector: Collector,
    /// Batches are exported one at a time, so this belongs to the batch that is under way.
    last_answer: Mutex<Option<Answer>>,
}

impl Transport {
    pub fn new(collector: Collector) -> Self {
        Self { collector, last_answer: Mutex::default() }
    }

    pub fn take_answer(&self) -> Option<Answer> {
        lock(&self.last_answer).take()
    }

    /// Sends one request, and returns the response with its trailers among its headers.
    async fn post(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (mut head, mut body) = request.into_parts();
        head.headers.extend(self.collector.headers.clone());
        if self.collector.protocol == Protocol::Grpc {
            body = grpc::request(&mut head.headers, &body);
        }
        let request = self.collector.client.post(self.collector.url.clone()).headers(head.headers).body(body);
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let (mut head, body) = Response::from(response).into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await?;
        head.headers.extend(body.trailers().cloned().unwrap_or_default());
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut sent = self.post(request).await;
        let answer = match &mut sent {
            Ok(response) if self.collector.protocol == Protocol::Grpc => grpc::answer(response),
            Ok(response) => Answer::of_http(response.status(), response.body()),
            Err(error) => Answer::Failed(format!(
                "{}; check that it is up, and that OTEL_EXPORTER_OTLP_PROTOCOL and TLS fit its port",
                causes(&**error)
            )),
        };
        *lock(&self.last_answer) = Some(answer);
        sent
    }
}

/// Shows no setting, since some are secret.
impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}
