//! The files that deploy a manifest. What may be committed holds no key, and no value of the environment.
//!
//! Of the manifest's text, only names reach these files. A container starts with `muster start NAME`, which reads the
//! command and its `env` from the manifest in the image.

pub(crate) mod compose;
mod files;
mod image;
pub(crate) mod k8s;
pub(crate) mod nats;

use std::collections::BTreeMap;

use files::{Files, Handling};

use crate::error::{Error, Result};
use crate::manifest::{Project, Variables, read_text};
use crate::protocol::{LEADER, OPERATOR, digest};

/// Where a leader or an agent serves its probes and metrics.
const PROBE_PORT: u16 = 9090;
const WEB_PORT: u16 = 8080;
const WEB: &str = "web";
const TOKEN: &str = "MUSTER_TOKEN";
/// The user that deploy/Dockerfile runs as.
const USER: u32 = 10001;
const KEY_FILE: &str = "/run/secrets/identity.key";
const IDENTITIES_FILE: &str = "/app/identities.toml";
const NATS_IMAGE: &str = "nats:2.10-alpine";
const JAEGER_IMAGE: &str = "jaegertracing/all-in-one:1.62.0";
/// For handing work back and flushing spans, once the drain is over.
const AFTER_DRAIN: u64 = 15;

pub(crate) struct Deployment<'a> {
    project: &'a Project,
    pub image: String,
    services: Vec<Service<'a>>,
    public_keys: BTreeMap<String, Vec<String>>,
}

/// The replicas of one identity.
struct Service<'a> {
    identity: &'a str,
    name: String,
    replicas: u32,
    /// What the operator supplies.
    variables: Variables,
}

impl<'a> Deployment<'a> {
    pub fn new(project: &'a Project, image: Option<String>) -> Result<Self> {
        let system = &project.system;
        let service = |identity: &'a str| {
            let (name, replicas) = match (identity, system.agents.get(identity)) {
                (_, Some(agent)) => (label(identity), agent.replicas),
                (OPERATOR, None) => (WEB.to_owned(), 1),
                // With one leader, every run would stand still whenever it is replaced.
                (_, None) => (LEADER.to_owned(), system.leader_replicas.max(2)),
            };
            let mut variables = project.variables_of(identity);
            variables.extend((identity == OPERATOR).then(|| (TOKEN.to_owned(), true)));
            Service { identity, name, replicas, variables }
        };
        let public_keys = project.public_keys()?;
        if let Some((name, _)) =
            public_keys.iter().find(|(_, keys)| keys.iter().any(|key| nkeys::from_public_key(key).is_err()))
        {
            return Err(Error::usage(format!("identities.toml: a key of `{name}` is not a public nkey")));
        }
        let image = image.unwrap_or_else(|| format!("{}:latest", label(&system.name)));
        Ok(Self { project, image, services: system.identities().map(service).collect(), public_keys })
    }

    /// The identities that have no public key.
    pub fn unlisted(&self) -> Vec<&str> {
        self.project.system.identities().filter(|name| self.public_keys.get(*name).is_none_or(Vec::is_empty)).collect()
    }

    /// Those, and the ones whose private key is not on this machine.
    pub fn keyless(&self) -> Vec<&str> {
        let unlisted = self.unlisted();
        let lacks_key = |name: &&str| unlisted.contains(name) || !self.project.key_file(name).exists();
        self.project.system.identities().filter(lacks_key).collect()
    }

    /// Compose mounts a file with its owner and mode, and Kustomize reads nothing outside its folder. So both get copies.
    fn copy_keys(&self, files: &mut Files, folder: &str) -> Result<()> {
        let keys = self.services.iter().map(|service| (service.key_copy(), self.project.key_file(service.identity)));
        for (copy, file) in keys.chain([(IDENTITIES_COPY.to_owned(), self.project.identities_file())]) {
            if file.exists() {
                files.add(format!("{folder}{copy}"), read_text(&file)?, Handling::Copy);
            }
        }
        Ok(())
    }

    /// The seconds between SIGTERM and SIGKILL.
    fn grace(&self) -> u64 {
        self.project.system.limits.drain.0.as_secs().saturating_add(AFTER_DRAIN)
    }
}

const IDENTITIES_COPY: &str = ".muster/identities.toml";

impl Service<'_> {
    fn is_web(&self) -> bool {
        self.identity == OPERATOR
    }

    fn port(&self) -> u16 {
        if self.is_web() { WEB_PORT } else { PROBE_PORT }
    }

    fn command(&self) -> Vec<String> {
        let address = format!("0.0.0.0:{WEB_PORT}");
        let words = if self.is_web() { vec!["serve", "--listen", &address] } else { vec!["start", self.identity] };
        ["muster"].into_iter().chain(words).map(str::to_owned).collect()
    }

    fn key_copy(&self) -> String {
        format!(".muster/{}.key", self.name)
    }

    /// The variables that Muster sets, for a broker of this many nodes.
    fn settings(&self, nodes: u32, jaeger: &str) -> Vec<(&'static str, String)> {
        let mut settings = vec![
            ("NATS_URL", "nats://nats:4222".to_owned()),
            ("NATS_NKEY", KEY_FILE.to_owned()),
            ("MUSTER_KEY_FILE", KEY_FILE.to_owned()),
            ("MUSTER_LOG_FORMAT", "json".to_owned()),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://jaeger:4318".to_owned()),
        ];
        settings.push(match self.is_web() {
            true => ("MUSTER_JAEGER_URL", jaeger.to_owned()),
            false => ("MUSTER_HTTP_ADDR", format!("0.0.0.0:{PROBE_PORT}")),
        });
        settings.extend((self.identity == LEADER).then(|| ("MUSTER_BROKER_REPLICAS", nodes.to_string())));
        settings
    }
}

/// A name that DNS and Docker take. One that had to change gets a digest, which keeps `a_b` apart from `a-b`.
fn label(name: &str) -> String {
    let plain = name.to_lowercase().replace('_', "-");
    match plain.trim_matches('-') {
        plain if plain == name && !["nats", "jaeger", WEB].contains(&name) => name.to_owned(),
        plain => format!("{plain}-{}", &digest(name.as_bytes())[..6]).trim_start_matches('-').to_owned(),
    }
}

/// A secret that no configuration language takes for a number.
fn password() -> Result<String> {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::system("the system has no randomness to give"))?;
    Ok(format!("s{}", hex::encode(bytes)))
}
