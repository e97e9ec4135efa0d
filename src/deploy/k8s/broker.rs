//! A NATS cluster, as a StatefulSet.

use serde_json::{Value, json};

use super::objects::{container_ports, disruption_budget, labels, object, pod, probe, quantity, resources, service};
use crate::deploy::constants::NATS_IMAGE;
use crate::deploy::options::{BrokerSize, Monitor};
use crate::deploy::{memory, nats};

pub(super) const NODES: u32 = 3;
pub(super) const SECRET: &str = "nats-routes";
/// Permissions do not apply to the routes between nodes, so joining the cluster takes a password.
pub(super) const PASSWORD_VARIABLE: &str = "ROUTE_PASSWORD";
/// The Service that gives each node a name.
const PEERS_SERVICE: &str = "nats-nodes";
const MONITOR_PORT: u16 = 8222;

pub(super) fn monitor(namespace: &str) -> Monitor {
    let address = format!("{PEERS_SERVICE}.{namespace}.svc:{MONITOR_PORT}");
    Monitor { address, uses_https: false, account: nats::ACCOUNT.to_owned() }
}

pub(super) fn configuration(size: BrokerSize) -> String {
    let jetstream = nats::jetstream("/data", size);
    let routes: Vec<String> = (0..NODES).map(|node| format!("$ROUTE_{node}")).collect();
    format!(
        r#"server_name: $POD_NAME
listen: "0.0.0.0:4222"
http: "0.0.0.0:{MONITOR_PORT}"
{jetstream}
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

pub(super) fn objects(size: BrokerSize) -> Vec<Value> {
    let memory_limit = memory::mebibytes(size.memory);
    let ports = [("client", 4222), ("cluster", 6222), ("monitor", MONITOR_PORT)];
    let mut env = vec![
        json!({"name": "GOMEMLIMIT", "value": memory::go_limit(memory_limit)}),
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
        // The server is the container's first process. Once in lame duck mode, it ignores the SIGTERM that follows.
        "lifecycle": {"preStop": {"exec": {"command": ["nats-server", "--signal", "ldm=1"]}}},
        "resources": resources("250m", 512, memory_limit),
        "volumeMounts": [{"name": "config", "mountPath": "/etc/nats", "readOnly": true}, {"name": "data", "mountPath": "/data"}],
    });
    let mut template = pod("nats", container, json!([{"name": "config", "configMap": {"name": "nats"}}]));
    template["spec"]["terminationGracePeriodSeconds"] = nats::GRACE_SECONDS.into();
    let storage = quantity(memory::mebibytes(size.volume));
    let nodes = json!({
        "serviceName": PEERS_SERVICE,
        "replicas": NODES,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels("nats")},
        "template": template,
        "volumeClaimTemplates": [{
            "metadata": {"name": "data"},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage}}},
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
