//! The queues of keys. Each place in a queue is one record, called a ticket. The order of the stream is the order of
//! the queue, so taking a ticket is one write that never conflicts with another.
//!
//! Each ticket has a subject of its own, under that of its key. Tickets leave in any order, and nats-server 2.9 can
//! lose sight of a message when later ones on its subject are deleted first.

#[cfg(feature = "cli")]
mod lengths;

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error, encode_record};
use crate::bus::nats::subjects::Token;
use crate::error::Result;
use crate::protocol::{Domain, KeyTicket, LEADER, OPERATOR, Timestamp, digest, new_id};

/// Whose a ticket is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TicketHolder {
    pub root_id: String,
    pub run_id: String,
    /// The number of the run's request for the key.
    pub request: usize,
    /// The target whose `per_key` applies.
    pub target: String,
}

impl TicketHolder {
    /// A run's request for the key of its own target is its first.
    pub fn of_submit(run_id: &str, target: &str) -> Self {
        Self { root_id: run_id.to_owned(), run_id: run_id.to_owned(), request: 0, target: target.to_owned() }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StoredTicket {
    pub ticket: KeyTicket,
    pub holder: TicketHolder,
    pub stored_at: Timestamp,
}

/// The queues of all keys.
#[derive(Clone, Copy)]
pub(crate) struct KeyQueues<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn key_queues(&self) -> KeyQueues<'_> {
        KeyQueues { bus: self }
    }
}

impl KeyQueues<'_> {
    /// False until a leader that knows keys has started.
    pub async fn exist(self) -> Result<bool> {
        self.bus.provisioning().has_stream(StreamKind::Keys).await
    }

    /// Takes a ticket at the end of a key's queue. A repeat with the same `occasion` within two minutes gives the same
    /// ticket. A later one leaves a stray, which the leader's sweep removes.
    pub async fn join(self, key: &str, holder: &TicketHolder, occasion: &str) -> Result<KeyTicket> {
        let subject = self.subject(key, &new_id());
        let payload = self.bus.seal_in_batch(Domain::Record, &subject, encode_record(holder)).await;
        let TicketHolder { root_id, run_id, request, .. } = holder;
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Msg-Id", digest(format!("{key}\0{root_id}\0{run_id}\0{request}\0{occasion}").as_bytes()));
        let sequence = match self.bus.streams().put(&subject, payload.clone(), None, headers).await? {
            Some(sequence) => Some(sequence),
            // A cluster also reports a duplicate if the first write was only proposed, and may have been lost.
            None => self.bus.streams().put(&subject, payload, None, HeaderMap::new()).await?,
        };
        let sequence = sequence.ok_or_else(|| broker_error("it has not confirmed a place in the queue of a key"))?;
        Ok(KeyTicket { key: key.to_owned(), sequence })
    }

    /// Takes the ticket for a request of the run with this seed. `lost` is the sequence of its earlier ticket, or 0.
    pub async fn join_for_run(self, key: &str, holder: &TicketHolder, seed: &str, lost: u64) -> Result<KeyTicket> {
        self.join(key, holder, &format!("{seed} {lost}")).await
    }

    /// Takes a ticket in place of one that cannot be used. A client and a leader that both do so get the same one.
    pub async fn join_again(self, unusable: &KeyTicket, holder: &TicketHolder) -> Result<KeyTicket> {
        self.join(&unusable.key, holder, &format!("after {}", unusable.sequence)).await
    }

    /// The ticket, if it is still in its queue and is that run's. After a restore, its sequence may be another's.
    pub async fn get(self, ticket: &KeyTicket, run_id: &str) -> Result<Option<StoredTicket>> {
        let raw = self.bus.streams().get(StreamKind::Keys, Query::At(ticket.sequence)).await?;
        let stored = raw.and_then(|raw| self.open(&raw));
        Ok(stored.filter(|stored| stored.ticket == *ticket && stored.holder.run_id == run_id))
    }

    /// The first `count` tickets of a key. Junk takes no place.
    pub async fn first(self, key: &str, count: usize) -> Result<Vec<StoredTicket>> {
        self.first_from(key, 0, count).await
    }

    /// The first `count` tickets of a key, at or after a sequence.
    pub async fn first_from(self, key: &str, mut from: u64, count: usize) -> Result<Vec<StoredTicket>> {
        let subject = self.subject(key, "*");
        let mut found = Vec::new();
        while found.len() < count
            && let Some(raw) = self.bus.streams().get(StreamKind::Keys, Query::Next(&subject, from)).await?
        {
            from = raw.sequence + 1;
            found.extend(self.open(&raw));
        }
        Ok(found)
    }

    /// The first valid ticket of any key, at or after a sequence.
    pub async fn next_from(self, mut from: u64) -> Result<Option<StoredTicket>> {
        // With any filter other than `>`, nats-server 2.9 examines every subject in a storage block.
        while let Some(raw) = self.bus.streams().get(StreamKind::Keys, Query::Next(">", from)).await? {
            if let Some(stored) = self.open(&raw) {
                return Ok(Some(stored));
            }
            from = raw.sequence + 1;
        }
        Ok(None)
    }

    pub async fn remove(self, stored: &StoredTicket) -> Result<()> {
        self.bus.streams().delete(StreamKind::Keys, stored.ticket.sequence).await
    }

    fn subject(self, key: &str, ticket: &str) -> String {
        self.bus.subjects.prefixed(format_args!("key.{}.{ticket}", Token(key)))
    }

    fn open(self, raw: &Raw) -> Option<StoredTicket> {
        let holder = self.bus.streams().open_record(raw, &[LEADER, OPERATOR]).ok()?;
        let key = raw.subject.rsplit('.').nth(1)?.to_owned();
        Some(StoredTicket { ticket: KeyTicket { key, sequence: raw.sequence }, holder, stored_at: raw.time })
    }
}
