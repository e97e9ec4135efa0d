//! The index of open approvals and escalations, oldest first. It is only a cache of what the logs say.
//!
//! The first release had no such index, only an *attention mark* on each root run that had asked a person for
//! something. Leaders still write the marks, for clients of that release. Each mark says whether its writer also
//! indexes the run's waits.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, RECORD_FORMAT, Raw, StreamCopy, broker_error, encode_record};
use crate::error::Result;
use crate::protocol::{Domain, LEADER, Sealed, codec};
use crate::run::OpenWait;

/// An attention mark as it is stored: the envelope of a record, with one more field that the first release ignores.
#[derive(Serialize, Deserialize)]
struct StoredMark {
    format: u32,
    /// The id of the root run.
    record: String,
    #[serde(default)]
    indexed: bool,
}

/// Says that a root run, or a run nested in it, has asked a person for something.
pub(crate) struct AttentionMark {
    pub root: String,
    pub is_indexed: bool,
    sequence: u64,
}

/// The index of open approvals and escalations.
#[derive(Clone, Copy)]
pub(crate) struct Waits<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn waits(&self) -> Waits<'_> {
        Waits { bus: self }
    }
}

impl Waits<'_> {
    pub async fn copy_in_use(self) -> Result<StreamCopy> {
        self.bus.streams().copy_in_use(StreamKind::Waits).await
    }

    /// Adds a wait to the index. A wait that is there already keeps its position, but junk on its subject is
    /// overwritten.
    pub async fn put(self, wait: &OpenWait) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.bus.subjects.wait(&wait.root_id, &wait.run_id, wait.number as usize);
        let record = self.bus.seal_in_batch(Domain::Record, &subject, encode_record(wait)).await;
        if streams.put(&subject, record.clone(), Some(0), HeaderMap::new()).await?.is_some() {
            return Ok(());
        }
        let stored = streams.get(StreamKind::Waits, Query::Last(&subject)).await?;
        if stored.and_then(|raw| self.open(&raw)).is_none() {
            streams.put(&subject, record, None, HeaderMap::new()).await?;
        }
        Ok(())
    }

    pub async fn remove(self, root: &str, run: &str, number: usize) -> Result<()> {
        self.bus.streams().delete_last(StreamKind::Waits, &self.bus.subjects.wait(root, run, number)).await
    }

    /// The number of records in the index, or `None` if no leader that indexes waits has run on this broker.
    pub async fn count(self) -> Result<Option<u64>> {
        match self.bus.streams().stream(StreamKind::Waits).await?.get_info().await {
            Ok(stream) => Ok(Some(stream.state.messages)),
            Err(_) if !self.bus.provisioning().has_stream(StreamKind::Waits).await? => Ok(None),
            Err(error) => Err(broker_error(error)),
        }
    }

    /// Up to `limit` records after the sequence `after`, each with its own sequence. Junk is listed as `None`.
    pub async fn list(self, after: u64, limit: usize) -> Result<Vec<(u64, Option<OpenWait>)>> {
        // With any filter other than `>`, nats-server 2.9 examines every subject in a storage block.
        let stored = self.bus.streams().scan(StreamKind::Waits, ">", after.saturating_add(1), limit).await?;
        Ok(stored.iter().map(|raw| (raw.sequence, self.open(raw))).collect())
    }

    fn open(self, raw: &Raw) -> Option<OpenWait> {
        self.bus.streams().open_record(raw, &[LEADER]).ok()
    }

    /// Marks a root run. An existing mark is left as it is, because it may say that the run's waits are not indexed
    /// yet.
    pub async fn mark_attention(self, root: &str) -> Result<()> {
        self.put_mark(root, 0).await
    }

    pub async fn mark_as_indexed(self, mark: &AttentionMark) -> Result<()> {
        self.put_mark(&mark.root, mark.sequence).await
    }

    async fn put_mark(self, root: &str, after: u64) -> Result<()> {
        let subject = self.bus.subjects.attention(root);
        let mark = codec::encode(&StoredMark { format: RECORD_FORMAT, record: root.to_owned(), indexed: true });
        let payload = Sealed::seal(&self.bus.signer(), Domain::Record, &subject, mark);
        self.bus.streams().put(&subject, payload, Some(after), HeaderMap::new()).await?;
        Ok(())
    }

    pub async fn clear_attention(self, root: &str) -> Result<()> {
        self.bus.streams().delete_last(StreamKind::Index, &self.bus.subjects.attention(root)).await
    }

    /// The unfinished root runs that have asked a person for something.
    pub async fn needing_attention(self) -> Result<Vec<AttentionMark>> {
        let filter = self.bus.subjects.prefixed("index.attention.*");
        let Some(first) = self.bus.streams().get(StreamKind::Index, Query::Next(&filter, 0)).await? else {
            return Ok(Vec::new());
        };
        let end = self.bus.streams().info(StreamKind::Index).await?.state.last_sequence;
        let open = |raw: &Raw| {
            let sealed = self.bus.unseal(Domain::Record, raw).ok().filter(|sealed| sealed.signer == LEADER)?;
            let StoredMark { record, indexed, .. } = codec::decode(&sealed.bytes).ok()?;
            Some(AttentionMark { root: record, is_indexed: indexed, sequence: raw.sequence })
        };
        let stored = self.bus.streams().scan_range(StreamKind::Index, &filter, first.sequence..=end, Some).await?;
        Ok(stored.iter().filter_map(open).collect())
    }
}
