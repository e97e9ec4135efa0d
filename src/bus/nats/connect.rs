//! The connection: its options from the environment, and its ups and downs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::{Auth, AuthError, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;
use tokio::sync::watch;
use tokio::time::Instant;

use super::health::{Health, HealthIssue};
use super::subjects::Names;
use crate::bus::sign::keys::Keys;
use crate::bus::store::blobs::Texts;
use crate::bus::{Bus, Inner, retry_forever};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::{Project, env};
use crate::memory::{Budget, MemoryLimits};
use crate::protocol::{LEADER, Timestamp};

/// The unread messages that one subscription keeps in memory. The client library drops the rest, which loses nothing:
/// a notification is also polled for, and a delivery comes again.
pub(in crate::bus) const BACKLOG: usize = 2048;

/// The state of the connection, and since when it has been so.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Link {
    pub up: bool,
    pub since: Instant,
    /// When the connection last came back after it was lost.
    pub restored_at: Option<Timestamp>,
}

/// What to do when the broker is not there at first. Once connected, everybody reconnects without end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConnectMode {
    GiveUp,
    Wait,
}

impl Bus {
    /// Connects as `identity`, to `url`, else `NATS_URL`, else the local broker of the project.
    pub async fn connect(project: &Project, identity: &str, url: Option<&str>, patience: ConnectMode) -> Result<Self> {
        let keys = Keys::load(project.key_files(identity))?;
        let health = Arc::new(Health::default());
        let servers = servers(&url.map_or_else(|| project.broker_url(), |url| Ok(url.to_owned()))?)?;
        let names = Names { system: project.system.name.clone() };
        let (changes, link) = watch::channel(Link { up: true, since: Instant::now(), restored_at: None });
        let closing = Arc::new(AtomicBool::new(false));
        let dial = || async {
            let (changes, closing, health) = (changes.clone(), closing.clone(), health.clone());
            let options = options(&servers[0])
                .await?
                .name(format!("muster.{}.{identity}", names.system))
                .custom_inbox_prefix(names.replies(identity))
                .event_callback(move |event| {
                    if !closing.load(Ordering::Relaxed) {
                        note(&changes, &health, event);
                    }
                    async {}
                });
            options.connect(&servers[..]).await.map_err(|error| unreachable(&servers, error))
        };
        // A broker that reloads its users throws out whoever is in the middle of logging in.
        let dial = || async {
            match dial().await {
                Err(error) if error.kind() == ErrorKind::Denied => {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    dial().await
                }
                first => first,
            }
        };
        let client = if patience == ConnectMode::Wait { retry_forever("connect", dial).await? } else { dial().await? };
        let mut jetstream = async_nats::jetstream::new(client.clone());
        // A request that an outage swallowed holds up its work for this long.
        jetstream.set_timeout(Duration::from_secs(if patience == ConnectMode::Wait { 3 } else { 10 }));
        let limits = project.system.limits.clone();
        let memory_limits = MemoryLimits::of(&limits);
        // A leader keeps the other half for the state of its runs, and a server a quarter for requests as they come in.
        let memory =
            Budget::new(if identity == LEADER { memory_limits.budget / 2 } else { memory_limits.budget / 4 * 3 });
        Ok(Self(Arc::new(Inner {
            client,
            jetstream,
            names,
            identity: identity.to_owned(),
            keys,
            health,
            runtime: tokio::runtime::Handle::current(),
            texts: Texts::new(&memory_limits),
            memory_limits,
            memory,
            depths: Default::default(),
            limits,
            link,
            closing,
            provisioned_on: Default::default(),
            lanes: Default::default(),
            desk: Default::default(),
        })))
    }

    /// In a cluster, a read may be answered for a while by a node that is behind.
    pub fn is_clustered(&self) -> bool {
        self.client.server_info().cluster.is_some()
    }

    pub fn link(&self) -> Link {
        *self.link.borrow()
    }

