//! Blobs: large payloads, which are stored in chunks under their root run and their digest.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_bytes::{ByteBuf, Bytes};
use tokio::time::Instant;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw};
use crate::error::{Error, Result};
use crate::json::{self, LossyValue};
use crate::memory::{Budget, MemoryLimits};
use crate::protocol::{Blob, Cause, Payload, Refusal, Shape, digest};
use crate::sync::lock;

const CHUNK_BYTES: usize = 512 * 1024;

/// How often, and after what pause, a cluster is asked again for a blob. For a second or two after a partition, the
/// node that used to serve the stream also answers, and lacks the newest chunks.
const CLUSTER_RETRIES: u32 = 10;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// How long a text stays in the cache after its last use.
const CACHE_IDLE_TIME: Duration = Duration::from_secs(3);

/// The texts of the blobs that were used last. A blob that is measured is usually loaded right afterwards, and the
/// cache saves fetching it twice.
pub(in crate::bus) struct TextCache {
    /// The most recently used text is first. The text that was added last is kept whatever its size.
    recent: Mutex<VecDeque<Text>>,
    max_bytes: u64,
    /// The memory budget for the texts that are being fetched.
    fetching: Budget,
}

#[derive(Clone)]
struct Text {
    key: String,
    text: Arc<str>,
    shape: Shape,
    used_at: Instant,
}

impl TextCache {
    pub fn new(memory_limits: &MemoryLimits) -> Self {
        Self {
            recent: Mutex::default(),
            max_bytes: memory_limits.budget / 16,
            fetching: Budget::new(memory_limits.budget / 8),
        }
    }

    fn find(&self, key: &str) -> Option<Text> {
        let mut recent = lock(&self.recent);
        let position = recent.iter().position(|cached| cached.key == key)?;
        let text = Text { used_at: Instant::now(), ..recent.remove(position)? };
        recent.push_front(text.clone());
        Some(text)
    }

    fn add(&self, text: Text) {
        let mut recent = lock(&self.recent);
        let mut bytes = text.text.len() as u64;
        recent.retain(|cached| {
            bytes += cached.text.len() as u64;
            bytes <= self.max_bytes
        });
        recent.push_front(text);
    }
}

struct Chunk {
    raw: Raw,
    writer: String,
    bytes: Vec<u8>,
}

/// The store of large payloads.
#[derive(Clone, Copy)]
pub(crate) struct Blobs<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn blobs(&self) -> Blobs<'_> {
        Blobs { bus: self }
    }
}

