//! Sessions. A session is stored as a series of entries, one with the changes of each of its runs, and it outlives
//! those runs.
//!
//! A snapshot in the index stream keeps the cost of a read the same however many entries there are. The snapshot is
//! only a cache.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::erase::{Removed, id_in_token};
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, Raw, broker_error};
use crate::bus::nats::subjects::Token;
use crate::error::{Error, Result};
use crate::protocol::{Blob, Cause, Changes, LEADER, Payload, Shared, Timestamp};

/// A reader that has read this many entries past the snapshot writes a new one.
const SNAPSHOT_EVERY: usize = 8;

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The id of the TASK that asked for the run. Of several entries with one seed, only the first counts.
    seed: String,
    changes: Payload,
    /// The last sequence on the subject when the entry was written, by which a replayed copy is recognised. A writer
    /// that sets it has also checked that no other entry has this seed. The first release did not set it, and could
    /// write an entry twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    after: Option<u64>,
}

impl Entry {
    /// Whether its writer had not seen the entry at this sequence. It is then a replayed copy, or a write that a
    /// cluster should have refused.
    fn is_out_of_turn(&self, last_entry: u64) -> bool {
        self.after.is_some_and(|after| after < last_entry)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Snapshot {
    /// The sequence of the last message that the snapshot covers, junk included.
    through: u64,
    /// When the broker stored that message.
    stored_at: Timestamp,
    /// The sequence of the last entry whose changes were applied.
    last_entry: u64,
    /// How many exchanges the snapshot keeps for each team.
    history: usize,
    /// How many turns it keeps for each agent.
    #[serde(default)]
    turns: usize,
    /// A [`Shared`].
    shared: Payload,
}

/// How many of the latest exchanges are wanted for each team, and for each agent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct HistoryLength {
    pub teams: usize,
    pub agents: usize,
}

impl Snapshot {
    fn length(&self) -> HistoryLength {
        HistoryLength { teams: self.history, agents: self.turns }
    }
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
    /// Adds a run's changes, unless the session has them already. `read_through` is the sequence that [`Self::read`]
    /// returned when the run began.
    pub async fn append(self, session: &str, seed: &str, changes: &Payload, read_through: u64) -> Result<()> {
        let streams = self.bus.streams();
        let subject = self.subject(session);
        let mut from = read_through + 1;
        let mut tried_after = None;
        loop {
            let last = streams.get(StreamKind::Sessions, Query::Last(&subject)).await?.map_or(0, |raw| raw.sequence);
            if tried_after.replace(last) == Some(last) {
                return Err(broker_error("another write to the session is under way"));
            }
            if from <= last {
                let newer = streams.scan(StreamKind::Sessions, &subject, from, usize::MAX).await?;
                if self.has_entry_with_seed(&newer, seed) {
                    return Ok(());
                }
            }
            // The changes are copied, because the original may be stored under its run and expire with that run. They
            // are stored after `last` was read: if the session is erased in between, with these chunks, the write
            // fails.
            let entry = Entry { seed: seed.to_owned(), changes: changes.unstored_copy(), after: Some(last) };
            self.bus.blobs().store_large(&blob_root(session), vec![&entry.changes]).await?;
            let record = streams.seal_record(&subject, &entry);
            if streams.append(StreamKind::Sessions, &subject, record.into(), last).await?.is_some() {
                return Ok(());
            }
            from = last + 1;
        }
    }

    /// Whether these successive messages of a session have an entry with this seed that a reader would not pass over.
    fn has_entry_with_seed(self, messages: &[Raw], seed: &str) -> bool {
        let mut last_entry = 0;
        for raw in messages {
            match self.bus.streams().open_record::<Entry>(raw, &[LEADER]) {
                Ok(entry) if entry.is_out_of_turn(last_entry) => {}
                Ok(entry) if entry.seed == seed => return true,
                Ok(_) => last_entry = raw.sequence,
                Err(_) => {}
            }
        }
        false
    }

