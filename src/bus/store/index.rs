//! The run index: one small record for each run, so that listing replays no log. The logs remain the truth.

use async_nats::HeaderMap;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, encode_record, refused};
use crate::bus::nats::subjects::{Store, Token};
use crate::error::Result;
use crate::protocol::{Domain, LEADER, OPERATOR, Received, Timestamp};
use crate::run::RunStatus;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexRecord {
    pub run_id: String,
    pub root_id: String,
    pub target: String,
    pub status: RunStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// Where the log begins, and the entry that this record reflects. Both are 0 for a pending run.
    pub first_sequence: u64,
    pub last_sequence: u64,
    /// For a pending run: where its TASK is in the inbox stream.
    pub message: Option<u64>,
    /// The version of its input that a workflow accepted.
    pub received: Option<Received>,
    /// For a run that is parked because nobody takes a task: why nobody does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stalled: Option<String>,
}

impl IndexRecord {
    pub fn pending(root_id: &str, run_id: &str, target: &str, created_at: Timestamp, message: u64) -> Self {
        Self {
            run_id: run_id.to_owned(),
            root_id: root_id.to_owned(),
            target: target.to_owned(),
            status: RunStatus::Pending,
            created_at,
            updated_at: created_at,
            first_sequence: 0,
            last_sequence: 0,
            message: Some(message),
            received: None,
            stalled: None,
        }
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
    /// Writes a run's record, unless the index has one that reflects as much of the log, or a later TASK.
    pub async fn put(self, listing: &IndexRecord) -> Result<()> {
        let subject = self.bus.names.listing(&listing.root_id, &listing.run_id);
        let payload = self.bus.seal_with_others(Domain::Record, &subject, encode_record(listing)).await;
        let position = |listing: &IndexRecord| (listing.last_sequence, listing.message);
        let is_later = |raw: &Raw| self.open(raw).is_some_and(|known| position(&known) >= position(listing));
        self.put_unless(&subject, payload, is_later).await
    }

    /// Replaces the record of a subject, unless that is one to keep.
    pub(super) async fn put_unless(self, subject: &str, payload: Bytes, keep: impl Fn(&Raw) -> bool) -> Result<()> {
        let mut after = 0;
        while self.bus.streams().put(subject, payload.clone(), Some(after), HeaderMap::new()).await?.is_none() {
            let stored = self.bus.streams().get(Store::Index, Query::Last(subject)).await?;
            match &stored {
                Some(raw) if keep(raw) => break,
                _ if stored.as_ref().map_or(0, |raw| raw.sequence) == after => {
                    return Err(refused("another write is under way"));
                }
                _ => after = stored.map_or(0, |raw| raw.sequence),
            }
        }
        Ok(())
    }

    pub async fn get(self, root: &str, run: &str) -> Result<Option<IndexRecord>> {
        Ok(self
            .bus
            .streams()
            .get(Store::Index, Query::Last(&self.bus.names.listing(root, run)))
            .await?
            .and_then(|raw| self.open(&raw)))
    }

    /// The record of a run whose root is not known.
    pub async fn find(self, run: &str) -> Result<Option<IndexRecord>> {
        if let Some(listing) = self.get(run, run).await? {
            return Ok(Some(listing));
        }
        let nested = self.bus.names.subject(format!("index.nested.*.{}", Token(run)));
        Ok(self.bus.streams().get(Store::Index, Query::Last(&nested)).await?.and_then(|raw| self.open(&raw)))
    }

    /// Root runs, the one that changed last first, each with the cursor that lists those after it.
    pub async fn list(
        self,
        before: Option<u64>,
        limit: usize,
        keep: impl Fn(&IndexRecord) -> bool,
    ) -> Result<Vec<(u64, IndexRecord)>> {
        let filter = self.bus.names.subject("index.run.*");
        let state = self.bus.streams().stream(Store::Index).await?.get_info().await.map_err(refused)?.state;
        // The broker searches only forwards, so this reads one window after another, going back.
        let (mut end, mut width, mut page) = (before.unwrap_or(u64::MAX).min(state.last_sequence + 1), 64, Vec::new());
        while page.len() < limit && end > state.first_sequence.max(1) {
            let (start, mut window) = (end.saturating_sub(width), Vec::new());
            let mut from = start;
            while let Some(raw) =
                self.bus.streams().get(Store::Index, Query::Next(&filter, from)).await?.filter(|raw| raw.sequence < end)
            {
                from = raw.sequence + 1;
                window.push(raw);
            }
            (end, width) = (start, if window.is_empty() { (width * 2).min(4096) } else { 64 });
            let listings = window.iter().rev().filter_map(|raw| Some((raw.sequence, self.open(raw)?)));
            page.extend(listings.filter(|(_, listing)| keep(listing)));
        }
        page.truncate(limit);
        Ok(page)
    }

    /// The first root run at or after a sequence, going by when it last changed.
    pub async fn next_from(self, from: u64) -> Result<Option<(Raw, Option<IndexRecord>)>> {
        let found =
            self.bus.streams().get(Store::Index, Query::Next(&self.bus.names.subject("index.run.*"), from)).await?;
        Ok(found.map(|raw| (raw.clone(), self.open(&raw))))
    }

    /// When the index was last written, by the broker's clock.
    pub async fn last_written_at(self) -> Result<Timestamp> {
        let state = self.bus.streams().stream(Store::Index).await?.get_info().await.map_err(refused)?.state;
        Ok(std::time::SystemTime::from(state.last_timestamp).max(std::time::UNIX_EPOCH).into())
    }

    /// A client may say only that a run is pending.
    fn open(self, raw: &Raw) -> Option<IndexRecord> {
        let pending = |listing: &IndexRecord| listing.status == RunStatus::Pending && listing.last_sequence == 0;
        let (writer, listing) = self.bus.streams().open_signed_record(raw).ok()?;
        (writer == LEADER || (writer == OPERATOR && pending(&listing))).then_some(listing)
    }

    /// Removes everything under a root run. The logs go after what they point at, and the run's record goes last,
    /// so that a sweep that is cut short finds it again.
    pub async fn remove_run(self, root: &str) -> Result<()> {
        let under = |kind: &str| self.bus.names.subject(format!("{kind}.{}.>", Token(root)));
        let parts = [
            (Store::Results, under("result")),
            (Store::Results, under("note")),
            (Store::Blobs, under("blob")),
            (Store::Index, under("index.nested")),
            (Store::Index, under("index.alarm")),
            (Store::Index, self.bus.names.attention(root)),
            (Store::Log, under("log")),
            (Store::Index, self.bus.names.listing(root, root)),
        ];
        for (store, filter) in parts {
            self.bus.streams().purge(store, filter).await?;
        }
        Ok(())
    }
}
