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

/// Call [`Self::store_next`] beside the handler until it returns `None`, and only then store the task's result. That way
/// a watcher that has read a result can read all the text before it.
pub(crate) struct TextWriter<'a> {
    bus: &'a Bus,
    address: &'a Address,
    text: &'a OutgoingText,
    /// Whether an earlier start may have left text. That is dropped even if this start makes none.
    must_check: bool,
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
        Self { bus, address, text, must_check: !is_first_start, can_store: true, next_write: Instant::now() }
    }

    /// Waits for text and stores it. Returns the frames that announce it, or `None` when there will be no more.
    ///
    /// The frames repeat the text, for watchers of the first release, which read no batches.
    pub async fn store_next(&mut self) -> Option<Vec<Progress>> {
        loop {
            if std::mem::take(&mut self.must_check)
                && let Some(last) = self.persevere(|| self.last()).await
            {
                let sequence = last.map_or(0, |raw| raw.sequence);
                if sequence != self.text.sequence() {
                    self.text.replace_after(sequence);
                }
            }
            let batch = self.next_batch().await?;
            let written = if self.can_store { self.persevere(|| self.write(&batch)).await } else { None };
            self.can_store = written.is_some();
            match written {
                Some(Written::Conflict) => {}
                Some(Written::Superseded) => return None,
                Some(Written::Stored) | None => return Some(announcements(&batch.text, self.can_store)),
            }
        }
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
        } else if self.bus.results().get(self.bus.identity(), self.address).await?.is_some() {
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
