//! Large payloads, stored as chunks under their root run and digest.

use serde_bytes::{ByteBuf, Bytes};

use super::Bus;
use super::names::Store;
use super::store::{Query, Raw};
use crate::error::{Error, Result};
use crate::protocol::{Blob, Cause, Payload, Refusal, digest};
use crate::sync::lock;

/// A larger payload travels by reference. Small enough that a frame with several payloads fits one NATS message.
const INLINE: u64 = 16 * 1024;
const CHUNK: usize = 512 * 1024;

struct Chunk {
    raw: Raw,
    writer: String,
    bytes: Vec<u8>,
}

impl Bus {
    /// Stores those of the payloads that are large and not stored yet.
    pub(super) async fn spill(&self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            if payload.blob().is_none() && payload.size() > INLINE {
                let text = payload.value().to_string().into_bytes();
                let blob = Blob { digest: digest(&text), size: text.len() as u64 };
                for (number, chunk) in (0..).zip(text.chunks(CHUNK)) {
                    self.put_record(&self.names.chunk(root, &blob.digest, number), &Bytes::new(chunk)).await?;
                }
                payload.stored_as(blob);
            }
        }
        Ok(())
    }

    pub(super) async fn load(&self, root: &str, payloads: Vec<&Payload>) -> Result<()> {
        for payload in payloads {
            let Some(blob) = payload.missing() else { continue };
            // By root as well: a reference is passed on as it is, so it must hold under its own root.
            let key = self.names.chunk(root, &blob.digest, blob.size);
            let known = lock(&self.recent).iter().find(|(known, _)| *known == key).map(|(_, loaded)| loaded.clone());
            let loaded = match known {
                Some(loaded) => loaded,
                None => Box::pin(self.fetch(root, blob)).await?,
            };
            payload.loaded_as(&loaded);
            // Every item of a `for_each` refers to the same request. A few are enough to fetch it only once.
            let mut recent = lock(&self.recent);
            recent.retain(|(known, _)| *known != key);
            recent.truncate(3);
            if blob.size <= 4 << 20 {
                recent.push_front((key, loaded));
            }
        }
        Ok(())
    }

    /// Any identity may store chunks, and only the digest tells right ones from wrong. Whoever refers to a payload
    /// has stored all of it, so each writer's chunks are tried on their own.
    async fn fetch(&self, root: &str, blob: &Blob) -> Result<Payload> {
        let broken = |what: String| Error::unreadable(format!("the stored payload {} {what}", blob.digest));
        let (mut tried, mut why) = (Vec::new(), "lacks chunk 0".to_owned());
        'writers: while let Some(first) = self.chunk(root, blob, 0, |writer| !tried.iter().any(|t| t == writer)).await?
        {
            tried.push(first.writer.clone());
            let mut text = first.bytes;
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
                return serde_json::from_slice(&text)
                    .map(Payload::new)
                    .map_err(|error| broken(format!("is not JSON: {error}")));
            }
            why = "does not match its size and digest".to_owned();
            let refusal = Refusal::new(Cause::Forged, format!("what `{}` stored {why}", first.writer));
            self.note_junk(&first.raw, &refusal).await;
        }
        Err(broken(why))
    }

    /// The first chunk with this number that verifies and is from a wanted writer.
    async fn chunk(
        &self,
        root: &str,
        blob: &Blob,
        number: u64,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Option<Chunk>> {
        let (subject, mut from) = (self.names.chunk(root, &blob.digest, number), 0);
        while let Some(raw) = self.get(Store::Blobs, Query::Next(&subject, from)).await? {
            from = raw.sequence + 1;
            match self.open_signed_record::<ByteBuf>(&raw) {
                Ok((writer, bytes)) if wanted(&writer) => {
                    return Ok(Some(Chunk { raw, writer, bytes: bytes.into_vec() }));
                }
                Ok(_) => {}
                Err(refusal) => self.note_junk(&raw, &refusal).await,
            }
        }
        Ok(None)
    }
}
