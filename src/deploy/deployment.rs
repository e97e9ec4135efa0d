//! What is to be deployed, in terms that do not depend on the platform.

use std::collections::BTreeMap;

use super::constants::{IDENTITIES_COPY, PROBE_PORT, SECONDS_AFTER_DRAIN, TOKEN_VARIABLE, WEB_PORT, WEB_SERVICE};
use super::files::{FileKind, Files};
use super::memory;
use super::options::{Broker, BrokerSize, Options};
use super::secrets::{SecretFile, secret_files, supplied_variables};
use crate::error::{Error, Result};
use crate::manifest::{Project, Variables, read_text};
use crate::protocol::{LEADER, OPERATOR, digest};

/// A project, seen as the services that a deployment runs. `muster deploy` makes one, and passes it to the `files`
/// function of the chosen platform.
pub(crate) struct Deployment<'a> {
    pub(super) project: &'a Project,
    pub image: String,
    pub(super) options: Options,
    pub(super) services: Vec<Service<'a>>,
    pub(super) public_keys: BTreeMap<String, Vec<String>>,
}

/// The replicas of one identity: an agent, the leader, or the web server, which runs as the operator.
pub(super) struct Service<'a> {
    pub(super) identity: &'a str,
    /// The service's name in DNS and in the generated files.
    pub(super) name: String,
    pub(super) replicas: u32,
    /// The environment variables that the operator supplies, each with whether it is required.
    pub(super) variables: Variables,
    pub(super) secret_files: Vec<SecretFile>,
    /// The memory limit of each container, in MiB.
    pub(super) memory: u64,
}

impl<'a> Deployment<'a> {
    pub fn new(project: &'a Project, options: Options) -> Result<Self> {
        let system = &project.system;
        let service = |identity: &'a str| {
            let (name, replicas) = match (identity, system.agents.get(identity)) {
                (_, Some(agent)) => (dns_label(identity), agent.replicas),
                (OPERATOR, None) => (WEB_SERVICE.to_owned(), 1),
                // With one leader, every run would stand still whenever it is replaced.
                (_, None) => (LEADER.to_owned(), system.leader_replicas.max(2)),
            };
            let mut variables = project.variables_of(identity);
            if identity == OPERATOR {
                variables.insert(TOKEN_VARIABLE.to_owned(), true);
            }
            variables.extend(supplied_variables(&options, identity));
            let secret_files = secret_files(project, &options, identity)?;
            Ok(Service {
                identity,
                name,
                replicas,
                variables,
                secret_files,
                memory: memory::limit_of(system, identity),
            })
        };
        let services = system.identities().map(service).collect::<Result<_>>()?;
        if let Some(name) = options.scales.keys().find(|name| !system.agents.contains_key(*name)) {
            let agents: Vec<&str> = system.agents.keys().map(String::as_str).collect();
            return Err(Error::usage(format!("--scale names `{name}`, which is not an agent"))
                .help(format!("name one of {}", agents.join(", "))));
        }
        let public_keys = project.public_keys()?;
        if let Some((name, _)) =
            public_keys.iter().find(|(_, keys)| keys.iter().any(|key| nkeys::from_public_key(key).is_err()))
        {
            return Err(Error::usage(format!("identities.toml: a key of `{name}` is not a public nkey")));
        }
        let image = options.image.clone().unwrap_or_else(|| format!("{}:latest", dns_label(&system.name)));
        Ok(Self { project, image, options, services, public_keys })
    }

    /// The size of the broker, unless the deployment uses an existing one.
    pub fn generated_broker(&self) -> Option<BrokerSize> {
        match self.options.broker {
            Broker::Generated(size) => Some(size),
            Broker::Existing(_) => None,
        }
    }

    /// Returns the identities that have no key in `identities.toml`.
    pub fn identities_without_public_key(&self) -> Vec<&str> {
        self.project.system.identities().filter(|name| self.public_keys.get(*name).is_none_or(Vec::is_empty)).collect()
    }

    /// Returns the identities that have no public key, or whose private key is not on this machine.
    pub fn identities_missing_a_key(&self) -> Vec<&str> {
        let unlisted = self.identities_without_public_key();
        let lacks_key = |name: &&str| unlisted.contains(name) || !self.project.key_file(name).exists();
        self.project.system.identities().filter(lacks_key).collect()
    }

    /// Adds copies of the secret files. The originals will not do, because Compose mounts a file with its owner and
    /// mode, and Kustomize reads nothing outside its own folder.
    pub(super) fn copy_keys(&self, files: &mut Files, folder: &str) -> Result<()> {
        let keys = self
            .services
            .iter()
            .flat_map(|service| service.secret_files.iter().map(|file| (service.copy_path(file), file.source.clone())));
        for (copy, file) in keys.chain([(IDENTITIES_COPY.to_owned(), self.project.identities_file())]) {
            if file.exists() {
                files.add(format!("{folder}{copy}"), read_text(&file)?, FileKind::Copy);
            }
        }
        Ok(())
    }

    /// The seconds between SIGTERM and SIGKILL.
    pub(super) fn grace_seconds(&self) -> u64 {
        self.project.system.limits.drain.0.as_secs().saturating_add(SECONDS_AFTER_DRAIN)
    }
}

impl Service<'_> {
    pub(super) fn is_web(&self) -> bool {
        self.identity == OPERATOR
    }

    pub(super) fn port(&self) -> u16 {
        if self.is_web() { WEB_PORT } else { PROBE_PORT }
    }

    pub(super) fn command(&self) -> Vec<String> {
        let address = format!("0.0.0.0:{WEB_PORT}");
        let words = if self.is_web() { vec!["serve", "--listen", &address] } else { vec!["start", self.identity] };
        ["muster"].into_iter().chain(words).map(str::to_owned).collect()
    }

    /// Where the copy of one of its secret files is written, relative to the generated files.
    pub(super) fn copy_path(&self, file: &SecretFile) -> String {
        format!(".muster/{}.{}", self.name, file.kind.suffix)
    }
}

/// Makes a name valid for DNS and Docker. A name that has to change, or that a built-in service has, gets a digest
/// added. That keeps `a_b` apart from `a-b`.
pub(super) fn dns_label(name: &str) -> String {
    let plain = name.to_lowercase().replace('_', "-");
    match plain.trim_matches('-') {
        plain if plain == name && !["nats", "jaeger", WEB_SERVICE].contains(&name) => name.to_owned(),
        plain => format!("{plain}-{}", &digest(name.as_bytes())[..6]).trim_start_matches('-').to_owned(),
    }
}

/// Makes a secret. It starts with a letter, so that no configuration language reads it as a number.
pub(super) fn random_password() -> Result<String> {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::system("the system has no randomness to give"))?;
    Ok(format!("s{}", hex::encode(bytes)))
}
