//! Finding what old runs have stored, so that retention can delete it by sequence.
//!
//! A purge by subject takes the broker from one to ninety milliseconds for each run and stream, and would also hit a
//! new run with the same id. So this walks through the streams once, as their messages grow old, and notes the
//! sequences of each root run. A run that lasts long is remembered until it has ended and grown old too.

use std::sync::Mutex;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use tokio::sync::Semaphore;

use super::erase::{StreamEnds, id_in_token, root_in_subject};
use super::index::IndexRecord;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Raw, broker_error};
use crate::bus::nats::walk::{Payloads, Stop, Walk};
use crate::error::Result;
use crate::protocol::Timestamp;
use crate::sync::lock;

/// Each stream that holds parts of runs, with how many of its messages one step reads.
const STREAMS: [(StreamKind, Payloads, usize); 4] = [
    (StreamKind::Index, Payloads::Needed, 8192),
    (StreamKind::Log, Payloads::NotNeeded, 16_384),
    (StreamKind::Results, Payloads::NotNeeded, 16_384),
    (StreamKind::Blobs, Payloads::NotNeeded, 16_384),
];

/// How many deletes one process has under way. Fewer would not keep up on a busy broker, and more would delay runs.
static DELETES: Semaphore = Semaphore::const_new(1024);

/// A message that is stored under a root run.
#[derive(Clone, Copy)]
pub(crate) struct OldMessage {
    kind: StreamKind,
    pub sequence: u64,
    pub time: Timestamp,
}

impl OldMessage {
    pub(super) fn new(kind: StreamKind, raw: &Raw) -> Self {
        Self { kind, sequence: raw.sequence, time: raw.time }
    }

    pub fn is_log_entry(&self) -> bool {
        self.kind == StreamKind::Log
    }

    pub fn is_chunk(&self) -> bool {
        self.kind == StreamKind::Blobs
    }
}

/// What the walk has met of one root run.
#[derive(Default)]
pub(crate) struct OldRun {
    /// Everything but its own index record, in the order of each stream.
    pub messages: Vec<OldMessage>,
    /// Its index record, until retention has found that the run goes on.
    pub record: Option<Box<(OldMessage, IndexRecord)>>,
    /// Whether the run is known to exist, so that it need not be looked up.
    pub is_known: bool,
    /// For retention's own use: when to look at the run again.
    pub check_at: Timestamp,
}

struct Position {
    kind: StreamKind,
    walk: Walk,
    step: usize,
    /// Every message up to this time has been visited.
    reached: Timestamp,
    stop: Stop,
}

/// The old messages of all the streams, by root run.
///
/// [`Self::advance`] adds to `runs`, and the caller takes out what it has deleted. Sequences mean nothing on a broker
/// that was restored from a backup, so after a reconnect or an error the caller must [`Self::rewind`].
pub(crate) struct OldMessages {
    bus: Bus,
    positions: [Position; 4],
    /// The `Link::since` of the connection on which the walk began.
    connection: tokio::time::Instant,
    /// In the order in which they were first met.
    pub runs: IndexMap<String, OldRun>,
}

impl OldMessages {
    pub fn new(bus: &Bus) -> Self {
        let start = |(kind, payloads, step)| Position {
            kind,
            walk: Walk::new(kind, payloads),
            step,
            reached: Timestamp::default(),
            stop: Stop::Limit,
        };
        Self { bus: bus.clone(), positions: STREAMS.map(start), connection: bus.link().since, runs: IndexMap::new() }
    }

    pub fn rewind(&mut self) {
        for position in &mut self.positions {
            position.walk.rewind();
            position.reached = Timestamp::default();
        }
        self.connection = self.bus.link().since;
        self.runs = IndexMap::new();
    }

    pub fn has_reconnected(&self) -> bool {
        self.bus.link().since != self.connection
    }

    /// The time up to which every stream has been read.
    pub fn reached(&self) -> Timestamp {
        self.positions.iter().map(|position| position.reached).min().unwrap_or_default()
    }

    /// Whether the whole of a log that ends at this sequence has been read. In a cluster, the times of two streams come
    /// from two clocks, so they do not show that.
    pub fn has_read_log_to(&self, sequence: u64) -> bool {
        let log = self.position(StreamKind::Log);
        log.walk.next > sequence || log.stop == Stop::End
    }

    /// The sequences below which the streams have been read.
    pub fn ends(&self) -> StreamEnds {
        let next = |kind| self.position(kind).walk.next;
        StreamEnds {
            results: next(StreamKind::Results),
            blobs: next(StreamKind::Blobs),
            index: next(StreamKind::Index),
            log: next(StreamKind::Log),
        }
    }

    fn position(&self, kind: StreamKind) -> &Position {
        self.positions.iter().find(|position| position.kind == kind).expect("the stream is one of `STREAMS`")
    }

    /// Reads one step further towards a time, and notes the messages of the root runs that are `wanted`. A stream that
    /// is ahead of another waits for it, so that a backlog is never in memory all at once.
    pub async fn advance(&mut self, until: Timestamp, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let reached = self.reached();
        let bus = &self.bus;
        // The mutex is never contended. It lets the walks share the runs.
        let runs = &Mutex::new(&mut self.runs);
        let wanted = &wanted;
        let behind = self.positions.iter_mut().filter(|position| position.reached <= reached);
        let walks = behind.map(|position| async move {
            let Position { kind, walk, step, reached, stop } = position;
            let visit = |raw: Raw| {
                *reached = raw.time;
                if let Some(root) = root_in_subject(&raw.subject).filter(|root| wanted(root)).map(id_in_token) {
                    note(bus, lock(runs).entry(root).or_default(), *kind, &raw);
                }
            };
            *stop = walk.advance(bus, until, *step, visit).await?;
            if *stop != Stop::Limit {
                *reached = until;
            }
            Ok(())
        });
        try_join_all(walks.collect::<Vec<_>>()).await.map(drop)
    }

    /// Deletes messages, and succeeds for those that are gone already.
    pub async fn delete(&self, messages: Vec<OldMessage>) -> Result<()> {
        let delete = |message: OldMessage| async move {
            let _permit = DELETES.acquire().await;
            if self.has_reconnected() {
                return Err(broker_error("the connection was lost"));
            }
            self.bus.streams().delete(message.kind, message.sequence).await
        };
        stream::iter(messages).map(delete).buffered(64).try_collect().await
    }

    /// Whether a message is still stored.
    pub async fn still_has(&self, message: OldMessage) -> Result<bool> {
        self.bus.streams().still_has(message.kind, message.sequence, message.time).await
    }
}

fn note(bus: &Bus, run: &mut OldRun, kind: StreamKind, raw: &Raw) {
    let message = OldMessage::new(kind, raw);
    if kind != StreamKind::Index || raw.subject.split('.').nth(3) != Some("run") {
        run.messages.push(message);
        return;
    }
    run.record = bus.index().open(raw).map(|record| Box::new((message, record)));
    run.is_known = true;
    run.check_at = Timestamp::default();
}
