//! A Compose file, in the part of the specification that docker-compose 1.29 reads too.

use serde_json::{Map, Value, json};

use super::files::{Files, Handling};
use super::{
    Deployment, IDENTITIES_COPY, IDENTITIES_FILE, JAEGER_IMAGE, KEY_FILE, NATS_IMAGE, Service, TOKEN, WEB_PORT, label,
    nats, password,
};
use crate::error::Result;

const SERVER: &str = "port: 4222\nhttp: \"127.0.0.1:8222\"\njetstream { store_dir: \"/data\" }\n";

pub(crate) fn files(deployment: &Deployment) -> Result<Files> {
    let mut services = Map::from_iter([("nats".to_owned(), broker()), ("jaeger".to_owned(), jaeger())]);
    let mut secrets = Map::from_iter([("identities".to_owned(), json!({"file": format!("./{IDENTITIES_COPY}")}))]);
    for service in &deployment.services {
        services.insert(service.name.clone(), process(deployment, service));
        secrets.insert(format!("{}-key", service.name), json!({"file": format!("./{}", service.key_copy())}));
    }
    let mut files = Files::default();
    files.add_yaml("compose.yaml", &[json!({"services": services, "secrets": secrets, "volumes": {"nats": {}}})])?;
    nats::add(deployment, &mut files, "nats/", SERVER);
    deployment.copy_keys(&mut files, "")?;
    files.add(".env", environment(deployment)?, Handling::Secrets);
    Ok(files)
}

/// Without a name of its own, the stack would be named after its folder, and share a volume with every other.
fn environment(deployment: &Deployment) -> Result<String> {
    let names = deployment.services.iter().flat_map(|service| service.variables.keys()).filter(|name| *name != TOKEN);
    let blanks: std::collections::BTreeSet<String> = names.map(|name| format!("# {name}=\n")).collect();
    let project = label(&deployment.project.system.name);
    Ok(format!("COMPOSE_PROJECT_NAME={project}\n{TOKEN}={}\n{}", password()?, String::from_iter(blanks)))
}

fn process(deployment: &Deployment, service: &Service) -> Value {
    // A variable with no value is passed on if it is set. Compose cannot require one that starts with a digit.
    let supplied = service.variables.iter().map(|(name, required)| {
        let required = *required && !name.starts_with(|first: char| first.is_ascii_digit());
        (name.clone(), json!(required.then(|| format!("${{{name}?set it in .env}}"))))
    });
    let settings = service.settings(1, "http://localhost:${JAEGER_PORT:-16686}");
    let environment: Map<_, _> =
        supplied.chain(settings.into_iter().map(|(name, value)| (name.to_owned(), value.into()))).collect();
    let mut process = guarded(json!({
        "image": deployment.image,
        "command": service.command(),
        "deploy": {"replicas": service.replicas},
        "environment": environment,
        "secrets": [
            {"source": format!("{}-key", service.name), "target": KEY_FILE},
            {"source": "identities", "target": IDENTITIES_FILE},
        ],
        "depends_on": ["nats"],
        "healthcheck": health(json!(["CMD", "muster-probe", service.port().to_string()])),
        "stop_grace_period": format!("{}s", deployment.grace()),
        "init": true,
        "tmpfs": ["/tmp"],
    }));
    if service.is_web() {
        process["ports"] = published("WEB_PORT", WEB_PORT);
    }
    process
}

fn broker() -> Value {
    guarded(json!({
        "image": format!("${{NATS_IMAGE:-{NATS_IMAGE}}}"),
        "entrypoint": ["nats-server", "--config", "/etc/nats/nats.conf"],
        "volumes": ["./nats:/etc/nats:ro", "nats:/data"],
        "ports": published("NATS_PORT", 4222),
        "healthcheck": health(json!(["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8222/healthz"])),
    }))
}

fn jaeger() -> Value {
    guarded(json!({
        "image": format!("${{JAEGER_IMAGE:-{JAEGER_IMAGE}}}"),
        "environment": {"COLLECTOR_OTLP_HTTP_HOST_PORT": "0.0.0.0:4318", "MEMORY_MAX_TRACES": "20000"},
        "ports": published("JAEGER_PORT", 16686),
    }))
}

fn guarded(mut service: Value) -> Value {
    service["restart"] = json!("unless-stopped");
    service["read_only"] = json!(true);
    service["cap_drop"] = json!(["ALL"]);
    service["security_opt"] = json!(["no-new-privileges:true"]);
    service
}

fn health(test: Value) -> Value {
    json!({"test": test, "interval": "5s", "timeout": "3s", "start_period": "30s"})
}

fn published(variable: &str, port: u16) -> Value {
    json!([format!("127.0.0.1:${{{variable}:-{port}}}:{port}")])
}
