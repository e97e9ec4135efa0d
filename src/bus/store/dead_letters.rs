//! Dead letters: a record of each message that was refused, with the cause.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::erase::id_in_token;
use super::sessions::session_of_root;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::{Bus, retry_forever};
use crate::error::Result;
use crate::protocol::{OPERATOR, Refusal, Sealed, Timestamp, codec, digest};
use crate::telemetry::METRICS;
use crate::text::{clip, printable};

/// How much of a refused message is kept: enough to recognise it, but so little that a flood of junk stays small.
const EXCERPT_BYTES: usize = 2048;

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

/// The envelope of a record, for reading one without checking its signature.
#[derive(Deserialize)]
struct StoredLetter {
    record: DeadLetter,
}

/// The ids of what is being erased.
#[derive(Default)]
pub(crate) struct Erased {
    /// Root runs and nested ones.
    pub runs: BTreeSet<String>,
    /// Messages between agents.
    pub messages: BTreeSet<String>,
    pub session: Option<String>,
}

impl DeadLetter {
    /// Whether the refused message belonged to something that is being erased. Its subject says so, or for a frame in
    /// an inbox its first bytes do.
    fn is_about(&self, erased: &Erased) -> bool {
        if let Some(wait) = self.subject.strip_prefix("notify ") {
            return wait.rsplit_once(':').is_some_and(|(run, _)| erased.runs.contains(run));
        }
        let is_session = |id: &str| erased.session.as_deref() == Some(id);
        let tokens: Vec<&str> = self.subject.split('.').skip(2).collect();
        match tokens[..] {
            ["result" | "note" | "blob" | "log" | "live" | "watch", root, ..] => {
                let root = id_in_token(root);
                erased.runs.contains(&root) || session_of_root(&root).is_some_and(is_session)
            }
            ["session", session] => is_session(&id_in_token(session)),
            ["mail" | "mailnote", _, id, ..] => erased.messages.contains(&id_in_token(id)),
            _ => {
                let excerpt = hex::decode(&self.excerpt).unwrap_or_default();
                let field = |key| first_text_field(&excerpt, key);
                field("root_id").or_else(|| field("run_id")).is_some_and(|run| erased.runs.contains(run))
                    || field("session_id").is_some_and(is_session)
                    || field("id").is_some_and(|id| erased.messages.contains(id))
            }
        }
    }
}

