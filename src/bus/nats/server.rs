//! Which server has the streams: how its JetStream API is addressed, and what its version calls for.

use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::manifest::{Project, env};
use crate::sync::lock;

/// The oldest version that is known to have none of the faults that docs/internals/architecture.md lists.
const WITHOUT_KNOWN_FAULTS: &str = "2.10.27";
const OLDEST_SUPPORTED: &str = "2.9.10";

/// The JetStream domain that has the streams, or none for the JetStream of the server that the process connects to.
pub(in crate::bus) struct JetStreamDomain(Option<String>);

impl JetStreamDomain {
    /// Reads `NATS_JS_DOMAIN`. It does not apply to the project's local broker, which has no domain.
    pub fn from_env(project: &Project, url: Option<&str>) -> Result<Self> {
        let url = url.map(str::to_owned).or_else(|| project.broker_url().ok());
        match env::var("NATS_JS_DOMAIN").filter(|_| url != project.local_broker_url()) {
            Some(name) if name.contains(|c: char| c.is_whitespace() || c.is_control() || ".*>".contains(c)) => {
                Err(Error::usage(format!("NATS_JS_DOMAIN is {name:?}, which is not the name of a domain"))
                    .help("set it to the `domain` of the broker's `jetstream` block, such as `hub`"))
            }
            name => Ok(Self(name)),
        }
    }

    /// What the subject of each request to JetStream starts with.
    pub fn api_prefix(&self) -> String {
        self.0.as_ref().map_or_else(|| "$JS.API".to_owned(), |name| format!("$JS.{name}.API"))
    }

    /// The error for a request that nothing on the broker listens for.
    pub fn unavailable_error(&self) -> Error {
        match &self.0 {
            Some(name) => Error::broker(format!("the broker has no JetStream in the domain `{name}`"))
                .help("check NATS_JS_DOMAIN, and that the leaf node is connected to that domain"),
            None => Error::broker("the broker has no JetStream for this account")
                .help("check that the broker runs with JetStream; behind a leaf node, set NATS_JS_DOMAIN"),
        }
    }
}

impl Bus {
    /// The version of the server that has the streams. A leaf node that only passes requests on does not tell it.
    fn server_version(&self) -> Option<String> {
        let server = self.client.server_info();
        let has_the_streams = server.jetstream && (self.domain.0.is_none() || self.domain.0 == server.domain);
        has_the_streams.then_some(server.version)
    }

    /// Whether the streams are on the server to which this process is connected, and on no other.
    pub(in crate::bus) fn is_single_node(&self) -> bool {
        // Asking the client library copies all that it knows of the server, so that is done once for each connection.
        let connection = self.link().since;
        let ask = || (self.server_version().is_some() && !self.is_clustered(), connection);
        let mut cached = lock(&self.single_node_cache);
        let known = cached.filter(|(_, asked_on)| *asked_on == connection);
        cached.insert(known.unwrap_or_else(ask)).0
    }

    /// Whether the workarounds for nats-server 2.9 are needed. They are also used if the version is not known.
    pub fn needs_workarounds(&self) -> bool {
        self.server_version().is_none_or(|version| is_older(&version, WITHOUT_KNOWN_FAULTS))
    }

    /// Whether the server is known to delete the oldest message of a full stream, where it should refuse the newest.
    pub(super) fn overwrites_full_streams(&self) -> bool {
        self.server_version().is_some_and(|version| is_older(&version, WITHOUT_KNOWN_FAULTS))
    }

    /// Fails if the server is known to be too old to keep this many copies of each stream.
    pub(super) fn check_server_version(&self, replicas: usize) -> Result<()> {
        // Older clusters can store both of two writes that expect the same sequence, or lose a stream in a crash.
        let (oldest_safe, role) =
            if replicas > 1 { (WITHOUT_KNOWN_FAULTS, "replicated streams") } else { (OLDEST_SUPPORTED, "Muster") };
        match self.server_version() {
            Some(version) if is_older(&version, oldest_safe) => {
                Err(Error::usage(format!("nats-server {version} is not safe for {role}"))
                    .help(format!("upgrade it to {oldest_safe} or later")))
            }
            _ => Ok(()),
        }
    }
}

fn is_older(version: &str, other: &str) -> bool {
    let numbers =
        |text: &str| text.split(['.', '-']).take(3).map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
    numbers(version) < numbers(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_their_numbers() {
        assert!(is_older("2.9.25", "2.10.27") && is_older("2.10.3", "2.10.27"));
        assert!(!is_older("2.10.27", "2.10.27") && !is_older("2.15.0-RC.1", "2.10.27"));
    }
}
