//! Lets messages that are ready at the same moment share a signature. A busy process then signs far less, and its
//! readers verify far less. Nothing waits for company: a message that is alone is signed alone.

use bytes::Bytes;
use tokio::sync::oneshot;

use crate::bus::Bus;
use crate::protocol::{Domain, Sealed, Unsealed};
use crate::sync::lock;

/// The most that share a signature. Each doubling adds 32 bytes to every one of them.
const MOST: usize = 64;

pub(in crate::bus) type Desk = Vec<(Unsealed, oneshot::Sender<Bytes>)>;

impl Bus {
    /// Signs `bytes` for one subject, and returns the NATS payload. Safe to cancel.
    pub(in crate::bus) async fn seal_with_others(&self, domain: Domain, subject: &str, bytes: Vec<u8>) -> Bytes {
        let (sender, mut sealed) = oneshot::channel();
        let is_full = {
            let mut desk = lock(&self.desk);
            desk.push((Unsealed { domain, subject: subject.to_owned(), bytes }, sender));
            desk.len() >= MOST
        };
        if !is_full {
            // As a rule, the other tasks that are ready now get their turn first.
            tokio::task::yield_now().await;
            if let Ok(payload) = sealed.try_recv() {
                return payload;
            }
        }
        let (messages, senders): (Vec<_>, Vec<_>) = std::mem::take(&mut *lock(&self.desk)).into_iter().unzip();
        for (payload, sender) in Sealed::seal_together(&self.signer(), messages).into_iter().zip(senders) {
            let _ = sender.send(payload.into());
        }
        sealed.await.expect("whoever clears the desk signs all of it, and does not yield in between")
    }
}
