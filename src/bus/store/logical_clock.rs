//! The system's logical clock, by which messages can be delayed. Only a client advances it.

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::error::{Error, Result};
use crate::protocol::OPERATOR;

/// The record that each advance of the clock stores.
#[derive(Serialize, Deserialize)]
struct Reading {
    tick: u64,
    /// The last sequence on the subject before this record was written.
    after: u64,
}

struct ClockState {
    tick: u64,
    /// The last sequence on the clock's subject, which the next write must expect.
    last_sequence: u64,
}

/// Reads and advances the logical clock.
#[derive(Clone, Copy)]
pub(crate) struct LogicalClock<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn logical_clock(&self) -> LogicalClock<'_> {
        LogicalClock { bus: self }
    }
}

impl LogicalClock<'_> {
    /// The current tick.
    pub async fn now(self) -> Result<u64> {
        Ok(self.read().await?.tick)
    }

    /// Advances the clock, and returns the new tick. If two callers do so at once, both advances count.
    pub async fn advance(self, by: u64) -> Result<u64> {
        let subject = self.subject();
        let mut tried_after = None;
        loop {
            let ClockState { tick, last_sequence: after } = self.read().await?;
            if tried_after == Some(after) {
                return Err(broker_error("another write is under way"));
            }
            tried_after = Some(after);
            let next = tick.checked_add(by).ok_or_else(|| Error::usage("the clock cannot go that far"))?;
            let record = self.bus.streams().seal_record(&subject, &Reading { tick: next, after });
            if self.bus.streams().put(&subject, record, Some(after), HeaderMap::new()).await?.is_some() {
                return Ok(next);
            }
        }
    }

    /// The last reading gives the tick if it directly follows the sequence that it names, which a replayed copy does
    /// not. Otherwise all readings are scanned for the highest tick.
    async fn read(self) -> Result<ClockState> {
        let streams = self.bus.streams();
        let subject = self.subject();
        let open = |raw: &Raw| streams.open_record::<Reading>(raw, &[OPERATOR]);
        let Some(last) = streams.get(StreamKind::Memory, Query::Last(&subject)).await? else {
            return Ok(ClockState { tick: 0, last_sequence: 0 });
        };
        if let Err(refusal) = open(&last) {
            self.bus.check_for_lost_key(&last, &refusal, OPERATOR, "the logical clock")?;
        }
        if let Ok(reading) = open(&last) {
            let next = streams.get(StreamKind::Memory, Query::Next(&subject, reading.after + 1)).await?;
            if next.is_some_and(|next| next.sequence == last.sequence) {
                return Ok(ClockState { tick: reading.tick, last_sequence: last.sequence });
            }
        }
        let all = streams.scan(StreamKind::Memory, &subject, 0, usize::MAX).await?;
        Ok(ClockState {
            tick: all.iter().filter_map(|raw| open(raw).ok()).map(|reading| reading.tick).max().unwrap_or(0),
            last_sequence: all.last().map_or(0, |raw| raw.sequence),
        })
    }

    fn subject(self) -> String {
        self.bus.subjects.prefixed("clock.now")
    }
}
