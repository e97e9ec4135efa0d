//! The runs that this leader has in hand, so that it never competes with itself for one, and the state of large runs
//! that it has let go, so that waking one costs no replay.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indexmap::IndexMap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::owner::Mailbox;
use crate::bus::{Log, WorkingSet};
use crate::run::Run;
use crate::sync::lock;

/// A shorter log is replayed in a few requests.
const WORTH_KEEPING: usize = 12;
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// The root run and the run.
pub(super) type Key = (String, String);

/// A run's state as of a position in its log.
pub(super) struct Replayed {
    pub log: Log,
    pub run: Box<Run>,
    pub payloads: WorkingSet,
}

/// `None` while the run is being claimed.
type InHand = Arc<Mutex<HashMap<Key, watch::Receiver<Option<LocalOwner>>>>>;

pub(super) struct Registry {
    in_hand: InHand,
    /// Oldest first.
    kept: Mutex<IndexMap<Key, (Instant, Replayed)>>,
    most_kept_bytes: u64,
}

#[derive(Clone)]
pub(super) struct LocalOwner {
    /// The inbox message that the run is claimed under.
    pub message: u64,
    pub mailbox: Mailbox,
}

pub(super) enum Entered {
    First(Place),
    Owned(LocalOwner, Departure),
}

/// While it is kept, nobody else in this leader claims the run.
pub(super) struct Place {
    in_hand: InHand,
    pub key: Key,
    owner: watch::Sender<Option<LocalOwner>>,
}

pub(super) struct Departure(watch::Receiver<Option<LocalOwner>>);

impl Registry {
    pub fn new(most_kept_bytes: u64) -> Self {
        Self { in_hand: InHand::default(), kept: Mutex::default(), most_kept_bytes }
    }

    pub async fn enter(&self, key: &Key) -> Entered {
        loop {
            let mut other = match lock(&self.in_hand).entry(key.clone()) {
                Entry::Occupied(other) => other.get().clone(),
                Entry::Vacant(free) => {
                    let (owner, watcher) = watch::channel(None);
                    free.insert(watcher);
                    return Entered::First(Place { in_hand: self.in_hand.clone(), key: key.clone(), owner });
                }
            };
            let owner = other.wait_for(Option::is_some).await.ok().and_then(|owner| owner.clone());
            if let Some(owner) = owner {
                return Entered::Owned(owner, Departure(other));
            }
        }
    }

    /// The state must be that of the log, with no event that is not in it. The newest is kept whatever its size.
    pub fn keep(&self, key: &Key, mut replayed: Replayed) {
        if replayed.log.length < WORTH_KEEPING || replayed.run.finished.is_some() {
            return;
        }
        replayed.payloads.release();
        replayed.run.drop_parsed();
        let mut kept = lock(&self.kept);
        let mut bytes = replayed.run.footprint();
        let fitting = kept.values().rev().take_while(|(_, other)| {
            bytes += other.run.footprint();
            bytes <= self.most_kept_bytes
        });
        let too_many = kept.len() - fitting.count();
        kept.drain(..too_many);
        kept.insert(key.clone(), (Instant::now(), replayed));
    }

    pub fn take_kept(&self, key: &Key) -> Option<Replayed> {
        lock(&self.kept).shift_remove(key).map(|(_, replayed)| replayed)
    }

    pub fn forget_old(&self) {
        lock(&self.kept).retain(|_, (since, _)| since.elapsed() < KEPT_FOR);
    }
}

impl Place {
    pub fn open(&self, owner: LocalOwner) {
        self.owner.send_replace(Some(owner));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.in_hand).remove(&self.key);
    }
}

impl Departure {
    /// Resolves once the owner has let the run go.
    pub async fn happened(mut self) {
        while self.0.changed().await.is_ok() {}
    }
}
