//! Inboxes, logs, results, blobs and presence on NATS JetStream. The only user of `async-nats`.
//!
//! Anybody may be able to put bytes on any subject, so every reader here checks signatures and steps over junk.

mod alarms;
mod blobs;
mod checkpoints;
mod connect;
mod dead;
mod delivery;
mod fetch;
mod frames;
mod health;
mod inbox;
mod inbox_limit;
mod index;
mod keys;
mod live;
mod log;
mod mail;
mod names;
mod notary;
mod pace;
#[cfg(feature = "cli")]
mod permissions;
mod presence;
mod provision;
mod pull;
mod results;
mod retry;
mod sessions;
mod store;
#[cfg(feature = "cli")]
mod switchboard;
mod tidy;
mod waits;
mod working_set;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

pub(crate) use alarms::{Alarm, AlarmCursor, Resume, Signal};
pub(crate) use checkpoints::Checkpoint;
pub(crate) use connect::Patience;
pub(crate) use dead::DeadLetter;
pub(crate) use delivery::Delivery;
pub(crate) use health::Concern;
pub(crate) use inbox::Turn;
pub(crate) use index::Listing;
pub(crate) use live::{Listener, News};
pub(crate) use log::{Appended, Log};
pub(crate) use mail::{MemoryCursor, Shelf};
#[cfg(feature = "cli")]
pub(crate) use permissions::{Permissions, consumer_of};
pub(crate) use presence::{Monitor, Sighting};
pub(crate) use pull::Puller;
pub(crate) use retry::persist;
pub(crate) use store::Raw;
#[cfg(feature = "cli")]
pub(crate) use switchboard::Switchboard;

pub(crate) use working_set::{Loading, WorkingSet};

use crate::memory::{Allowance, Budget};
use crate::spec::Limits;

/// A cheap handle on one identity's connection.
#[derive(Clone)]
pub(crate) struct Bus(Arc<Inner>);

pub(crate) struct Inner {
    client: async_nats::Client,
    jetstream: async_nats::jetstream::Context,
    names: names::Names,
    identity: String,
    keys: keys::Keys,
    pub health: Arc<health::Health>,
    /// Where the connection runs.
    runtime: tokio::runtime::Handle,
    pub allowance: Allowance,
    /// For the payloads that are being worked on.
    pub memory: Budget,
    depths: inbox_limit::Depths,
    pub limits: Limits,
    link: tokio::sync::watch::Receiver<connect::Link>,
    closing: Arc<std::sync::atomic::AtomicBool>,
    /// When the connection began on which the streams were last seen to be ready.
    provisioned_on: Mutex<Option<tokio::time::Instant>>,
    /// The consumers that this process has made sure of.
    lanes: Mutex<HashSet<String>>,
    texts: blobs::Texts,
    /// What is about to be signed.
    desk: Mutex<notary::Desk>,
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
