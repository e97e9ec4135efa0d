//! The parts that the workloads share. Every pod meets the restricted level of the Pod Security Standards.

use serde_json::{Value, json};

use crate::deploy::constants::USER;

pub(super) const KUSTOMIZE_API_VERSION: &str = "kustomize.config.k8s.io/v1beta1";

pub(super) fn labels(name: &str) -> Value {
    json!({"app.kubernetes.io/name": name})
}

pub(super) fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A Deployment whose rollout has a new pod ready before it stops an old one.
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

/// The resources of a container, with its memory in MiB.
pub(super) fn resources(cpu_request: &str, memory_request: u64, memory_limit: u64) -> Value {
    json!({
        "requests": {"cpu": cpu_request, "memory": quantity(memory_request.min(memory_limit))},
        "limits": {"memory": quantity(memory_limit)},
    })
}

pub(super) fn quantity(mebibytes: u64) -> String {
    if mebibytes.is_multiple_of(1024) { format!("{}Gi", mebibytes / 1024) } else { format!("{mebibytes}Mi") }
}

pub(super) fn container_ports(ports: &[(&str, u16)]) -> Value {
    ports.iter().map(|(name, port)| json!({"name": name, "containerPort": port})).collect()
}

pub(super) fn service(name: &str, workload: &str, ports: &[(&str, u16)]) -> Value {
    let ports: Value = ports.iter().map(|(name, port)| json!({"name": name, "port": port})).collect();
    object("v1", "Service", name, json!({"selector": labels(workload), "ports": ports}))
}

/// Lets one pod be evicted at a time. With `minAvailable` instead, a node that has an agent's only replica could never
/// be drained.
pub(super) fn disruption_budget(name: &str) -> Value {
    let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": labels(name)}});
    object("policy/v1", "PodDisruptionBudget", name, spec)
}