    /// Returns a session's states, with at least the last `history` exchanges of each team and agent, and the last
    /// sequence that was read.
    pub async fn read(self, session: &str, history: HistoryLength) -> Result<(Shared, u64)> {
        let stored = self.bus.streams().get(StreamKind::Index, Query::Last(&self.snapshot_subject(session))).await?;
        let old_snapshot = stored.and_then(|raw| self.bus.streams().open_record::<Snapshot>(&raw, &[LEADER]).ok());
        let history = old_snapshot.as_ref().map_or(history, |old| HistoryLength {
            teams: old.history.max(history.teams),
            agents: old.turns.max(history.agents),
        });
        // A snapshot that keeps less history than is wanted cannot be used.
        let mut resumed = match old_snapshot.as_ref().filter(|old| old.length() == history) {
            Some(old) => self.resume_from(session, old).await?,
            None => None,
        };
        if let Some(replay) = &mut resumed
            && self.apply_new_entries(session, replay).await? == Applied::MustStartOver
        {
            resumed = None;
        }
        let replay = match resumed {
            Some(replay) => replay,
            None => {
                let mut replay = Replay::from_the_start(history);
                self.apply_new_entries(session, &mut replay).await?;
                replay
            }
        };
        let through = replay.position.through;
        if replay.new_messages >= SNAPSHOT_EVERY {
            let snapshot = Snapshot { shared: Payload::of(&replay.shared), ..replay.position };
            if let Err(error) = self.save_snapshot(session, &snapshot, old_snapshot.as_ref()).await {
                tracing::debug!("a session's snapshot was not saved: {}", error.message());
            }
        }
        Ok((replay.shared, through))
    }

    /// Stores JSON text that lasts as long as the session, for an entry to refer to.
    pub async fn store_text(self, session: &str, text: &str) -> Result<Blob> {
        self.bus.blobs().store_text(&blob_root(session), text).await
    }

    pub async fn load_text(self, session: &str, blob: &Blob) -> Result<Arc<str>> {
        self.bus.blobs().load_text(&blob_root(session), blob).await
    }

    /// Removes a session's entries, its snapshot and its chunks, which include the turns of runs that failed.
    ///
    /// An entry without its chunks would make the session unreadable. So the chunks go after the entries, and only
    /// those that were there before.
    pub async fn erase(self, session: &str) -> Result<Removed> {
        let eraser = self.bus.eraser();
        let mut removed = Removed::default();
        let later_chunks = self.bus.streams().info(StreamKind::Blobs).await?.state.last_sequence + 1;
        eraser.purge(StreamKind::Index, &self.snapshot_subject(session), None).await?;
        removed.add("session_entries", eraser.purge(StreamKind::Sessions, &self.subject(session), None).await?);
        for root in [blob_root(session), snapshot_root(session)] {
            let chunks = eraser.under("blob", &root);
            removed.add("chunks", eraser.purge(StreamKind::Blobs, &chunks, Some(later_chunks)).await?);
        }
        Ok(removed)
    }

    /// The first entry of any session at or after a sequence, unchecked, with the id of its session.
    pub async fn next_entry(self, from: u64) -> Result<Option<(String, Raw)>> {
        let found = self.bus.streams().get(StreamKind::Sessions, Query::Next(">", from)).await?;
        Ok(found.map(|raw| (id_in_token(raw.subject.rsplit('.').next().unwrap_or_default()), raw)))
    }

    /// When the broker stored the session's last entry, if it has one.
    pub async fn changed_at(self, session: &str) -> Result<Option<Timestamp>> {
        let last = self.bus.streams().get(StreamKind::Sessions, Query::Last(&self.subject(session))).await?;
        Ok(last.map(|raw| raw.time))
    }

    /// Whether a session has chunks, and no entry that could refer to them.
    pub async fn has_only_chunks(self, session: &str) -> Result<bool> {
        let chunks = self.bus.eraser().under("blob", &blob_root(session));
        Ok(self.changed_at(session).await?.is_none()
            && self.bus.streams().get(StreamKind::Blobs, Query::Next(&chunks, 0)).await?.is_some())
    }

    /// Starts a replay from a snapshot. Returns `None` if the snapshot cannot be read, or the broker no longer has the
    /// last message that it covers.
    async fn resume_from(self, session: &str, snapshot: &Snapshot) -> Result<Option<Replay>> {
        if !self.bus.streams().still_has(StreamKind::Sessions, snapshot.through, snapshot.stored_at).await? {
            return Ok(None);
        }
        match self.bus.blobs().load(&snapshot_root(session), vec![&snapshot.shared]).await {
            Err(error) if error.is_retryable() => return Err(error),
            Err(_) => return Ok(None),
            Ok(()) => {}
        }
        let position = Snapshot { shared: Payload::default(), ..*snapshot };
        Ok(snapshot.shared.parse().ok().map(|shared| Replay { position, shared, ..Replay::default() }))
    }

