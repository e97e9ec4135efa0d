//! A Jaeger that keeps traces in memory.

use serde_json::{Value, json};

use super::objects::{container_ports, deployment, pod, probe, resource_requests, service};
use crate::deploy::constants::JAEGER_IMAGE;

pub(super) fn objects() -> Vec<Value> {
    let ports = [("otlp", 4318), ("ui", 16686), ("admin", 14269)];
    let container = json!({
        "name": "jaeger",
        "image": JAEGER_IMAGE,
        "env": [
            {"name": "COLLECTOR_OTLP_HTTP_HOST_PORT", "value": "0.0.0.0:4318"},
            {"name": "MEMORY_MAX_TRACES", "value": "20000"},
        ],
        "ports": container_ports(&ports),
        "livenessProbe": probe("admin", "/", 12),
        "readinessProbe": probe("admin", "/", 2),
        "resources": resource_requests("100m", "256Mi"),
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    });
    let template = pod("jaeger", container, json!([{"name": "tmp", "emptyDir": {}}]));
    vec![deployment("jaeger", 1, template), service("jaeger", "jaeger", &ports[..2])]
}
