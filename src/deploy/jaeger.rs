//! The configuration of a Jaeger 2 that keeps traces in memory.

use serde_json::json;

use super::files::Files;
use crate::error::Result;

pub(super) const IMAGE: &str = "jaegertracing/jaeger:2.23.0";
pub(super) const CONFIG_FOLDER: &str = "/etc/jaeger";
pub(super) const ARGUMENTS: [&str; 2] = ["--config", "/etc/jaeger/config.yaml"];
/// In MiB.
pub(super) const MEMORY_LIMIT: u64 = 1024;

pub(super) const GRPC_PORT: u16 = 4317;
pub(super) const HTTP_PORT: u16 = 4318;
pub(super) const HEALTH_PORT: u16 = 13133;
pub(super) const PAGE_PORT: u16 = 16686;

const MAX_TRACES: u32 = 20_000;

/// Adds `config.yaml` under `folder`.
pub(super) fn add(files: &mut Files, folder: &str) -> Result<()> {
    let listen = |port: u16| json!({"endpoint": format!("0.0.0.0:{port}")});
    let config = json!({
        "service": {
            "extensions": ["jaeger_storage", "jaeger_query", "healthcheckv2"],
            "pipelines": {
                "traces": {"receivers": ["otlp"], "processors": ["batch"], "exporters": ["jaeger_storage_exporter"]},
            },
        },
        "extensions": {
            "jaeger_storage": {"backends": {"recent": {"memory": {"max_traces": MAX_TRACES}}}},
            "jaeger_query": {"storage": {"traces": "recent"}, "http": listen(PAGE_PORT)},
            "healthcheckv2": {"use_v2": true, "http": listen(HEALTH_PORT)},
        },
        "receivers": {"otlp": {"protocols": {"grpc": listen(GRPC_PORT), "http": listen(HTTP_PORT)}}},
        "processors": {"batch": {}},
        "exporters": {"jaeger_storage_exporter": {"trace_storage": "recent"}},
    });
    files.add_yaml(&format!("{folder}config.yaml"), &[config])
}
