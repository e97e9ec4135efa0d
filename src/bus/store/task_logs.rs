//! Task logs: what a handler has printed, and where it has failed.
//!
//! An attempt has one only if there is something to keep. It is a note of the attempt's agent, so it never passes
//! through a leader or a run's log, and it is removed with its run.

use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::error::Result;
use crate::protocol::{Address, Timestamp};

const NOTE: &str = "log";
const VERSION: u32 = 1;
/// An attempt with more starts keeps the logs of its last ones. With this limit, a record fits one NATS message.
const MAX_STARTS: usize = 8;

/// The log of one start of a handler. It is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StartLog {
    /// The number of the attempt as the handler saw it, which does not count suspensions.
    pub attempt: u32,
    pub replica: String,
    pub ended_at: Timestamp,
    pub ended: String,
    pub printed: String,
    /// Whether the handler printed more before that.
    pub truncated: bool,
    pub traceback: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    starts: Vec<StartLog>,
}

/// The logs of all attempts.
#[derive(Clone, Copy)]
pub(crate) struct TaskLogs<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn task_logs(&self) -> TaskLogs<'_> {
        TaskLogs { bus: self }
    }
}

impl TaskLogs<'_> {
    /// The logs of an attempt's starts, oldest first. `agent` is the agent to which the task was sent.
    pub async fn get(self, agent: &str, address: &Address) -> Result<Vec<StartLog>> {
        let record: Option<Record> = self.bus.notes().get_of(agent, address, NOTE).await?;
        Ok(record.map(|record| record.starts).unwrap_or_default())
    }

    /// Replaces the logs of one of this identity's attempts.
    pub async fn put(self, address: &Address, starts: &[StartLog]) -> Result<()> {
        let starts = starts[starts.len().saturating_sub(MAX_STARTS)..].to_vec();
        self.bus.notes().put(address, NOTE, &Record { version: VERSION, starts }).await
    }
}
