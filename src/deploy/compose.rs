//! Generates a Compose file. It uses only the part of the specification that docker-compose 1.29 reads too.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::constants::{
    IDENTITIES_COPY, IDENTITIES_FILE, JAEGER_IMAGE, KEY_FILE, NATS_IMAGE, TOKEN_VARIABLE, WEB_PORT,
};
use super::deployment::{Deployment, Service, dns_label, random_password};
use super::files::{FileKind, Files};
use super::nats;
use crate::error::Result;

const NATS_CONFIG: &str = "port: 4222\nhttp: \"127.0.0.1:8222\"\njetstream { store_dir: \"/data\" }\n";

pub(crate) fn files(deployment: &Deployment) -> Result<Files> {
    let mut services = Map::from_iter([("nats".to_owned(), broker()), ("jaeger".to_owned(), jaeger())]);
    let mut secrets = Map::from_iter([("identities".to_owned(), json!({"file": format!("./{IDENTITIES_COPY}")}))]);
    for service in &deployment.services {
        services.insert(service.name.clone(), muster_service(deployment, service));
        secrets.insert(format!("{}-key", service.name), json!({"file": format!("./{}", service.key_copy_path())}));
    }
    let mut files = Files::default();
    files.add_yaml("compose.yaml", &[json!({"services": services, "secrets": secrets, "volumes": {"nats": {}}})])?;
    nats::add(deployment, &mut files, "nats/", NATS_CONFIG);
    deployment.copy_keys(&mut files, "")?;
    files.add(".env", env_file(deployment)?, FileKind::Secrets);
    Ok(files)
}

/// Returns the text of `.env`. It names the stack, which would otherwise be named after its folder, and so share a
/// volume with the stack of every other project.
fn env_file(deployment: &Deployment) -> Result<String> {
    let names =
        deployment.services.iter().flat_map(|service| service.variables.keys()).filter(|name| *name != TOKEN_VARIABLE);
    let blanks: BTreeSet<String> = names.map(|name| format!("# {name}=\n")).collect();
    let project = dns_label(&deployment.project.system.name);
    Ok(format!(
        "COMPOSE_PROJECT_NAME={project}\n{TOKEN_VARIABLE}={}\n{}",
        random_password()?,
        String::from_iter(blanks)
    ))
}

fn muster_service(deployment: &Deployment, service: &Service) -> Value {
    // A variable with no value is passed on if it is set. Compose cannot require one that starts with a digit.
    let supplied = service.variables.iter().map(|(name, required)| {
        let required = *required && !name.starts_with(|first: char| first.is_ascii_digit());
        (name.clone(), json!(required.then(|| format!("${{{name}?set it in .env}}"))))
    });
    let settings = service.settings(1, "http://localhost:${JAEGER_PORT:-16686}");
    let environment: Map<_, _> =
        supplied.chain(settings.into_iter().map(|(name, value)| (name.to_owned(), value.into()))).collect();
    let mut process = hardened(json!({
        "image": deployment.image,
        "command": service.command(),
        "deploy": {"replicas": service.replicas},
        "environment": environment,
        "secrets": [
            {"source": format!("{}-key", service.name), "target": KEY_FILE},
            {"source": "identities", "target": IDENTITIES_FILE},
        ],
        "depends_on": ["nats"],
        "healthcheck": healthcheck(json!(["CMD", "muster-probe", service.port().to_string()])),
        "stop_grace_period": format!("{}s", deployment.grace_seconds()),
        "init": true,
        "tmpfs": ["/tmp"],
    }));
    if service.is_web() {
        process["ports"] = published_port("WEB_PORT", WEB_PORT);
    }
    process
}

fn broker() -> Value {
    hardened(json!({
        "image": format!("${{NATS_IMAGE:-{NATS_IMAGE}}}"),
        "entrypoint": ["nats-server", "--config", "/etc/nats/nats.conf"],
        "volumes": ["./nats:/etc/nats:ro", "nats:/data"],
        "ports": published_port("NATS_PORT", 4222),
        "healthcheck": healthcheck(json!(["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8222/healthz"])),
    }))
}

fn jaeger() -> Value {
    hardened(json!({
        "image": format!("${{JAEGER_IMAGE:-{JAEGER_IMAGE}}}"),
        "environment": {"COLLECTOR_OTLP_HTTP_HOST_PORT": "0.0.0.0:4318", "MEMORY_MAX_TRACES": "20000"},
        "ports": published_port("JAEGER_PORT", 16686),
    }))
}

/// Adds the restart policy and the security settings that every service has.
fn hardened(mut service: Value) -> Value {
    service["restart"] = json!("unless-stopped");
    service["read_only"] = json!(true);
    service["cap_drop"] = json!(["ALL"]);
    service["security_opt"] = json!(["no-new-privileges:true"]);
    service
}

fn healthcheck(test: Value) -> Value {
    json!({"test": test, "interval": "5s", "timeout": "3s", "start_period": "30s"})
}

/// Publishes a port on the host's loopback address. `variable` lets the user choose another host port.
fn published_port(variable: &str, port: u16) -> Value {
    json!([format!("127.0.0.1:${{{variable}:-{port}}}:{port}")])
}
