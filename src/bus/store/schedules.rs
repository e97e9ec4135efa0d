//! The records of schedules, in the index stream. Each schedule has its state, which only leaders write, and may have
//! a record of its pause, which only the operator writes.

use async_nats::HeaderMap;
use futures_util::TryStreamExt;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::Token;
use crate::error::{Error, Result};
use crate::protocol::{Cause, Domain, LEADER, OPERATOR, Refusal, Timestamp};
use crate::run::schedule::{Pause, ScheduleState};

const STATE_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct StateRecord<T> {
    version: u32,
    state: T,
}

#[derive(Serialize, Deserialize)]
struct PauseRecord {
    paused: bool,
}

/// What the subject of a schedule's state holds.
#[derive(Default)]
pub(crate) struct StoredSchedule {
    /// `None` if the subject is empty, or holds junk.
    pub state: Option<ScheduleState>,
    /// The sequence that the next write must expect, which is 0 for an empty subject.
    pub sequence: u64,
    pub written_at: Timestamp,
}

/// The states and the pauses of schedules.
#[derive(Clone, Copy)]
pub(crate) struct Schedules<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn schedules(&self) -> Schedules<'_> {
        Schedules { bus: self }
    }
}

impl Schedules<'_> {
    /// Fails for a state that a later release has written, so that it is not taken for junk and replaced.
    pub async fn get(self, name: &str) -> Result<StoredSchedule> {
        let Some(raw) = self.bus.streams().get(StreamKind::Index, Query::Last(&self.state_subject(name))).await? else {
            return Ok(StoredSchedule::default());
        };
        let state = match self.open_state(&raw) {
            Ok(state) => Some(state),
            Err(refusal) if refusal.cause == Cause::UnknownVersion && self.is_signed_by_leader(&raw) => {
                let cause = format!("cannot read the state of schedule `{name}`: {}", refusal.detail);
                return Err(Error::unreadable(cause).help("upgrade this program"));
            }
            Err(_) => None,
        };
        Ok(StoredSchedule { state, sequence: raw.sequence, written_at: raw.time })
    }

    fn open_state(self, raw: &Raw) -> Result<ScheduleState, Refusal> {
        let streams = self.bus.streams();
        match streams.open_record::<StateRecord<IgnoredAny>>(raw, &[LEADER])?.version {
            ..=STATE_VERSION => Ok(streams.open_record::<StateRecord<ScheduleState>>(raw, &[LEADER])?.state),
            later => Err(Refusal::new(Cause::UnknownVersion, format!("version {later} is from a later release"))),
        }
    }

    fn is_signed_by_leader(self, raw: &Raw) -> bool {
        self.bus.unseal(Domain::Record, raw).is_ok_and(|sealed| sealed.signer == LEADER)
    }

    /// Replaces the state that has the sequence `after`. Returns false if another write came first.
    pub async fn replace(self, name: &str, after: u64, state: &ScheduleState) -> Result<bool> {
        let streams = self.bus.streams();
        let subject = self.state_subject(name);
        let record = streams.seal_record(&subject, &StateRecord { version: STATE_VERSION, state });
        Ok(streams.put(&subject, record, Some(after), HeaderMap::new()).await?.is_some())
    }

    /// Removes a state, unless it has been replaced since it was read.
    pub async fn remove(self, stored: &StoredSchedule) -> Result<()> {
        self.bus.streams().delete(StreamKind::Index, stored.sequence).await
    }

    /// The names of the schedules that have a state.
    pub async fn names(self) -> Result<Vec<String>> {
        let streams = self.bus.streams();
        let filter = self.bus.subjects.prefixed("index.schedule.*");
        self.bus.provisioning().require_done().await?;
        let stream = streams.stream(StreamKind::Index).await?;
        let subjects = stream.info_with_subjects(filter).await.map_err(broker_error)?;
        let name = |(subject, _): (String, usize)| subject.rsplit('.').next().unwrap_or_default().to_owned();
        subjects.map_ok(name).try_collect().await.map_err(broker_error)
    }

    /// `None` if the schedule was never paused, or if junk has replaced the record.
    pub async fn pause(self, name: &str) -> Result<Option<Pause>> {
        let streams = self.bus.streams();
        let stored = streams.get(StreamKind::Index, Query::Last(&self.pause_subject(name))).await?;
        Ok(stored.and_then(|raw| {
            let PauseRecord { paused } = streams.open_record(&raw, &[OPERATOR]).ok()?;
            Some(if paused { Pause::Paused } else { Pause::Resumed(raw.time) })
        }))
    }

    pub async fn set_paused(self, name: &str, paused: bool) -> Result<()> {
        self.bus.streams().put_record(&self.pause_subject(name), &PauseRecord { paused }).await
    }

    fn state_subject(self, name: &str) -> String {
        self.bus.subjects.prefixed(format_args!("index.schedule.{}", Token(name)))
    }

    fn pause_subject(self, name: &str) -> String {
        self.bus.subjects.prefixed(format_args!("index.pause.{}", Token(name)))
    }
}
