//! The parts that the workloads share. Every pod meets the restricted level of the Pod Security Standards.

use serde_json::{Value, json};

use crate::deploy::USER;

pub(super) fn labels(name: &str) -> Value {
    json!({"app.kubernetes.io/name": name})
}

pub(super) fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A new pod is ready before an old one is stopped.
pub(super) fn deployment(name: &str, replicas: u32, template: Value) -> Value {
    let spec = json!({
        "replicas": replicas,
        "selector": {"matchLabels": labels(name)},
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": template,
    });
    object("apps/v1", "Deployment", name, spec)
}

pub(super) fn pod(name: &str, mut container: Value, volumes: Value) -> Value {
    container["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    json!({
        "metadata": {"labels": labels(name)},
        "spec": {
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [{
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": labels(name)},
            }],
            "containers": [container],
            "volumes": volumes,
        },
    })
}

pub(super) fn probe(port: &str, path: &str, failures: u32) -> Value {
    json!({"httpGet": {"path": path, "port": port}, "periodSeconds": 5, "timeoutSeconds": 3, "failureThreshold": failures})
}

pub(super) fn requests(cpu: &str, memory: &str) -> Value {
    json!({"requests": {"cpu": cpu, "memory": memory}})
}

pub(super) fn container_ports(ports: &[(&str, u16)]) -> Value {
    ports.iter().map(|(name, port)| json!({"name": name, "containerPort": port})).collect()
}

pub(super) fn service(name: &str, of: &str, ports: &[(&str, u16)]) -> Value {
    let ports: Value = ports.iter().map(|(name, port)| json!({"name": name, "port": port})).collect();
    object("v1", "Service", name, json!({"selector": labels(of), "ports": ports}))
}

/// One at a time. A least number would keep a node with an agent's only replica from ever being drained.
pub(super) fn budget(name: &str) -> Value {
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": labels(name)}});
    object("policy/v1", "PodDisruptionBudget", name, spec)
}
