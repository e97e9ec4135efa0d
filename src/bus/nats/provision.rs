//! The configuration of each stream. The leader creates the streams, and other processes check that it has.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind, GetStreamErrorKind};
use async_nats::jetstream::stream::{Config, DiscardPolicy, Republish, RetentionPolicy, State};
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::stream_kind::StreamKind;
use super::streams::broker_error;
use crate::bus::Bus;
use crate::bus::live::presence::HEARTBEAT_RETENTION;
use crate::bus::store::text::TEXT_RETENTION;
use crate::error::{Error, Result};
use crate::sync::lock;

const SHORTEST_AGE: Duration = Duration::from_secs(1);

fn check_server_version(server: &str, replicas: usize) -> Result<()> {
    // Older clusters can store both of two writes that expect the same sequence, or lose a stream in a crash.
    let (oldest_safe, role) = if replicas > 1 { ("2.10.27", "replicated streams") } else { ("2.9.10", "Muster") };
    let version =
        |text: &str| text.split(['.', '-']).take(3).map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
    if version(server) < version(oldest_safe) {
        return Err(Error::usage(format!("nats-server {server} is not safe for {role}"))
            .help(format!("upgrade it to {oldest_safe} or later")));
    }
    Ok(())
}

/// The configuration that an existing stream should get, or `None` if it needs no change. Only the settings that
/// follow from the manifest are changed. The others, such as a size limit, are the operator's to tune.
fn updated_config(kind: StreamKind, current: &Config, wanted: &Config) -> Option<Config> {
    let max_age = if matches!(kind, StreamKind::Mail | StreamKind::Text) { wanted.max_age } else { current.max_age };
    let max_messages_per_subject = if kind == StreamKind::Inbox {
        // The broker would delete the messages over a lowered limit, so senders enforce that one: see `inbox/limit.rs`.
        wanted.max_messages_per_subject.max(current.max_messages_per_subject)
    } else {
        wanted.max_messages_per_subject
    };
    // The broker reports "no limit" as -1, where `wanted` has 0.
    let is_unchanged = current.max_messages_per_subject.max(0) == max_messages_per_subject
        && current.num_replicas == wanted.num_replicas
        && current.max_age == max_age;
    if is_unchanged {
        return None;
    }
    Some(Config { max_messages_per_subject, num_replicas: wanted.num_replicas, max_age, ..current.clone() })
}

fn creation_error(error: CreateStreamError) -> Error {
    match error.kind() {
        CreateStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STORAGE_RESOURCES_EXCEEDED => {
            Error::broker(
                "the broker's store is too small for the streams: give it a max_file_store of 256 MiB or more",
            )
        }
        _ => broker_error(error),
    }
}

/// Creates the streams, and tells whether that has been done.
#[derive(Clone, Copy)]
pub(crate) struct Provisioning<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn provisioning(&self) -> Provisioning<'_> {
        Provisioning { bus: self }
    }
}

