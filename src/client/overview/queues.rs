//! The queues of keys: who has each key, and who waits for it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use crate::bus::{Log, StoredTicket};
use crate::client::Client;
use crate::error::Result;
use crate::protocol::Timestamp;
use crate::run::TicketUse;
use crate::sync::lock;

/// How many tickets of each queue a list of queues has.
const TICKETS_IN_LIST: usize = 5;
const CONCURRENT_READS: usize = 8;
const MAX_REMEMBERED_KEYS: usize = 4096;

/// One page of the keys that have tickets.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct KeyQueues {
    /// The longest first.
    queues: Vec<KeyQueue>,
    /// How many keys have tickets.
    total: usize,
    /// How many tickets all keys have.
    tickets: u64,
    /// How many of those are missing from `total` and from the lengths. The broker lists at most 100,000.
    uncounted: u64,
}

/// The runs that have one key of a target, and those that wait for it.
#[derive(Serialize, JsonSchema)]
pub(crate) struct KeyQueue {
    /// A digest of the target and the key.
    id: String,
    target: String,
    /// The key, unless no leader has yet taken the run at the front.
    key: Option<String>,
    /// How many may have the key at once.
    max: usize,
    /// How many have the key or wait for it.
    length: u64,
    /// In the order of their turns.
    tickets: Vec<Ticket>,
    /// The `after` for the tickets that follow, if there are any.
    next: Option<u64>,
}

/// A place in the queue of a key. A run has one for its own target, or for each of its tasks that needs the key.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "KeyTicket")]
struct Ticket {
    run_id: String,
    root_run_id: String,
    /// When it joined the queue.
    since: Timestamp,
    /// Whether it has the key.
    holds: bool,
}

/// The keys by their digests. A key is only in the logs of its runs, which are too long to read at every look.
#[derive(Default)]
pub(crate) struct KeyTexts(Mutex<HashMap<String, String>>);

impl KeyTexts {
    fn get(&self, digest: &str) -> Option<String> {
        lock(&self.0).get(digest).cloned()
    }

    fn remember(&self, digest: &str, text: &str) {
        let mut texts = lock(&self.0);
        if texts.len() >= MAX_REMEMBERED_KEYS {
            texts.clear();
        }
        texts.insert(digest.to_owned(), text.to_owned());
    }
}

impl Client {
    /// A page of the queues, each with its first few tickets.
    pub(crate) async fn key_queues(&self, texts: &KeyTexts, offset: usize, limit: usize) -> Result<KeyQueues> {
        if !self.has_key_queues().await? {
            return Ok(KeyQueues::default());
        }
        let lengths = self.bus.key_queues().lengths(None).await?;
        let total = lengths.by_key.len();
        let tickets = lengths.by_key.values().sum::<u64>() + lengths.uncounted;
        let mut keys: Vec<(String, u64)> = lengths.by_key.into_iter().collect();
        keys.sort_by_key(|(_, length)| Reverse(*length));

        let read = |(digest, length): (String, u64)| async move {
            self.read_queue(&digest, length, None, TICKETS_IN_LIST).await
        };
        let page: Vec<_> = keys.into_iter().skip(offset).take(limit).map(read).collect();
        let found: Vec<_> = stream::iter(page).buffered(CONCURRENT_READS).try_collect().await?;
        let queues = self.name_keys(texts, found.into_iter().flatten().collect()).await?;
        Ok(KeyQueues { queues, total, tickets, uncounted: lengths.uncounted })
    }

    /// One queue with a page of its tickets, or `None` if it is empty.
    pub(crate) async fn key_queue(
        &self,
        texts: &KeyTexts,
        digest: &str,
        after: Option<u64>,
        limit: usize,
    ) -> Result<Option<KeyQueue>> {
        let is_digest = digest.len() == 32 && digest.bytes().all(|digit| digit.is_ascii_hexdigit());
        if !is_digest || !self.has_key_queues().await? {
            return Ok(None);
        }
        let lengths = self.bus.key_queues().lengths(Some(digest)).await?;
        let length = lengths.by_key.values().sum::<u64>() + lengths.uncounted;
        let found = self.read_queue(digest, length, after, limit).await?;
        Ok(self.name_keys(texts, Vec::from_iter(found)).await?.pop())
    }

    async fn has_key_queues(&self) -> Result<bool> {
        Ok(self.bus.provisioning().is_done().await? && self.bus.key_queues().exist().await?)
    }

    /// Returns the queue without its key, and the ticket at its front.
    async fn read_queue(
        &self,
        digest: &str,
        length: u64,
        after: Option<u64>,
        limit: usize,
    ) -> Result<Option<(KeyQueue, StoredTicket)>> {
        let store = self.bus.key_queues();
        let from = after.map_or(0, |after| after.saturating_add(1));
        let mut page = store.first_from(digest, from, limit + 1).await?;
        let front = match after {
            None => page.first().cloned(),
            Some(_) => store.first(digest, 1).await?.pop(),
        };
        let Some(front) = front else { return Ok(None) };
        let target = front.holder.target.clone();
        let max = self.project.system.per_key(&target).map_or(1, |per_key| per_key.max);
        let holders = match after {
            None => max,
            Some(_) => store.first(digest, max).await?.iter().filter(|held| held.ticket.sequence >= from).count(),
        };
        let next = (page.len() > limit).then(|| page[limit - 1].ticket.sequence);
        // Tickets may have joined since they were counted.
        let length = length.max(page.len() as u64);
        page.truncate(limit);
        let describe = |(place, stored): (usize, StoredTicket)| Ticket {
            run_id: stored.holder.run_id,
            root_run_id: stored.holder.root_id,
            since: stored.stored_at,
            holds: place < holders,
        };
        let tickets = page.into_iter().enumerate().map(describe).collect();
        Ok(Some((KeyQueue { id: digest.to_owned(), target, key: None, max, length, tickets, next }, front)))
    }

    /// Takes each key that is not known yet from the log of the run at the front. One run may be at many fronts.
    async fn name_keys(&self, texts: &KeyTexts, found: Vec<(KeyQueue, StoredTicket)>) -> Result<Vec<KeyQueue>> {
        let mut queues = Vec::new();
        let mut unnamed = BTreeMap::<(String, String), Vec<(usize, StoredTicket)>>::new();
        for (mut queue, front) in found {
            queue.key = texts.get(&queue.id);
            if queue.key.is_none() {
                let run = (front.holder.root_id.clone(), front.holder.run_id.clone());
                unnamed.entry(run).or_default().push((queues.len(), front));
            }
            queues.push(queue);
        }
        // One log at a time, since the state of a large run takes much memory.
        for ((root, run_id), fronts) in unnamed {
            let run = match Box::pin(Log::read(&self.bus, &root, &run_id)).await {
                Ok((_, Some(run))) => run,
                Err(error) if error.is_retryable() => return Err(error),
                Ok((_, None)) | Err(_) => continue,
            };
            for (index, StoredTicket { ticket, holder, .. }) in fronts {
                if run.use_of(&ticket, holder.request) == TicketUse::Used {
                    let text = &run.key_request(holder.request).key.text;
                    texts.remember(&ticket.key, text);
                    queues[index].key = Some(text.clone());
                }
            }
        }
        Ok(queues)
    }
}
