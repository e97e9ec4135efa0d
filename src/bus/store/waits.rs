//! The index of open approvals and escalations, oldest first. The logs remain the truth.
//!
//! The first release had only a mark on each root run that had asked a person for something. Marks are still written,
//! for its clients, and each says whether its writer also indexes the waits.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, RECORD_FORMAT, Raw, refused};
use crate::bus::nats::subjects::Store;
use crate::error::Result;
use crate::protocol::{Domain, LEADER, Sealed, codec};
use crate::run::OpenWait;

#[derive(Serialize, Deserialize)]
struct StoredMark {
    format: u32,
    /// The root run.
    record: String,
    #[serde(default)]
    indexed: bool,
}

pub(crate) struct Mark {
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
    /// A wait that is indexed already keeps its place.
    pub async fn put(self, wait: &OpenWait) -> Result<()> {
        let subject = self.bus.names.wait(&wait.root_id, &wait.run_id, wait.number as usize);
        let record =
            self.bus.seal_with_others(Domain::Record, &subject, crate::bus::nats::streams::encode_record(wait)).await;
        if self.bus.streams().put(&subject, record.clone(), Some(0), HeaderMap::new()).await?.is_none()
            && self
                .bus
                .streams()
                .get(Store::Waits, Query::Last(&subject))
                .await?
                .and_then(|raw| self.open(&raw))
                .is_none()
        {
            self.bus.streams().put(&subject, record, None, HeaderMap::new()).await?;
        }
        Ok(())
    }

    pub async fn remove(self, root: &str, run: &str, number: usize) -> Result<()> {
        self.bus.streams().remove(Store::Waits, &self.bus.names.wait(root, run, number)).await
    }

    /// `None` if no leader that indexes waits has run on this broker.
    pub async fn count(self) -> Result<Option<u64>> {
        match self.bus.streams().stream(Store::Waits).await?.get_info().await {
            Ok(stream) => Ok(Some(stream.state.messages)),
            Err(_) if !self.bus.provisioning().has_stream(Store::Waits).await? => Ok(None),
            Err(error) => Err(refused(error)),
        }
    }

    /// Up to `limit` records from those after a sequence, each with its own. One that does not verify has no wait.
    pub async fn list(self, after: u64, limit: usize) -> Result<Vec<(u64, Option<OpenWait>)>> {
        // For any other filter, nats-server 2.9 looks at every subject in a block.
        let stored = self.bus.streams().scan(Store::Waits, ">", after.saturating_add(1), limit).await?;
        Ok(stored.iter().map(|raw| (raw.sequence, self.open(raw))).collect())
    }

    fn open(self, raw: &Raw) -> Option<OpenWait> {
        self.bus.streams().open_record(raw, &[LEADER]).ok()
    }

    /// A mark that is there stays, since its waits may have yet to be indexed.
    pub async fn mark_attention(self, root: &str) -> Result<()> {
        self.put_mark(root, 0).await
    }

    pub async fn mark_as_indexed(self, mark: &Mark) -> Result<()> {
        self.put_mark(&mark.root, mark.sequence).await
    }

    async fn put_mark(self, root: &str, after: u64) -> Result<()> {
        let subject = self.bus.names.attention(root);
        let mark = codec::encode(&StoredMark { format: RECORD_FORMAT, record: root.to_owned(), indexed: true });
        self.bus
            .streams()
            .put(
                &subject,
                Sealed::seal(&self.bus.signer(), Domain::Record, &subject, mark),
                Some(after),
                HeaderMap::new(),
            )
            .await
            .map(drop)
    }

    pub async fn clear_attention(self, root: &str) -> Result<()> {
        self.bus.streams().remove(Store::Index, &self.bus.names.attention(root)).await
    }

    /// The unfinished root runs that have asked a person for something.
    pub async fn needing_attention(self) -> Result<Vec<Mark>> {
        let filter = self.bus.names.subject("index.attention.*");
        let Some(first) = self.bus.streams().get(Store::Index, Query::Next(&filter, 0)).await? else {
            return Ok(Vec::new());
        };
        let end = self.bus.streams().stream(Store::Index).await?.get_info().await.map_err(refused)?.state.last_sequence;
        let open = |raw: &Raw| {
            let sealed = self.bus.unseal(Domain::Record, raw).ok().filter(|sealed| sealed.signer == LEADER)?;
            let StoredMark { record, indexed, .. } = codec::decode(&sealed.bytes).ok()?;
            Some(Mark { root: record, is_indexed: indexed, sequence: raw.sequence })
        };
        Ok(self
            .bus
            .streams()
            .scan_range(Store::Index, &filter, first.sequence, end)
            .await?
            .iter()
            .filter_map(open)
            .collect())
    }
}
