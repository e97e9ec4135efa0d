//! Kubernetes files: a Kustomize base, and an overlay that scales agents with KEDA.

mod broker;
mod jaeger;
mod keda;
mod objects;
mod process;

use serde_json::{Value, json};

use super::files::{Files, Handling};
use super::{Deployment, IDENTITIES_COPY, Service, TOKEN, label, nats, password};
use crate::error::Result;

const KUSTOMIZE: &str = "kustomize.config.k8s.io/v1beta1";

pub(crate) fn files(deployment: &Deployment) -> Result<Files> {
    let namespace = format!("muster-{}", label(&deployment.project.system.name));
    let mut parts = vec![
        ("namespace.yaml".to_owned(), vec![restricted(&namespace)]),
        ("nats.yaml".to_owned(), broker::objects()),
        ("jaeger.yaml".to_owned(), jaeger::objects()),
    ];
    let mut files = Files::default();
    let mut secrets = vec![json!({"name": broker::SECRET, "envs": [".muster/nats.env"]})];
    files.add("base/.muster/nats.env", format!("{}={}\n", broker::PASSWORD, password()?), Handling::Secrets);
    for service in &deployment.services {
        let is_agent = deployment.project.system.agents.contains_key(service.identity);
        let file = format!("{}{}.yaml", if is_agent { "agents/" } else { "" }, service.name);
        parts.push((file, process::objects(deployment, service)));
        let (key, variables) =
            (format!("{}={}", process::KEY, service.key_copy()), format!(".muster/{}.env", service.name));
        files.add(format!("base/{variables}"), blanks(service)?, Handling::Secrets);
        secrets.push(json!({"name": process::secret(service), "files": [key], "envs": [variables]}));
    }
    // The generators put a digest in each name, so that pods are replaced when a key or a permission changes.
    let base = json!({
        "apiVersion": KUSTOMIZE,
        "kind": "Kustomization",
        "namespace": namespace,
        "resources": parts.iter().map(|(file, _)| file).collect::<Vec<_>>(),
        "configMapGenerator": [
            {"name": "nats", "files": ["nats/nats.conf", "nats/permissions.conf", "nats/users.conf"]},
            {"name": "identities", "files": [IDENTITIES_COPY]},
        ],
        "secretGenerator": secrets,
    });
    files.add_yaml("base/kustomization.yaml", &[base])?;
    for (file, objects) in &parts {
        files.add_yaml(&format!("base/{file}"), objects)?;
    }
    nats::add(deployment, &mut files, "base/nats/", &broker::configuration());
    deployment.copy_keys(&mut files, "base/")?;
    keda::add(deployment, &mut files, &namespace)?;
    Ok(files)
}

fn restricted(namespace: &str) -> Value {
    let labels =
        json!({"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
}

/// The variables of one Secret, for the operator to fill in.
fn blanks(service: &Service) -> Result<String> {
    let line = |name: &String| match name == TOKEN && service.is_web() {
        true => password().map(|token| format!("{TOKEN}={token}\n")),
        false => Ok(format!("# {name}=\n")),
    };
    service.variables.keys().map(line).collect()
}
