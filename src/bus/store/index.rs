//! The run index: one small record for each run, so that listing runs replays no log. The index is only a cache of what
//! the logs say.

mod preview;

use std::time::Duration;

use async_nats::HeaderMap;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, StreamCopy, broker_error, encode_record};
use crate::bus::nats::subjects::Token;
use crate::bus::{Bus, Log};
use crate::error::Result;
use crate::protocol::{
    Address, Body, Domain, EDITION, EDITION_OF_SCHEDULING, LEADER, Labels, OPERATOR, Payload, Received, TaskBody,
    Timestamp,
};
use crate::run::{ParkedFor, Run, RunStatus};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexRecord {
    pub run_id: String,
    pub root_id: String,
    pub target: String,
    pub status: RunStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// The sequence of the log's first entry, or 0 for a pending run.
    pub first_sequence: u64,
    /// The sequence of the last log entry that this record reflects, or 0 for a pending run.
    pub last_sequence: u64,
    /// For a pending run, the sequence of its TASK in the inbox stream.
    pub message: Option<u64>,
    /// The contract version with which a workflow accepted its input.
    pub received: Option<Received>,
    /// For a run that is parked because no replica takes one of its tasks, the reason why none does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
    /// Whether the run is parked until a sleep ends or a signal comes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// Whether the run has been parked at any time.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_parked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// What the run's calls to models had cost when this was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
    /// For a root run, the start of its input.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_preview: Option<String>,
    /// For a root run, the length of its input as JSON.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_size: Option<u64>,
    /// Whether the run is a part of a replay. Lists, counts and charts leave such runs out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replay: bool,
    /// The edition of the program that wrote this, or 0 for one before [`EDITION_OF_SCHEDULING`].
    #[serde(default)]
    pub edition: u32,
}

impl IndexRecord {
    /// The record of a run whose TASK waits in the leader's inbox, at the sequence `message`.
    pub fn pending(address: &Address, task: &TaskBody, created_at: Timestamp, message: u64) -> Self {
        Self {
            run_id: address.task.clone(),
            root_id: address.root.clone(),
            target: task.run_target().unwrap_or_default().to_owned(),
            created_at,
            updated_at: created_at,
            message: Some(message),
            session: address.session.clone(),
            labels: task.labels.clone(),
            is_replay: task.replay.is_some(),
            edition: EDITION,
            ..Self::default()
        }
        .with_input(&task.input)
    }

    /// The record of a run whose log goes from `first_sequence` to `last_sequence`.
    pub fn of(run: &Run, first_sequence: u64, last_sequence: u64) -> Self {
        let start = &run.start;
        Self {
            run_id: start.run_id.clone(),
            root_id: start.root_id.clone(),
            target: start.target.clone(),
            status: run.status(),
            created_at: start.created_at,
            updated_at: Timestamp::now(),
            first_sequence,
            last_sequence,
            message: None,
            received: start.received.clone(),
            stalled: run.stalled().filter(|_| run.parked_for() == Some(ParkedFor::Replica)).cloned(),
            suspended: run.parked_for() == Some(ParkedFor::Suspension),
            was_parked: run.was_ever_parked(),
            session: start.session.clone(),
            labels: start.labels.clone(),
            finished_at: run.finished.as_ref().map(|finished| finished.at),
            cost: run.usage.cost,
            input_preview: None,
            input_size: None,
            is_replay: start.replay.is_some(),
            edition: EDITION,
        }
        .with_input(&start.input)
    }

    /// An input that is stored in chunks is not read. It has a preview only from the client, which has yet to store it.
    fn with_input(mut self, input: &Payload) -> Self {
        if self.run_id == self.root_id {
            self.input_preview = input.blob().is_none().then(|| preview::of_json(&input.text()));
            self.input_size = Some(input.size());
        }
        self
    }

    /// Whether the run has ended so long before `now` that retention removes it.
    pub fn has_expired(&self, retention: Duration, now: Timestamp) -> bool {
        self.status.is_finished() && self.updated_at + retention <= now
    }

    /// Whether this is from a release that did not index a run's session, labels, end and cost.
    pub fn lacks_details(&self) -> bool {
        self.edition < EDITION_OF_SCHEDULING
    }
}

/// The run index.
#[derive(Clone, Copy)]
pub(crate) struct Index<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn index(&self) -> Index<'_> {
        Index { bus: self }
    }
}