impl Provisioning<'_> {
    /// Creates the streams, or brings their limits up to date. Safe to repeat, and for several leaders at once.
    pub async fn create_streams(self, replicas: usize) -> Result<()> {
        check_server_version(&self.bus.client.server_info().version, replicas)?;
        lock(&self.bus.opened_consumers).clear();
        for kind in StreamKind::ALL {
            let wanted = Config { num_replicas: replicas, ..self.config(kind) };
            let stream = self.bus.jetstream.get_or_create_stream(wanted.clone()).await.map_err(creation_error)?;
            if let Some(config) = updated_config(kind, &stream.cached_info().config, &wanted) {
                self.bus.jetstream.update_stream(config).await.map_err(broker_error)?;
            }
        }
        Ok(())
    }

    pub async fn has_all_streams(self) -> Result<bool> {
        let exists = try_join_all(StreamKind::ALL.map(|kind| self.has_stream(kind))).await?;
        Ok(!exists.contains(&false))
    }

    /// Whether a leader has created the streams on this broker.
    ///
    /// The broker lists a stream a moment before the stream is ready. The inbox stream is created last, and is known to
    /// be ready once it has a consumer or has had a message.
    pub async fn is_done(self) -> Result<bool> {
        let connection = self.bus.link().since;
        let inbox = self.stream_state(StreamKind::Inbox).await?;
        let is_provisioned = inbox.is_some_and(|inbox| inbox.consumer_count > 0 || inbox.last_sequence > 0);
        if is_provisioned {
            *lock(&self.bus.provisioned_on) = Some(connection);
        }
        Ok(is_provisioned)
    }

    /// Fails unless the streams have been created. Every read calls this first, because nats-server 2.9 crashes when a
    /// stream is read while it is being created. The broker is asked again after each reconnect, since it may have come
    /// back empty.
    pub(in crate::bus) async fn require_done(self) -> Result<()> {
        let is_known = *lock(&self.bus.provisioned_on) == Some(self.bus.link().since);
        // The request is rare, and is boxed so that it does not enlarge the future of every read.
        if is_known || Box::pin(self.is_done()).await? { Ok(()) } else { Err(self.bus.streams().unprovisioned_error()) }
    }

    pub(in crate::bus) async fn has_stream(self, kind: StreamKind) -> Result<bool> {
        Ok(self.stream_state(kind).await?.is_some())
    }

    /// `None` if there is no such stream.
    async fn stream_state(self, kind: StreamKind) -> Result<Option<State>> {
        match self.bus.jetstream.get_stream(self.bus.subjects.stream_name(kind)).await {
            Ok(stream) => Ok(Some(stream.cached_info().state.clone())),
            Err(error) => match error.kind() {
                GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
                _ => Err(broker_error(error).help("check that the broker runs with JetStream")),
            },
        }
    }

    /// Waits for a leader that is just starting to create the streams.
    pub async fn wait_until_done(self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while !self.is_done().await? {
            if Instant::now() > deadline {
                return Err(self.bus.streams().unprovisioned_error());
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    fn config(self, kind: StreamKind) -> Config {
        let all_under = |prefix: &str| self.bus.subjects.prefixed(format!("{prefix}.>"));
        let announce =
            |source, to| Some(Republish { source: all_under(source), destination: all_under(to), headers_only: false });
        // Streams that hold work have no `max_age`, which would delete the start of a long run, or a chunk of a blob.
        let keep_all = Config {
            name: self.bus.subjects.stream_name(kind),
            subjects: kind.subject_prefixes().iter().map(|prefix| all_under(prefix)).collect(),
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        let keep_latest = Config { discard: DiscardPolicy::Old, max_messages_per_subject: 1, ..keep_all.clone() };
        match kind {
            StreamKind::Inbox => Config {
                retention: RetentionPolicy::WorkQueue,
                discard_new_per_subject: true,
                max_messages_per_subject: self.bus.limits.inbox.get().into(),
                ..keep_all
            },
            StreamKind::Results => Config { republish: announce("result", "live"), ..keep_all },
            StreamKind::Log => Config { republish: announce("log", "watch"), ..keep_all },
            StreamKind::Blobs | StreamKind::Sessions | StreamKind::Memory | StreamKind::Keys | StreamKind::Labels => {
                keep_all
            }
            // The broker refuses a `duplicate_window` longer than `max_age`. No message here has an id, so the
            // shortest window will do.
            StreamKind::Mail => Config {
                max_age: self.bus.limits.retention.0.max(SHORTEST_AGE),
                duplicate_window: SHORTEST_AGE,
                ..keep_all
            },
            // Text is gone before its run expires, so retention need not purge it.
            StreamKind::Text => Config {
                max_age: self.bus.limits.retention.0.clamp(SHORTEST_AGE, TEXT_RETENTION),
                duplicate_window: SHORTEST_AGE,
                max_bytes: 64 << 20,
                discard: DiscardPolicy::Old,
                ..keep_all
            },
            StreamKind::Index | StreamKind::RateLimits | StreamKind::Waits => keep_latest,
            StreamKind::Presence => Config { max_age: HEARTBEAT_RETENTION, max_bytes: 64 << 20, ..keep_latest },
            StreamKind::DeadLetters => Config { max_messages: 10_000, max_bytes: 64 << 20, ..keep_latest },
        }
    }
}
