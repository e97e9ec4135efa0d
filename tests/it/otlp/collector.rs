//! An OTLP collector for all three protocols, with or without TLS, that answers as a test tells it to.

use std::convert::Infallible;
use std::io::Read;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, Span};
use prost::Message;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::support::{System, eventually};

pub const PROTOCOLS: [&str; 3] = ["grpc", "http/protobuf", "http/json"];

#[derive(Clone, Copy)]
pub enum Behavior {
    Accept,
    /// Refuses each request, and repeats its `authorization` header.
    Unauthorized,
    /// Rejects one span of each request.
    RejectOne,
    /// Is unavailable for the first request, and accepts the others.
    BusyOnce,
    Silent,
}

#[derive(Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub batch: ResourceSpans,
}

impl Received {
    pub fn spans(&self) -> Vec<Span> {
        self.batch.scope_spans.iter().flat_map(|scope| scope.spans.clone()).collect()
    }
}

pub struct Collector {
    /// `HOST:PORT`.
    pub address: String,
    state: Arc<State>,
    _runtime: tokio::runtime::Runtime,
}

struct State {
    protocol: &'static str,
    behavior: Behavior,
    received: Mutex<Vec<Received>>,
}

impl Collector {
    pub fn new(protocol: &'static str, behavior: Behavior) -> Self {
        Self::start(protocol, behavior, None)
    }

    /// Presents the project's `server.pem`, and wants a client certificate that `ca.pem` has signed.
    pub fn with_tls(protocol: &'static str, system: &System) -> Self {
        let certificate = |file| CertificateDer::from_pem_file(system.path(file)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("ca.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(system.path("server.key")).unwrap();
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate("server.pem")], key)
            .unwrap();
        config.alpn_protocols = vec![if protocol == "grpc" { "h2" } else { "http/1.1" }.into()];
        Self::start(protocol, Behavior::Accept, Some(Arc::new(config).into()))
    }

    fn start(protocol: &'static str, behavior: Behavior, tls: Option<TlsAcceptor>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::new(State { protocol, behavior, received: Mutex::default() });
        let shared = state.clone();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                match &tls {
                    None => drop(tokio::spawn(serve(stream, shared.clone()))),
                    Some(tls) => {
                        if let Ok(stream) = tls.accept(stream).await {
                            tokio::spawn(serve(stream, shared.clone()));
                        }
                    }
                }
            }
        });
        Self { address, state, _runtime: runtime }
    }

    pub fn protocol(&self) -> &'static str {
        self.state.protocol
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.received.lock().unwrap().clone()
    }

    pub fn spans(&self) -> Vec<Span> {
        self.received().iter().flat_map(Received::spans).collect()
    }

    #[track_caller]
    pub fn await_spans(&self, count: usize) -> Vec<Span> {
        eventually(&format!("{count} spans have come"), || Some(self.spans()).filter(|spans| spans.len() >= count))
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, state: Arc<State>) {
    let is_grpc = state.protocol == "grpc";
    let service = hyper::service::service_fn(move |request| {
        let state = state.clone();
        async move { Ok::<_, Infallible>(state.handle(request).await) }
    });
    let _ = if is_grpc {
        http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
    } else {
        http1::Builder::new().serve_connection(TokioIo::new(stream), service).await
    };
}

impl State {
    async fn handle(
        &self,
        request: Request<Incoming>,
    ) -> Response<impl Body<Data = Bytes, Error = Infallible> + use<>> {
        let (head, body) = request.into_parts();
        let batch = self.decode(&head.headers, &body.collect().await.unwrap().to_bytes());
        let is_first = {
            let mut received = self.received.lock().unwrap();
            received.push(Received { path: head.uri.path().to_owned(), headers: head.headers.clone(), batch });
            received.len() == 1
        };
        let response = match self.behavior {
            Behavior::Silent => std::future::pending().await,
            Behavior::BusyOnce if is_first => self.failure(503, 14, "busy"),
            Behavior::Accept | Behavior::BusyOnce => self.success(0, ""),
            Behavior::RejectOne => self.success(1, "too old"),
            Behavior::Unauthorized => {
                self.failure(401, 16, &format!("unknown key {}", head.headers["authorization"].to_str().unwrap()))
            }
        };
        response.map(|frames| StreamBody::new(futures_util::stream::iter(frames.into_iter().map(Ok))))
    }

    fn decode(&self, headers: &HeaderMap, body: &[u8]) -> ResourceSpans {
        let (content_type, is_compressed, body) = match self.protocol {
            "grpc" => {
                assert_eq!(body[1..5], u32::try_from(body.len() - 5).unwrap().to_be_bytes());
                ("application/grpc", body[0] == 1, &body[5..])
            }
            "http/json" => ("application/json", headers.contains_key("content-encoding"), body),
            _ => ("application/x-protobuf", headers.contains_key("content-encoding"), body),
        };
        assert_eq!(headers["content-type"], content_type);
        let mut plain = Vec::new();
        if is_compressed {
            flate2::read::GzDecoder::new(body).read_to_end(&mut plain).unwrap();
        } else {
            plain.extend(body);
        }
        let mut request = match self.protocol {
            "http/json" => serde_json::from_slice(&plain).unwrap(),
            _ => ExportTraceServiceRequest::decode(&plain[..]).unwrap(),
        };
        request.resource_spans.remove(0)
    }

    fn success(&self, rejected_spans: i64, words: &str) -> Response<Vec<Frame<Bytes>>> {
        let partial = ExportTracePartialSuccess { rejected_spans, error_message: words.to_owned() };
        let message = ExportTraceServiceResponse { partial_success: Some(partial) }.encode_to_vec();
        Response::new(match self.protocol {
            "grpc" => {
                let framed = [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), &message].concat();
                let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                vec![Frame::data(framed.into()), Frame::trailers(trailers)]
            }
            "http/json" => {
                let partial = json!({"rejectedSpans": rejected_spans.to_string(), "errorMessage": words});
                vec![Frame::data(json!({"partialSuccess": partial}).to_string().into())]
            }
            _ => vec![Frame::data(message.into())],
        })
    }

    fn failure(&self, http_status: u16, grpc_status: u16, words: &str) -> Response<Vec<Frame<Bytes>>> {
        let response = Response::builder();
        let response = match self.protocol {
            "grpc" => response.header("grpc-status", grpc_status).header("grpc-message", words).body(Vec::new()),
            _ => response.status(http_status).body(vec![Frame::data(words.to_owned().into())]),
        };
        response.unwrap()
    }
}