/// The string that follows the first occurrence of a short key in MessagePack. An excerpt is cut off, so it cannot be
/// decoded.
fn first_text_field<'a>(bytes: &'a [u8], key: &str) -> Option<&'a str> {
    let key = rmp_serde::to_vec(key).ok()?;
    let value = memchr::memmem::find(bytes, &key)? + key.len();
    rmp_serde::from_slice(&bytes[value..]).ok()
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
    /// Records a refusal, and retries through any outage. Refusing the same message again only replaces its record.
    pub async fn record(self, raw: &Raw, refusal: &Refusal) {
        let letter = self.report(raw, refusal);
        if let Err(error) = retry_forever("record a dead letter", || self.put(&letter)).await {
            tracing::error!("a dead letter was not recorded: {error}");
        }
    }

    /// Records junk that a reader skips. It tries only once, so as not to delay the reader. A client records nothing,
    /// because it may not write dead letters.
    pub(in crate::bus) async fn record_junk(self, raw: &Raw, refusal: &Refusal) {
        if self.bus.identity() != OPERATOR {
            let _ = self.put(&self.report(raw, refusal)).await;
        }
    }

    /// Records junk from a subscription in the background. If the subscriber waited, further junk would pile up in
    /// memory ahead of real frames. Junk that arrives faster than it can be recorded is only counted.
    pub(in crate::bus) fn record_pushed_junk(self, raw: Raw, refusal: Refusal) {
        static RECORDING: Semaphore = Semaphore::const_new(64);
        let Ok(permit) = RECORDING.try_acquire() else { return count(&refusal) };
        let bus = self.bus.clone();
        tokio::spawn(async move {
            bus.dead_letters().record_junk(&raw, &refusal).await;
            drop(permit);
        });
    }

    /// Logs and counts a refusal, and builds its dead letter.
    fn report(self, raw: &Raw, refusal: &Refusal) -> DeadLetter {
        tracing::warn!(subject = ?clip(&raw.subject, 200), "refused a message: {}", printable(&refusal.to_string()));
        count(refusal);
        let hashed = [raw.subject.as_bytes(), &raw.sequence.to_be_bytes(), &raw.payload].concat();
        DeadLetter {
            id: format!("dead-{}", &digest(&hashed)[..12]),
            timestamp: Timestamp::now(),
            by: self.bus.identity().to_owned(),
            subject: clip(&raw.subject, 2000),
            cause: refusal.cause.to_string(),
            detail: refusal.detail.clone(),
            size: raw.payload.len() as u64,
            sequence: Some(raw.sequence).filter(|sequence| *sequence > 0),
            excerpt: hex::encode(&raw.payload[..raw.payload.len().min(EXCERPT_BYTES)]),
        }
    }

    async fn put(self, letter: &DeadLetter) -> Result<()> {
        let subject = self.bus.subjects.prefixed(format!("dead.{}.{}", letter.by, letter.id));
        self.bus.streams().put_record(&subject, letter).await
    }

    /// All dead letters, oldest first.
    pub async fn list(self) -> Result<Vec<DeadLetter>> {
        let stored = self
            .bus
            .streams()
            .scan(StreamKind::DeadLetters, &self.bus.subjects.prefixed("dead.>"), 0, usize::MAX)
            .await?;
        Ok(stored.iter().filter_map(|raw| self.open(raw)).collect())
    }

    /// The latest dead letter that an identity has recorded for a message in its own inbox. With `message`, only one
    /// for the message with that sequence. Only the newest dead letters are searched.
    pub async fn refusal_in_inbox(self, identity: &str, message: Option<u64>) -> Result<Option<DeadLetter>> {
        const NEWEST: u64 = 256;
        let filter = self.bus.subjects.prefixed(format!("dead.{identity}.*"));
        let inbox = self.bus.subjects.prefixed(format!("inbox.{identity}."));
        let Some(last) = self.bus.streams().get(StreamKind::DeadLetters, Query::Last(&filter)).await? else {
            return Ok(None);
        };
        let is_wanted = |letter: &DeadLetter| {
            letter.subject.starts_with(&inbox) && (message.is_none() || letter.sequence == message)
        };
        if let Some(letter) = self.open(&last).filter(is_wanted) {
            return Ok(Some(letter));
        }
        let from = last.sequence.saturating_sub(NEWEST).max(1);
        let stored =
            self.bus.streams().scan_range(StreamKind::DeadLetters, &filter, from..=last.sequence, Some).await?;
        Ok(stored.iter().rev().filter_map(|raw| self.open(raw)).find(is_wanted))
    }

    /// Removes the dead letters of what is being erased, and returns how many there were.
    pub async fn erase(self, erased: &Erased) -> Result<u64> {
        // A letter whose key is no longer trusted is not listed, but it still holds its excerpt.
        let sequence_if_about = |raw: &Raw| {
            let stored: StoredLetter = codec::decode(&Sealed::unverified(&raw.payload).ok()?.bytes).ok()?;
            stored.record.is_about(erased).then_some(raw.sequence)
        };
        let found = self.bus.eraser().search(StreamKind::DeadLetters, sequence_if_about).await?;
        for sequence in &found {
            self.bus.streams().delete(StreamKind::DeadLetters, *sequence).await?;
        }
        Ok(found.len() as u64)
    }

    fn open(self, raw: &Raw) -> Option<DeadLetter> {
        let writer = raw.subject.split('.').nth(3)?;
        self.bus.streams().open_record::<DeadLetter>(raw, &[writer]).ok().filter(|letter| letter.by == writer)
    }
}

fn count(refusal: &Refusal) {
    METRICS.dead_letters.add(&[("cause", &refusal.cause.to_string())], 1);
}
