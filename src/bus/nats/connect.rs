//! Connecting to the broker with the options that the environment gives, and tracking whether the connection is up.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::{Auth, AuthError, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;
use tokio::sync::watch;
use tokio::time::Instant;

use super::health::{Health, HealthIssue};
use super::retry::retry_forever;
use super::server::JetStreamDomain;
use super::subjects::Subjects;
use crate::bus::sign::keys::Keys;
use crate::bus::store::blobs::TextCache;
use crate::bus::{Bus, Inner};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::{Project, env};
use crate::memory::{Budget, MemoryLimits};
use crate::protocol::{LEADER, Timestamp};
use crate::sync::lock;

/// How many unread messages one subscription keeps in memory. The client library drops any more. That loses nothing,
/// because readers also poll for what a notification announces, and the broker redelivers an inbox's message.
pub(in crate::bus) const BACKLOG: usize = 2048;

/// The state of the connection.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Link {
    pub up: bool,
    /// When `up` last changed, or the process connected.
    pub since: Instant,
    /// When the connection last came back after it was lost. Callers compare two values to notice a reconnect.
    pub restored_at: Option<Timestamp>,
    /// Whether the server has announced that it is about to stop, and will close its clients one by one.
    pub is_lame_duck: bool,
}

/// What to do if the first attempt to connect fails. Once a process has connected, it reconnects forever in both modes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConnectMode {
    GiveUp,
    Wait,
}

impl Bus {
    /// Connects as `identity`, to `url`, else `NATS_URL`, else the local broker of the project.
    pub async fn connect(project: &Project, identity: &str, url: Option<&str>, mode: ConnectMode) -> Result<Self> {
        let keys = Keys::load(project.key_files(identity))?;
        let health = Arc::new(Health::default());
        let servers = match url {
            Some(url) => parse_servers(url)?,
            None => parse_servers(&project.broker_url()?)?,
        };
        let domain = JetStreamDomain::from_env(project, url)?;
        let subjects = Subjects { system: project.system.name.clone() };
        let (link_sender, link) =
            watch::channel(Link { up: true, since: Instant::now(), restored_at: None, is_lame_duck: false });
        let closing = Arc::new(AtomicBool::new(false));
        let dial_once = || async {
            let (link_sender, closing, health) = (link_sender.clone(), closing.clone(), health.clone());
            let logged_failures = Mutex::default();
            let options = connect_options(&servers[0])
                .await?
                .name(format!("muster.{}.{identity}", subjects.system))
                .custom_inbox_prefix(subjects.reply_prefix(identity))
                .event_callback(move |event| {
                    if !closing.load(Ordering::Relaxed) {
                        handle_event(&link_sender, &health, &mut lock(&logged_failures), event);
                    }
                    async {}
                });
            options.connect(&servers[..]).await.map_err(|error| connect_error(&servers, error))
        };
        // A broker that is reloading its users denies a login that is in progress, so a denial gets a second try.
        let dial = || async {
            match dial_once().await {
                Err(error) if error.kind() == ErrorKind::Denied => {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    dial_once().await
                }
                first => first,
            }
        };
        let client = match mode {
            ConnectMode::Wait => retry_forever("connect", dial).await?,
            ConnectMode::GiveUp => dial().await?,
        };
        // The process may have waited for the broker.
        link_sender.send_modify(|link| link.since = Instant::now());
        let mut jetstream = async_nats::jetstream::with_prefix(client.clone(), &domain.api_prefix());
        // A request that is lost in an outage blocks its caller until this timeout.
        jetstream.set_timeout(Duration::from_secs(if mode == ConnectMode::Wait { 3 } else { 10 }));
        let limits = project.system.limits.clone();
        let memory_limits = MemoryLimits::of(&limits);
        // A leader keeps the other half for the state of its runs. A server keeps the last quarter for incoming
        // requests.
        let memory =
            Budget::new(if identity == LEADER { memory_limits.budget / 2 } else { memory_limits.budget / 4 * 3 });
        Ok(Self(Arc::new(Inner {
            client,
            jetstream,
            domain,
            subjects,
            identity: identity.to_owned(),
            keys,
            health,
            runtime: tokio::runtime::Handle::current(),
            text_cache: TextCache::new(&memory_limits),
            memory_limits,
            memory,
            depth_cache: Default::default(),
            limits,
            link,
            closing,
            provisioned_on: Default::default(),
            single_node_cache: Default::default(),
            opened_consumers: Default::default(),
            sign_queue: Default::default(),
            takeover_notices: Default::default(),
        })))
    }

