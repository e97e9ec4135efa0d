//! The environment variables that a deployment sets for Muster's processes.

use super::constants::PROBE_PORT;
use super::deployment::{Deployment, Service};
use super::jaeger;
use super::options::{Broker, ExistingBroker, Login};
use super::secrets::{AUTHORITY, CREDENTIALS, KEY};
use crate::protocol::LEADER;

type Settings = Vec<(&'static str, String)>;

impl Deployment<'_> {
    /// Returns the environment variables that Muster sets. `nodes` is the size of a generated broker's cluster, and
    /// `jaeger_page` is the URL of a generated Jaeger's web page.
    pub(super) fn settings(&self, service: &Service, nodes: u32, jaeger_page: &str) -> Settings {
        let (mut settings, stream_replicas) = match &self.options.broker {
            Broker::Generated(_) => {
                (vec![("NATS_URL", "nats://nats:4222".to_owned()), ("NATS_NKEY", KEY.path())], Some(nodes))
            }
            Broker::Existing(broker) => (broker.settings(), broker.stream_replicas.map(u32::from)),
        };
        settings.push(("MUSTER_KEY_FILE", KEY.path()));
        settings.push(("MUSTER_LOG_FORMAT", "json".to_owned()));
        let mut jaeger_url = self.options.jaeger_url.clone();
        if let Some(collector) = &self.options.collector {
            settings.push(("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.clone()));
            settings.extend(collector.protocol.clone().map(|protocol| ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)));
        } else {
            settings.push(("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://jaeger:{}", jaeger::HTTP_PORT)));
            jaeger_url.get_or_insert_with(|| jaeger_page.to_owned());
        }
        if service.is_web() {
            settings.extend(jaeger_url.map(|url| ("MUSTER_JAEGER_URL", url)));
        } else {
            settings.push(("MUSTER_HTTP_ADDR", format!("0.0.0.0:{PROBE_PORT}")));
        }
        if service.identity == LEADER {
            settings.extend(stream_replicas.map(|copies| ("MUSTER_BROKER_REPLICAS", copies.to_string())));
        }
        settings
    }
}

impl ExistingBroker {
    fn settings(&self) -> Settings {
        let mut settings = vec![("NATS_URL", self.url.clone())];
        match self.login {
            Login::Key => settings.push(("NATS_NKEY", KEY.path())),
            Login::Credentials(_) => settings.push(("NATS_CREDS", CREDENTIALS.path())),
            Login::Password | Login::Token | Login::Anonymous => {}
        }
        if self.authority.is_some() {
            settings.push(("NATS_CA", AUTHORITY.path()));
        }
        settings.extend(self.domain.clone().map(|domain| ("NATS_JS_DOMAIN", domain)));
        settings
    }
}
