//! Large payloads, stored as chunks under their root run and digest.

use serde_bytes::{ByteBuf, Bytes};

use super::names::Store;
use super::{Bus, lock};
use crate::error::{Error, Result};
use crate::protocol::{Blob, Payload, digest};

/// A larger payload travels by reference. Small enough that a frame with several payloads fits one NATS message.
const INLINE: u64 = 16 * 1024;
const CHUNK: usize = 512 * 1024;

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
                None => self.fetch(root, blob).await?,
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

    async fn fetch(&self, root: &str, blob: &Blob) -> Result<Payload> {
        let broken = |what: String| Error::unreadable(format!("the stored payload {} {what}", blob.digest));
        let mut text = Vec::new();
        for number in 0.. {
            if text.len() as u64 >= blob.size {
                break;
            }
            let subject = self.names.chunk(root, &blob.digest, number);
            let (chunk, _) =
                self.first_valid(Store::Blobs, &subject, |raw| self.open_record::<ByteBuf>(raw, &[])).await?;
            text.extend_from_slice(&chunk.ok_or_else(|| broken(format!("lacks chunk {number}")))?);
        }
        if text.len() as u64 != blob.size || digest(&text) != blob.digest {
            return Err(broken("does not match its size and digest".to_owned()));
        }
        serde_json::from_slice(&text).map(Payload::new).map_err(|error| broken(format!("is not JSON: {error}")))
    }
}
