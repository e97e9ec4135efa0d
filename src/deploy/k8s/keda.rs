//! The overlay that scales each agent by the number of tasks in its inbox.

use serde_json::{Value, json};

use super::broker::{MONITOR_PORT, PEERS_SERVICE};
use super::objects::{KUSTOMIZE_API_VERSION, object};
use crate::bus::consumer_of;
use crate::deploy::deployment::Deployment;
use crate::deploy::files::Files;
use crate::deploy::nats;
use crate::error::Result;
use crate::protocol::LEADER;

const MAX_REPLICAS: u32 = 10;

pub(super) fn add(deployment: &Deployment, files: &mut Files, namespace: &str) -> Result<()> {
    let system = &deployment.project.system;
    let mut scalers = Vec::new();
    let mut patches = Vec::new();
    // An agent with no replicas is one that the operator starts elsewhere.
    for service in deployment.services.iter().filter(|service| service.replicas > 0) {
        let Some(agent) = system.agents.get(service.identity) else { continue };
        // The scaler counts running tasks as well as queued ones, so this asks for enough replicas to run them all at
        // once.
        let trigger = |lane| {
            let (stream, consumer) = consumer_of(system, service.identity, lane);
            let metadata = json!({
                "natsServerMonitoringEndpoint": format!("{PEERS_SERVICE}.{namespace}.svc:{MONITOR_PORT}"),
                "account": nats::ACCOUNT,
                "stream": stream,
                "consumer": consumer,
                "lagThreshold": agent.concurrency.to_string(),
            });
            json!({"type": "nats-jetstream", "metadata": metadata})
        };
        let spec = json!({
            "scaleTargetRef": {"name": service.name},
            "minReplicaCount": service.replicas,
            "maxReplicaCount": service.replicas.max(MAX_REPLICAS),
            "triggers": system.initial_lanes_at_every_priority(service.identity).iter().map(trigger).collect::<Value>(),
        });
        scalers.push(object("keda.sh/v1alpha1", "ScaledObject", &service.name, spec));
        // The Deployment's own count of replicas is removed, or every `kubectl apply` would undo the scaling.
        let patch = r#"[{"op": "remove", "path": "/spec/replicas"}]"#;
        patches.push(json!({"target": {"kind": "Deployment", "name": service.name}, "patch": patch}));
    }
    // KEDA takes the stream's last sequence for the lag of a consumer that is missing, and would scale to the maximum.
    // So the leader must not wait for a priority to be used before it creates the consumers.
    for leader in deployment.services.iter().filter(|service| service.identity == LEADER) {
        let variable = json!({"name": "MUSTER_OPEN_PRIORITY_LANES", "value": "1"});
        let patch = json!([{"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": variable}]);
        patches.push(json!({"target": {"kind": "Deployment", "name": leader.name}, "patch": patch.to_string()}));
    }
    let overlay = json!({
        "apiVersion": KUSTOMIZE_API_VERSION,
        "kind": "Kustomization",
        "namespace": namespace,
        "resources": ["../base", "scalers.yaml"],
        "patches": patches,
    });
    files.add_yaml("keda/kustomization.yaml", &[overlay])?;
    files.add_yaml("keda/scalers.yaml", &scalers)
}
