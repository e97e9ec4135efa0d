//! The Deployment of the leader, of an agent, or of the web page.

use serde_json::{Value, json};

use super::broker::NODES;
use super::objects::{self, container_ports, disruption_budget, pod, probe, resources};
use crate::deploy::constants::IDENTITIES_FILE;
use crate::deploy::deployment::{Deployment, Service};
use crate::deploy::memory::SMALLEST_LIMIT;

pub(super) fn secret_name(service: &Service) -> String {
    format!("{}-identity", service.name)
}

pub(super) fn objects(deployment: &Deployment, service: &Service) -> Vec<Value> {
    let name = service.name.as_str();
    let ports = [("http", service.port())];
    let settings = deployment.settings(service, NODES, "http://localhost:16686");
    let supplied = service.variables.iter().filter(|(name, _)| settings.iter().all(|(set, _)| set != name));
    let supplied = supplied.map(|(name, required)| {
        json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name(service), "key": name, "optional": !required}}})
    });
    let env: Value =
        settings.iter().map(|(name, value)| json!({"name": name, "value": value})).chain(supplied).collect();
    let mut mounts = Vec::new();
    let mut items = Vec::new();
    for kind in service.secret_files.iter().map(|file| file.kind) {
        mounts.push(json!({"name": "key", "mountPath": kind.path(), "subPath": kind.name, "readOnly": true}));
        items.push(json!({"key": kind.name, "path": kind.name}));
    }
    mounts.extend([
        json!({"name": "identities", "mountPath": IDENTITIES_FILE, "subPath": "identities.toml", "readOnly": true}),
        json!({"name": "tmp", "mountPath": "/tmp"}),
    ]);
    let container = json!({
        "name": "muster",
        "image": deployment.image,
        "command": service.command(),
        "env": env,
        "ports": container_ports(&ports),
        "livenessProbe": probe("http", "/healthz", 12),
        "readinessProbe": probe("http", "/readyz", 2),
        "resources": resources("100m", SMALLEST_LIMIT, service.memory),
        "volumeMounts": mounts,
    });
    let key = json!({"secretName": secret_name(service), "items": items, "defaultMode": 0o440});
    let volumes = json!([
        {"name": "key", "secret": key},
        {"name": "identities", "configMap": {"name": "identities"}},
        {"name": "tmp", "emptyDir": {}},
    ]);
    let mut template = pod(name, container, volumes);
    template["spec"]["terminationGracePeriodSeconds"] = deployment.grace_seconds().into();
    // With a shared namespace, the pod's own first process reaps the orphans that the commands of agents leave behind.
    template["spec"]["shareProcessNamespace"] = true.into();
    if !service.is_web() {
        template["metadata"]["annotations"] =
            json!({"prometheus.io/scrape": "true", "prometheus.io/port": service.port().to_string()});
    }
    let mut all = vec![objects::deployment(name, service.replicas, template), disruption_budget(name)];
    if service.is_web() {
        all.push(objects::service(name, name, &ports));
    }
    all
}
