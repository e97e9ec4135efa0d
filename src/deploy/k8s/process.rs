//! The Deployment of the leader, of an agent, or of the web page.

use serde_json::{Value, json};

use super::broker::NODES;
use super::objects::{self, budget, container_ports, pod, probe, requests};
use crate::deploy::{Deployment, IDENTITIES_FILE, KEY_FILE, Service};

/// The private key's name in its Secret. No variable has a dot in its name.
pub(super) const KEY: &str = "identity.key";

pub(super) fn secret(service: &Service) -> String {
    format!("{}-identity", service.name)
}

pub(super) fn objects(deployment: &Deployment, service: &Service) -> Vec<Value> {
    let (name, ports) = (service.name.as_str(), [("http", service.port())]);
    let settings = service.settings(NODES, "http://localhost:16686");
    let supplied = service.variables.iter().filter(|(name, _)| settings.iter().all(|(set, _)| set != name));
    let supplied = supplied.map(|(name, required)| {
        json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret(service), "key": name, "optional": !required}}})
    });
    let env: Value =
        settings.iter().map(|(name, value)| json!({"name": name, "value": value})).chain(supplied).collect();
    let container = json!({
        "name": "muster",
        "image": deployment.image,
        "command": service.command(),
        "env": env,
        "ports": container_ports(&ports),
        "livenessProbe": probe("http", "/healthz", 12),
        "readinessProbe": probe("http", "/readyz", 2),
        "resources": requests("100m", "128Mi"),
        "volumeMounts": [
            {"name": "key", "mountPath": KEY_FILE, "subPath": KEY, "readOnly": true},
            {"name": "identities", "mountPath": IDENTITIES_FILE, "subPath": "identities.toml", "readOnly": true},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    });
    let key = json!({"secretName": secret(service), "items": [{"key": KEY, "path": KEY}], "defaultMode": 0o440});
    let volumes = json!([
        {"name": "key", "secret": key},
        {"name": "identities", "configMap": {"name": "identities"}},
        {"name": "tmp", "emptyDir": {}},
    ]);
    let mut template = pod(name, container, volumes);
    template["spec"]["terminationGracePeriodSeconds"] = deployment.grace().into();
    // The pod's own first process then reaps what the commands of agents leave behind.
    template["spec"]["shareProcessNamespace"] = true.into();
    if !service.is_web() {
        template["metadata"]["annotations"] =
            json!({"prometheus.io/scrape": "true", "prometheus.io/port": service.port().to_string()});
    }
    let mut all = vec![objects::deployment(name, service.replicas, template), budget(name)];
    all.extend(service.is_web().then(|| objects::service(name, name, &ports)));
    all
}
