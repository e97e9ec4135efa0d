//! Removing what a run has stored, for retention and for `muster forget`. [`STORED_UNDER_ROOT`] is the one list of it.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::index::IndexRecord;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Raw, broker_error};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Body, Frame, LEADER, Sealed};

/// The subjects `PREFIX.ROOT.>` that hold a run's data, apart from its logs. Each has its stream, its prefix, and the
/// name under which `muster forget` counts its messages, if it does.
const STORED_UNDER_ROOT: &[(StreamKind, &str, Option<&str>)] = &[
    (StreamKind::Results, "result", Some("results")),
    (StreamKind::Results, "note", Some("checkpoints")),
    (StreamKind::Blobs, "blob", Some("chunks")),
    (StreamKind::Index, "index.nested", Some("nested_runs")),
    (StreamKind::Index, "index.alarm", None),
];

/// For each stream that holds parts of runs, a sequence below which no newer run has stored anything.
#[derive(Clone, Copy)]
pub(crate) struct StreamEnds {
    pub(super) results: u64,
    pub(super) blobs: u64,
    pub(super) index: u64,
    pub(super) log: u64,
}

/// How many things of each kind were removed. A kind of which there were none is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Removed(pub BTreeMap<String, u64>);

impl Removed {
    pub fn add(&mut self, kind: &str, count: u64) {
        if count > 0 {
            *self.0.entry(kind.to_owned()).or_default() += count;
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (kind, count) in other.0 {
            self.add(&kind, count);
        }
    }
}

/// A frame in an inbox that belongs to a run.
pub(crate) struct QueuedForRun {
    pub sequence: u64,
    pub root: String,
    /// The nested run that the frame would start, if it is such a TASK.
    pub starts: Option<String>,
}

/// Removes runs. Every method is safe to repeat, and for several leaders to call at once.
#[derive(Clone, Copy)]
pub(crate) struct Eraser<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn eraser(&self) -> Eraser<'_> {
        Eraser { bus: self }
    }
}

