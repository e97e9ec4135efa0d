//! Alarms: the stored timers of parked and queued runs. Each such run has one record. A notice that did not fit into
//! the leader's control lane is stored as a further alarm, and sent later. So is the guard of a claim.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::{Bus, TicketHolder};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Cancel, KeyNotice, LEADER, SignalBody, Timestamp};
use crate::run::UnservedTask;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Alarm {
    /// The latest time at which the run is woken.
    pub at: Timestamp,
    pub root_id: String,
    pub run_id: String,
    /// Set if the run has work to continue with. Otherwise `at` is the run's deadline, or the time of `joins`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<Box<Resume>>,
    /// The sequence of the last log entry when the alarm was set. It keeps a superseded owner from replacing a newer
    /// alarm.
    #[serde(default)]
    pub log_position: u64,
    /// Set if the alarm's job is to deliver this notice. Such an alarm does not replace the run's own.
    #[serde(rename = "signal", default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<Box<ControlNotice>>,
    /// Set if the run is delayed, and joins the queue of a key at `at`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joins: Option<Box<DueTicket>>,
    /// Set if the alarm's job is to check on the run's claim under this inbox message. It does not replace the run's
    /// own either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guards: Option<u64>,
}

/// The ticket that a delayed run gets when its alarm fires.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct DueTicket {
    /// The digest of the key.
    pub key: String,
    pub holder: TicketHolder,
    /// The run's seed, by which the run finds the same ticket.
    pub seed: String,
    /// The sequence of the run's TASK.
    pub submitted: u64,
}

/// A notice to a run from a run around it, inside it, or with the same key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ControlNotice {
    Cancel(Cancel),
    /// The nested run with this id has moved on, so its parent should look at it again.
    ChildMoved(String),
    /// A message about a signal. `id` tells it from every other under the same root run.
    Signal {
        id: String,
        body: SignalBody,
    },
    Key(KeyNotice),
}

impl Alarm {
    pub fn at(at: Timestamp, root: &str, run: &str) -> Self {
        let (root_id, run_id) = (root.to_owned(), run.to_owned());
        Self { at, root_id, run_id, resume: None, log_position: 0, notice: None, joins: None, guards: None }
    }

    /// The last token of the alarm's subject. An alarm replaces one with the same name and the same root run.
    pub fn name(&self) -> String {
        match self.notice.as_deref() {
            None => self.guards.map_or_else(|| self.run_id.clone(), |message| format!("claim under {message}")),
            Some(ControlNotice::Cancel(_)) => format!("{} is cancelled", self.run_id),
            Some(ControlNotice::ChildMoved(child)) => format!("{child} has moved on"),
            Some(ControlNotice::Signal { id, .. }) => format!("signal {id}"),
            Some(ControlNotice::Key(notice)) => format!("ticket {} is at the front", notice.sequence),
        }
    }
}

/// How a run continues when its alarm fires.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resume {
    /// The queue in which the run waits for its turn.
    pub queue: Lane,
    /// The memory that the run asks for when it is admitted.
    pub bytes: u64,
    pub deadline: Option<Timestamp>,
    /// The tasks that no replica has taken. The run is woken early if one of them can be taken, or has left its inbox.
    pub untaken: Vec<UnservedTask>,
}

/// How far a reader has read the alarms.
#[derive(Default)]
pub(crate) struct AlarmCursor {
    next: u64,
    source: Option<Source>,
}

/// Identifies the stream that a cursor's sequence refers to. After a reconnect, or once the stream has been created
/// again, the same sequence may mean another message.
#[derive(Clone, Copy, PartialEq)]
struct Source {
    restored_at: Option<Timestamp>,
    stream_created_at: Timestamp,
}

pub(crate) struct NewAlarms {
    /// Whether `alarms` holds every alarm, because the cursor was new or may have referred to another stream.
    pub from_the_start: bool,
    /// The alarms, each with its sequence.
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
    /// Stores an alarm, unless the one that it would replace was set later in the run's log.
    pub async fn set(self, alarm: &Alarm) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.bus.subjects.alarm(&alarm.root_id, &alarm.name());
        let is_newer = |raw: &Raw| {
            streams.open_record::<Alarm>(raw, &[LEADER]).is_ok_and(|stored| stored.log_position > alarm.log_position)
        };
        self.bus.index().put_unless(&subject, streams.seal_record(&subject, alarm).into(), is_newer).await
    }

    pub async fn clear(self, root: &str, run: &str) -> Result<()> {
        self.bus.streams().delete_last(StreamKind::Index, &self.bus.subjects.alarm(root, run)).await
    }

    /// Whether the alarm with this sequence is still stored, and so has been neither finished nor replaced.
    pub async fn is_set(self, sequence: u64) -> Result<bool> {
        Ok(self.bus.streams().get(StreamKind::Index, Query::At(sequence)).await?.is_some())
    }

    /// Removes an alarm that has fired. If there is a newer one of that name by now, that one stays.
    pub async fn finish(self, sequence: u64) -> Result<()> {
        self.bus.streams().delete(StreamKind::Index, sequence).await
    }

    /// Replaces an alarm that has fired. Returns false if it has been finished or replaced already.
    pub async fn replace(self, sequence: u64, next: &Alarm) -> Result<bool> {
        let streams = self.bus.streams();
        let subject = self.bus.subjects.alarm(&next.root_id, &next.name());
        let record = streams.seal_record(&subject, next);
        Ok(streams.put(&subject, record, Some(sequence), HeaderMap::new()).await?.is_some())
    }

    /// The alarms that were set since the last call with this cursor.
    pub async fn read_new(self, cursor: &mut AlarmCursor) -> Result<NewAlarms> {
        let streams = self.bus.streams();
        let restored_at = self.bus.link().restored_at;
        let info = streams.info(StreamKind::Index).await?;
        let source = Some(Source { restored_at, stream_created_at: std::time::SystemTime::from(info.created).into() });
        let end = info.state.last_sequence;
        let from_the_start = cursor.source != source || end + 1 < cursor.next;
        let from = if from_the_start { 1 } else { cursor.next };
        let filter = self.bus.subjects.prefixed("index.alarm.>");
        // Usually there is no new alarm. One request shows that, where a scan of the range would make many.
        let first = if from <= end { streams.get(StreamKind::Index, Query::Next(&filter, from)).await? } else { None };
        let stored = match first {
            Some(first) => streams.scan_range(StreamKind::Index, &filter, first.sequence..=end, Some).await?,
            None => Vec::new(),
        };
        *cursor = AlarmCursor { next: end + 1, source };
        let open = |raw: &Raw| Some((raw.sequence, streams.open_record(raw, &[LEADER]).ok()?));
        Ok(NewAlarms { from_the_start, alarms: stored.iter().filter_map(open).collect() })
    }
}