    /// Whether the broker is a cluster, where a node that is behind may answer reads for a while.
    pub fn is_clustered(&self) -> bool {
        self.client.server_info().cluster.is_some()
    }

    pub fn link(&self) -> Link {
        *self.link.borrow()
    }

    /// Resolves when the connection next comes back. Notifications that were sent during the outage are lost.
    pub fn restored(&self) -> impl Future<Output = ()> + use<> {
        let mut link = self.link.clone();
        let before = self.link().restored_at;
        async move {
            if link.wait_for(|link| link.restored_at != before).await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Waits up to a second for what has been published to reach the broker. After this call, a lost connection is no
    /// longer logged or tracked.
    pub async fn close(&self) {
        self.closing.store(true, Ordering::Relaxed);
        if self.link().up {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.client.flush()).await;
        }
    }
}

/// `logged_failures` has the reasons for which tries to reconnect have failed in the present outage.
fn handle_event(link: &watch::Sender<Link>, health: &Health, logged_failures: &mut HashSet<String>, event: Event) {
    let known = *link.borrow();
    match event {
        Event::Disconnected if known.up => {
            tracing::warn!("lost the broker; reconnecting");
            link.send_replace(Link { up: false, since: Instant::now(), ..known });
        }
        Event::Connected if !known.up => {
            tracing::info!("the broker is back");
            logged_failures.clear();
            let restored_at = Some(Timestamp::now());
            link.send_replace(Link { up: true, since: Instant::now(), restored_at, is_lame_duck: false });
        }
        Event::ClientError(error) if !known.up && logged_failures.insert(error.to_string()) => {
            tracing::warn!("cannot reconnect yet: {error}");
        }
        Event::LameDuckMode => {
            link.send_replace(Link { is_lame_duck: true, ..known });
        }
        Event::ServerError(error) => {
            let message = format!("the broker says: {error}");
            tracing::warn!("{message}");
            // NATS gives this error no code, so its text is matched. The denied operation is retried within seconds,
            // which renews the report for as long as the permission is missing.
            // A replica works without probes, and finds out by itself that it may not use them.
            if message.to_lowercase().contains("permissions violation") && !is_about_probes(&message) {
                let problem =
                    format!("{message}; give the broker the permissions that `muster deploy` writes for this manifest");
                health.report(HealthIssue::Permission, &problem, Some(Duration::from_secs(8)));
            }
        }
        other => tracing::debug!("connection: {other}"),
    }
}

/// Whether the broker's words quote a subject `muster.SYSTEM.probe.…`.
fn is_about_probes(message: &str) -> bool {
    message.split('"').any(|quoted| quoted.starts_with("muster.") && quoted.split('.').nth(2) == Some("probe"))
}

/// The URLs may hold passwords, so no error quotes them.
fn parse_servers(urls: &str) -> Result<Vec<ServerAddr>> {
    let parsed: Result<Vec<ServerAddr>, _> = urls.split(',').map(|url| url.trim().parse()).collect();
    parsed.map_err(|_| {
        Error::usage("NATS_URL is not a NATS URL").help("write it as nats://host:4222, with commas between several")
    })
}

async fn connect_options(server: &ServerAddr) -> Result<ConnectOptions> {
    let options = match read_env_file("NATS_NKEY")? {
        Some(seed) => options_with_nkey(seed.text.trim())?,
        None => ConnectOptions::new(),
    };
    let mut options = options
        // With the default interval, a dead connection goes unnoticed for minutes.
        .ping_interval(Duration::from_secs(2))
        .subscription_capacity(BACKLOG)
        .max_reconnects(None)
        .reconnect_delay_callback(reconnect_delay);
    let from_url = |part: Option<&str>| part.map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
    let user = env::var("NATS_USER").or_else(|| from_url(server.username()));
    let password = env::var("NATS_PASSWORD").or_else(|| from_url(server.password()));
    options = match (user, password, env::var("NATS_TOKEN")) {
        (Some(user), Some(password), _) => options.user_and_password(user, password),
        // A user with no password is a token, as in `nats://TOKEN@host`.
        (_, _, Some(token)) | (Some(token), None, None) => options.token(token),
        (None, _, None) => options,
    };
    if let Some(creds) = read_env_file("NATS_CREDS")? {
        let invalid =
            |_| Error::usage("NATS_CREDS is not a credentials file").help("it needs a user's JWT and nkey seed");
        options = options.credentials(&creds.text).map_err(invalid)?;
    }
    if let Some(authority) = read_env_file("NATS_CA")? {
        options = options.add_root_certificates(authority.path.into()).require_tls(true);
    }
    match (read_env_file("NATS_CERT")?, read_env_file("NATS_KEY")?) {
        (Some(cert), Some(key)) => {
            Ok(options.add_client_certificate(cert.path.into(), key.path.into()).require_tls(true))
        }
        (None, None) => Ok(options),
        _ => Err(Error::usage("only one of NATS_CERT and NATS_KEY is set").help("a client certificate needs both")),
    }
}

/// The first tries come in quick succession, because a replica that is away for `limits.takeover_after` loses its
/// tasks.
fn reconnect_delay(attempt: usize) -> Duration {
    const QUICK_TRIES: u64 = 20;
    Duration::from_millis(match attempt as u64 {
        ..=1 => 0,
        2..=QUICK_TRIES => 20,
        later => ((later - QUICK_TRIES) * 50).min(500),
    })
}

fn options_with_nkey(seed: &str) -> Result<ConnectOptions> {
    let key = KeyPair::from_seed(seed).map_err(|_| {
        Error::usage("NATS_NKEY does not hold an nkey seed").help("set it to the path of a private key")
    })?;
    Ok(ConnectOptions::with_auth_callback(move |nonce| std::future::ready(sign_nonce(&key, &nonce))))
}

/// Signs the broker's login nonce.
///
/// The login key may be the key that signs frames, and the broker chooses the nonce. Everything else that Muster signs
/// contains a zero byte. So refusing such a nonce keeps a broker from getting a forged frame signed.
fn sign_nonce(key: &KeyPair, nonce: &[u8]) -> Result<Auth, AuthError> {
    if nonce.contains(&0) {
        return Err(AuthError::new("the broker's nonce is not text"));
    }
    let mut auth = Auth::new();
    auth.nkey = Some(key.public_key());
    auth.signature = Some(key.sign(nonce).map_err(AuthError::new)?);
    Ok(auth)
}

struct EnvFile {
    path: String,
    text: String,
}

/// Reads the file that an environment variable names, if the variable is set.
fn read_env_file(variable: &str) -> Result<Option<EnvFile>> {
    let Some(path) = env::var(variable) else { return Ok(None) };
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(Some(EnvFile { path, text })),
        Err(error) => Err(Error::usage(format!("cannot read the file that {variable} names: {error}"))
            .help("set it to a path")
            .caused_by(error)),
    }
}

