//! Stores one task's text, batch by batch.

use std::time::Duration;

use async_nats::HeaderMap;
use tokio::time::{Instant, sleep_until};

use super::{Batch, OutgoingText, is_unsupported};
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::{Bus, retry_forever};
use crate::error::{Error, Result};
use crate::protocol::{Address, Progress};

/// While a handler runs, its text costs at most one write in this time.
const WRITE_INTERVAL: Duration = Duration::from_millis(60);
const MAX_BATCH_BYTES: usize = 256 * 1024;
/// The most text that one PROGRESS carries.
const MAX_CHUNK_CHARS: usize = 16_000;

/// Call [`Self::store_next`] beside the handler until it returns `None`, and only then store the task's result. That
/// way a watcher that has read a result can read all the text before it.
pub(crate) struct TextWriter<'a> {
    bus: &'a Bus,
    address: &'a Address,
    text: &'a OutgoingText,
    /// The `Link::since` of the connection on which the subject was last known to be as this start has left it. Even
    /// without a write, the writer must notice an earlier start's text, and its own that a restored broker has lost.
    checked_on: Option<Instant>,
    /// False once the broker has turned out to store no text, which is then only sent live.
    can_store: bool,
    next_write: Instant,
}

enum Written {
    Stored,
    /// The subject had changed, so the text has been queued again.
    Conflict,
    /// The attempt has a result from elsewhere, whose text must stay.
    Superseded,
}

impl<'a> TextWriter<'a> {
    pub fn new(bus: &'a Bus, address: &'a Address, text: &'a OutgoingText, is_first_start: bool) -> Self {
        let checked_on = is_first_start.then(|| bus.link().since);
        Self { bus, address, text, checked_on, can_store: true, next_write: Instant::now() }
    }

    /// Waits for text and stores it. Returns the frames that announce it, or `None` when there will be no more.
    ///
    /// The frames repeat the text, for watchers of the first release, which read no batches.
    pub async fn store_next(&mut self) -> Option<Vec<Progress>> {
        loop {
            self.check_subject().await;
            let Some(batch) = self.next_batch().await else {
                if self.is_checked() || self.text.sequence() == 0 {
                    return None;
                }
                continue;
            };
            let written = if self.can_store { self.persevere(|| self.write(&batch)).await } else { None };
            self.can_store = written.is_some();
            match written {
                Some(Written::Conflict) => {}
                Some(Written::Superseded) => return None,
                Some(Written::Stored) | None => return Some(announcements(&batch.text, self.can_store)),
            }
        }
    }

    fn is_checked(&self) -> bool {
        !self.can_store || self.checked_on == Some(self.bus.link().since)
    }

    async fn check_subject(&mut self) {
        if self.is_checked() {
            return;
        }
        self.checked_on = Some(self.bus.link().since);
        let last = self.persevere(|| self.last()).await;
        self.can_store = last.is_some();
        let sequence = last.flatten().map_or(0, |raw| raw.sequence);
        if self.can_store && sequence != self.text.sequence() && !self.is_superseded().await {
            self.text.replace_after(sequence);
        }
    }

    async fn is_superseded(&self) -> bool {
        let read = || self.bus.results().get(self.bus.identity(), self.address);
        matches!(retry_forever("look for a result", read).await, Ok(Some(_)))
    }

    async fn next_batch(&mut self) -> Option<Batch> {
        loop {
            let is_closed = self.text.is_closed();
            let is_due = is_closed || self.next_write <= Instant::now();
            if is_due && let Some(batch) = self.text.take_batch(MAX_BATCH_BYTES) {
                self.next_write = Instant::now() + WRITE_INTERVAL;
                return Some(batch);
            }
            if is_closed {
                return None;
            }
            tokio::select! {
                () = self.text.changed.notified() => {}
                () = sleep_until(self.next_write), if !is_due => {}
            }
        }
    }

    /// Repeats a request through an outage. `None` if it will never succeed.
    async fn persevere<T, F: Future<Output = Result<T>>>(&self, request: impl Fn() -> F) -> Option<T> {
        let request = || async {
            match request().await {
                Err(error) if is_unsupported(self.bus).await => Err(Error::usage(error.message())),
                other => other,
            }
        };
        let warn =
            |error: &Error| tracing::warn!("text is not stored, so a late watcher misses it: {}", error.message());
        retry_forever("store a task's text", request).await.inspect_err(warn).ok()
    }

    async fn write(&self, batch: &Batch) -> Result<Written> {
        let streams = self.bus.streams();
        let subject = self.subject();
        let record = streams.seal_record(&subject, batch);
        let expected = self.text.sequence();
        if let Some(sequence) = streams.put(&subject, record, Some(expected), HeaderMap::new()).await? {
            self.text.confirm(sequence);
            return Ok(Written::Stored);
        }
        let last = self.last().await?;
        let sequence = last.as_ref().map_or(0, |raw| raw.sequence);
        let stored = last.and_then(|raw| streams.open_record::<Batch>(&raw, &[self.bus.identity()]).ok());
        if sequence == expected {
            Err(broker_error("another write of the task's text is under way"))
        } else if sequence > expected && stored.as_ref() == Some(batch) {
            // An earlier try was stored, and its answer was lost.
            self.text.confirm(sequence);
            Ok(Written::Stored)
        } else if self.is_superseded().await {
            Ok(Written::Superseded)
        } else {
            self.text.replace_after(sequence);
            Ok(Written::Conflict)
        }
    }

    async fn last(&self) -> Result<Option<Raw>> {
        self.bus.streams().get(StreamKind::Text, Query::Last(&self.subject())).await
    }

    fn subject(&self) -> String {
        self.bus.subjects.text(self.bus.identity(), self.address)
    }
}

fn announcements(mut text: &str, stored: bool) -> Vec<Progress> {
    let mut frames = Vec::new();
    while frames.is_empty() || !text.is_empty() {
        let (chunk, rest) = text.split_at(text.char_indices().nth(MAX_CHUNK_CHARS).map_or(text.len(), |(at, _)| at));
        frames.push(Progress { chunk: Some(chunk.to_owned()), stored, ..Progress::default() });
        text = rest;
    }
    frames
}
