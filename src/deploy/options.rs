//! What the operator chooses for a deployment, beyond what the manifest says.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::spec::Size;

pub(crate) struct Options {
    pub image: Option<String>,
    pub broker: Broker,
    /// Without one, the deployment runs a Jaeger.
    pub collector: Option<Collector>,
    /// The page of Jaeger to which links lead.
    pub jaeger_url: Option<String>,
    /// The fewest and the most replicas that KEDA may give an agent, by the agent's name.
    pub scales: BTreeMap<String, RangeInclusive<u32>>,
}

pub(crate) enum Broker {
    Generated(BrokerSize),
    Existing(ExistingBroker),
}

/// The resources of each node of a generated broker.
#[derive(Clone, Copy)]
pub(crate) struct BrokerSize {
    pub volume: Size,
    pub memory: Size,
}

pub(crate) struct ExistingBroker {
    /// The value of `NATS_URL`. It holds no credentials.
    pub url: String,
    pub login: Login,
    /// The certificate authority that signed the broker's certificate.
    pub authority: Option<PathBuf>,
    pub domain: Option<String>,
    /// The copies of each stream, if not the manifest's `broker.replicas`.
    pub stream_replicas: Option<NonZeroU32>,
    pub monitor: Option<Monitor>,
}

/// How processes log in to an existing broker.
pub(crate) enum Login {
    /// With the key of their identity, as on a generated broker.
    Key,
    Password,
    Token,
    /// With a credentials file: this one, or `IDENTITY.creds` if this is a folder.
    Credentials(PathBuf),
    Anonymous,
}

/// Where KEDA reads the depths of the inboxes.
#[derive(Clone)]
pub(crate) struct Monitor {
    /// The host and the port.
    pub address: String,
    pub uses_https: bool,
    pub account: String,
}

pub(crate) struct Collector {
    pub url: String,
    /// The value of `OTEL_EXPORTER_OTLP_PROTOCOL`.
    pub protocol: Option<String>,
}

impl BrokerSize {
    /// The default volume must never change, because Kubernetes refuses to edit the volumes of a StatefulSet.
    const DEFAULT_VOLUME: Size = Size(10 << 30);

    /// A store of small runs takes about as much memory as disk. With less memory than the volume has space, the broker
    /// could be killed before it starts to refuse writes.
    pub fn new(volume: Option<Size>, memory: Option<Size>) -> Self {
        let volume = volume.unwrap_or(Self::DEFAULT_VOLUME);
        Self { volume, memory: memory.unwrap_or(volume) }
    }

    /// The most that the streams may hold. The rest is for the file system, and for what the broker does not count: the
    /// state of consumers, a cluster's logs, and removed messages whose blocks are still on disk.
    pub fn store_limit(self) -> Size {
        Size(((self.volume.0 >> 20) * 4 / 5) << 20)
    }
}
