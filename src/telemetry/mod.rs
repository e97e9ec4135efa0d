//! Logs, metrics and OpenTelemetry traces.

mod logs;
pub(crate) mod metrics;
mod setup;
mod span;

pub(crate) use metrics::METRICS;
pub(crate) use setup::{Telemetry, export_lag};
pub(crate) use span::{Span, TraceParent, content, messaging, tokens};

fn var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Where Jaeger shows a trace: under `MUSTER_JAEGER_URL`, else beside a collector on this machine.
pub(crate) fn trace_link(trace_id: &str) -> Option<String> {
    let beside_collector = || {
        let collector: reqwest::Url = setup::collector()?.parse().ok()?;
        let host = collector.host_str().filter(|host| ["localhost", "127.0.0.1", "[::1]"].contains(host))?;
        Some(format!("http://{host}:16686"))
    };
    var("MUSTER_JAEGER_URL")
        .or_else(beside_collector)
        .map(|base| format!("{}/trace/{trace_id}", base.trim_end_matches('/')))
}
