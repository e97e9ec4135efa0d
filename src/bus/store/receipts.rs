//! Receipts: the leader's answers to FORGET requests.
//!
//! A receipt is *recent* at first. Retention then erases its runs once more, and *settles* it. When a settled receipt
//! is older than `limits.retention`, it is removed together with the tombstones of its runs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::erase::Removed;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::LEADER;

/// What the leader has done about one request. It holds ids and counts, and nothing that a run was given or has made.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Receipt {
    pub request: String,
    /// The runs that have a tombstone now.
    pub runs: BTreeSet<String>,
    /// The runs that were left as they are, because they or their nested runs have not ended.
    pub unfinished: BTreeSet<String>,
    pub is_session_erased: bool,
    pub removed: Removed,
    /// The agents that have kept one of the runs' messages as a memory.
    pub remembered_by: BTreeSet<String>,
    /// The runs that agents have started because of the runs' messages.
    pub started_runs: BTreeSet<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum ReceiptStage {
    Recent,
    Settled,
}

/// The store of receipts.
#[derive(Clone, Copy)]
pub(crate) struct Receipts<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn receipts(&self) -> Receipts<'_> {
        Receipts { bus: self }
    }
}

impl Receipts<'_> {
    pub async fn put(self, stage: ReceiptStage, receipt: &Receipt) -> Result<()> {
        self.bus.streams().put_record(&self.subject(stage, Token(&receipt.request)), receipt).await
    }

    /// The stages are read in their order, because a receipt is stored as settled before the recent one is removed.
    pub async fn get(self, request: &str) -> Result<Option<Receipt>> {
        for stage in [ReceiptStage::Recent, ReceiptStage::Settled] {
            let subject = self.subject(stage, Token(request));
            let stored = self.bus.streams().get(StreamKind::Index, Query::Last(&subject)).await?;
            if let Some(receipt) = stored.and_then(|raw| self.open(&raw)) {
                return Ok(Some(receipt));
            }
        }
        Ok(None)
    }

    /// The first message of a stage at or after a sequence, with its receipt unless it is junk.
    pub async fn next_from(self, stage: ReceiptStage, from: u64) -> Result<Option<(Raw, Option<Receipt>)>> {
        let found = self.bus.streams().get(StreamKind::Index, Query::Next(&self.subject(stage, "*"), from)).await?;
        Ok(found.map(|raw| (raw.clone(), self.open(&raw))))
    }

    pub async fn remove(self, sequence: u64) -> Result<()> {
        self.bus.streams().delete(StreamKind::Index, sequence).await
    }

    fn open(self, raw: &Raw) -> Option<Receipt> {
        self.bus.streams().open_record(raw, &[LEADER]).ok()
    }

    fn subject(self, stage: ReceiptStage, request: impl std::fmt::Display) -> String {
        let stage = match stage {
            ReceiptStage::Recent => "recent",
            ReceiptStage::Settled => "settled",
        };
        self.bus.subjects.prefixed(format_args!("index.receipt.{stage}.{request}"))
    }
}
