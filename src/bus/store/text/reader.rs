//! Reads the text of all the tasks under one root run, in the order in which it was stored.

use tokio::time::Instant;

use super::{Batch, is_unsupported};
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::store::erase::id_in_token;
use crate::error::Result;
use crate::protocol::{Address, Cause, Refusal, Timestamp};

/// The last batch that a watcher has had. The time tells it from another that has its sequence in a restored broker.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TextPosition {
    pub sequence: u64,
    pub stored_at: Timestamp,
}

/// A batch that `agent` has signed. Only the run's log can tell whether that agent was given the task.
pub(crate) struct StoredBatch {
    pub run: String,
    pub agent: String,
    pub task: String,
    pub batch: Batch,
    pub position: TextPosition,
}

/// Call [`Self::look`] whenever there may be new text, and then [`Self::peek`] and [`Self::advance`] until there is no
/// more. All are safe to cancel.
pub(crate) struct TextReader {
    bus: Bus,
    filter: String,
    position: Option<TextPosition>,
    /// No batch of the run up to this sequence is unread. It moves on even if the run has no text, because nats-server
    /// 2.9 examines every subject from there to the end of the stream.
    read_through: u64,
    /// Where the stream ended at the last `look`.
    end: u64,
    /// The `Link::since` of the connection on which `position` was found to hold.
    checked_on: Option<Instant>,
    skips_earlier: bool,
    is_denied: bool,
    /// Whether the broker has lost batches that the watcher has had, so that the reader has gone back to the start.
    pub is_rewound: bool,
}

impl TextReader {
    pub fn new(bus: &Bus, root: &str) -> Self {
        Self {
            bus: bus.clone(),
            filter: bus.eraser().under("text", root),
            position: None,
            read_through: 0,
            end: 0,
            checked_on: None,
            skips_earlier: false,
            is_denied: false,
            is_rewound: false,
        }
    }

    /// Reads only the text of one task.
    #[cfg(feature = "cli")]
    pub fn of_task(bus: &Bus, agent: &str, address: &Address) -> Self {
        Self { filter: bus.subjects.text(agent, address), ..Self::new(bus, &address.root) }
    }

    #[cfg(feature = "cli")]
    pub fn resume_after(&mut self, position: Option<TextPosition>) {
        self.position = position;
    }

    /// Leaves out what is stored at the first `look`.
    #[cfg(feature = "cli")]
    pub fn skip_earlier(&mut self) {
        self.skips_earlier = true;
    }

    /// Finds out where the stream ends now.
    pub async fn look(&mut self) -> Result<()> {
        if self.is_denied {
            return Ok(());
        }
        let connection = self.bus.link().since;
        let state = match self.bus.streams().info(StreamKind::Text).await {
            Ok(info) => info.state,
            Err(_) if is_unsupported(&self.bus).await => {
                // A denied request takes seconds to fail, so it is not made again.
                self.is_denied = self.bus.health.has(crate::bus::HealthIssue::Permission);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        if self.checked_on != Some(connection) {
            if let Some(TextPosition { sequence, stored_at }) = self.position
                && sequence >= state.first_sequence
                && !self.bus.streams().still_has(StreamKind::Text, sequence, stored_at).await?
            {
                self.position = None;
                self.is_rewound = true;
            }
            self.read_through = self.position.map_or(0, |position| position.sequence);
            self.checked_on = Some(connection);
        }
        self.end = if state.messages == 0 { 0 } else { state.last_sequence };
        if std::mem::take(&mut self.skips_earlier) {
            self.read_through = self.end;
        }
        Ok(())
    }

    /// The next batch, as far as the last `look` has seen.
    pub async fn peek(&mut self) -> Result<Option<StoredBatch>> {
        while self.read_through < self.end {
            let found =
                self.bus.streams().get(StreamKind::Text, Query::Next(&self.filter, self.read_through + 1)).await?;
            if self.checked_on != Some(self.bus.link().since) {
                self.look().await?;
                continue;
            }
            let Some(raw) = found else { break };
            match self.open(&raw) {
                Ok(stored) => return Ok(Some(stored)),
                Err(refusal) => self.bus.dead_letters().record_junk(&raw, &refusal).await,
            }
            self.read_through = raw.sequence;
        }
        self.read_through = self.read_through.max(self.end);
        Ok(None)
    }

    pub fn advance(&mut self, position: TextPosition) {
        self.position = Some(position);
        self.read_through = position.sequence;
    }

    fn open(&self, raw: &Raw) -> Result<StoredBatch, Refusal> {
        let ["muster", _system, "text", _root, run, agent, task] = raw.subject.split('.').collect::<Vec<_>>()[..]
        else {
            return Err(Refusal::new(Cause::NotAllowed, "this is not the subject of a task's text"));
        };
        Ok(StoredBatch {
            batch: self.bus.streams().open_record(raw, &[agent])?,
            run: id_in_token(run),
            agent: agent.to_owned(),
            task: id_in_token(task),
            position: TextPosition { sequence: raw.sequence, stored_at: raw.time },
        })
    }
}
