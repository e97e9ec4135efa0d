//! Dead letters: a record of whatever was refused, with its cause.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::bus::nats::streams::{Query, Raw};
use crate::bus::nats::subjects::Store;
use crate::bus::{Bus, retry_forever};
use crate::error::Result;
use crate::protocol::{OPERATOR, Refusal, Timestamp, digest};
use crate::text::clip;

/// Enough to see what a message was, and little enough that a flood of junk stays small.
const EXCERPT: usize = 2048;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct DeadLetter {
    pub id: String,
    pub timestamp: Timestamp,
    /// The identity that refused it.
    pub by: String,
    pub subject: String,
    pub cause: String,
    pub detail: String,
    pub size: u64,
    /// Its first bytes, in hexadecimal.
    pub excerpt: String,
    /// Its place in its stream, if it was stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
}

/// The store of dead letters.
#[derive(Clone, Copy)]
pub(crate) struct DeadLetters<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn dead_letters(&self) -> DeadLetters<'_> {
        DeadLetters { bus: self }
    }
}

impl DeadLetters<'_> {
    /// Records a refusal. The same message gives the same record, however often it is met.
    pub async fn record(self, raw: &Raw, refusal: &Refusal) {
        let letter = self.letter(raw, refusal);
        if let Err(error) = retry_forever("record a dead letter", || self.put(&letter)).await {
            tracing::error!("a dead letter was not recorded: {error}");
        }
    }

    /// Records junk that a reader steps over. It tries once, since the reader has its own work to get on with.
    pub(in crate::bus) async fn record_junk(self, raw: &Raw, refusal: &Refusal) {
        if self.bus.identity() != OPERATOR {
            let _ = self.put(&self.letter(raw, refusal)).await;
        }
    }

    /// Records junk that was pushed at this process, and does not wait: what the sender pushes next would pile up in
    /// memory, with real frames behind it. What comes faster than it can be recorded is only counted.
    pub(in crate::bus) fn record_pushed_junk(self, raw: Raw, refusal: Refusal) {
        static RECORDING: Semaphore = Semaphore::const_new(64);
        let Ok(turn) = RECORDING.try_acquire() else { return count(&refusal) };
        let bus = self.bus.clone();
        tokio::spawn(async move {
            bus.dead_letters().record_junk(&raw, &refusal).await;
            drop(turn);
        });
    }

    fn letter(self, raw: &Raw, refusal: &Refusal) -> DeadLetter {
        tracing::warn!(subject = ?clip(&raw.subject, 200), "refused a message: {}", crate::text::printable(&refusal.to_string()));
        count(refusal);
        let identity = [raw.subject.as_bytes(), &raw.sequence.to_be_bytes(), &raw.payload].concat();
        DeadLetter {
            id: format!("dead-{}", &digest(&identity)[..12]),
            timestamp: Timestamp::now(),
            by: self.bus.identity().to_owned(),
            subject: clip(&raw.subject, 2000),
            cause: refusal.cause.to_string(),
            detail: refusal.detail.clone(),
            size: raw.payload.len() as u64,
            sequence: Some(raw.sequence).filter(|sequence| *sequence > 0),
            excerpt: hex::encode(&raw.payload[..raw.payload.len().min(EXCERPT)]),
        }
    }

    async fn put(self, letter: &DeadLetter) -> Result<()> {
        self.bus
            .streams()
            .put_record(&self.bus.names.subject(format!("dead.{}.{}", letter.by, letter.id)), letter)
            .await
    }

    /// Oldest first.
    pub async fn list(self) -> Result<Vec<DeadLetter>> {
        let stored = self.bus.streams().scan(Store::Dead, &self.bus.names.subject("dead.>"), 0, usize::MAX).await?;
        Ok(stored.iter().filter_map(|raw| self.open_letter(raw)).collect())
    }

    /// The last refusal of something in an identity's inbox, among its newest dead letters. With `message`, that of
    /// the message at this sequence.
    pub async fn refusal_in_inbox(self, identity: &str, message: Option<u64>) -> Result<Option<DeadLetter>> {
        const NEWEST: u64 = 256;
        let (filter, inbox) = (
            self.bus.names.subject(format!("dead.{identity}.*")),
            self.bus.names.subject(format!("inbox.{identity}.")),
        );
        let Some(last) = self.bus.streams().get(Store::Dead, Query::Last(&filter)).await? else { return Ok(None) };
        let is_meant = |letter: &DeadLetter| {
            letter.subject.starts_with(&inbox) && message.is_none_or(|_| letter.sequence == message)
        };
        if let Some(letter) = self.open_letter(&last).filter(is_meant) {
            return Ok(Some(letter));
        }
        let stored = self
            .bus
            .streams()
            .scan_range(Store::Dead, &filter, last.sequence.saturating_sub(NEWEST).max(1), last.sequence)
            .await?;
        Ok(stored.iter().rev().filter_map(|raw| self.open_letter(raw)).find(is_meant))
    }

    fn open_letter(self, raw: &Raw) -> Option<DeadLetter> {
        let writer = raw.subject.split('.').nth(3)?;
        self.bus.streams().open_record::<DeadLetter>(raw, &[writer]).ok().filter(|letter| letter.by == writer)
    }
}

fn count(refusal: &Refusal) {
    crate::telemetry::METRICS.dead_letters.add(&[("cause", &refusal.cause.to_string())], 1);
}
