//! The environment variables that configure telemetry.

use std::sync::LazyLock;

use super::variables::Variable;

/// Whether the operator has asked for payloads and error messages to be put into spans.
pub(super) static CAPTURES_CONTENT: LazyLock<bool> = LazyLock::new(|| {
    let asked = var("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").unwrap_or_default();
    ["true", "span_only", "span_and_event"].contains(&asked.to_lowercase().as_str())
});

/// Reads a variable. An empty one counts as unset.
pub(super) fn var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns the address at which Jaeger shows a trace. Jaeger is at `MUSTER_JAEGER_URL`. Without that variable, a
/// collector on this machine is assumed to be Jaeger, with its page on the usual port.
pub(crate) fn trace_link(trace_id: &str) -> Option<String> {
    let base = var("MUSTER_JAEGER_URL").or_else(local_jaeger_url)?;
    Some(format!("{}/trace/{trace_id}", base.trim_end_matches('/')))
}

fn local_jaeger_url() -> Option<String> {
    let endpoint = Variable::otlp("ENDPOINT")?.value;
    // An endpoint for gRPC may have no scheme.
    let endpoint = if endpoint.contains("://") { endpoint } else { format!("http://{endpoint}") };
    let collector: reqwest::Url = endpoint.parse().ok()?;
    let host = collector.host_str().filter(|host| ["localhost", "127.0.0.1", "[::1]"].contains(host))?;
    Some(format!("http://{host}:16686"))
}
