//! A NATS cluster, as a StatefulSet.

use serde_json::{Value, json};

use super::objects::{budget, container_ports, labels, object, pod, probe, requests, service};
use crate::deploy::NATS_IMAGE;

pub(super) const NODES: u32 = 3;
pub(super) const SECRET: &str = "nats-routes";
/// Permissions do not hold for a route, so joining the cluster takes a password.
pub(super) const PASSWORD: &str = "ROUTE_PASSWORD";
/// The Service that gives each node a name.
pub(super) const PEERS: &str = "nats-nodes";
pub(super) const MONITOR: u16 = 8222;

pub(super) fn configuration() -> String {
    let routes: Vec<String> = (0..NODES).map(|node| format!("$ROUTE_{node}")).collect();
    format!(
        r#"server_name: $POD_NAME
listen: "0.0.0.0:4222"
http: "0.0.0.0:{MONITOR}"
jetstream {{ store_dir: "/data" }}

cluster {{
  name: muster
  listen: "0.0.0.0:6222"
  no_advertise: true
  authorization {{ user: route, password: ${PASSWORD} }}
  routes: [{}]
}}
"#,
        routes.join(", ")
    )
}

pub(super) fn objects() -> Vec<Value> {
    let ports = [("client", 4222), ("cluster", 6222), ("monitor", MONITOR)];
    let mut env = vec![
        json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        json!({"name": PASSWORD, "valueFrom": {"secretKeyRef": {"name": SECRET, "key": PASSWORD}}}),
    ];
    env.extend((0..NODES).map(|node| {
        json!({"name": format!("ROUTE_{node}"), "value": format!("nats://route:$({PASSWORD})@nats-{node}.{PEERS}:6222")})
    }));
    // A node counts as started once its streams have caught up, so a rollout never has two of them behind.
    let container = json!({
        "name": "nats",
        "image": NATS_IMAGE,
        "command": ["nats-server", "--config", "/etc/nats/nats.conf"],
        "env": env,
        "ports": container_ports(&ports),
        "startupProbe": probe("monitor", "/healthz", 180),
        "livenessProbe": probe("monitor", "/healthz?js-enabled-only=true", 12),
        "readinessProbe": probe("monitor", "/healthz?js-server-only=true", 2),
        "resources": requests("250m", "512Mi"),
        "volumeMounts": [{"name": "config", "mountPath": "/etc/nats", "readOnly": true}, {"name": "data", "mountPath": "/data"}],
    });
    let nodes = json!({
        "serviceName": PEERS,
        "replicas": NODES,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels("nats")},
        "template": pod("nats", container, json!([{"name": "config", "configMap": {"name": "nats"}}])),
        "volumeClaimTemplates": [{
            "metadata": {"name": "data"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}},
        }],
    });
    // No node is ready until it has found the others.
    let mut peers = service(PEERS, "nats", &ports);
    peers["spec"]["clusterIP"] = "None".into();
    peers["spec"]["publishNotReadyAddresses"] = true.into();
    vec![object("apps/v1", "StatefulSet", "nats", nodes), service("nats", "nats", &ports[..1]), peers, budget("nats")]
}
