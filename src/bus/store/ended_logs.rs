//! Lists of the logs that retention is about to remove, of runs that were parked at some time.
//!
//! A killed broker forgets some of its latest deletes, but not its writes. It may bring back the beginning of such a
//! log, which then looks like that of a run that still waits. Only these lists tell the two apart.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::error::Result;
use crate::protocol::{LEADER, Timestamp, new_id};

/// A broker has written a delete to disk within two minutes.
const KEPT_FOR: Duration = Duration::from_secs(600);
/// This many fit into one message.
const MAX_PER_LIST: usize = 8192;

/// The sequence of a log's first entry, and when its run was created. A stream that was made again reuses sequences.
pub(crate) type LogId = (u64, Timestamp);

#[derive(Serialize, Deserialize)]
struct List {
    logs: Vec<LogId>,
}

#[derive(Clone, Copy)]
pub(crate) struct EndedLogs<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn ended_logs(&self) -> EndedLogs<'_> {
        EndedLogs { bus: self }
    }
}

impl EndedLogs<'_> {
    pub async fn add(self, logs: &[LogId]) -> Result<()> {
        for logs in logs.chunks(MAX_PER_LIST) {
            self.bus.streams().put_record(&self.subject(&new_id()), &List { logs: logs.to_vec() }).await?;
        }
        Ok(())
    }

    pub async fn all(self) -> Result<BTreeSet<LogId>> {
        let streams = self.bus.streams();
        let stored = streams.scan(StreamKind::Index, &self.subject("*"), 0, usize::MAX).await?;
        let lists = stored.iter().filter_map(|raw| streams.open_record::<List>(raw, &[LEADER]).ok());
        Ok(lists.flat_map(|list| list.logs).collect())
    }

    /// Removes the lists whose deletes the broker can no longer forget.
    pub async fn remove_old(self, now: Timestamp) -> Result<()> {
        self.bus.index().remove_old(&self.subject("*"), |time| time + KEPT_FOR <= now).await
    }

    fn subject(self, id: &str) -> String {
        self.bus.subjects.prefixed(format_args!("index.ended.{id}"))
    }
}
