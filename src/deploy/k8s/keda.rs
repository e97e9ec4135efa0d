//! The overlay that scales each agent by the number of tasks in its inbox.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::objects::{KUSTOMIZE_API_VERSION, object};
use crate::bus::consumer_of;
use crate::deploy::deployment::{Deployment, Service};
use crate::deploy::files::Files;
use crate::deploy::options::Monitor;
use crate::error::Result;
use crate::protocol::LEADER;
use crate::spec::Kind;

const OVERLAY: &str = "keda/kustomization.yaml";
const SCALERS: &str = "keda/scalers.yaml";
const DEFAULT_MAX_REPLICAS: u32 = 10;
/// How often KEDA looks for the first task of an agent that has no replica. Its default is 30.
const POLL_SECONDS_AT_ZERO: u32 = 5;

pub(super) fn add(deployment: &Deployment, files: &mut Files, namespace: &str, monitor: &Monitor) -> Result<()> {
    let system = &deployment.project.system;
    let mut scalers = Vec::new();
    let mut patches = Vec::new();
    for service in &deployment.services {
        let Some(agent) = system.agents.get(service.identity) else { continue };
        let Some(range) = replica_range(deployment, service) else { continue };
        // The scaler counts running tasks as well as queued ones, so this asks for enough replicas to run them all at
        // once, and never for none while a task runs.
        let trigger = |lane| {
            let (stream, consumer) = consumer_of(system, service.identity, lane);
            let mut metadata = json!({
                "natsServerMonitoringEndpoint": monitor.address,
                "account": monitor.account,
                "stream": stream,
                "consumer": consumer,
                "lagThreshold": agent.concurrency.to_string(),
            });
            if monitor.uses_https {
                metadata["useHttps"] = "true".into();
            }
            json!({"type": "nats-jetstream", "metadata": metadata})
        };
        let mut spec = json!({
            "scaleTargetRef": {"name": service.name},
            "minReplicaCount": range.start(),
            "maxReplicaCount": range.end(),
            "triggers": system.pulled_lanes(service.identity).iter().map(trigger).collect::<Value>(),
        });
        if *range.start() == 0 {
            spec["pollingInterval"] = POLL_SECONDS_AT_ZERO.into();
            // Without this, a monitoring port that KEDA cannot read would leave the agent with no replica.
            spec["fallback"] = json!({"failureThreshold": 3, "replicas": 1});
        }
        scalers.push(object("keda.sh/v1alpha1", "ScaledObject", &service.name, spec));
        // The Deployment's own count of replicas is removed, or every `kubectl apply` would undo the scaling.
        let patch = r#"[{"op": "remove", "path": "/spec/replicas"}]"#;
        patches.push(json!({"target": {"kind": "Deployment", "name": service.name}, "patch": patch}));
    }
    // KEDA fails on a consumer that is missing, or in older versions scales to the maximum. So the leader must not wait
    // for a lane to be used before it creates the consumer.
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
    files.add_yaml(OVERLAY, &[overlay])?;
    files.add_yaml(SCALERS, &scalers)
}

/// Removes an earlier overlay, which would watch a broker that the system no longer uses.
pub(super) fn remove(files: &mut Files) {
    files.remove(OVERLAY);
    files.remove(SCALERS);
}

/// Returns `None` for an agent that the operator starts elsewhere: one with no replicas, and no stated range.
fn replica_range(deployment: &Deployment, service: &Service) -> Option<RangeInclusive<u32>> {
    match deployment.options.scales.get(service.identity) {
        Some(range) => Some(range.clone()),
        None if service.replicas == 0 => None,
        None => Some(service.replicas..=service.replicas.max(DEFAULT_MAX_REPLICAS)),
    }
}

/// The workers that may scale to zero, and that a model is then offered with no description, since only their replicas
/// announce one.
pub(crate) fn undescribed_when_idle<'a>(deployment: &'a Deployment) -> Vec<&'a str> {
    let system = &deployment.project.system;
    let models = system.agents.values().filter(|agent| matches!(agent.kind, Kind::Model(_)));
    let members = system.teams.values().flat_map(|team| &team.members);
    let offered: Vec<&String> = models.flat_map(|agent| &agent.calls).chain(members).collect();
    let mut found = Vec::new();
    for (name, range) in &deployment.options.scales {
        let is_worker = matches!(system.agents[name].kind, Kind::Worker(_));
        if *range.start() == 0 && is_worker && system.interfaces[name].description.is_empty() && offered.contains(&name)
        {
            found.push(name.as_str());
        }
    }
    found
}
