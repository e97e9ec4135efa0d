//! Everything that Muster sends to the broker or reads from it. No other module uses `async-nats`.
//!
//! | Folder | Holds |
//! |---|---|
//! | `nats/` | the connection, the subjects and streams, and plain reads and writes on a stream |
//! | `sign/` | the keys, and the signing and checking of frames |
//! | `store/` | one store for each kind of record. Its `mod.rs` says how to add one. |
//! | `inbox/` | the durable queues: sending, pulling and leases |
//! | `live/` | heartbeats, and the frames and notifications that are not stored |
//!
//! Anybody may be able to publish on any subject, so every reader here checks signatures. A message that fails the
//! checks is called *junk*. Readers skip junk, and most record it as a dead letter.

mod inbox;
mod live;
mod nats;
mod sign;
mod store;

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

#[cfg(feature = "cli")]
pub(crate) use inbox::Queued;
pub(crate) use inbox::SendOrder;
pub(crate) use inbox::delivery::Delivery;
#[cfg(feature = "cli")]
pub(crate) use inbox::forgotten::ForgottenMessages;
pub(crate) use inbox::pull::Puller;
pub(crate) use inbox::turns::Turns;
#[cfg(feature = "model")]
pub(crate) use live::descriptions::Descriptions;
pub(crate) use live::presence::{Monitor, ReplicaStatus};
pub(crate) use live::probe::GoneReplicas;
#[cfg(feature = "cli")]
pub(crate) use live::probe::Notice;
#[cfg(feature = "cli")]
pub(crate) use live::prober::{Probe, Prober};
#[cfg(feature = "cli")]
pub(crate) use live::router::LiveRouter;
pub(crate) use live::{Listener, Notification};
pub(crate) use nats::connect::ConnectMode;
pub(crate) use nats::health::HealthIssue;
#[cfg(feature = "cli")]
pub(crate) use nats::permissions::{Permissions, consumer_of};
pub(crate) use nats::retry::retry_forever;
pub(crate) use nats::streams::{Raw, StreamCopy};
pub(crate) use store::alarms::{Alarm, AlarmCursor, ControlNotice, DueTicket, Resume};
pub(crate) use store::checkpoints::Checkpoint;
pub(crate) use store::dead_letters::{DeadLetter, Erased};
#[cfg(feature = "cli")]
pub(crate) use store::ended_logs::LogId;
pub(crate) use store::erase::Removed;
pub(crate) use store::index::IndexRecord;
pub(crate) use store::key_queues::{StoredTicket, TicketHolder};
pub(crate) use store::log::{Appended, Log};
pub(crate) use store::mail::MailRecordKind;
pub(crate) use store::memories::MemoryCursor;
#[cfg(feature = "cli")]
pub(crate) use store::old_messages::{OldMessage, OldMessages, OldRun};
#[cfg(feature = "cli")]
pub(crate) use store::old_requests::OldRequests;
#[cfg(feature = "cli")]
pub(crate) use store::postings::sweep::PostingSweep;
pub(crate) use store::postings::{Backfill, Term};
pub(crate) use store::receipts::{Receipt, ReceiptStage};
pub(crate) use store::sessions::HistoryLength;
pub(crate) use store::task_logs::StartLog;
pub(crate) use store::text::{OutgoingText, SentText, StoredBatch, TextPosition, TextReader, TextWriter, Within};
#[cfg(feature = "cli")]
pub(crate) use store::working_set::LoadGuard;
pub(crate) use store::working_set::{Loading, WorkingSet};

use crate::memory::{Budget, MemoryLimits};
use crate::spec::Limits;

