//! The configuration of each stream. The leader creates the streams, and other processes check that it has.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::context::{
    CreateStreamError, CreateStreamErrorKind, GetStreamError, GetStreamErrorKind, RequestError, RequestErrorKind,
};
use async_nats::jetstream::stream::{Config, DiscardPolicy, Info, Republish, RetentionPolicy};
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::account::Account;
use super::sizes::Sizes;
use super::stream_kind::StreamKind;
use super::streams::broker_error;
use crate::bus::Bus;
use crate::bus::live::presence::HEARTBEAT_RETENTION;
use crate::bus::store::text::TEXT_RETENTION;
use crate::error::Result;
use crate::spec::{Size, StreamSizes};
use crate::sync::lock;

const SHORTEST_AGE: Duration = Duration::from_secs(1);

/// The configuration that an existing stream should get, or `None` if it needs no change. Only the settings that
/// follow from the manifest are changed. The others are the operator's to tune.
fn updated_config(kind: StreamKind, stream: &Info, wanted: &Config, sizes: &Sizes) -> Option<Config> {
    let current = &stream.config;
    let sized = if sizes.is_stated(kind) && can_resize(stream, wanted) { wanted } else { current };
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
        && current.max_age == max_age
        && current.max_bytes == sized.max_bytes;
    if is_unchanged {
        return None;
    }
    Some(Config {
        max_messages_per_subject,
        num_replicas: wanted.num_replicas,
        max_age,
        max_bytes: sized.max_bytes,
        discard: sized.discard,
        ..current.clone()
    })
}

/// The broker at once deletes whatever is over a lowered size. So a stream that must keep its messages gets a lower
/// size only while it holds at most half of that, which leaves room for the writes that come meanwhile.
fn can_resize(stream: &Info, wanted: &Config) -> bool {
    let is_lowered = stream.config.max_bytes <= 0 || wanted.max_bytes < stream.config.max_bytes;
    let (held, size) = (stream.state.bytes, wanted.max_bytes as u64);
    if is_lowered && wanted.discard == DiscardPolicy::New && held > size / 2 {
        tracing::warn!(
            "the stream {} keeps its size, because the {held} bytes that it holds are over half of {}",
            wanted.name,
            Size(size)
        );
        return false;
    }
    true
}

fn has_no_responders(error: &GetStreamError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<RequestError>());
    cause.is_some_and(|cause| cause.kind() == RequestErrorKind::NoResponders)
}

fn is_about_sizes(error: &CreateStreamError) -> bool {
    let codes = [ErrorCode::STREAM_MAX_BYTES_REQUIRED, ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED];
    matches!(error.kind(), CreateStreamErrorKind::JetStream(cause) if codes.contains(&cause.error_code()))
}

/// Creates the streams, and tells whether that has been done.
#[derive(Clone, Copy)]
pub(crate) struct Provisioning<'a> {
    pub(super) bus: &'a Bus,
}

impl Bus {
    pub fn provisioning(&self) -> Provisioning<'_> {
        Provisioning { bus: self }
    }
}

