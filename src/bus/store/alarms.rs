//! The stored timers of runs that no leader holds: one record for each run, and one for each signal that must wait.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, refused};
use crate::bus::nats::subjects::Store;
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Cancel, LEADER, Timestamp};
use crate::run::UnservedTask;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Alarm {
    /// The run is woken then at the latest.
    pub at: Timestamp,
    pub root_id: String,
    pub run_id: String,
    /// Set if the run has work to go on with. Without it, `at` is its deadline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<Box<Resume>>,
    /// The last entry of the run's log when it was set. An owner that is late replaces no later alarm.
    #[serde(default)]
    pub log_position: u64,
    /// Set if it is to deliver this. It then stands beside the run's own alarm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<Box<Signal>>,
}

/// What a run is told by its parent, or by a child.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Signal {
    Cancel(Cancel),
    ChildMoved(String),
}

impl Alarm {
    pub fn at(at: Timestamp, root: &str, run: &str) -> Self {
        let (root_id, run_id) = (root.to_owned(), run.to_owned());
        Self { at, root_id, run_id, resume: None, log_position: 0, signal: None }
    }

    /// Under a root run, an alarm replaces the one of the same name.
    pub fn name(&self) -> String {
        match self.signal.as_deref() {
            None => self.run_id.clone(),
            Some(Signal::Cancel(_)) => format!("{} is cancelled", self.run_id),
            Some(Signal::ChildMoved(child)) => format!("{child} has moved on"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resume {
    /// Where the run waits for its turn, and the memory that it asks for.
    pub queue: Lane,
    pub bytes: u64,
    pub deadline: Option<Timestamp>,
    /// It is woken sooner if one of these can be taken, or is gone.
    pub untaken: Vec<UnservedTask>,
}

/// How far a reader has come.
#[derive(Default)]
pub(crate) struct AlarmCursor {
    next: u64,
    /// The connection and the stream that `next` counts in.
    store: Option<(Option<Timestamp>, Timestamp)>,
}

pub(crate) struct NewAlarms {
    /// Whether these are all, because the store may not be the one that was read before.
    pub from_the_start: bool,
    /// Each with its sequence.
    pub alarms: Vec<(u64, Alarm)>,
}

/// The stored timers of parked and queued runs.
#[derive(Clone, Copy)]
pub(crate) struct Alarms<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn alarms(&self) -> Alarms<'_> {
        Alarms { bus: self }
    }
}

impl Alarms<'_> {
    pub async fn set(self, alarm: &Alarm) -> Result<()> {
        let subject = self.bus.names.alarm(&alarm.root_id, &alarm.name());
        let is_later = |raw: &crate::bus::Raw| {
            self.bus
                .streams()
                .open_record::<Alarm>(raw, &[LEADER])
                .is_ok_and(|known| known.log_position > alarm.log_position)
        };
        self.bus.index().put_unless(&subject, self.bus.streams().seal_record(&subject, alarm).into(), is_later).await
    }

    pub async fn clear(self, root: &str, run: &str) -> Result<()> {
        self.bus.streams().remove(Store::Index, &self.bus.names.alarm(root, run)).await
    }

    /// Whether nobody has rung or replaced the alarm at a sequence.
    pub async fn is_set(self, sequence: u64) -> Result<bool> {
        Ok(self.bus.streams().get(Store::Index, Query::At(sequence)).await?.is_some())
    }

    /// Removes an alarm that has rung, or leaves the run's deadline in its place. A newer one of the run stays.
    pub async fn finish(self, sequence: u64, deadline: Option<Alarm>) -> Result<()> {
        let Some(alarm) = deadline else { return self.bus.streams().delete(Store::Index, sequence).await };
        let subject = self.bus.names.alarm(&alarm.root_id, &alarm.run_id);
        self.bus
            .streams()
            .put(&subject, self.bus.streams().seal_record(&subject, &alarm), Some(sequence), HeaderMap::new())
            .await
            .map(drop)
    }

    /// The alarms that were set since the last call with this cursor.
    pub async fn read_new(self, cursor: &mut AlarmCursor) -> Result<NewAlarms> {
        let connection = self.bus.link().restored_at;
        let stream = self.bus.streams().stream(Store::Index).await?.get_info().await.map_err(refused)?;
        let (store, end) =
            (Some((connection, std::time::SystemTime::from(stream.created).into())), stream.state.last_sequence);
        let from_the_start = cursor.store != store || end + 1 < cursor.next;
        let from = if from_the_start { 1 } else { cursor.next };
        let filter = self.bus.names.subject("index.alarm.>");
        // As a rule there is none, which one request shows.
        let first =
            if from <= end { self.bus.streams().get(Store::Index, Query::Next(&filter, from)).await? } else { None };
        let stored = match first {
            Some(first) => self.bus.streams().scan_range(Store::Index, &filter, first.sequence, end).await?,
            None => Vec::new(),
        };
        *cursor = AlarmCursor { next: end + 1, store };
        let open = |raw: &crate::bus::Raw| Some((raw.sequence, self.bus.streams().open_record(raw, &[LEADER]).ok()?));
        Ok(NewAlarms { from_the_start, alarms: stored.iter().filter_map(open).collect() })
    }
}