impl Blobs<'_> {
    /// Stores each payload that is too large to be sent inline, unless it is stored already.
    pub(in crate::bus) async fn store_large(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if payload.blob().is_none() && payload.size() > Payload::INLINE {
                payload.stored_as(self.store_text(root, &payload.text()).await?);
            }
        }
        Ok(())
    }

    /// Stores JSON text of any size.
    pub(super) async fn store_text(self, root: &str, text: &str) -> Result<Blob> {
        let blob = Blob { digest: digest(text.as_bytes()), size: text.len() as u64 };
        for (number, chunk) in (0..).zip(text.as_bytes().chunks(CHUNK_BYTES)) {
            let subject = self.bus.subjects.chunk(root, &blob.digest, number);
            self.bus.streams().put_record(&subject, &Bytes::new(chunk)).await?;
        }
        Ok(blob)
    }

    pub(super) async fn load_text(self, root: &str, blob: &Blob) -> Result<Arc<str>> {
        Ok(Box::pin(self.text_of(root, blob)).await?.text)
    }

    /// Checks that stored payloads are complete, and records their shapes, without loading them.
    pub async fn measure(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if let Some(blob) = payload.unmeasured() {
                payload.measured_as(Box::pin(self.text_of(root, blob)).await?.shape);
            }
        }
        Ok(())
    }

    /// Finds a value in another writer's payload that Muster could not keep exactly. [`Self::load`] does not make this
    /// check, because a log must stay readable whatever it refers to.
    pub async fn find_lossy_value(self, root: &str, payload: &Payload) -> Result<Option<LossyValue>> {
        match payload.blob() {
            Some(blob) => Ok(json::check(Box::pin(self.text_of(root, blob)).await?.text.as_bytes()).err()),
            None => Ok(payload.lossy().cloned()),
        }
    }

    /// Loads payloads without reserving memory for them. A [`WorkingSet`](crate::bus::WorkingSet) does reserve it.
    pub async fn load(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if let Some(blob) = payload.missing() {
                let Text { text, shape, .. } = Box::pin(self.text_of(root, blob)).await?;
                payload.loaded_as(text, shape);
            }
        }
        Ok(())
    }

    pub fn evict_idle_texts(self) {
        lock(&self.bus.text_cache.recent).retain(|text| text.used_at.elapsed() < CACHE_IDLE_TIME);
    }

    async fn text_of(self, root: &str, blob: &Blob) -> Result<Text> {
        // The key includes the root. A reference is passed on unchanged, so it must be checked against the chunks under
        // its own root.
        let key = self.bus.subjects.chunk(root, &blob.digest, blob.size);
        if let Some(text) = self.bus.text_cache.find(&key) {
            return Ok(text);
        }
        // Another task may fetch the same blob while this one waits for memory, so the cache is checked again below.
        let _reservation = self.bus.text_cache.fetching.reserve(blob.size.saturating_mul(3)).await;
        if let Some(text) = self.bus.text_cache.find(&key) {
            return Ok(text);
        }
        let not_json =
            |why: String| Error::unreadable(format!("the stored payload {} is not JSON: {why}", blob.digest));
        let mut text = String::from_utf8(self.fetch(root, blob).await?).map_err(|error| not_json(error.to_string()))?;
        let shape = Shape::of_text(text.as_bytes()).map_err(|error| not_json(error.to_string()))?;
        // Another writer's JSON may have line breaks between its values, and a worker reads lines.
        if text.contains('\n') || text.contains('\r') {
            text = text.replace(['\n', '\r'], " ");
        }
        let text = Text { key, text: text.into(), shape, used_at: Instant::now() };
        self.bus.text_cache.add(text.clone());
        Ok(text)
    }

    async fn fetch(self, root: &str, blob: &Blob) -> Result<Vec<u8>> {
        let mut retries = 0;
        loop {
            match self.fetch_once(root, blob).await {
                Err(error) if !error.is_retryable() && retries < CLUSTER_RETRIES && self.bus.is_clustered() => {
                    retries += 1;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                fetched => return fetched,
            }
        }
    }

    /// Fetches a blob's chunks and joins them. Any identity may store chunks, and only the digest shows whether they
    /// are the right ones. Whoever refers to a blob has stored all of it, so each writer's chunks are tried separately.
    async fn fetch_once(self, root: &str, blob: &Blob) -> Result<Vec<u8>> {
        let broken = |what: String| Error::unreadable(format!("the stored payload {} {what}", blob.digest));
        let mut tried_writers: Vec<String> = Vec::new();
        let mut why = "lacks chunk 0".to_owned();
        'writers: while let Some(first) =
            self.chunk(root, blob, 0, |writer| tried_writers.iter().all(|tried| tried != writer)).await?
        {
            tried_writers.push(first.writer.clone());
            let mut text = first.bytes;
            text.reserve_exact((blob.size.min(self.bus.limits.payload.0) as usize).saturating_sub(text.len()));
            for number in 1.. {
                if text.len() as u64 >= blob.size {
                    break;
                }
                let Some(next) = self.chunk(root, blob, number, |writer| writer == first.writer).await? else {
                    why = format!("lacks chunk {number}");
                    continue 'writers;
                };
                text.extend_from_slice(&next.bytes);
            }
            if text.len() as u64 == blob.size && digest(&text) == blob.digest {
                return Ok(text);
            }
            why = "does not match its size and digest".to_owned();
            let refusal = Refusal::new(Cause::Forged, format!("what `{}` stored {why}", first.writer));
            self.bus.dead_letters().record_junk(&first.raw, &refusal).await;
        }
        Err(broken(why))
    }

    /// The first chunk with this number that verifies and is from a wanted writer.
    async fn chunk(self, root: &str, blob: &Blob, number: u64, wanted: impl Fn(&str) -> bool) -> Result<Option<Chunk>> {
        let subject = self.bus.subjects.chunk(root, &blob.digest, number);
        let mut from = 0;
        while let Some(raw) = self.bus.streams().get(StreamKind::Blobs, Query::Next(&subject, from)).await? {
            from = raw.sequence + 1;
            match self.bus.streams().open_signed_record::<ByteBuf>(&raw) {
                Ok((writer, bytes)) if wanted(&writer) => {
                    return Ok(Some(Chunk { raw, writer, bytes: bytes.into_vec() }));
                }
                Ok(_) => {}
                Err(refusal) => self.bus.dead_letters().record_junk(&raw, &refusal).await,
            }
        }
        Ok(None)
    }
}