fn connect_error(servers: &[ServerAddr], error: async_nats::ConnectError) -> Error {
    let hosts: Vec<String> = servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect();
    // rustls reports a certificate that either side refuses as an I/O error.
    let io = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    let bad_certificate = io.is_some_and(|io| io.to_string().to_lowercase().contains("certificate"));
    let (kind, remedy) = match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            (ErrorKind::Denied, "set NATS_CREDS, NATS_NKEY, NATS_TOKEN, or NATS_USER and NATS_PASSWORD")
        }
        kind if kind == ConnectErrorKind::Tls || bad_certificate => {
            (ErrorKind::Denied, "check NATS_CA, and NATS_CERT and NATS_KEY if the broker asks for a certificate")
        }
        _ => (
            ErrorKind::Broker,
            "check NATS_URL (for TLS also NATS_CA, NATS_CERT and NATS_KEY), or unset NATS_URL to let `muster` start a \
             local broker",
        ),
    };
    Error::new(kind, format!("cannot reach the broker at {}: {error}", hosts.join(", "))).help(remedy).caused_by(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonce_is_signed_unless_it_could_be_a_frame() {
        let key = KeyPair::new_user();
        key.verify(b"7Wb-dQ", &sign_nonce(&key, b"7Wb-dQ").unwrap().signature.unwrap()).unwrap();
        assert!(sign_nonce(&key, b"muster/frame/1\0subject\0bytes").is_err());
    }
}
