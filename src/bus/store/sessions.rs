//! A session is a log of what each of its runs changed. It outlives those runs.
//!
//! A snapshot in the index keeps the cost of a turn the same however many came before. It is only a cache.

use std::collections::HashSet;

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, Raw, refused};
use crate::bus::nats::subjects::{Store, Token};
use crate::error::{Error, Result};
use crate::protocol::{Cause, Changes, LEADER, Payload, Shared, Timestamp};

/// A reader that has read this many entries past the snapshot writes a new one.
const SNAPSHOT_EVERY: usize = 8;

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The id of the TASK that asked for the run. Only its first entry counts.
    seed: String,
    changes: Payload,
    /// The sequence that the write expected, which gives a later copy away. Its writer has seen to it that there is
    /// no other entry of this seed. The first release gave none, and could write twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    after: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Snapshot {
    /// The last message that it covers, and the last entry that counted.
    through: u64,
    stored_at: Timestamp,
    last_entry: u64,
    /// How many exchanges it keeps of each team.
    history: usize,
    /// A [`Shared`].
    shared: Payload,
}

/// The store of sessions.
#[derive(Clone, Copy)]
pub(crate) struct Sessions<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn sessions(&self) -> Sessions<'_> {
        Sessions { bus: self }
    }
}

impl Sessions<'_> {
    /// Adds a run's changes unless they are there. `read_through` is how far the run had read when it began.
    pub async fn append(self, session: &str, seed: &str, changes: &Payload, read_through: u64) -> Result<()> {
        // A copy, since the original may be stored under its run, and expires with it.
        let mut entry = Entry { seed: seed.to_owned(), changes: changes.unstored_copy(), after: None };
        self.bus.blobs().store_large(&blob_root(session), vec![&entry.changes]).await?;
        let (subject, mut from) = (self.subject(session), read_through + 1);
        loop {
            let last =
                self.bus.streams().get(Store::Sessions, Query::Last(&subject)).await?.map_or(0, |raw| raw.sequence);
            if entry.after.replace(last) == Some(last) {
                return Err(refused("another write to the session is under way"));
            }
            let since = if from <= last {
                self.bus.streams().scan(Store::Sessions, &subject, from, usize::MAX).await?
            } else {
                Vec::new()
            };
            let is_own = |raw: &Raw| {
                self.bus.streams().open_record::<Entry>(raw, &[LEADER]).is_ok_and(|known| known.seed == seed)
            };
            if since.iter().any(is_own)
                || self
                    .bus
                    .streams()
                    .put(&subject, self.bus.streams().seal_record(&subject, &entry), Some(last), HeaderMap::new())
                    .await?
                    .is_some()
            {
                return Ok(());
            }
            from = last + 1;
        }
    }

    /// A session's states, with at least the last `history` exchanges of each team, and how far it was read.
    pub async fn read(self, session: &str, history: usize) -> Result<(Shared, u64)> {
        let before = self.bus.streams().get(Store::Index, Query::Last(&self.snapshot_subject(session))).await?;
        let before = before.and_then(|raw| self.bus.streams().open_record::<Snapshot>(&raw, &[LEADER]).ok());
        let history = before.as_ref().map_or(history, |before| before.history.max(history));
        let mut reading = match before.as_ref().filter(|before| before.history == history) {
            Some(before) => self.resume_reading(session, before).await?,
            None => None,
        };
        if let Some(resumed) = &mut reading
            && !self.read_on(session, resumed).await?
        {
            reading = None;
        }
        let reading = match reading {
            Some(reading) => reading,
            None => {
                let mut whole = Reading {
                    at: Snapshot { history, ..Snapshot::default() },
                    seeds: Some(HashSet::new()),
                    ..Reading::default()
                };
                self.read_on(session, &mut whole).await.map(|_| whole)?
            }
        };
        let through = reading.at.through;
        if reading.new_messages >= SNAPSHOT_EVERY {
            let snapshot = Snapshot { shared: Payload::of(&reading.shared), ..reading.at };
            if let Err(error) = self.save_snapshot(session, &snapshot, before.as_ref()).await {
                tracing::debug!("a session's snapshot was not saved: {}", error.message());
            }
        }
        Ok((reading.shared, through))
    }

    /// `None` if the snapshot is not of the entries that are stored now, or cannot be read.
    async fn resume_reading(self, session: &str, snapshot: &Snapshot) -> Result<Option<Reading>> {
        if !self.bus.streams().still_has(Store::Sessions, snapshot.through, snapshot.stored_at).await? {
            return Ok(None);
        }
        match self.bus.blobs().load(&snapshot_root(session), vec![&snapshot.shared]).await {
            Err(error) if error.is_retryable() => return Err(error),
            Err(_) => return Ok(None),
            Ok(()) => {}
        }
        let at = Snapshot { shared: Payload::default(), ..*snapshot };
        Ok(snapshot.shared.parse().ok().map(|shared| Reading { at, shared, ..Reading::default() }))
    }

    /// Returns false at an entry that can be told from a copy only by reading from the start.
    async fn read_on(self, session: &str, reading: &mut Reading) -> Result<bool> {
        let (subject, what) = (self.subject(session), format!("session `{session}`"));
        let unreadable = |why: String| Error::unreadable(format!("cannot read {what}: {why}"));
        while let Some(raw) =
            self.bus.streams().get(Store::Sessions, Query::Next(&subject, reading.at.through + 1)).await?
        {
            match self.bus.streams().open_record::<Entry>(&raw, &[LEADER]) {
                Ok(Entry { after: None, .. }) if reading.seeds.is_none() => return Ok(false),
                Ok(Entry { seed, changes, after }) => {
                    let is_copy = after.is_some_and(|after| after < reading.at.last_entry);
                    if !is_copy && reading.seeds.as_mut().is_none_or(|seeds| seeds.insert(seed)) {
                        self.bus.blobs().load(&blob_root(session), vec![&changes]).await?;
                        reading.apply(changes.parse().map_err(|error| unreadable(error.to_string()))?);
                        reading.at.last_entry = raw.sequence;
                    }
                }
                Err(refusal) if refusal.cause == Cause::UnknownVersion => return Err(unreadable(refusal.detail)),
                Err(refusal) => {
                    self.bus.check_for_lost_key(&raw, &refusal, LEADER, &what)?;
                    self.bus.dead_letters().record_junk(&raw, &refusal).await;
                }
            }
            (reading.at.through, reading.at.stored_at) = (raw.sequence, raw.time);
            reading.new_messages += 1;
        }
        Ok(true)
    }

    async fn save_snapshot(self, session: &str, snapshot: &Snapshot, before: Option<&Snapshot>) -> Result<()> {
        let root = snapshot_root(session);
        if before.is_some_and(|before| before.shared.blob().is_some()) {
            self.bus.streams().purge(Store::Blobs, self.bus.names.subject(format!("blob.{}.>", Token(&root)))).await?;
        }
        self.bus.blobs().store_large(&root, vec![&snapshot.shared]).await?;
        self.bus.streams().put_record(&self.snapshot_subject(session), snapshot).await
    }

    fn subject(self, session: &str) -> String {
        self.bus.names.subject(format_args!("session.{}", Token(session)))
    }

    fn snapshot_subject(self, session: &str) -> String {
        self.bus.names.subject(format_args!("index.session.{}", Token(session)))
    }
}

#[derive(Default)]
struct Reading {
    at: Snapshot,
    shared: Shared,
    /// Those of all entries so far, if it began at the start.
    seeds: Option<HashSet<String>>,
    new_messages: usize,
}

impl Reading {
    fn apply(&mut self, Changes { states, history }: Changes) {
        states.0.iter().for_each(|(state, changes)| self.shared.states.apply(*state, changes));
        if !history.is_empty() {
            self.shared.history.extend(history);
            self.shared.keep_history(|_| self.at.history);
        }
    }
}

/// No run has a control character in its id, so no run's expiry reaches these.
fn blob_root(session: &str) -> String {
    format!("\n{session}")
}

fn snapshot_root(session: &str) -> String {
    format!("\r{session}")
}
