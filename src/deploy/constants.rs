//! The ports, paths, names and images that all kinds of deployment share.

/// Where a leader or an agent serves its probes and metrics.
pub(super) const PROBE_PORT: u16 = 9090;
pub(super) const WEB_PORT: u16 = 8080;
pub(super) const WEB_SERVICE: &str = "web";
pub(super) const TOKEN_VARIABLE: &str = "MUSTER_TOKEN";
/// The user that deploy/Dockerfile runs as.
pub(super) const USER: u32 = 10001;
pub(super) const IDENTITIES_FILE: &str = "/app/identities.toml";
pub(super) const NATS_IMAGE: &str = "nats:2.15-alpine";
/// The time that a replica has after its drain, to hand back its tasks and flush its spans.
pub(super) const SECONDS_AFTER_DRAIN: u64 = 15;
/// Where the copy of the public keys is written, relative to the generated files.
pub(super) const IDENTITIES_COPY: &str = ".muster/identities.toml";