impl Provisioning<'_> {
    /// Creates the streams, or brings their limits up to date. Safe to repeat, and for several leaders at once.
    pub async fn create_streams(self, replicas: usize, stated: &StreamSizes) -> Result<()> {
        self.bus.check_server_version(replicas)?;
        lock(&self.bus.opened_consumers).clear();
        let mut outcome = self.create_or_update(replicas, &Sizes::stated(stated)).await;
        // The account is read only when it objects, because permissions of earlier releases do not allow that.
        if outcome.as_ref().is_err_and(|(_, error)| is_about_sizes(error)) {
            let own = self.existing_streams().await?.iter().map(|info| info.config.max_bytes.max(0) as u64).sum();
            if let Ok(account) = Account::read(self.bus, replicas).await {
                outcome = self.create_or_update(replicas, &Sizes::within(stated, &account, own)).await;
            }
        }
        let Err((kind, error)) = outcome else { return Ok(()) };
        Err(match error.kind() {
            CreateStreamErrorKind::JetStream(cause) if cause.error_code() != ErrorCode::CLUSTER_NOT_AVAILABLE => {
                let own = self.existing_streams().await?.len();
                self.stream_refused(&self.bus.subjects.stream_name(kind), cause, replicas, own).await
            }
            CreateStreamErrorKind::JetStreamUnavailable => self.report(self.bus.domain.unavailable_error()),
            _ => broker_error(error),
        })
    }

    /// Creates or updates every stream. An error comes with the stream that it is about.
    async fn create_or_update(self, replicas: usize, sizes: &Sizes<'_>) -> Result<(), (StreamKind, CreateStreamError)> {
        let jetstream = &self.bus.jetstream;
        let mut growing = Vec::new();
        let mut has_work_in_sized_stream = false;
        for kind in StreamKind::ALL {
            let wanted = sizes.apply(kind, Config { num_replicas: replicas, ..self.config(kind) });
            let stream = jetstream.get_or_create_stream(wanted.clone()).await.map_err(|error| (kind, error))?;
            let stream = stream.cached_info();
            has_work_in_sized_stream |=
                wanted.discard == DiscardPolicy::New && wanted.max_bytes.max(stream.config.max_bytes) > 0;
            match updated_config(kind, stream, &wanted, sizes) {
                // A stream may grow into the room that a later one gives up.
                Some(config) if config.max_bytes > stream.config.max_bytes => growing.push((kind, config)),
                Some(config) => drop(jetstream.update_stream(config).await.map_err(|error| (kind, error))?),
                None => {}
            }
        }
        for (kind, config) in growing {
            jetstream.update_stream(config).await.map_err(|error| (kind, error))?;
        }
        if has_work_in_sized_stream && self.bus.overwrites_full_streams() {
            tracing::warn!(
                "the streams have sizes, and this nats-server may delete the oldest message of one that is full; \
                 upgrade it to 2.10.27 or later"
            );
        }
        Ok(())
    }

    async fn existing_streams(self) -> Result<Vec<Info>> {
        Ok(try_join_all(StreamKind::ALL.map(|kind| self.stream_info(kind))).await?.into_iter().flatten().collect())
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
        let inbox = self.stream_info(StreamKind::Inbox).await?.map(|info| info.state);
        let is_provisioned = inbox.is_some_and(|inbox| inbox.consumer_count > 0 || inbox.last_sequence > 0);
        if is_provisioned {
            *lock(&self.bus.provisioned_on) = Some(connection);
        }
        Ok(is_provisioned)
    }

    /// Fails on an old broker unless the streams have been created. Every read calls this first, because nats-server
    /// 2.9 crashes when a stream is read while it is being created. The broker is asked again after each reconnect,
    /// since it may have come back empty.
    pub(in crate::bus) async fn require_done(self) -> Result<()> {
        let connection = Some(self.bus.link().since);
        if *lock(&self.bus.provisioned_on) == connection {
            return Ok(());
        }
        if !self.bus.needs_workarounds() {
            *lock(&self.bus.provisioned_on) = connection;
            return Ok(());
        }
        // The request is rare, and is boxed so that it does not enlarge the future of every read.
        if Box::pin(self.is_done()).await? { Ok(()) } else { Err(self.bus.streams().unprovisioned_error()) }
    }

    pub(in crate::bus) async fn has_stream(self, kind: StreamKind) -> Result<bool> {
        Ok(self.stream_info(kind).await?.is_some())
    }

    /// `None` if there is no such stream.
    async fn stream_info(self, kind: StreamKind) -> Result<Option<Info>> {
        match self.bus.jetstream.get_stream(self.bus.subjects.stream_name(kind)).await {
            Ok(stream) => Ok(Some(stream.cached_info().clone())),
            Err(error) => match error.kind() {
                GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => Ok(None),
                GetStreamErrorKind::Request if has_no_responders(&error) => {
                    Err(self.bus.domain.unavailable_error().caused_by(error))
                }
                _ => Err(broker_error(error).help("check that the broker runs with JetStream")),
            },
        }
    }

    /// Waits for a leader that is just starting to create the streams.
    pub async fn wait_until_done(self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while !self.is_done().await? {
            if Instant::now() > deadline {
                return Err(Box::pin(self.why_not_done()).await);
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
