//! Loading a task's payloads within the replica's budget of memory.
//!
//! Every item of a `for_each` has the same request and the same earlier steps. Those are loaded and counted once for
//! all the tasks that have them, and are kept for a moment after the last.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::bus::Bus;
use crate::error::Result;
use crate::memory::{LIGHT, Reservation, Weight};
use crate::protocol::{Payload, TaskBody};
use crate::sync::lock;

const LINGER: Duration = Duration::from_secs(2);

pub(super) struct Loader {
    bus: Bus,
    /// Whether handlers may parse the common payloads. Commands only get their text.
    parses_common: bool,
    /// By root run and digest.
    common: Mutex<HashMap<(String, String), Weak<Common>>>,
    /// Held while a common payload is loaded, so that the next task finds it.
    loading: tokio::sync::Mutex<()>,
}

struct Common {
    payload: Payload,
    _reservation: Reservation,
}

/// A task's payloads are counted for as long as this is kept.
pub(super) struct Loaded {
    bus: Bus,
    _reservation: Option<Reservation>,
    common: Vec<Arc<Common>>,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if !self.common.is_empty() {
            let (bus, common) = (self.bus.clone(), std::mem::take(&mut self.common));
            tokio::spawn(async move { drop((tokio::time::timeout(LINGER, bus.memory.wanted()).await, common)) });
        }
    }
}

impl Loader {
    pub fn new(bus: &Bus, parses_common: bool) -> Self {
        Self { bus: bus.clone(), parses_common, common: Mutex::default(), loading: Default::default() }
    }

    /// Waits for memory if it must. The inner error says that the task would not fit under the cap, in words that
    /// follow a subject.
    pub async fn load(&self, root: &str, task: &TaskBody) -> Result<Result<Loaded, String>> {
        let (bus, context) = (&self.bus, task.context.iter());
        let own: Vec<&Payload> =
            [&task.input].into_iter().chain(&task.shared).chain(context.clone().flat_map(|c| &c.revision)).collect();
        bus.blobs().measure(root, own.clone()).await?;
        let mut weight = Weight::default();
        own.iter().for_each(|payload| weight.add(payload.size(), payload.shape()));
        if let Err(why) = bus.memory_limits.admit(&weight) {
            return Ok(Err(why));
        }
        let stored = context.flat_map(|c| [&c.request, &c.steps]).filter(|payload| payload.blob().is_some());
        let (twins, common): (Vec<_>, Vec<_>) = stored.partition(|payload| payload.blob() == task.input.blob());
        let loaded = match self.without_waiting(root, weight.most(), &common) {
            Some(loaded) => loaded,
            None => self.wait_and_load(root, weight.most(), &common).await?,
        };
        bus.blobs().load(root, own).await?;
        twins.iter().for_each(|twin| twin.share_content_of(&task.input));
        common.iter().zip(&loaded.common).for_each(|(payload, known)| payload.share_content_of(&known.payload));
        Ok(Ok(loaded))
    }

    fn key(root: &str, payload: &Payload) -> (String, String) {
        (root.to_owned(), payload.blob().map(|blob| blob.digest.clone()).unwrap_or_default())
    }

    fn find(&self, root: &str, payload: &Payload) -> Option<Arc<Common>> {
        lock(&self.common).get(&Self::key(root, payload))?.upgrade()
    }

    /// A stream of tasks must not keep a common payload in memory for ever while another task waits for room.
    fn without_waiting(&self, root: &str, bytes: u64, common: &[&Payload]) -> Option<Loaded> {
        let memory = &self.bus.memory;
        let common = common
            .iter()
            .map(|payload| self.find(root, payload).filter(|_| !memory.is_wanted()))
            .collect::<Option<_>>()?;
        let reservation = if bytes > LIGHT { Some(memory.try_reserve(bytes)?) } else { None };
        Some(Loaded { bus: self.bus.clone(), _reservation: reservation, common })
    }

    /// Asks for all of it at once, since nobody may wait for memory while holding some.
    async fn wait_and_load(&self, root: &str, bytes: u64, common: &[&Payload]) -> Result<Loaded> {
        let (bus, _turn) = (&self.bus, self.loading.lock().await);
        if let Some(loaded) = self.without_waiting(root, bytes, common) {
            return Ok(loaded);
        }
        bus.blobs().measure(root, common.to_vec()).await?;
        let bytes_of = |payload: &Payload| payload.size() + if self.parses_common { payload.shape().parsed } else { 0 };
        let mut reservation =
            bus.memory.reserve(bytes + common.iter().map(|payload| bytes_of(payload)).sum::<u64>()).await;
        let mut held = Vec::new();
        for &payload in common {
            let share = reservation.split(bytes_of(payload));
            held.push(match self.find(root, payload) {
                Some(known) => known,
                None => {
                    bus.blobs().load(root, vec![payload]).await?;
                    let new = Arc::new(Common { payload: payload.clone(), _reservation: share });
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
