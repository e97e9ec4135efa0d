//! What each agent has done in the last day, from the stored results.
//!
//! A day can have millions of results, so a server keeps their sums and the range of sequences that those cover. Each
//! request extends that range for a short time: first to the newest result, and then back towards the start of the day.
//! Nothing is read between requests.

use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::figures::{AgentActivity, Day, PERIOD, Sample};
use crate::client::Client;
use crate::error::Result;
use crate::protocol::Timestamp;

/// How long after its arrival a request begins no further batch.
const READING_TIME: Duration = Duration::from_millis(700);
const BATCH: u64 = 256;
const CONCURRENT_READS: usize = 32;
const REPLAY_PREFIX: &str = "replay-";

/// The figures of the last day, as far as the server has read it.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Activity {
    /// The start of the first period.
    from: Timestamp,
    /// The time of the answer, which is in the last period.
    until: Timestamp,
    period_ms: u64,
    /// Whether the figures count every result of the day. If not, each further request reads more.
    complete: bool,
    /// The share of the day's stored messages that has been read, from 0 to 1.
    progress: f64,
    /// The figures count the results from this time on.
    covered_from: Timestamp,
    /// They count them up to this time.
    covered_until: Timestamp,
    /// The agents that have done anything. The figures of `leader` are those of the teams' calls to models.
    agents: Vec<AgentActivity>,
}

/// What a server has read so far. Requests take turns with it.
#[derive(Default)]
pub(crate) struct ActivityCache(Mutex<Option<Reader>>);

struct Reader {
    day: Day,
    /// The sequences that belong to the day, as of `looked_at`.
    wanted: Range<u64>,
    looked_at: Timestamp,
    /// The part of them that `day` counts.
    read: Range<u64>,
    /// When the oldest message in `read` was stored.
    oldest: Option<Timestamp>,
    /// The sequence and the time of the newest message in `read`. A restore from a backup shows in its loss.
    newest: Option<(u64, Timestamp)>,
}

impl Client {
    pub(crate) async fn activity(&self, cache: &ActivityCache) -> Result<Activity> {
        // The wait for other requests counts too, so that many viewers do not make each other wait for long.
        let deadline = Instant::now() + READING_TIME;
        if !self.bus.provisioning().is_done().await? {
            let now = Timestamp::now();
            return Ok(Reader::new(1..1, now).report(now));
        }
        let mut cached = cache.0.lock().await;
        let now = Timestamp::now();
        let last_sequence = self.bus.results().last_sequence().await?;
        let is_valid = match cached.as_ref() {
            Some(reader) => reader.is_valid(self, last_sequence, now).await?,
            None => false,
        };
        let reader = match cached.as_mut() {
            Some(reader) if is_valid => reader,
            _ => {
                let first = self.bus.results().sequence_at(Day::start(now)).await?;
                cached.insert(Reader::new(first.min(last_sequence + 1)..last_sequence + 1, now))
            }
        };
        reader.wanted.end = last_sequence + 1;
        reader.looked_at = now;
        // Every request reads one batch, so that there is progress however slow the broker is.
        while let Some(batch) = reader.next_batch() {
            reader.read_batch(self, batch).await?;
            if Instant::now() >= deadline {
                break;
            }
        }
        reader.day.drop_before(Day::start(now));
        Ok(reader.report(now))
    }

    /// The time of the message with this sequence, and what it adds to the figures.
    async fn sample_at(&self, sequence: u64) -> Result<Option<(Timestamp, Option<Sample>)>> {
        let Some((time, frame)) = self.bus.results().at(sequence).await? else { return Ok(None) };
        let sample = match frame {
            Some(frame) if !self.is_replay(&frame.address.root).await? => Sample::of(&frame),
            _ => None,
        };
        Ok(Some((time, sample)))
    }

    /// Anybody may give a run an id like a replay's, so the index decides. It may not have a new replay yet.
    async fn is_replay(&self, root: &str) -> Result<bool> {
        let digits = root.strip_prefix(REPLAY_PREFIX).unwrap_or_default();
        if digits.len() != 32 || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(false);
        }
        Ok(self.bus.index().get(root, root).await?.is_none_or(|record| record.is_replay))
    }
}

impl Reader {
    fn new(wanted: Range<u64>, now: Timestamp) -> Self {
        Self { day: Day::default(), read: wanted.end..wanted.end, wanted, looked_at: now, oldest: None, newest: None }
    }

    /// Whether to go on from what has been read. If not, reading starts again from the newest result.
    async fn is_valid(&self, client: &Client, last_sequence: u64, now: Timestamp) -> Result<bool> {
        match self.newest {
            _ if last_sequence + 1 < self.read.end => Ok(false),
            Some((_, time)) if time < Day::start(now) => Ok(false),
            Some((sequence, time)) => client.bus.results().still_has(sequence, time).await,
            // No message has been found yet, so there is nothing to lose but the way through erased ones.
            None => Ok(self.next_batch().is_some()),
        }
    }

    fn next_batch(&self) -> Option<Range<u64>> {
        if self.read.end < self.wanted.end {
            Some(self.read.end..self.wanted.end.min(self.read.end + BATCH))
        } else if self.read.start > self.wanted.start {
            Some(self.wanted.start.max(self.read.start.saturating_sub(BATCH))..self.read.start)
        } else {
            None
        }
    }

    /// Changes nothing until the whole batch is read, so that an error or a dropped request counts no result twice.
    async fn read_batch(&mut self, client: &Client, batch: Range<u64>) -> Result<()> {
        let reads = stream::iter(batch.clone()).map(|sequence| client.sample_at(sequence));
        let messages: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
        self.read = self.read.start.min(batch.start)..self.read.end.max(batch.end);
        for (sequence, message) in batch.zip(messages) {
            let Some((time, sample)) = message else { continue };
            self.oldest = Some(self.oldest.map_or(time, |oldest| oldest.min(time)));
            self.newest = self.newest.max(Some((sequence, time)));
            if let Some(sample) = sample {
                self.day.add(time, &sample);
            }
        }
        // The day has moved on since its first sequence was found.
        if self.oldest.is_some_and(|oldest| oldest < Day::start(self.looked_at)) {
            self.wanted.start = self.read.start;
        }
        Ok(())
    }

    fn report(&self, now: Timestamp) -> Activity {
        let from = Day::start(now);
        let has_start = self.read.start == self.wanted.start;
        let has_end = self.read.end == self.wanted.end;
        let covered_until = if has_end { now } else { self.newest.map_or(from, |(_, time)| time.max(from)) };
        let complete = has_start && has_end;
        let length = |range: &Range<u64>| (range.end - range.start) as f64;
        Activity {
            from,
            until: now,
            period_ms: PERIOD.as_millis() as u64,
            complete,
            progress: if complete { 1.0 } else { length(&self.read) / length(&self.wanted) },
            covered_from: if has_start { from } else { self.oldest.unwrap_or(covered_until) },
            covered_until,
            agents: self.day.agents(),
        }
    }
}
