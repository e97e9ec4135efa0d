//! Lets messages that are ready at the same moment share a signature. A busy process then signs far less, and its
//! readers verify far less. No message waits for a batch to fill: one that is alone is signed alone.

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::bus::Bus;
use crate::protocol::{Domain, Sealed, Unsealed};
use crate::sync::lock;

/// How many messages in the queue cause it to be signed at once. Each doubling adds 32 bytes to every message.
const MAX_BATCH: usize = 64;

/// The messages that wait for a signature, each with the channel that returns its signed payload.
pub(in crate::bus) type SignQueue = Vec<(Unsealed, oneshot::Sender<Bytes>)>;

impl Bus {
    /// Signs `bytes` for one subject, and returns the NATS payload. Safe to cancel.
    pub(in crate::bus) async fn seal_in_batch(&self, domain: Domain, subject: &str, bytes: Vec<u8>) -> Bytes {
        let (sender, mut sealed) = oneshot::channel();
        let is_full = {
            let mut queue = lock(&self.sign_queue);
            queue.push((Unsealed { domain, subject: subject.to_owned(), bytes }, sender));
            queue.len() >= MAX_BATCH
        };
        if !is_full {
            // Yielding usually lets the other ready tasks add their messages. The first task to resume signs them all.
            tokio::task::yield_now().await;
            if let Ok(payload) = sealed.try_recv() {
                return payload;
            }
        }
        let (messages, senders): (Vec<_>, Vec<_>) = std::mem::take(&mut *lock(&self.sign_queue)).into_iter().unzip();
        for (payload, sender) in Sealed::seal_together(&self.signer(), messages).into_iter().zip(senders) {
            let _ = sender.send(payload.into());
        }
        sealed.await.expect("whoever empties the queue signs all of it, and does not yield in between")
    }
}
