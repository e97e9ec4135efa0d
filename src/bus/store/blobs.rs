//! Large payloads, stored as chunks under their root run and digest.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_bytes::{ByteBuf, Bytes};
use tokio::time::Instant;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw};
use crate::bus::nats::subjects::Store;
use crate::error::{Error, Result};
use crate::json::{self, LossyValue};
use crate::memory::{Budget, MemoryLimits};
use crate::protocol::{Blob, Cause, Payload, Refusal, Shape, digest};
use crate::sync::lock;

const CHUNK: usize = 512 * 1024;

/// The texts that were fetched last. One that is measured is as a rule loaded right afterwards.
pub(in crate::bus) struct Texts {
    /// Newest first. The newest is kept whatever its size.
    recent: Mutex<VecDeque<Text>>,
    most: u64,
    /// For the texts that are on their way.
    fetching: Budget,
}

#[derive(Clone)]
struct Text {
    key: String,
    text: Arc<str>,
    shape: Shape,
    used_at: Instant,
}

impl Texts {
    pub fn new(memory_limits: &MemoryLimits) -> Self {
        Self {
            recent: Mutex::default(),
            most: memory_limits.budget / 16,
            fetching: Budget::new(memory_limits.budget / 8),
        }
    }

    fn find(&self, key: &str) -> Option<Text> {
        let mut recent = lock(&self.recent);
        let position = recent.iter().position(|known| known.key == key)?;
        let text = Text { used_at: Instant::now(), ..recent.remove(position)? };
        recent.push_front(text.clone());
        Some(text)
    }

    fn add(&self, text: Text) {
        let mut recent = lock(&self.recent);
        let mut bytes = text.text.len() as u64;
        recent.retain(|known| {
            bytes += known.text.len() as u64;
            bytes <= self.most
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
    /// Stores those of the payloads that are large and not stored yet.
    pub(in crate::bus) async fn store_large(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if payload.blob().is_none() && payload.size() > Payload::INLINE {
                let text = payload.text();
                let blob = Blob { digest: digest(text.as_bytes()), size: text.len() as u64 };
                for (number, chunk) in (0..).zip(text.as_bytes().chunks(CHUNK)) {
                    self.bus
                        .streams()
                        .put_record(&self.bus.names.chunk(root, &blob.digest, number), &Bytes::new(chunk))
                        .await?;
                }
                payload.stored_as(blob);
            }
        }
        Ok(())
    }

    /// Checks that stored payloads are whole, and finds their shapes. They stay references.
    pub async fn measure(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if let Some(blob) = payload.unmeasured() {
                payload.measured_as(Box::pin(self.text_of(root, blob)).await?.shape);
            }
        }
        Ok(())
    }

    /// What a payload from another writer holds that would not be kept. Stored ones are read without this check, since
    /// a log must always open.
    pub async fn find_lossy_value(self, root: &str, payload: &Payload) -> Result<Option<LossyValue>> {
        match payload.blob() {
            Some(blob) => Ok(json::check(Box::pin(self.text_of(root, blob)).await?.text.as_bytes()).err()),
            None => Ok(payload.unkept().cloned()),
        }
    }

    /// Loads payloads with no regard for the budget; a [`WorkingSet`](crate::bus::WorkingSet) keeps to it.
    pub async fn load(self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if let Some(blob) = payload.missing() {
                let Text { text, shape, .. } = Box::pin(self.text_of(root, blob)).await?;
                payload.loaded_as(text, shape);
            }
        }
        Ok(())
    }

    pub fn forget_old_texts(self) {
        lock(&self.bus.texts.recent).retain(|text| text.used_at.elapsed() < Duration::from_secs(3));
    }

    async fn text_of(self, root: &str, blob: &Blob) -> Result<Text> {
        // By root as well: a reference is passed on as it is, so it must hold under its own root.
        let key = self.bus.names.chunk(root, &blob.digest, blob.size);
        if let Some(text) = self.bus.texts.find(&key) {
            return Ok(text);
        }
        let _on_its_way = self.bus.texts.fetching.reserve(blob.size.saturating_mul(3)).await;
        if let Some(text) = self.bus.texts.find(&key) {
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
        self.bus.texts.add(text.clone());
        Ok(text)
    }

    /// Any identity may store chunks, and only the digest tells right ones from wrong. Whoever refers to a payload
    /// has stored all of it, so each writer's chunks are tried on their own.
    async fn fetch(self, root: &str, blob: &Blob) -> Result<Vec<u8>> {
        let broken = |what: String| Error::unreadable(format!("the stored payload {} {what}", blob.digest));
        let (mut tried, mut why) = (Vec::new(), "lacks chunk 0".to_owned());
        'writers: while let Some(first) = self.chunk(root, blob, 0, |writer| !tried.iter().any(|t| t == writer)).await?
        {
            tried.push(first.writer.clone());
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
        let (subject, mut from) = (self.bus.names.chunk(root, &blob.digest, number), 0);
        while let Some(raw) = self.bus.streams().get(Store::Blobs, Query::Next(&subject, from)).await? {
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
