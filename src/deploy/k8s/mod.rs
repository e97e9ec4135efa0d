//! Generates the files for Kubernetes: a Kustomize base, and an overlay that scales agents with KEDA.
//!
//! `broker`, `jaeger` and `process` each return the objects of one workload, built from the parts in `objects`. `keda`
//! adds the overlay.

mod broker;
mod jaeger;
mod keda;
mod objects;
mod process;

use serde_json::{Value, json};

pub(crate) use self::keda::undescribed_when_idle;
use self::objects::KUSTOMIZE_API_VERSION;
use super::constants::{IDENTITIES_COPY, TOKEN_VARIABLE};
use super::deployment::{Deployment, Service, dns_label, random_password};
use super::files::{FileKind, Files};
use super::nats;
use super::options::Broker;
use crate::error::Result;

pub(crate) fn files(deployment: &Deployment) -> Result<Files> {
    let namespace = format!("muster-{}", dns_label(&deployment.project.system.name));
    let mut files = Files::default();
    let mut parts = vec![("namespace.yaml".to_owned(), vec![restricted_namespace(&namespace)])];
    let mut config_maps = vec![json!({"name": "identities", "files": [IDENTITIES_COPY]})];
    let mut secrets = Vec::new();
    if let Some(size) = deployment.generated_broker() {
        parts.push(("nats.yaml".to_owned(), broker::objects(size)));
        nats::add(deployment, &mut files, "base/nats/", &broker::configuration(size));
        config_maps
            .push(json!({"name": "nats", "files": ["nats/nats.conf", "nats/permissions.conf", "nats/users.conf"]}));
        let password = format!("{}={}\n", broker::PASSWORD_VARIABLE, random_password()?);
        files.add("base/.muster/nats.env", password, FileKind::Secrets);
        secrets.push(json!({"name": broker::SECRET, "envs": [".muster/nats.env"]}));
    } else {
        files.remove("base/nats.yaml");
        nats::remove(&mut files, "base/nats/");
    }
    if deployment.options.collector.is_none() {
        parts.push(("jaeger.yaml".to_owned(), jaeger::objects()));
        super::jaeger::add(&mut files, "base/jaeger/")?;
        config_maps.push(json!({"name": "jaeger", "files": ["jaeger/config.yaml"]}));
    } else {
        files.remove("base/jaeger.yaml");
        files.remove("base/jaeger/config.yaml");
    }
    for service in &deployment.services {
        let is_agent = deployment.project.system.agents.contains_key(service.identity);
        let file = format!("{}{}.yaml", if is_agent { "agents/" } else { "" }, service.name);
        parts.push((file, process::objects(deployment, service)));
        let copies: Vec<String> =
            service.secret_files.iter().map(|file| format!("{}={}", file.kind.name, service.copy_path(file))).collect();
        let variables = format!(".muster/{}.env", service.name);
        files.add(format!("base/{variables}"), env_file(service)?, FileKind::Secrets);
        secrets.push(json!({"name": process::secret_name(service), "files": copies, "envs": [variables]}));
    }
    // The generators put a digest in each name, so that pods are replaced when a key or a permission changes.
    let base = json!({
        "apiVersion": KUSTOMIZE_API_VERSION,
        "kind": "Kustomization",
        "namespace": namespace,
        "resources": parts.iter().map(|(file, _)| file).collect::<Vec<_>>(),
        "configMapGenerator": config_maps,
        "secretGenerator": secrets,
    });
    files.add_yaml("base/kustomization.yaml", &[base])?;
    for (file, objects) in &parts {
        files.add_yaml(&format!("base/{file}"), objects)?;
    }
    deployment.copy_keys(&mut files, "base/")?;
    let monitor = match &deployment.options.broker {
        Broker::Generated(_) => Some(broker::monitor(&namespace)),
        Broker::Existing(broker) => broker.monitor.clone(),
    };
    match monitor {
        Some(monitor) => keda::add(deployment, &mut files, &namespace, &monitor)?,
        None => keda::remove(&mut files),
    }
    Ok(files)
}

fn restricted_namespace(namespace: &str) -> Value {
    let labels =
        json!({"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
}

/// Returns the variables of a service's Secret, as comments for the operator to fill in. Only the web server's token
/// gets a value.
fn env_file(service: &Service) -> Result<String> {
    let line = |name: &String| {
        if name == TOKEN_VARIABLE && service.is_web() {
            random_password().map(|token| format!("{TOKEN_VARIABLE}={token}\n"))
        } else {
            Ok(format!("# {name}=\n"))
        }
    };
    service.variables.keys().map(line).collect()
}
