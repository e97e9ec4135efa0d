//! Where the collector is and how to talk to it, from the `OTEL_EXPORTER_OTLP_` variables. No message here quotes the
//! endpoint or a header, since either may hold a secret.

use std::time::Duration;

use opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Url};

use super::{grpc, tls};
use crate::error::Result;
use crate::outgoing;
use crate::telemetry::variables::{Variable, Warnings};
use crate::text::Secrets;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Grpc,
    HttpProtobuf,
    HttpJson,
}

pub(super) struct Collector {
    pub protocol: Protocol,
    /// The whole URL to which a batch is posted.
    pub url: Url,
    pub headers: HeaderMap,
    pub gzip: bool,
    /// The time limit for one batch, with its retries.
    pub timeout: Duration,
    pub client: Client,
}

impl Collector {
    pub fn from_env(warnings: &mut Warnings) -> Result<Self> {
        let protocol = protocol(warnings)?;
        let insecure = warnings.flag(Variable::otlp("INSECURE"));
        let url = url(Variable::otlp("ENDPOINT"), protocol, insecure)?;
        if let Some(endpoint) = Variable::otlp("ENDPOINT").filter(|_| url.path().ends_with("/v1/traces/v1/traces")) {
            warnings.add(&endpoint, "/v1/traces is added to it, so the path has that twice", "leave it out");
        }
        let builder = outgoing::builder(&url);
        let builder = match (protocol, url.scheme()) {
            (Protocol::Grpc, "https") => builder.http2_prior_knowledge(),
            // Only TLS is tunnelled through a proxy. Anything else would have to be HTTP/1.
            (Protocol::Grpc, _) => builder.http2_prior_knowledge().no_proxy(),
            _ => builder,
        };
        Ok(Self {
            protocol,
            headers: Variable::otlp("HEADERS").as_ref().map(headers).transpose()?.unwrap_or_default(),
            gzip: uses_gzip(warnings),
            timeout: timeout(warnings),
            client: tls::build_client(builder, &url, warnings)?,
            url,
        })
    }

    /// What a collector might repeat in its answer, and must not be logged.
    pub fn secrets(&self) -> Secrets {
        let mut secrets = Secrets::default();
        secrets.add(self.url.password().unwrap_or_default());
        for (_, value) in self.url.query_pairs() {
            secrets.add_setting(&value);
        }
        for value in self.headers.values() {
            secrets.add_setting(&String::from_utf8_lossy(value.as_bytes()));
        }
        secrets
    }
}

fn protocol(warnings: &mut Warnings) -> Result<Protocol> {
    const REMEDY: &str = "use `http/protobuf`, `http/json` or `grpc`";
    let Some(variable) = Variable::otlp("PROTOCOL") else { return Ok(Protocol::HttpProtobuf) };
    match variable.word().as_str() {
        "grpc" => Ok(Protocol::Grpc),
        "http/protobuf" => Ok(Protocol::HttpProtobuf),
        "http/json" => Ok(Protocol::HttpJson),
        // A slip such as `http` or `http/proto` means the default.
        word if word.starts_with("http") => {
            warnings.ignore(&variable, REMEDY);
            Ok(Protocol::HttpProtobuf)
        }
        _ => Err(variable.refuse(&format!("Muster has no protocol {:?}", variable.value), REMEDY)),
    }
}

