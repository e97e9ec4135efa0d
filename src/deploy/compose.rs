//! Generates a Compose file. It uses only the part of the specification that docker-compose 1.29 reads too.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::constants::{IDENTITIES_COPY, IDENTITIES_FILE, NATS_IMAGE, TOKEN_VARIABLE, WEB_PORT};
use super::deployment::{Deployment, Service, dns_label, random_password};
use super::files::{FileKind, Files};
use super::options::BrokerSize;
use super::secrets::SecretFile;
use super::{jaeger, memory, nats};
use crate::error::Result;

pub(crate) fn files(deployment: &Deployment) -> Result<Files> {
    let mut files = Files::default();
    let mut services = Map::new();
    if let Some(size) = deployment.generated_broker() {
        services.insert("nats".to_owned(), broker(size));
        let server = format!("port: 4222\nhttp: \"127.0.0.1:8222\"\n{}", nats::jetstream("/data", size));
        nats::add(deployment, &mut files, "nats/", &server);
    } else {
        nats::remove(&mut files, "nats/");
    }
    if deployment.options.collector.is_none() {
        services.insert("jaeger".to_owned(), jaeger_service());
        jaeger::add(&mut files, "jaeger/")?;
    } else {
        files.remove("jaeger/config.yaml");
    }
    let mut secrets = Map::from_iter([("identities".to_owned(), json!({"file": format!("./{IDENTITIES_COPY}")}))]);
    for service in &deployment.services {
        services.insert(service.name.clone(), muster_service(deployment, service));
        for file in &service.secret_files {
            secrets.insert(secret_name(service, file), json!({"file": format!("./{}", service.copy_path(file))}));
        }
    }
    let mut stack = json!({"services": services, "secrets": secrets});
    if deployment.generated_broker().is_some() {
        stack["volumes"] = json!({"nats": {}});
    }
    files.add_yaml("compose.yaml", &[stack])?;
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

fn secret_name(service: &Service, file: &SecretFile) -> String {
    format!("{}-{}", service.name, file.kind.suffix)
}

fn muster_service(deployment: &Deployment, service: &Service) -> Value {
    // A variable with no value is passed on if it is set. Compose cannot require one that starts with a digit.
    let supplied = service.variables.iter().map(|(name, required)| {
        let required = *required && !name.starts_with(|first: char| first.is_ascii_digit());
        (name.clone(), json!(required.then(|| format!("${{{name}?set it in .env}}"))))
    });
    let settings = deployment.settings(service, 1, "http://localhost:${JAEGER_PORT:-16686}");
    let environment: Map<_, _> =
        supplied.chain(settings.into_iter().map(|(name, value)| (name.to_owned(), value.into()))).collect();
    let secret = |file: &SecretFile| json!({"source": secret_name(service, file), "target": file.kind.path()});
    let mut secrets: Vec<Value> = service.secret_files.iter().map(secret).collect();
    secrets.push(json!({"source": "identities", "target": IDENTITIES_FILE}));
    let mut process = hardened(json!({
        "image": deployment.image,
        "command": service.command(),
        "deploy": {"replicas": service.replicas, "resources": memory_limit(service.memory)},
        "environment": environment,
        "secrets": secrets,
        "healthcheck": healthcheck(json!(["CMD", "muster-probe", service.port().to_string()])),
        "stop_grace_period": format!("{}s", deployment.grace_seconds()),
        "init": true,
        "tmpfs": ["/tmp"],
    }));
    if deployment.generated_broker().is_some() {
        process["depends_on"] = json!(["nats"]);
    }
    if service.is_web() {
        process["ports"] = published_port("WEB_PORT", WEB_PORT);
    }
    process
}

fn broker(size: BrokerSize) -> Value {
    let limit = memory::mebibytes(size.memory);
    hardened(json!({
        "image": format!("${{NATS_IMAGE:-{NATS_IMAGE}}}"),
        "entrypoint": ["nats-server", "--config", "/etc/nats/nats.conf"],
        "deploy": {"resources": memory_limit(limit)},
        "environment": {"GOMEMLIMIT": memory::go_limit(limit)},
        "stop_signal": "SIGUSR2",
        "stop_grace_period": format!("{}s", nats::GRACE_SECONDS),
        "volumes": ["./nats:/etc/nats:ro", "nats:/data"],
        "ports": published_port("NATS_PORT", 4222),
        "healthcheck": healthcheck(json!(["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8222/healthz"])),
    }))
}

fn jaeger_service() -> Value {
    hardened(json!({
        "image": format!("${{JAEGER_IMAGE:-{}}}", jaeger::IMAGE),
        "command": jaeger::ARGUMENTS,
        "deploy": {"resources": memory_limit(jaeger::MEMORY_LIMIT)},
        "environment": {"GOMEMLIMIT": memory::go_limit(jaeger::MEMORY_LIMIT)},
        "volumes": [format!("./jaeger:{}:ro", jaeger::CONFIG_FOLDER)],
        "ports": published_port("JAEGER_PORT", jaeger::PAGE_PORT),
    }))
}

fn memory_limit(mebibytes: u64) -> Value {
    json!({"limits": {"memory": format!("{mebibytes}M")}})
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
