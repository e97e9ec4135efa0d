//! The flags of `muster deploy` that choose the broker, the collector and the scaling.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::Args;
use reqwest::Url;
use serde::Deserialize;

use super::target::Target;
use crate::cli::output::shell_quoted;
use crate::deploy::{Broker, BrokerSize, Collector, ExistingBroker, Login, Monitor, Options};
use crate::error::{Error, Result};
use crate::spec::Size;

const GENERATED_BROKER: &str = "The generated broker";
const EXISTING_BROKER: &str = "An existing broker";
const TRACES: &str = "Traces";
const AUTOSCALING: &str = "Autoscaling, on Kubernetes";

#[derive(Args)]
pub(super) struct Flags {
    /// The size of each node's volume, of which the store may fill four fifths [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "broker")]
    #[arg(help_heading = GENERATED_BROKER)]
    volume_size: Option<Size>,
    /// The memory limit of each node [default: the size of the volume]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "broker")]
    #[arg(help_heading = GENERATED_BROKER)]
    broker_memory: Option<Size>,

    /// Use this broker, and run none. Separate several nodes with commas
    #[arg(long, value_name = "URL", help_heading = EXISTING_BROKER)]
    broker: Option<String>,
    /// How processes log in [default: key, which is that of their identity]
    #[arg(long, value_name = "HOW", value_parser = ["key", "password", "token", "none"], requires = "broker")]
    #[arg(help_heading = EXISTING_BROKER)]
    broker_login: Option<String>,
    /// Log in with this credentials file, or with IDENTITY.creds in this folder
    #[arg(long, value_name = "PATH", requires = "broker", conflicts_with = "broker_login")]
    #[arg(help_heading = EXISTING_BROKER)]
    broker_creds: Option<PathBuf>,
    /// The certificate authority that signed the broker's certificate
    #[arg(long, value_name = "FILE", requires = "broker", help_heading = EXISTING_BROKER)]
    broker_ca: Option<PathBuf>,
    /// Its JetStream domain
    #[arg(long, value_name = "NAME", value_parser = parse_domain, requires = "broker", help_heading = EXISTING_BROKER)]
    broker_domain: Option<String>,
    /// How many copies of each stream it keeps [default: the manifest's broker.replicas]
    #[arg(long, value_name = "N", requires = "broker", help_heading = EXISTING_BROKER)]
    broker_replicas: Option<NonZeroU32>,

    /// Send spans to this OTLP collector, and run no Jaeger
    #[arg(long, value_name = "URL", help_heading = TRACES)]
    collector: Option<String>,
    /// What the collector takes [default: http/protobuf]
    #[arg(long, value_name = "PROTOCOL", value_parser = ["http/protobuf", "grpc"], requires = "collector")]
    #[arg(help_heading = TRACES)]
    collector_protocol: Option<String>,
    /// Where a browser finds Jaeger, for the links to traces
    #[arg(long, value_name = "URL", help_heading = TRACES)]
    jaeger_url: Option<String>,

    /// The fewest and the most replicas of an agent, such as writer=0..20. May be repeated
    #[arg(long, value_name = "AGENT=MIN..MAX", value_parser = parse_scale, help_heading = AUTOSCALING)]
    scale: Vec<Scale>,
    /// The monitoring port of an existing broker, as KEDA reaches it
    #[arg(long, value_name = "URL", requires_all = ["broker", "broker_account"], help_heading = AUTOSCALING)]
    broker_monitor: Option<String>,
    /// The account that has the streams there: its name, '$G' if there are no accounts, or its public key with JWTs
    #[arg(long, value_name = "ACCOUNT", value_parser = parse_account, requires = "broker_monitor")]
    #[arg(help_heading = AUTOSCALING)]
    broker_account: Option<String>,
}

#[derive(Clone)]
struct Scale {
    agent: String,
    min: u32,
    max: u32,
}

impl fmt::Display for Scale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}..{}", self.agent, self.min, self.max)
    }
}

impl Flags {
    /// The flags that were given, each with its value as a shell takes it.
    pub(super) fn given(&self) -> Vec<(&'static str, String)> {
        let size = |size: Size| size.to_string().replace(' ', "");
        let path = |path: &PathBuf| path.display().to_string();
        let single = [
            ("--volume-size", self.volume_size.map(size)),
            ("--broker-memory", self.broker_memory.map(size)),
            ("--broker", self.broker.clone()),
            ("--broker-login", self.broker_login.clone()),
            ("--broker-creds", self.broker_creds.as_ref().map(path)),
            ("--broker-ca", self.broker_ca.as_ref().map(path)),
            ("--broker-domain", self.broker_domain.clone()),
            ("--broker-replicas", self.broker_replicas.map(|copies| copies.to_string())),
            ("--collector", self.collector.clone()),
            ("--collector-protocol", self.collector_protocol.clone()),
            ("--jaeger-url", self.jaeger_url.clone()),
            ("--broker-monitor", self.broker_monitor.clone()),
            ("--broker-account", self.broker_account.clone()),
        ];
        let scales = self.scale.iter().map(|scale| ("--scale", Some(scale.to_string())));
        single.into_iter().chain(scales).filter_map(|(flag, value)| Some((flag, shell_quoted(&value?)))).collect()
    }

    pub(super) fn asks_for_keda(&self) -> bool {
        !self.scale.is_empty() || self.broker_monitor.is_some()
    }