    async fn apply_new_entries(self, session: &str, replay: &mut Replay) -> Result<Applied> {
        let subject = self.subject(session);
        let what = format!("session `{session}`");
        let unreadable = |why: String| Error::unreadable(format!("cannot read {what}: {why}"));
        while let Some(raw) =
            self.bus.streams().get(StreamKind::Sessions, Query::Next(&subject, replay.position.through + 1)).await?
        {
            match self.bus.streams().open_record::<Entry>(&raw, &[LEADER]) {
                Ok(Entry { after: None, .. }) if replay.seeds.is_none() => return Ok(Applied::MustStartOver),
                Ok(entry) if entry.is_out_of_turn(replay.position.last_entry) => {}
                Ok(Entry { seed, changes, .. }) => {
                    if replay.seeds.as_mut().is_none_or(|seeds| seeds.insert(seed)) {
                        self.bus.blobs().load(&blob_root(session), vec![&changes]).await?;
                        replay.apply(changes.parse().map_err(|error| unreadable(error.to_string()))?);
                        replay.position.last_entry = raw.sequence;
                    }
                }
                Err(refusal) if refusal.cause == Cause::UnknownVersion => return Err(unreadable(refusal.detail)),
                Err(refusal) => {
                    self.bus.check_for_lost_key(&raw, &refusal, LEADER, &what)?;
                    self.bus.dead_letters().record_junk(&raw, &refusal).await;
                }
            }
            replay.position.through = raw.sequence;
            replay.position.stored_at = raw.time;
            replay.new_messages += 1;
        }
        Ok(Applied::All)
    }

    async fn save_snapshot(self, session: &str, snapshot: &Snapshot, old_snapshot: Option<&Snapshot>) -> Result<()> {
        let root = snapshot_root(session);
        if old_snapshot.is_some_and(|old| old.shared.blob().is_some()) {
            let eraser = self.bus.eraser();
            eraser.purge(StreamKind::Blobs, &eraser.under("blob", &root), None).await?;
        }
        self.bus.blobs().store_large(&root, vec![&snapshot.shared]).await?;
        self.bus.streams().put_record(&self.snapshot_subject(session), snapshot).await
    }

    fn subject(self, session: &str) -> String {
        self.bus.subjects.prefixed(format_args!("session.{}", Token(session)))
    }

    fn snapshot_subject(self, session: &str) -> String {
        self.bus.subjects.prefixed(format_args!("index.session.{}", Token(session)))
    }
}

/// A session's state while its entries are being applied.
#[derive(Default)]
struct Replay {
    /// How far the replay has come. Its `shared` is unused, because the next field holds the parsed state.
    position: Snapshot,
    shared: Shared,
    /// The seeds of all entries so far, or `None` if the replay began at a snapshot.
    seeds: Option<HashSet<String>>,
    /// How many messages have been read since the replay began.
    new_messages: usize,
}

#[derive(PartialEq)]
enum Applied {
    All,
    /// An entry of the first release was found. Only a replay from the start can tell whether it is a duplicate.
    MustStartOver,
}

impl Replay {
    fn from_the_start(length: HistoryLength) -> Self {
        let position = Snapshot { history: length.teams, turns: length.agents, ..Snapshot::default() };
        Self { position, seeds: Some(HashSet::new()), ..Self::default() }
    }

    fn apply(&mut self, Changes { states, history }: Changes) {
        for (state, changes) in &states.0 {
            self.shared.states.apply(*state, changes);
        }
        if !history.is_empty() {
            self.shared.history.extend(history);
            let length = self.position.length();
            self.shared.keep_history(|turn| if turn.transcript.is_some() { length.agents } else { length.teams });
        }
    }
}

/// The root under which a session's large changes and turns are stored. No run id contains a control character, so
/// removing an expired run never removes these, or those under [`snapshot_root`].
fn blob_root(session: &str) -> String {
    format!("\n{session}")
}

fn snapshot_root(session: &str) -> String {
    format!("\r{session}")
}

/// The session whose chunks are stored under a root, if that is not the root of a run.
pub(super) fn session_of_root(root: &str) -> Option<&str> {
    root.strip_prefix(['\n', '\r'])
}