impl Eraser<'_> {
    /// Where the streams end now.
    pub async fn ends(self) -> Result<StreamEnds> {
        let end = async |kind| self.bus.streams().info(kind).await.map(|info| info.state.last_sequence + 1);
        Ok(StreamEnds {
            results: end(StreamKind::Results).await?,
            blobs: end(StreamKind::Blobs).await?,
            index: end(StreamKind::Index).await?,
            log: end(StreamKind::Log).await?,
        })
    }

    /// Removes everything that is stored under a root run below `ends`, and any tombstones too. Another leader may have
    /// done so already, and a new run may have the id by now.
    pub async fn remove_run(self, root: &str, ends: StreamEnds) -> Result<()> {
        let end_of = |kind| match kind {
            StreamKind::Results => Some(ends.results),
            StreamKind::Blobs => Some(ends.blobs),
            StreamKind::Index => Some(ends.index),
            _ => Some(ends.log),
        };
        self.remove_run_below(root, end_of).await.map(drop)
    }

    /// Removes everything that is stored under a root run but the tombstones. `tombstone` is the sequence of the root
    /// run's own, which is written before those of its nested runs.
    pub async fn erase_run(self, root: &str, tombstone: u64) -> Result<Removed> {
        // A wait is normally removed when it closes, but one may have been left behind, with its payload.
        self.purge(StreamKind::Waits, &self.under("wait", root), None).await?;
        let batches = self.purge(StreamKind::Text, &self.under("text", root), None).await?;
        let mut removed = self.remove_run_below(root, |kind| (kind == StreamKind::Log).then_some(tombstone)).await?;
        self.bus.postings().remove(root).await?;
        removed.add("chunks", batches);
        Ok(removed)
    }

    /// The logs are removed after the data that they refer to. The run's index record is removed last, so that the run
    /// is found again after an interruption.
    async fn remove_run_below(self, root: &str, end_of: impl Fn(StreamKind) -> Option<u64>) -> Result<Removed> {
        let mut removed = Removed::default();
        for (kind, prefix, name) in STORED_UNDER_ROOT {
            let count = self.purge(*kind, &self.under(prefix, root), end_of(*kind)).await?;
            if let Some(name) = name {
                removed.add(name, count);
            }
        }
        let index_end = end_of(StreamKind::Index);
        self.purge(StreamKind::Index, &self.bus.subjects.attention(root), index_end).await?;
        let entries = self.purge(StreamKind::Log, &self.under("log", root), end_of(StreamKind::Log)).await?;
        removed.add("log_entries", entries);
        self.purge(StreamKind::Index, &self.bus.subjects.index_record(root, root), index_end).await?;
        Ok(removed)
    }

    /// Removes what a nested run has logged between its root run's tombstone and its own.
    pub async fn erase_log(self, root: &str, run: &str, tombstone: u64) -> Result<u64> {
        self.purge(StreamKind::Log, &self.bus.subjects.log(root, run), Some(tombstone)).await
    }

    /// The index records of the runs that are nested in a root run.
    pub async fn nested_records(self, root: &str) -> Result<Vec<IndexRecord>> {
        let streams = self.bus.streams();
        let stored = streams.scan(StreamKind::Index, &self.under("index.nested", root), 0, usize::MAX).await?;
        Ok(stored.iter().filter_map(|raw| streams.open_record(raw, &[LEADER]).ok()).collect())
    }

    /// The runs under a root run that have a log entry or a tombstone after a sequence, each with how many it has.
    pub async fn logged_after(self, root: &str, sequence: u64) -> Result<BTreeMap<String, usize>> {
        let stored =
            self.bus.streams().scan(StreamKind::Log, &self.under("log", root), sequence + 1, usize::MAX).await?;
        let mut counts = BTreeMap::new();
        for raw in stored {
            *counts.entry(id_in_token(raw.subject.rsplit('.').next().unwrap_or_default())).or_default() += 1;
        }
        Ok(counts)
    }

    /// The frames in any inbox that belong to one of these root runs.
    pub async fn queued_for_runs(self, roots: &BTreeSet<String>) -> Result<Vec<QueuedForRun>> {
        let describe = |raw: &Raw| {
            let Frame { address, body, to, .. } = unverified_frame(raw)?;
            let starts = (to == LEADER && matches!(body, Body::Task(_))).then_some(address.task);
            let starts = starts.filter(|run| *run != address.root);
            roots.contains(&address.root).then_some(QueuedForRun { sequence: raw.sequence, root: address.root, starts })
        };
        self.search(StreamKind::Inbox, describe).await
    }

    /// The sequences of these messages between agents, as far as they are in an inbox.
    pub async fn queued_messages(self, ids: &BTreeSet<String>) -> Result<Vec<u64>> {
        let sequence_if_wanted = |raw: &Raw| match unverified_frame(raw)?.body {
            Body::Message(message) if ids.contains(&message.id) => Some(raw.sequence),
            _ => None,
        };
        self.search(StreamKind::Inbox, sequence_if_wanted).await
    }

    pub async fn remove_from_inbox(self, sequence: u64) -> Result<()> {
        self.bus.streams().delete(StreamKind::Inbox, sequence).await
    }

    /// Reads a whole stream, and keeps only what `select` returns. This is for streams whose subjects name no run.
    pub(super) async fn search<T>(self, kind: StreamKind, select: impl Fn(&Raw) -> Option<T>) -> Result<Vec<T>> {
        let state = self.bus.streams().info(kind).await?.state;
        if state.messages == 0 {
            return Ok(Vec::new());
        }
        // With any filter other than `>`, nats-server 2.9 examines every subject in a storage block.
        self.bus.streams().scan_range(kind, ">", state.first_sequence..=state.last_sequence, |raw| select(&raw)).await
    }

    /// Removes the messages that match a filter, or only those `below` a sequence. Returns how many there were.
    ///
    /// When a purge empties a storage block, nats-server 2.9 may skip the next block. So it is repeated until it finds
    /// nothing.
    pub(super) async fn purge(self, kind: StreamKind, filter: &str, below: Option<u64>) -> Result<u64> {
        let stream = self.bus.streams().stream(kind).await?;
        let mut total = 0;
        loop {
            let purged = match below {
                // The broker takes these to mean "all".
                Some(0 | 1) => return Ok(0),
                Some(sequence) => stream.purge().filter(filter).sequence(sequence).await,
                None => stream.purge().filter(filter).await,
            };
            match purged.map_err(broker_error)?.purged {
                0 => return Ok(total),
                count => total += count,
            }
        }
    }

    /// The filter for the subjects `PREFIX.ROOT.…`.
    pub(super) fn under(self, prefix: &str, root: &str) -> String {
        self.bus.subjects.prefixed(format_args!("{prefix}.{}.>", Token(root)))
    }
}

/// The token of the root run under which a message is stored, if it is one of the messages that expire with a run.
#[cfg(feature = "cli")]
pub(super) fn root_in_subject(subject: &str) -> Option<&str> {
    let rest = subject.splitn(3, '.').nth(2)?;
    let listed = STORED_UNDER_ROOT.iter().map(|(_, prefix, _)| *prefix);
    let mut prefixes = listed.chain(["log", "index.run", "index.attention"]);
    let root = prefixes.find_map(|prefix| rest.strip_prefix(prefix)?.strip_prefix('.'))?.split('.').next()?;
    // A session has its chunks under a root that begins with a control character.
    let may_be_session = root.starts_with("%0");
    (!may_be_session || super::sessions::session_of_root(&id_in_token(root)).is_none()).then_some(root)
}

/// The id that a token of a subject stands for.
pub(super) fn id_in_token(token: &str) -> String {
    percent_decode_str(token).decode_utf8_lossy().into_owned()
}

/// A frame that names a run may hold that run's data, whoever has signed it.
pub(super) fn unverified_frame(raw: &Raw) -> Option<Frame> {
    Frame::decode(&Sealed::unverified(&raw.payload).ok()?.bytes).ok()
}