impl Index<'_> {
    /// Writes a run's record, unless the stored record is at least as new. Records are ordered by their position in the
    /// log, and then by the sequence of their TASK. It also posts the run under its session and labels.
    pub async fn put(self, record: &IndexRecord) -> Result<()> {
        let subject = self.bus.subjects.index_record(&record.root_id, &record.run_id);
        let encoded = if record.input_size.is_some() && record.input_preview.is_none() {
            encode_record(&Box::pin(self.with_stored_preview(record)).await?)
        } else {
            encode_record(record)
        };
        let payload = self.bus.seal_in_batch(Domain::Record, &subject, encoded).await;
        let position = |record: &IndexRecord| (record.last_sequence, record.message);
        let is_as_new = |raw: &Raw| self.open(raw).is_some_and(|stored| position(&stored) >= position(record));
        self.put_unless(&subject, payload, is_as_new).await?;
        if record.session.is_some() || !record.labels.is_empty() {
            Box::pin(self.bus.postings().add(record)).await?;
        }
        Ok(())
    }

    /// Keeps the preview that the client has made of a large input.
    async fn with_stored_preview(self, record: &IndexRecord) -> Result<IndexRecord> {
        let stored = self.get(&record.root_id, &record.run_id).await?;
        Ok(IndexRecord { input_preview: stored.and_then(|stored| stored.input_preview), ..record.clone() })
    }

    /// Replaces a started run's record with one of its log as it is now, even if that is older. Returns that run.
    pub async fn rewrite(self, root: &str, run_id: &str) -> Result<Option<Run>> {
        // The record goes first. So if it has kept another owner's write out, the read below sees that owner's entry.
        if self.get(root, run_id).await?.is_some_and(|record| record.last_sequence > 0) {
            self.bus.streams().delete_last(StreamKind::Index, &self.bus.subjects.index_record(root, run_id)).await?;
        }
        let (log, run) = Log::read(self.bus, root, run_id).await?;
        if let Some(run) = &run {
            self.put(&IndexRecord::of(run, log.first, log.last)).await?;
        }
        Ok(run)
    }

    /// If a root run's record [lacks details](IndexRecord::lacks_details), takes them from the run's log or its TASK.
    /// The record stays as it is if neither can be read.
    pub async fn add_details(self, record: &mut IndexRecord) -> Result<()> {
        if !record.lacks_details() {
            return Ok(());
        }
        // The inbox is read before the log, because a leader may take the TASK at any moment.
        if let Some(message) = record.message
            && let Some(Ok(frame)) = self.bus.inboxes().get(message).await?.map(|queued| queued.frame)
            && let Body::Task(task) = frame.body
            && frame.address.task == record.run_id
        {
            record.session = frame.address.session;
            record.labels = task.labels;
            return Ok(());
        }
        match Box::pin(Log::read_indexed(self.bus, &record.run_id, Some(record.clone()))).await {
            Ok((_, Some(run))) => {
                let IndexRecord { session, labels, finished_at, cost, .. } = IndexRecord::of(&run, 0, 0);
                *record = IndexRecord { session, labels, finished_at, cost, ..record.clone() };
                Ok(())
            }
            Err(error) if error.is_retryable() => Err(error),
            Ok((_, None)) | Err(_) => Ok(()),
        }
    }

    /// Replaces the message on a subject of the index stream, unless `keep` returns true for it.
    pub(super) async fn put_unless(self, subject: &str, payload: Bytes, keep: impl Fn(&Raw) -> bool) -> Result<()> {
        let mut after = 0;
        while self.bus.streams().put(subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            let stored = self.bus.streams().get(StreamKind::Index, Query::Last(subject)).await?;
            if stored.as_ref().is_some_and(&keep) {
                break;
            }
            let last_sequence = stored.map_or(0, |raw| raw.sequence);
            if last_sequence == after {
                return Err(broker_error("another write is under way"));
            }
            after = last_sequence;
        }
        Ok(())
    }

    /// Removes the messages of the index stream that match a filter, up to the first that is not old.
    #[cfg(feature = "cli")]
    pub(super) async fn remove_old(self, filter: &str, is_old: impl Fn(Timestamp) -> bool) -> Result<()> {
        let streams = self.bus.streams();
        let mut from = 0;
        while let Some(raw) = streams.get(StreamKind::Index, Query::Next(filter, from)).await?
            && is_old(raw.time)
        {
            from = raw.sequence + 1;
            streams.delete(StreamKind::Index, raw.sequence).await?;
        }
        Ok(())
    }

    pub async fn get(self, root: &str, run: &str) -> Result<Option<IndexRecord>> {
        let subject = self.bus.subjects.index_record(root, run);
        let stored = self.bus.streams().get(StreamKind::Index, Query::Last(&subject)).await?;
        Ok(stored.and_then(|raw| self.open(&raw)))
    }

    /// The record of a run whose root is not known.
    pub async fn find(self, run: &str) -> Result<Option<IndexRecord>> {
        if let Some(record) = self.get(run, run).await? {
            return Ok(Some(record));
        }
        let nested = self.bus.subjects.prefixed(format!("index.nested.*.{}", Token(run)));
        Ok(self.bus.streams().get(StreamKind::Index, Query::Last(&nested)).await?.and_then(|raw| self.open(&raw)))
    }

    /// Up to `limit` root runs that `keep` accepts, most recently changed first. Each comes with its sequence, which as
    /// `before` lists the runs that follow it. The search stops at the first record that was written before `since`.
    pub async fn list(
        self,
        before: Option<u64>,
        since: Timestamp,
        limit: usize,
        keep: impl Fn(&IndexRecord) -> bool,
    ) -> Result<Vec<(u64, IndexRecord)>> {
        let filter = self.bus.subjects.prefixed("index.run.*");
        let state = self.bus.streams().info(StreamKind::Index).await?.state;
        // The broker searches only forwards, so this reads one window of sequences after another, from the end back.
        const MIN_WIDTH: u64 = 64;
        const MAX_WIDTH: u64 = 4096;
        let mut end = before.unwrap_or(u64::MAX).min(state.last_sequence + 1);
        let mut width = MIN_WIDTH;
        let mut page = Vec::new();
        while page.len() < limit && end > state.first_sequence.max(1) {
            let start = end.saturating_sub(width);
            let mut window = Vec::new();
            let mut from = start;
            while let Some(raw) = self.bus.streams().get(StreamKind::Index, Query::Next(&filter, from)).await?
                && raw.sequence < end
            {
                from = raw.sequence + 1;
                window.push(raw);
            }
            end = start;
            width = if window.is_empty() { (width * 2).min(MAX_WIDTH) } else { MIN_WIDTH };
            if window.first().is_some_and(|raw| raw.time < since) {
                window.retain(|raw| raw.time >= since);
                end = 0;
            }
            let records = window.iter().rev().filter_map(|raw| Some((raw.sequence, self.open(raw)?)));
            page.extend(records.filter(|(_, record)| keep(record)));
        }
        page.truncate(limit);
        Ok(page)
    }

    /// The first message about a root run at or after a sequence, with its record unless it is junk. The index is in
    /// the order of last change.
    pub async fn next_from(self, from: u64) -> Result<Option<(Raw, Option<IndexRecord>)>> {
        let found = self
            .bus
            .streams()
            .get(StreamKind::Index, Query::Next(&self.bus.subjects.prefixed("index.run.*"), from))
            .await?;
        Ok(found.map(|raw| (raw.clone(), self.open(&raw))))
    }

    pub async fn copy_in_use(self) -> Result<StreamCopy> {
        self.bus.streams().copy_in_use(StreamKind::Index).await
    }

    /// Whether the index has a record of a root run, or of a run that is nested in it.
    pub async fn has_anything_under(self, root: &str) -> Result<bool> {
        let nested = self.bus.eraser().under("index.nested", root);
        Ok(self.has_anything_for(root).await?
            || self.bus.streams().get(StreamKind::Index, Query::Last(&nested)).await?.is_some())
    }

    pub async fn last_sequence(self) -> Result<u64> {
        Ok(self.bus.streams().info(StreamKind::Index).await?.state.last_sequence)
    }

    /// When the index was last written, by the broker's clock.
    pub async fn last_written_at(self) -> Result<Timestamp> {
        let state = self.bus.streams().info(StreamKind::Index).await?.state;
        Ok(std::time::SystemTime::from(state.last_timestamp).max(std::time::UNIX_EPOCH).into())
    }

    /// Accepts any record from the leader, but from a client only one that says that a run is pending.
    pub(super) fn open(self, raw: &Raw) -> Option<IndexRecord> {
        let pending = |record: &IndexRecord| record.status == RunStatus::Pending && record.last_sequence == 0;
        let (writer, record) = self.bus.streams().open_signed_record(raw).ok()?;
        (writer == LEADER || (writer == OPERATOR && pending(&record))).then_some(record)
    }

    /// Whether a root run's subject holds anything, even a record that cannot be verified here.
    pub async fn has_anything_for(self, root: &str) -> Result<bool> {
        let subject = self.bus.subjects.index_record(root, root);
        Ok(self.bus.streams().get(StreamKind::Index, Query::Last(&subject)).await?.is_some())
    }
}
