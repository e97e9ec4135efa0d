//! The state of the runs that have just been read, so that the next request about one reads only the new entries of its
//! log. Replaying a log of 10,000 items takes about as long as a person is willing to wait for a click.
//!
//! Nothing is answered from memory alone: each use first asks the broker for the end of the log. So a run that has been
//! forgotten or has expired is gone here at once, and one on a restored broker is read anew.

use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use indexmap::IndexMap;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use crate::bus::Log;
use crate::client::Client;
use crate::error::Result;
use crate::run::Run;
use crate::sync::lock;

const MAX_RUNS: usize = 32;
/// A run that nobody has asked about for this long is dropped, so an erased one does not linger in memory.
const KEPT_FOR: Duration = Duration::from_secs(120);

/// The runs by id, with the one that was used last at the end. Besides the largest, they take at most a quarter of the
/// memory budget.
#[derive(Default)]
pub(crate) struct RecentRuns(Mutex<IndexMap<String, Entry>>);

struct Entry {
    slot: Arc<tokio::sync::Mutex<Slot>>,
    bytes: u64,
    used_at: Instant,
}

#[derive(Default)]
struct Slot {
    log: Option<Log>,
    run: Option<Run>,
}

/// A run's state, up to date as of the call that returned it. Other requests about the same run wait until it is
/// dropped, because one that releases a payload would take it away from the other. So do not ask for a run while you
/// hold it.
pub(crate) struct ReadRun(OwnedMutexGuard<Slot>);

impl Deref for ReadRun {
    type Target = Run;

    fn deref(&self) -> &Run {
        self.0.run.as_ref().expect("it is only made with a run")
    }
}

impl Client {
    /// Like [`Self::find`], but quick when it is repeated. It gives `None` for a run that is pending or was refused.
    pub(crate) async fn read_run(&self, run_id: &str) -> Result<Option<ReadRun>> {
        let mut slot = self.recent_runs.slot(run_id).lock_owned().await;
        let refreshed = self.refresh_slot(run_id, &mut slot).await;
        let bytes = slot.run.as_ref().map(Run::footprint);
        self.recent_runs.record_size(run_id, bytes, self.bus.memory_limits.budget / 4);
        refreshed?;
        Ok(bytes.map(|_| ReadRun(slot)))
    }

    async fn refresh_slot(&self, run_id: &str, slot: &mut Slot) -> Result<()> {
        if let Some(log) = &mut slot.log {
            // In any unusual case, `find` decides. It also holds the log against the index, and words the error.
            let caught_up = Box::pin(log.catch_up(&mut slot.run)).await;
            if matches!(caught_up, Ok(false)) && slot.run.is_some() {
                return Ok(());
            }
            *slot = Slot::default();
        }
        let (log, found) = Box::pin(self.find(run_id)).await?;
        slot.run = found.started();
        slot.log = slot.run.is_some().then_some(log);
        Ok(())
    }
}

impl RecentRuns {
    /// Requests that come together get the same slot, so only the first replays the log.
    fn slot(self: &Arc<Self>, run_id: &str) -> Arc<tokio::sync::Mutex<Slot>> {
        let mut entries = lock(&self.0);
        let (slot, bytes) = match entries.shift_remove(run_id) {
            Some(entry) => (entry.slot, entry.bytes),
            None => {
                let slot = Arc::default();
                tokio::spawn(Self::drop_when_idle(Arc::downgrade(self), run_id.to_owned(), Arc::downgrade(&slot)));
                (slot, 0)
            }
        };
        entries.insert(run_id.to_owned(), Entry { slot: slot.clone(), bytes, used_at: Instant::now() });
        slot
    }

    /// `bytes` is `None` if there is nothing to keep.
    fn record_size(&self, run_id: &str, bytes: Option<u64>, budget: u64) {
        let mut entries = lock(&self.0);
        match (entries.get_mut(run_id), bytes) {
            (Some(entry), Some(bytes)) => entry.bytes = bytes,
            _ => drop(entries.shift_remove(run_id)),
        }
        // The largest is not counted. Otherwise a look at one of its nested runs would drop a run that is over budget.
        let is_over = |entries: &IndexMap<String, Entry>| {
            let sizes = entries.values().map(|entry| entry.bytes);
            entries.len() > MAX_RUNS || sizes.clone().sum::<u64>() - sizes.max().unwrap_or(0) > budget
        };
        while is_over(&entries) {
            entries.shift_remove_index(0);
        }
    }

    async fn drop_when_idle(runs: Weak<Self>, run_id: String, slot: Weak<tokio::sync::Mutex<Slot>>) {
        let mut due = Instant::now() + KEPT_FOR;
        loop {
            tokio::time::sleep_until(due).await;
            let Some(runs) = runs.upgrade() else { return };
            let mut entries = lock(&runs.0);
            let Some(entry) = entries.get(&run_id).filter(|entry| Arc::as_ptr(&entry.slot) == slot.as_ptr()) else {
                return;
            };
            due = entry.used_at + KEPT_FOR;
            if due <= Instant::now() {
                entries.shift_remove(&run_id);
                return;
            }
        }
    }
}
