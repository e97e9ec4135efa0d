//! Loading a task's payloads within the replica's budget of memory.
//!
//! Every item of a `for_each` has the same request and the same earlier steps. These *common* payloads are loaded and
//! counted once for all the tasks that have them, and are kept for a moment after the last of those tasks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::bus::Bus;
use crate::error::Result;
use crate::memory::{MemoryEstimate, Reservation, UNBUDGETED_BYTES};
use crate::protocol::{Payload, TaskBody};
use crate::sync::lock;

/// How long a task's common payloads are kept after it has ended, unless other work waits for memory.
const KEEP_COMMON_FOR: Duration = Duration::from_secs(2);

/// A payload, and the root run under which it is stored.
type Stored<'a> = (&'a str, &'a Payload);

pub(super) struct Loader {
    bus: Bus,
    /// Whether handlers may parse the common payloads, which takes more memory. Commands get only their text.
    parses_common: bool,
    /// The common payloads that are in memory, by root run and digest.
    common: Mutex<HashMap<(String, String), Weak<CommonPayload>>>,
    /// Held while a common payload is loaded, so that the next task finds it.
    loading: tokio::sync::Mutex<()>,
}

struct CommonPayload {
    payload: Payload,
    _reservation: Reservation,
}

pub(super) enum LoadResult {
    Loaded(Loaded),
    /// The task would not fit under the memory cap. The text continues a sentence that starts with "the input".
    TooLarge(String),
}

/// The memory of a task's payloads stays reserved until this is dropped.
pub(super) struct Loaded {
    bus: Bus,
    _reservation: Option<Reservation>,
    common: Vec<Arc<CommonPayload>>,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if !self.common.is_empty() {
            let bus = self.bus.clone();
            let common = std::mem::take(&mut self.common);
            tokio::spawn(async move {
                let _ = tokio::time::timeout(KEEP_COMMON_FOR, bus.memory.wanted()).await;
                drop(common);
            });
        }
    }
}

impl Loader {
    pub fn new(bus: &Bus, parses_common: bool) -> Self {
        Self { bus: bus.clone(), parses_common, common: Mutex::default(), loading: Default::default() }
    }

    /// Loads the content of the task's payloads in place, and waits for memory if there is not enough.
    pub async fn load(&self, root: &str, task: &TaskBody) -> Result<LoadResult> {
        let bus = &self.bus;
        let context = task.context.iter();
        let revision = context.clone().flat_map(|c| &c.revision);
        let reported = task.resumption.iter().flat_map(|resumption| &resumption.reported);
        let recording = task.replay.iter().flat_map(|replay| &replay.recording);
        let own: Vec<&Payload> =
            [&task.input].into_iter().chain(&task.shared).chain(revision).chain(reported).chain(recording).collect();
        bus.blobs().measure(root, own.clone()).await?;
        let mut weight = MemoryEstimate::default();
        for payload in &own {
            weight.add(payload.size(), payload.shape());
        }
        if let Err(why) = bus.memory_limits.admit(&weight) {
            return Ok(LoadResult::TooLarge(why));
        }
        let recorded = task.replay.as_ref().and_then(|replay| replay.request.as_ref());
        let root_of_request = recorded.map_or(root, |recorded| &recorded.root);
        let stored = context.flat_map(|c| [(root_of_request, &c.request), (root, &c.steps)]);
        let stored = stored.filter(|(_, payload)| payload.blob().is_some());
        let (same_as_input, common): (Vec<_>, Vec<_>) =
            stored.partition(|(_, payload)| payload.blob() == task.input.blob());
        let loaded = match self.try_without_waiting(weight.with_all_parsed(), &common) {
            Some(loaded) => loaded,
            None => self.wait_and_load(weight.with_all_parsed(), &common).await?,
        };
        bus.blobs().load(root, own).await?;
        for (_, payload) in same_as_input {
            payload.share_content_of(&task.input);
        }
        for ((_, payload), known) in common.iter().zip(&loaded.common) {
            payload.share_content_of(&known.payload);
        }
        Ok(LoadResult::Loaded(loaded))
    }

    fn key(root: &str, payload: &Payload) -> (String, String) {
        (root.to_owned(), payload.blob().map(|blob| blob.digest.clone()).unwrap_or_default())
    }

    fn find(&self, root: &str, payload: &Payload) -> Option<Arc<CommonPayload>> {
        lock(&self.common).get(&Self::key(root, payload))?.upgrade()
    }

    /// Succeeds if all the common payloads are in memory, and `bytes` can be reserved at once.
    ///
    /// A common payload is not reused while other work waits for memory. Otherwise a steady stream of tasks could keep
    /// it in memory for ever.
    fn try_without_waiting(&self, bytes: u64, common: &[Stored<'_>]) -> Option<Loaded> {
        let memory = &self.bus.memory;
        let common = common
            .iter()
            .map(|(root, payload)| self.find(root, payload).filter(|_| !memory.is_wanted()))
            .collect::<Option<_>>()?;
        let reservation = if bytes > UNBUDGETED_BYTES { Some(memory.try_reserve(bytes)?) } else { None };
        Some(Loaded { bus: self.bus.clone(), _reservation: reservation, common })
    }

    /// Reserves the memory of all the payloads in one request, since waiting for memory while holding some could
    /// deadlock.
    async fn wait_and_load(&self, bytes: u64, common: &[Stored<'_>]) -> Result<Loaded> {
        let bus = &self.bus;
        let _loading = self.loading.lock().await;
        if let Some(loaded) = self.try_without_waiting(bytes, common) {
            return Ok(loaded);
        }
        for &(root, payload) in common {
            bus.blobs().measure(root, vec![payload]).await?;
        }
        let bytes_of = |payload: &Payload| payload.size() + if self.parses_common { payload.shape().parsed } else { 0 };
        let mut reservation =
            bus.memory.reserve(bytes + common.iter().map(|(_, payload)| bytes_of(payload)).sum::<u64>()).await;
        let mut held = Vec::new();
        for &(root, payload) in common {
            let share = reservation.split(bytes_of(payload));
            held.push(match self.find(root, payload) {
                Some(known) => known,
                None => {
                    bus.blobs().load(root, vec![payload]).await?;
                    let new = Arc::new(CommonPayload { payload: payload.clone(), _reservation: share });
                    let mut known = lock(&self.common);
                    known.retain(|_, common| common.strong_count() > 0);
                    known.insert(Self::key(root, payload), Arc::downgrade(&new));
                    new
                }
            });
        }
        Ok(Loaded { bus: bus.clone(), _reservation: Some(reservation), common: held })
    }
}
