//! Streams and consumers, which the leader creates.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind, GetStreamErrorKind};
use async_nats::jetstream::stream::{Config, DiscardPolicy, Republish, RetentionPolicy, State};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;

use super::streams::refused;
use super::subjects::{Names, Store};
use crate::bus::Bus;
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::sync::lock;

const SHORTEST_AGE: Duration = Duration::from_secs(1);

fn not_created(error: CreateStreamError) -> Error {
    match error.kind() {
        CreateStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STORAGE_RESOURCES_EXCEEDED => {
            Error::broker(
                "the broker's store is too small for the streams: give it a max_file_store of 256 MiB or more",
            )
        }
        _ => refused(error),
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
        let server = self.bus.client.server_info().version;
        // Older clusters store both of two writes that expect the same sequence, or lose a stream on a crash.
        let (least, role) = if replicas > 1 { ("2.10.27", "replicated streams") } else { ("2.9.10", "Muster") };
        let version =
            |text: &str| text.split(['.', '-']).take(3).map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
        if version(&server) < version(least) {
            return Err(Error::usage(format!("nats-server {server} is not safe for {role}"))
                .help(format!("upgrade it to {least} or later")));
        }
        lock(&self.bus.lanes).clear();
        for store in Store::ALL {
            let wanted = Config { num_replicas: replicas, ..self.config(store) };
            let stream = self.bus.jetstream.get_or_create_stream(wanted.clone()).await.map_err(not_created)?;
            // The rest is the operator's to tune: a size limit, say.
            let mut config = stream.cached_info().config.clone();
            let max_age = if store == Store::Mail { wanted.max_age } else { config.max_age };
            // The broker would delete what an inbox holds over a lower limit. Senders keep to that one themselves.
            let most = wanted.max_messages_per_subject.max(config.max_messages_per_subject);
            let ours = (if store == Store::Inbox { most } else { wanted.max_messages_per_subject }, replicas, max_age);
            if (config.max_messages_per_subject.max(0), config.num_replicas, config.max_age) != ours {
                (config.max_messages_per_subject, config.num_replicas, config.max_age) = ours;
                self.bus.jetstream.update_stream(config).await.map_err(refused)?;
            }
        }
        Ok(())
    }

    /// Whether every stream is there.
    pub async fn has_all_streams(self) -> Result<bool> {
        Ok(try_join_all(Store::ALL.map(|store| self.has_stream(store))).await?.into_iter().all(|is_there| is_there))
    }

    /// Whether a leader has created the streams on this broker.
    ///
    /// The broker lists a stream a moment before it is ready. The inbox is the last stream, and a consumer or a message
    /// shows that it is ready too.
    pub async fn is_done(self) -> Result<bool> {
        let connection = self.bus.link().since;
        let inbox = self.stream_state(Store::Inbox).await?;
        let is_provisioned = inbox.is_some_and(|inbox| inbox.consumer_count > 0 || inbox.last_sequence > 0);
        if is_provisioned {
            *lock(&self.bus.provisioned_on) = Some(connection);
        }
        Ok(is_provisioned)
    }

    /// Comes before every read, because nats-server 2.9 crashes when a stream is read while it is being created. It
    /// asks the broker once for each connection, since the broker that comes back may be an empty one.
    pub(in crate::bus) async fn require_done(self) -> Result<()> {
        let is_known = *lock(&self.bus.provisioned_on) == Some(self.bus.link().since);
        // Boxed, so that every read does not carry the room for this rare request.
        if is_known || Box::pin(self.is_done()).await? { Ok(()) } else { Err(self.bus.streams().unprovisioned_error()) }
    }

    pub(in crate::bus) async fn has_stream(self, store: Store) -> Result<bool> {
        Ok(self.stream_state(store).await?.is_some())
    }

    /// `None` if there is no such stream.
    async fn stream_state(self, store: Store) -> Result<Option<State>> {
        match self.bus.jetstream.get_stream(self.bus.names.stream(store)).await.map_err(|error| (error.kind(), error)) {
            Ok(stream) => Ok(Some(stream.cached_info().state.clone())),
            Err((GetStreamErrorKind::JetStream(cause), _)) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Ok(None)
            }
            Err((_, error)) => Err(refused(error).help("check that the broker runs with JetStream")),
        }
    }

    /// Waits a while for a leader that is just starting.
    pub async fn wait_until_done(self, patience: Duration) -> Result<()> {
        let deadline = tokio::time::Instant::now() + patience;
        while !self.is_done().await? {
            if tokio::time::Instant::now() > deadline {
                return Err(self.bus.streams().unprovisioned_error());
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    fn config(self, store: Store) -> Config {
        let subject = |kind: &str| self.bus.names.subject(format!("{kind}.>"));
        let announce =
            |source, to| Some(Republish { source: subject(source), destination: subject(to), headers_only: false });
        // No `max_age` where work is kept: it would eat the start of a long run, or one chunk of a blob.
        let kept = Config {
            name: self.bus.names.stream(store),
            subjects: store.kinds().iter().map(|kind| subject(kind)).collect(),
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        let latest = Config { discard: DiscardPolicy::Old, max_messages_per_subject: 1, ..kept.clone() };
        match store {
            Store::Inbox => Config {
                retention: RetentionPolicy::WorkQueue,
                discard_new_per_subject: true,
                max_messages_per_subject: self.bus.limits.inbox.get().into(),
                ..kept
            },
            Store::Results => Config { republish: announce("result", "live"), ..kept },
            Store::Log => Config { republish: announce("log", "watch"), ..kept },
            Store::Blobs | Store::Sessions | Store::Memory => kept,
            // The broker wants ids remembered for no longer than messages are, and nothing here has an id.
            Store::Mail => Config {
                max_age: self.bus.limits.retention.0.max(SHORTEST_AGE),
                duplicate_window: SHORTEST_AGE,
                ..kept
            },
            Store::Index | Store::Pace | Store::Waits => latest,
            Store::Presence => Config { max_age: crate::bus::live::presence::MEMORY, max_bytes: 64 << 20, ..latest },
            Store::Dead => Config { max_messages: 10_000, max_bytes: 64 << 20, ..latest },
        }
    }
}

/// The consumers through which the lanes of inboxes are read.
#[derive(Clone, Copy)]
pub(crate) struct Lanes<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn lanes(&self) -> Lanes<'_> {
        Lanes { bus: self }
    }
}

impl Lanes<'_> {
    /// The lanes whose consumers this process has made sure of, each with its agent.
    pub fn opened(self) -> Vec<(String, Lane)> {
        lock(&self.bus.lanes)
            .iter()
            .filter_map(|name| name.split_once('~'))
            .map(|(agent, lane)| (agent.to_owned(), Lane::from_token(lane)))
            .collect()
    }

    /// The lanes that have a consumer, each with its agent and the number of messages that it has yet to deliver.
    pub async fn list(self) -> Result<BTreeMap<(String, Lane), u64>> {
        let (mut consumers, mut found) = (self.bus.streams().stream(Store::Inbox).await?.consumers(), BTreeMap::new());
        while let Some(consumer) = consumers.try_next().await.map_err(refused)? {
            if let Some((agent, lane)) = consumer.name.split_once('~') {
                found.insert((agent.to_owned(), Lane::from_token(lane)), consumer.num_pending);
            }
        }
        Ok(found)
    }

    /// Creates the consumer of a lane, though this process has done so before.
    pub async fn reopen(self, agent: &str, lane: &Lane) -> Result<()> {
        lock(&self.bus.lanes).remove(&Names::consumer(agent, lane));
        self.open(agent, lane).await
    }

    /// Creates the consumer of a lane, once in each process.
    pub async fn open(self, agent: &str, lane: &Lane) -> Result<()> {
        let name = Names::consumer(agent, lane);
        if lock(&self.bus.lanes).contains(&name) {
            return Ok(());
        }
        // Past a delivery limit the broker would hide a message; replicas count deliveries themselves instead.
        // Replicas' slots bound the work in hand, so the broker need not.
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: self.bus.names.inbox(agent, lane),
            ack_policy: AckPolicy::Explicit,
            ack_wait: self.bus.limits.lease.0,
            max_deliver: -1,
            max_ack_pending: -1,
            max_waiting: 8192,
            ..pull::Config::default()
        };
        self.bus
            .jetstream
            .create_consumer_on_stream(config, self.bus.names.stream(Store::Inbox))
            .await
            .map_err(refused)?;
        lock(&self.bus.lanes).insert(name);
        Ok(())
    }
}
