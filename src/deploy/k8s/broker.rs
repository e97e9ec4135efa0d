//! A NATS cluster, as a StatefulSet.

use serde_json::{Value, json};

use super::objects::{container_ports, disruption_budget, labels, object, pod, probe, resource_requests, service};
use crate::deploy::constants::NATS_IMAGE;

pub(super) const NODES: u32 = 3;
pub(super) const SECRET: &str = "nats-routes";
/// Permissions do not apply to the routes between nodes, so joining the cluster takes a password.
pub(super) const PASSWORD_VARIABLE: &str = "ROUTE_PASSWORD";
/// The Service that gives each node a name.
pub(super) const PEERS_SERVICE: &str = "nats-nodes";
pub(super) const MONITOR_PORT: u16 = 8222;

pub(super) fn configuration() -> String {
    let routes: Vec<String> = (0..NODES).map(|node| format!("$ROUTE_{node}")).collect();
    format!(
        r#"server_name: $POD_NAME
listen: "0.0.0.0:4222"
http: "0.0.0.0:{MONITOR_PORT}"
jetstream {{ store_dir: "/data" }}

cluster {{
  name: muster
  listen: "0.0.0.0:6222"
  no_advertise: true
  authorization {{ user: route, password: ${PASSWORD_VARIABLE} }}
  routes: [{}]
}}
"#,
        routes.join(", ")
    )
}

pub(super) fn objects() -> Vec<Value> {
    let ports = [("client", 4222), ("cluster", 6222), ("monitor", MONITOR_PORT)];
    let mut env = vec![
        json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        json!({"name": PASSWORD_VARIABLE, "valueFrom": {"secretKeyRef": {"name": SECRET, "key": PASSWORD_VARIABLE}}}),
    ];
    env.extend((0..NODES).map(|node| {
        json!({"name": format!("ROUTE_{node}"), "value": format!("nats://route:$({PASSWORD_VARIABLE})@nats-{node}.{PEERS_SERVICE}:6222")})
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
        "resources": resource_requests("250m", "512Mi"),
        "volumeMounts": [{"name": "config", "mountPath": "/etc/nats", "readOnly": true}, {"name": "data", "mountPath": "/data"}],
    });
    let nodes = json!({
        "serviceName": PEERS_SERVICE,
        "replicas": NODES,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels("nats")},
        "template": pod("nats", container, json!([{"name": "config", "configMap": {"name": "nats"}}])),
        "volumeClaimTemplates": [{
            "metadata": {"name": "data"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}},
        }],
    });
    // The Service must list nodes that are not ready, because no node is ready until it has found the others.
    let mut peers = service(PEERS_SERVICE, "nats", &ports);
    peers["spec"]["clusterIP"] = "None".into();
    peers["spec"]["publishNotReadyAddresses"] = true.into();
    vec![
        object("apps/v1", "StatefulSet", "nats", nodes),
        service("nats", "nats", &ports[..1]),
        peers,
        disruption_budget("nats"),
    ]
}
