//! A Jaeger that keeps traces in memory.

use serde_json::{Value, json};

use super::objects::{container_ports, deployment, pod, probe, resources, service};
use crate::deploy::jaeger::{
    ARGUMENTS, CONFIG_FOLDER, GRPC_PORT, HEALTH_PORT, HTTP_PORT, IMAGE, MEMORY_LIMIT, PAGE_PORT,
};
use crate::deploy::memory;

pub(super) fn objects() -> Vec<Value> {
    let ports = [("otlp", HTTP_PORT), ("otlp-grpc", GRPC_PORT), ("ui", PAGE_PORT), ("health", HEALTH_PORT)];
    let container = json!({
        "name": "jaeger",
        "image": IMAGE,
        "args": ARGUMENTS,
        "env": [{"name": "GOMEMLIMIT", "value": memory::go_limit(MEMORY_LIMIT)}],
        "ports": container_ports(&ports),
        "livenessProbe": probe("health", "/status", 12),
        "readinessProbe": probe("health", "/status", 2),
        "resources": resources("100m", 256, MEMORY_LIMIT),
        "volumeMounts": [
            {"name": "config", "mountPath": CONFIG_FOLDER, "readOnly": true},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    });
    let volumes = json!([{"name": "config", "configMap": {"name": "jaeger"}}, {"name": "tmp", "emptyDir": {}}]);
    vec![deployment("jaeger", 1, pod("jaeger", container, volumes)), service("jaeger", "jaeger", &ports[..3])]
}
