//! Inboxes, logs, results, blobs and presence on NATS JetStream. The only user of `async-nats`.
//!
//! Anybody may be able to put bytes on any subject, so every reader here checks signatures and steps over junk.

mod inbox;
mod live;
mod nats;
mod sign;
mod store;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

pub(crate) use inbox::Turn;
pub(crate) use inbox::delivery::Delivery;
pub(crate) use inbox::pull::Puller;
pub(crate) use live::presence::{Monitor, ReplicaStatus};
#[cfg(feature = "cli")]
pub(crate) use live::router::LiveRouter;
pub(crate) use live::{Listener, Notification};
pub(crate) use nats::connect::ConnectMode;
pub(crate) use nats::health::HealthIssue;
#[cfg(feature = "cli")]
pub(crate) use nats::permissions::{Permissions, consumer_of};
pub(crate) use nats::retry::retry_forever;
pub(crate) use nats::streams::Raw;
pub(crate) use store::alarms::{Alarm, AlarmCursor, Resume, Signal};
pub(crate) use store::checkpoints::Checkpoint;
pub(crate) use store::dead_letters::DeadLetter;
pub(crate) use store::index::IndexRecord;
pub(crate) use store::log::{Appended, Log};
pub(crate) use store::mail::{MailRecordKind, MemoryCursor};

pub(crate) use store::working_set::{Loading, WorkingSet};

use crate::memory::{Budget, MemoryLimits};
use crate::spec::Limits;

/// A cheap handle on one identity's connection.
#[derive(Clone)]
pub(crate) struct Bus(Arc<Inner>);

pub(crate) struct Inner {
    client: async_nats::Client,
    jetstream: async_nats::jetstream::Context,
    names: nats::subjects::Names,
    identity: String,
    keys: sign::keys::Keys,
    pub health: Arc<nats::health::Health>,
    /// Where the connection runs.
    runtime: tokio::runtime::Handle,
    pub memory_limits: MemoryLimits,
    /// For the payloads that are being worked on.
    pub memory: Budget,
    depths: inbox::limit::Depths,
    pub limits: Limits,
    link: tokio::sync::watch::Receiver<nats::connect::Link>,
    closing: Arc<std::sync::atomic::AtomicBool>,
    /// When the connection began on which the streams were last seen to be ready.
    provisioned_on: Mutex<Option<tokio::time::Instant>>,
    /// The consumers that this process has made sure of.
    lanes: Mutex<HashSet<String>>,
    texts: store::blobs::Texts,
    /// What is about to be signed.
    desk: Mutex<sign::batch_sign::Desk>,
}

impl std::ops::Deref for Bus {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Bus {
    /// The identity that this process speaks as.
    pub fn identity(&self) -> &str {
        &self.identity
    }
}