/// One identity's connection to the broker, with its keys. A process gets one from [`Bus::connect`], and clones it
/// freely: the clones share the connection, which reconnects by itself after any outage. Before it exits, the process
/// calls [`Bus::close`] to flush what it has published.
///
/// The operations are grouped into handles, which only borrow the bus, as in `bus.index().get(root, run)`:
///
/// | Handle | Is for |
/// |---|---|
/// | [`inboxes`](Self::inboxes) | sending frames to inboxes, and inspecting what waits there |
/// | [`live`](Self::live) | frames and notifications that are not stored |
/// | [`presence`](Self::presence) | heartbeats |
/// | [`probes`](Self::probes) | finding replicas whose connection has closed, and asking the others what they hold |
/// | [`frames`](Self::frames) | building, signing and checking frames |
/// | [`results`](Self::results) | the result slot of each attempt |
/// | [`notes`](Self::notes) | an identity's own records about an attempt |
/// | [`task_logs`](Self::task_logs) | what handlers have printed, and their tracebacks |
/// | [`checkpoints`](Self::checkpoints) | the finished parts of tasks |
/// | [`blobs`](Self::blobs) | large payloads |
/// | [`index`](Self::index) | the status of each run |
/// | [`postings`](Self::postings) | the runs of each session and label |
/// | [`eraser`](Self::eraser) | the removal of runs that have expired or are forgotten |
/// | [`receipts`](Self::receipts) | the leader's answers to requests to forget |
/// | [`alarms`](Self::alarms) | the timers of parked and queued runs |
/// | `ended_logs` | which logs retention has lately removed, of runs that were once parked |
/// | `schedules` | how far each schedule has come, and whether it is paused |
/// | [`waits`](Self::waits) | open approvals and escalations |
/// | [`key_queues`](Self::key_queues) | who has each key, and who waits for it |
/// | [`sessions`](Self::sessions) | the state that runs of one session share |
/// | [`mail`](Self::mail) | records about messages between agents |
/// | [`memories`](Self::memories) | agents' memories |
/// | [`logical_clock`](Self::logical_clock) | the system's tick |
/// | [`rate_limits`](Self::rate_limits) | rate limits that all processes share |
/// | [`dead_letters`](Self::dead_letters) | records of what was refused |
/// | [`provisioning`](Self::provisioning) | creating the streams |
/// | [`lanes`](Self::lanes) | creating the consumers of lanes |
/// | [`streams`](Self::streams) | plain reads and writes, for use inside this module |
///
/// What keeps state between calls has a type of its own: [`Log`] for a run's log, [`Puller`] for taking messages from
/// an inbox, [`TextWriter`] and [`TextReader`] for streamed text, and [`WorkingSet`] for loading payloads within the
/// memory budget.
#[derive(Clone)]
pub(crate) struct Bus(Arc<Inner>);

/// What the clones of a [`Bus`] share.
pub(crate) struct Inner {
    client: async_nats::Client,
    jetstream: async_nats::jetstream::Context,
    domain: nats::server::JetStreamDomain,
    subjects: nats::subjects::Subjects,
    identity: String,
    keys: sign::keys::Keys,
    pub health: Arc<nats::health::Health>,
    /// The runtime on which the connection runs.
    runtime: tokio::runtime::Handle,
    pub memory_limits: MemoryLimits,
    /// The budget for the payloads that are being worked on.
    pub memory: Budget,
    depth_cache: inbox::limit::DepthCache,
    pub limits: Limits,
    link: tokio::sync::watch::Receiver<nats::connect::Link>,
    closing: Arc<AtomicBool>,
    /// The `Link::since` of the last connection on which the streams were found to be safe to read.
    provisioned_on: Mutex<Option<tokio::time::Instant>>,
    /// Whether the broker is a single node, and the `Link::since` of the connection for which that holds.
    single_node_cache: Mutex<Option<(bool, tokio::time::Instant)>>,
    /// The names of the consumers that this process has created, or found to exist when it tried to.
    opened_consumers: Mutex<HashSet<String>>,
    text_cache: store::blobs::TextCache,
    /// The messages that wait to be signed together.
    sign_queue: Mutex<sign::batch_sign::SignQueue>,
    /// Notified when a leader says that a replica of this identity is gone, whose messages are then delivered again.
    takeover_notices: tokio::sync::Notify,
}

impl std::ops::Deref for Bus {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Bus {
    /// The identity that this process signs as.
    pub fn identity(&self) -> &str {
        &self.identity
    }
}
