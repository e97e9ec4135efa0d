//! Removing the postings and receipts of runs that have expired.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Posting, Postings, Receipt, Term};
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::walk::{Payloads, Stop, Walk};
use crate::error::Result;
use crate::protocol::Timestamp;

/// How many messages are read before their runs are looked up.
const STEP: usize = 8192;
const CONCURRENT_REQUESTS: usize = 256;

/// Goes through the postings and receipts that are older than the retention.
pub(crate) struct PostingSweep {
    bus: Bus,
    walk: Walk,
}

impl PostingSweep {
    pub fn new(bus: &Bus) -> Self {
        Self { bus: bus.clone(), walk: Walk::new(StreamKind::Labels, Payloads::Needed) }
    }

    /// Deletes the old messages that are junk, or whose run is gone, on the subjects that are `wanted`.
    ///
    /// On nats-server 2.9, a posting that is in use keeps the later ones of its term in place. Once it is twice as old
    /// as the retention, it is moved to the end.
    pub async fn run(&mut self, retention: Duration, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let bus = &self.bus;
        let store = bus.postings();
        let connection = bus.link().since;
        let now = Timestamp::now();
        let until = now.before(retention);
        let must_keep_order = bus.needs_workarounds();
        let backfill_subject = store.backfill_subject();
        let mut blocked_subjects = HashSet::new();
        self.walk.rewind();
        loop {
            let mut found = Vec::new();
            let visit = |raw: Raw| {
                if raw.subject != backfill_subject && wanted(&raw.subject) && !blocked_subjects.contains(&raw.subject) {
                    let run_id = store.open(&raw).map(|Posting { run_id }| run_id);
                    found.push((Raw { payload: Default::default(), ..raw }, run_id));
                }
            };
            let stop = self.walk.advance(bus, until, STEP, visit).await?;
            let indexed = store.find_indexed(found.iter().filter_map(|(_, run_id)| run_id.clone()).collect()).await?;
            let mut unused = Vec::new();
            for (raw, run_id) in found {
                if blocked_subjects.contains(&raw.subject) {
                    continue;
                }
                let Some(run_id) = run_id.filter(|run_id| indexed.contains(run_id)) else {
                    unused.push(raw.sequence);
                    continue;
                };
                if !must_keep_order {
                    continue;
                }
                if raw.time + 2 * retention <= now && store.move_if_in_the_way(&raw, run_id, until).await? {
                    unused.push(raw.sequence);
                } else {
                    blocked_subjects.insert(raw.subject);
                }
            }
            let delete = |sequence| async move {
                // The broker may have come back from a backup, with other messages at these sequences.
                if bus.link().since != connection {
                    return Err(broker_error("the connection was lost"));
                }
                bus.streams().delete(StreamKind::Labels, sequence).await
            };
            stream::iter(unused).map(delete).buffered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
            if stop != Stop::Limit {
                return Ok(());
            }
        }
    }
}

impl Postings<'_> {
    async fn find_indexed(self, run_ids: HashSet<String>) -> Result<HashSet<String>> {
        let if_indexed = |run_id: String| async move { self.is_indexed(&run_id).await.map(|is| is.then_some(run_id)) };
        let found: Vec<_> = stream::iter(run_ids).map(if_indexed).buffered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Posts a run again if its posting stands before one from `until` or earlier. Returns whether it has.
    async fn move_if_in_the_way(self, posting: &Raw, run_id: String, until: Timestamp) -> Result<bool> {
        let streams = self.bus.streams();
        let term_prefix = self.term_subject(&Term(String::new()));
        let Some(term) = posting.subject.strip_prefix(&term_prefix) else { return Ok(false) };
        let next = streams.get(StreamKind::Labels, Query::Next(&posting.subject, posting.sequence + 1)).await?;
        if next.is_none_or(|next| next.time > until) {
            return Ok(false);
        }
        if let Some(whole) = streams.get(StreamKind::Labels, Query::At(posting.sequence)).await? {
            self.post_again(&whole, Term(term.to_owned()), run_id).await?;
        }
        Ok(true)
    }

    /// Stores a copy of a posting and names it in the run's receipt, unless the receipt names another already.
    async fn post_again(self, posting: &Raw, term: Term, run_id: String) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.receipt_subject(&run_id);
        let stored = self.last(&subject).await?.and_then(|raw| self.open(&raw));
        let mut receipt = stored.unwrap_or(Receipt { run_id, postings: BTreeMap::new() });
        if receipt.postings.get(&term).is_some_and(|sequence| *sequence > posting.sequence) {
            return Ok(());
        }
        let copy = streams.put(&posting.subject, posting.payload.clone(), None, Default::default()).await?;
        receipt.postings.insert(term, copy.ok_or_else(|| broker_error("a posting was not stored"))?);
        streams.put_record(&subject, &receipt).await
    }
}
