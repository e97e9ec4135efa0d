//! The runs that this replica is claiming or driving, and a cache of the runs that it has released.
//!
//! The first keeps the replica from competing with itself for a run. The second lets it wake a large run without
//! replaying the whole log.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indexmap::IndexMap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::owner::Mailbox;
use super::replay::{Replayed, RunKey};
use crate::sync::lock;

/// A shorter log is replayed in a few requests, so its state is not cached.
const MIN_CACHED_LOG_LENGTH: usize = 12;
const MAX_CACHE_AGE: Duration = Duration::from_secs(3600);

/// Each run that has a [`RunLock`], with its owner. The owner is `None` while the run is being claimed.
type LockedRuns = Arc<Mutex<HashMap<RunKey, watch::Receiver<Option<LocalOwner>>>>>;

pub(super) struct Registry {
    locked: LockedRuns,
    /// The states of released runs with the time at which each was cached, oldest first.
    cache: Mutex<IndexMap<RunKey, (Instant, Replayed)>>,
    max_cache_bytes: u64,
}

/// The way to reach the owner of a run in this replica.
#[derive(Clone)]
pub(super) struct LocalOwner {
    /// The sequence of the inbox message that the run is claimed under.
    pub message: u64,
    pub mailbox: Mailbox,
}

pub(super) enum LockOutcome {
    Acquired(RunLock),
    /// This replica is driving the run already.
    Owned(LocalOwner, OwnerExit),
}

/// While this exists, no other message in this replica claims the run. Other replicas still can.
pub(super) struct RunLock {
    locked: LockedRuns,
    pub key: RunKey,
    owner: watch::Sender<Option<LocalOwner>>,
}

/// Lets a caller wait until a local owner has dropped its [`RunLock`].
pub(super) struct OwnerExit(watch::Receiver<Option<LocalOwner>>);

impl Registry {
    pub fn new(max_cache_bytes: u64) -> Self {
        Self { locked: LockedRuns::default(), cache: Mutex::default(), max_cache_bytes }
    }

    /// Locks a run, or returns its local owner. While another message is claiming the run, this waits for the outcome.
    pub async fn lock_run(&self, key: &RunKey) -> LockOutcome {
        loop {
            let mut holder = match lock(&self.locked).entry(key.clone()) {
                Entry::Occupied(holder) => holder.get().clone(),
                Entry::Vacant(free) => {
                    let (owner, watcher) = watch::channel(None);
                    free.insert(watcher);
                    return LockOutcome::Acquired(RunLock { locked: self.locked.clone(), key: key.clone(), owner });
                }
            };
            let owner = holder.wait_for(Option::is_some).await.ok().and_then(|owner| owner.clone());
            if let Some(owner) = owner {
                return LockOutcome::Owned(owner, OwnerExit(holder));
            }
        }
    }

    /// Whether this replica is claiming or driving the run.
    pub fn is_locked(&self, key: &RunKey) -> bool {
        lock(&self.locked).contains_key(key)
    }

    /// Caches a run's state, which must have no event that is not in the log. The oldest states are evicted to make
    /// room, and the new one is cached even if it is larger than the whole cache.
    pub fn cache(&self, key: &RunKey, mut replayed: Replayed) {
        if replayed.log.length < MIN_CACHED_LOG_LENGTH || replayed.run.finished.is_some() {
            return;
        }
        replayed.payloads.release();
        replayed.run.drop_parsed();
        let mut cache = lock(&self.cache);
        let mut bytes = replayed.run.footprint();
        let mut evicted = cache.len();
        for (_, older) in cache.values().rev() {
            bytes += older.run.footprint();
            if bytes > self.max_cache_bytes {
                break;
            }
            evicted -= 1;
        }
        cache.drain(..evicted);
        cache.insert(key.clone(), (Instant::now(), replayed));
    }

    pub fn take_cached(&self, key: &RunKey) -> Option<Replayed> {
        lock(&self.cache).shift_remove(key).map(|(_, replayed)| replayed)
    }

    pub fn evict_expired(&self) {
        lock(&self.cache).retain(|_, (cached_at, _)| cached_at.elapsed() < MAX_CACHE_AGE);
    }
}

impl RunLock {
    /// Makes the owner known to the messages that wait in [`Registry::lock_run`], and to later ones.
    pub fn set_owner(&self, owner: LocalOwner) {
        self.owner.send_replace(Some(owner));
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        lock(&self.locked).remove(&self.key);
    }
}

impl OwnerExit {
    pub async fn wait(mut self) {
        while self.0.changed().await.is_ok() {}
    }
}