    pub(super) fn into_options(self, target: Target, image: Option<String>) -> Result<Options> {
        self.check_target(target)?;
        for (flag, url) in [("--collector", &self.collector), ("--jaeger-url", &self.jaeger_url)] {
            if let Some(url) = url {
                parse_url(flag, url, &["http", "https"])?;
            }
        }
        if self.collector.as_ref().is_some_and(|url| url.trim_end_matches('/').ends_with("/v1/traces")) {
            return Err(Error::usage("--collector ends in /v1/traces, which each process adds").help("leave that out"));
        }
        let scales = self.scales()?;
        let broker = match &self.broker {
            Some(url) => Broker::Existing(self.existing_broker(url)?),
            None => Broker::Generated(BrokerSize::new(self.volume_size, self.broker_memory)),
        };
        let collector = self.collector.map(|url| Collector { url, protocol: self.collector_protocol });
        Ok(Options { image, broker, collector, jaeger_url: self.jaeger_url, scales })
    }

    /// Refuses a flag that would have no effect on the target's files.
    fn check_target(&self, target: Target) -> Result<()> {
        for (flag, _) in self.given() {
            let (applies, targets) = match flag {
                "--volume-size" => continue,
                "--scale" | "--broker-monitor" | "--broker-account" => (target == Target::K8s, "`k8s`"),
                _ => (target != Target::Nats, "`compose` and `k8s`"),
            };
            if !applies {
                return Err(Error::usage(format!("{flag} is only for {targets}")).help("leave it out"));
            }
        }
        Ok(())
    }

    fn scales(&self) -> Result<BTreeMap<String, RangeInclusive<u32>>> {
        if !self.scale.is_empty() && self.broker.is_some() && self.broker_monitor.is_none() {
            return Err(Error::usage("KEDA cannot scale an agent without the broker's monitoring port")
                .help("give --broker-monitor and --broker-account"));
        }
        let mut scales = BTreeMap::new();
        for Scale { agent, min, max } in &self.scale {
            if scales.insert(agent.clone(), *min..=*max).is_some() {
                return Err(Error::usage(format!("--scale names `{agent}` twice")).help("give each agent one range"));
            }
        }
        Ok(scales)
    }

    fn existing_broker(&self, urls: &str) -> Result<ExistingBroker> {
        for url in urls.split(',') {
            parse_url("--broker", url, &["nats", "tls"])?;
        }
        if self.broker_replicas.is_some_and(|copies| copies.get() > 5) {
            return Err(Error::usage("--broker-replicas is more than NATS allows").help("give 5 at most"));
        }
        let login = match (&self.broker_creds, self.broker_login.as_deref()) {
            (Some(path), _) => Login::Credentials(path.clone()),
            (None, Some("password")) => Login::Password,
            (None, Some("token")) => Login::Token,
            (None, Some("none")) => Login::Anonymous,
            (None, _) => Login::Key,
        };
        let monitor = match (&self.broker_monitor, &self.broker_account) {
            (Some(url), Some(account)) => Some(parse_monitor(url, account)?),
            _ => None,
        };
        Ok(ExistingBroker {
            url: urls.to_owned(),
            login,
            authority: self.broker_ca.clone(),
            domain: self.broker_domain.clone(),
            stream_replicas: self.broker_replicas,
            monitor,
        })
    }
}

/// Checks a URL that goes into files that are committed, and in which Compose and Kubernetes expand `$`. It may hold a
/// password, so no error quotes it.
fn parse_url(flag: &str, text: &str, schemes: &[&str; 2]) -> Result<Url> {
    if text.contains(['@', '?']) {
        return Err(Error::usage(format!(
            "{flag} has a user or a query, which could put a secret in a committed file"
        ))
        .help("leave that out; for a broker, use --broker-login, and for a collector, OTEL_EXPORTER_OTLP_HEADERS"));
    }
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-._~:/[]%".contains(c));
    match Url::parse(text) {
        Ok(url) if is_plain && url.has_host() && schemes.contains(&url.scheme()) => Ok(url),
        _ => Err(Error::usage(format!("{flag} is not a URL that it takes"))
            .help(format!("write it as {}://HOST:PORT or {}://HOST:PORT", schemes[0], schemes[1]))),
    }
}

fn parse_monitor(text: &str, account: &str) -> Result<Monitor> {
    let url = parse_url("--broker-monitor", text, &["http", "https"])?;
    match (url.host_str(), url.port_or_known_default(), url.path()) {
        (Some(host), Some(port), "/") => Ok(Monitor {
            address: format!("{host}:{port}"),
            uses_https: url.scheme() == "https",
            account: account.to_owned(),
        }),
        _ => {
            Err(Error::usage("--broker-monitor has a path, which KEDA cannot use").help("write it as http://HOST:8222"))
        }
    }
}

/// Reads a size, and rounds it down to whole MiB.
fn parse_size(text: &str) -> Result<Size, String> {
    match Size::deserialize(serde_json::Value::from(text)) {
        Ok(size) if size.0 >= 512 << 20 => Ok(Size(size.0 >> 20 << 20)),
        _ => Err("write a size of at least 512MiB, such as 50GiB".to_owned()),
    }
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_name { Ok(text.to_owned()) } else { Err("write the domain's name, in letters, digits, `-` and `_`") }
}

fn parse_account(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
    if is_name { Ok(text.to_owned()) } else { Err("write the account's name; a shell needs quotes around '$G'") }
}

fn parse_scale(text: &str) -> Result<Scale, &'static str> {
    let parse = || {
        let (agent, range) = text.split_once('=')?;
        let (min, max) = range.split_once("..")?;
        Some(Scale { agent: agent.to_owned(), min: min.parse().ok()?, max: max.parse().ok()? })
    };
    match parse() {
        Some(scale) if scale.max == 0 || scale.max < scale.min => Err("MAX must be at least 1, and at least MIN"),
        // Kubernetes counts replicas in a signed number.
        Some(scale) if i32::try_from(scale.max).is_ok() => Ok(scale),
        _ => Err("write it as AGENT=MIN..MAX, such as writer=0..20"),
    }
}