fn url(endpoint: Option<Variable>, protocol: Protocol, insecure: bool) -> Result<Url> {
    let endpoint = endpoint.unwrap_or_else(|| {
        let port = if protocol == Protocol::Grpc { 4317 } else { 4318 };
        Variable { name: "OTEL_EXPORTER_OTLP_ENDPOINT".to_owned(), value: format!("http://localhost:{port}") }
    });
    if protocol == Protocol::Grpc {
        return grpc_url(&endpoint, insecure);
    }
    let remedy = "write it like http://127.0.0.1:4318, or set OTEL_EXPORTER_OTLP_PROTOCOL=grpc for a gRPC collector";
    let mut url = outgoing::parse_url(&endpoint.value).ok_or_else(|| endpoint.refuse("not an HTTP URL", remedy))?;
    if endpoint.name == "OTEL_EXPORTER_OTLP_ENDPOINT" {
        url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

fn grpc_url(endpoint: &Variable, insecure: bool) -> Result<Url> {
    let target = endpoint.value.strip_prefix("dns:///").unwrap_or(&endpoint.value);
    let scheme = if insecure { "http" } else { "https" };
    let text = if target.contains('/') { target.to_owned() } else { format!("{scheme}://{target}") };
    let remedy = "write it like http://127.0.0.1:4317, or with https for TLS";
    let mut url = outgoing::parse_url(&text).ok_or_else(|| endpoint.refuse("not an HTTP URL or HOST:PORT", remedy))?;
    url.set_path(grpc::EXPORT_PATH);
    url.set_query(None);
    Ok(url)
}

fn headers(variable: &Variable) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (index, item) in variable.items().enumerate() {
        let Some((name, value)) = header(item) else {
            let remedy = "write NAME=VALUE with commas between the headers, and a comma in a value as %2C";
            return Err(variable.refuse(&format!("item {} is not a valid header", index + 1), remedy));
        };
        if !value.is_empty() {
            headers.insert(name, value);
        }
    }
    Ok(headers)
}

fn header(item: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = item.split_once('=')?;
    let mut value = HeaderValue::try_from(percent_decode_str(value.trim()).collect::<Vec<u8>>()).ok()?;
    value.set_sensitive(true);
    Some((name.trim().parse().ok()?, value))
}

fn uses_gzip(warnings: &mut Warnings) -> bool {
    let Some(variable) = Variable::otlp("COMPRESSION") else { return false };
    let word = variable.word();
    if word != "gzip" && word != "none" {
        warnings.ignore(&variable, "use `gzip` or `none`");
    }
    word == "gzip"
}

/// The exporter's limit and the batch processor's both bound the export of one batch, so the shorter one applies.
fn timeout(warnings: &mut Warnings) -> Duration {
    let exporter = warnings.timeout(Variable::otlp("TIMEOUT")).unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT);
    let processor = warnings.timeout(Variable::read("OTEL_BSP_EXPORT_TIMEOUT"));
    exporter.min(processor.unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(option: &str, value: &str, protocol: Protocol, insecure: bool) -> Option<String> {
        let variable = Variable { name: format!("OTEL_EXPORTER_OTLP_{option}"), value: value.to_owned() };
        url(Some(variable), protocol, insecure).ok().map(|url| url.as_str().replace(grpc::EXPORT_PATH, "/METHOD"))
    }

    #[test]
    fn only_the_general_endpoint_gets_the_path_for_traces() {
        let http = |option, value| resolve(option, value, Protocol::HttpProtobuf, false).unwrap();
        assert_eq!(http("ENDPOINT", "http://c:1"), "http://c:1/v1/traces");
        assert_eq!(http("ENDPOINT", "https://c/otlp/?k=v"), "https://c/otlp/v1/traces?k=v");
        assert_eq!(http("TRACES_ENDPOINT", "http://c:1"), "http://c:1/");
    }

    #[test]
    fn a_scheme_decides_on_tls_for_grpc_and_otherwise_the_variable_does() {
        let grpc = |value, insecure| resolve("ENDPOINT", value, Protocol::Grpc, insecure);
        assert_eq!(grpc("c:1", false).unwrap(), "https://c:1/METHOD");
        assert_eq!(grpc("dns:///c:1", true).unwrap(), "http://c:1/METHOD");
        assert_eq!(grpc("https://c:1", true).unwrap(), "https://c:1/METHOD");
        assert_eq!(grpc("http://[::1]:1/", false).unwrap(), "http://[::1]:1/METHOD");
        assert_eq!(grpc("unix:///run/otel.sock", false), None);
    }

    #[test]
    fn each_protocol_has_its_default_port() {
        assert_eq!(url(None, Protocol::HttpJson, false).unwrap().as_str(), "http://localhost:4318/v1/traces");
        assert_eq!(url(None, Protocol::Grpc, false).unwrap().origin().ascii_serialization(), "http://localhost:4317");
    }
}