    /// Resolves when the connection next comes back. Notifications sent in between are lost.
    pub fn restored(&self) -> impl Future<Output = ()> + use<> {
        let (mut link, before) = (self.link.clone(), self.link().restored_at);
        async move {
            if link.wait_for(|link| link.restored_at != before).await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Gives what has been published a moment to reach the broker. Losing the broker is no news after this.
    pub async fn close(&self) {
        self.closing.store(true, Ordering::Relaxed);
        if self.link().up {
            let _ = tokio::time::timeout(Duration::from_secs(1), self.client.flush()).await;
        }
    }
}

fn note(link: &watch::Sender<Link>, health: &Health, event: Event) {
    let known = *link.borrow();
    match event {
        Event::Disconnected if known.up => {
            tracing::warn!("lost the broker; reconnecting");
            link.send_replace(Link { up: false, since: Instant::now(), ..known });
        }
        Event::Connected if !known.up => {
            tracing::info!("the broker is back");
            link.send_replace(Link { up: true, since: Instant::now(), restored_at: Some(Timestamp::now()) });
        }
        Event::ServerError(error) => {
            let words = format!("the broker says: {error}");
            tracing::warn!("{words}");
            // The protocol gives a refusal no code. Whatever was refused is tried again within seconds.
            if words.to_lowercase().contains("permissions violation") {
                let problem =
                    format!("{words}; give the broker the permissions that `muster deploy` writes for this manifest");
                health.report(HealthIssue::Permission, &problem, Some(Duration::from_secs(8)));
            }
        }
        other => tracing::debug!("connection: {other}"),
    }
}

/// The URLs may hold passwords, so no error quotes them.
fn servers(urls: &str) -> Result<Vec<ServerAddr>> {
    let parsed: Result<Vec<ServerAddr>, _> = urls.split(',').map(|url| url.trim().parse()).collect();
    parsed.map_err(|_| {
        Error::usage("NATS_URL is not a NATS URL").help("write it as nats://host:4222, with commas between several")
    })
}

async fn options(server: &ServerAddr) -> Result<ConnectOptions> {
    // With the default pings, a dead link goes unnoticed for minutes.
    let mut options = file("NATS_NKEY")?
        .map_or_else(|| Ok(ConnectOptions::new()), |(_, seed)| with_nkey(seed.trim()))?
        .ping_interval(Duration::from_secs(2))
        .subscription_capacity(BACKLOG)
        .max_reconnects(None)
        .reconnect_delay_callback(|attempts| Duration::from_millis((attempts.saturating_sub(1) as u64 * 50).min(500)));
    let from_url = |part: Option<&str>| part.map(|text| percent_decode_str(text).decode_utf8_lossy().into_owned());
    let user = env::var("NATS_USER").or_else(|| from_url(server.username()));
    options = match (user, env::var("NATS_PASSWORD").or_else(|| from_url(server.password())), env::var("NATS_TOKEN")) {
        (Some(user), Some(password), _) => options.user_and_password(user, password),
        (_, _, Some(token)) | (Some(token), None, None) => options.token(token),
        (None, _, None) => options,
    };
    if let Some(creds) = file("NATS_CREDS")? {
        let invalid =
            |_| Error::usage("NATS_CREDS is not a credentials file").help("it needs a user's JWT and nkey seed");
        options = options.credentials(&creds.1).map_err(invalid)?;
    }
    if let Some((authority, _)) = file("NATS_CA")? {
        options = options.add_root_certificates(authority.into()).require_tls(true);
    }
    match (file("NATS_CERT")?, file("NATS_KEY")?) {
        (Some((cert, _)), Some((key, _))) => {
            Ok(options.add_client_certificate(cert.into(), key.into()).require_tls(true))
        }
        (None, None) => Ok(options),
        _ => Err(Error::usage("only one of NATS_CERT and NATS_KEY is set").help("a client certificate needs both")),
    }
}

fn with_nkey(seed: &str) -> Result<ConnectOptions> {
    let key = KeyPair::from_seed(seed).map_err(|_| {
        Error::usage("NATS_NKEY does not hold an nkey seed").help("set it to the path of a private key")
    })?;
    Ok(ConnectOptions::with_auth_callback(move |nonce| std::future::ready(answer(&key, &nonce))))
}

/// The key that logs in may be the one that signs frames, and the broker chooses the nonce. Everything else that is
/// signed has a zero byte, so a broker cannot have a frame signed by passing it off as a nonce.
fn answer(key: &KeyPair, nonce: &[u8]) -> Result<Auth, AuthError> {
    if nonce.contains(&0) {
        return Err(AuthError::new("the broker's nonce is not text"));
    }
    let mut auth = Auth::new();
    auth.nkey = Some(key.public_key());
    auth.signature = Some(key.sign(nonce).map_err(AuthError::new)?);
    Ok(auth)
}

/// The path that a variable names, and the text of that file.
fn file(variable: &str) -> Result<Option<(String, String)>> {
    let Some(path) = env::var(variable) else { return Ok(None) };
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(Some((path, text))),
        Err(error) => Err(Error::usage(format!("cannot read the file that {variable} names: {error}"))
            .help("set it to a path")
            .caused_by(error)),
    }
}

fn unreachable(servers: &[ServerAddr], error: async_nats::ConnectError) -> Error {
    let hosts: Vec<String> = servers.iter().map(|server| format!("{}:{}", server.host(), server.port())).collect();
    // A certificate that either side refuses comes as an I/O error, which is how rustls reports it.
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
        key.verify(b"7Wb-dQ", &answer(&key, b"7Wb-dQ").unwrap().signature.unwrap()).unwrap();
        assert!(answer(&key, b"muster/frame/1\0subject\0bytes").is_err());
    }
}
