//! Loading a group of payloads together, within the process's memory budget.

use std::collections::{HashMap, HashSet};

use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::memory::{Budget, MemoryEstimate, Reservation, UNBUDGETED_BYTES};
use crate::protocol::Payload;

/// The payloads that one piece of work needs in memory at the same time.
///
/// The owner calls [`add`](Self::add) as it learns of payloads, [`load`](Self::load) before it works on them, and
/// [`release`](Self::release) while it is idle. It must not load a second set while this one is loaded, because two
/// such owners could each wait forever for the other's memory.
#[derive(Default)]
pub(crate) struct WorkingSet {
    root: String,
    payloads: Vec<Payload>,
    /// The memory addresses of `payloads`, so that a clone of one is not added again.
    addresses: HashSet<usize>,
    /// For each digest, the index of the first payload that has it. Later payloads share that one's content.
    first_by_digest: HashMap<String, usize>,
    /// How many of the payloads, from the first on, are counted in `weight`.
    weighed: usize,
    /// How many of the payloads, from the first on, are loaded.
    loaded: usize,
    weight: MemoryEstimate,
    reservation: Option<Reservation>,
}

#[must_use]
pub(crate) enum Loading {
    Done,
    /// The set would not fit under the process's memory cap. The text continues a sentence such as "the input …".
    TooLarge(String),
}

impl WorkingSet {
    pub fn new(root: &str) -> Self {
        Self { root: root.to_owned(), ..Self::default() }
    }

    pub fn add(&mut self, payloads: impl IntoIterator<Item = Payload>) {
        for payload in payloads {
            if self.addresses.insert(payload.address()) {
                self.payloads.push(payload);
            }
        }
    }

    /// Loads the payloads, and waits for memory if the budget has too little. Safe to call again after an error.
    ///
    /// Of the callers that share a `wait_lock`, only one at a time waits for memory, so that a thousand of them delay
    /// other work no more than one would. Before a wait, the set is released, and `before_waiting` must drop whatever
    /// the caller has built from the payloads.
    pub async fn load(
        &mut self,
        bus: &Bus,
        wait_lock: Option<&tokio::sync::Mutex<()>>,
        before_waiting: impl FnOnce(),
    ) -> Result<Loading> {
        self.load_within(&bus.memory, bus, wait_lock, before_waiting).await
    }

    async fn load_within(
        &mut self,
        budget: &Budget,
        bus: &Bus,
        wait_lock: Option<&tokio::sync::Mutex<()>>,
        before_waiting: impl FnOnce(),
    ) -> Result<Loading> {
        self.weigh(bus).await?;
        if let Err(why) = bus.memory_limits.admit(&self.weight) {
            return Ok(Loading::TooLarge(why));
        }
        let bytes = self.weight.with_all_parsed();
        if bytes > UNBUDGETED_BYTES && !self.try_reserve(budget, bytes) {
            self.release();
            before_waiting();
            let _guard = match wait_lock {
                Some(wait_lock) => Some(wait_lock.lock().await),
                None => None,
            };
            self.reservation = Some(budget.reserve(bytes).await);
        }
        while let Some(payload) = self.payloads.get(self.loaded) {
            if let Some(blob) = payload.missing() {
                match self.first_by_digest.get(&blob.digest).filter(|first| **first < self.loaded) {
                    Some(first) => payload.share_content_of(&self.payloads[*first]),
                    None => bus.blobs().load(&self.root, vec![payload]).await?,
                }
            }
            self.loaded += 1;
        }
        Ok(Loading::Done)
    }

    fn try_reserve(&mut self, budget: &Budget, bytes: u64) -> bool {
        if let Some(reservation) = &mut self.reservation {
            return budget.try_grow(reservation, bytes);
        }
        self.reservation = budget.try_reserve(bytes);
        self.reservation.is_some()
    }

    /// Adds the new payloads to `weight`. Stored payloads with the same digest count once.
    async fn weigh(&mut self, bus: &Bus) -> Result<()> {
        while let Some(payload) = self.payloads.get(self.weighed) {
            let first =
                payload.blob().map(|blob| *self.first_by_digest.entry(blob.digest.clone()).or_insert(self.weighed));
            match first.filter(|first| *first < self.weighed) {
                Some(first) => payload.measured_as(self.payloads[first].shape()),
                None => {
                    bus.blobs().measure(&self.root, vec![payload]).await?;
                    self.weight.add(payload.size(), payload.shape());
                }
            }
            self.weighed += 1;
        }
        Ok(())
    }

    /// The memory that the set takes while it is loaded, as of the last call to [`Self::load`].
    pub fn bytes(&self) -> u64 {
        self.weight.with_all_parsed()
    }

    /// Whether the set holds a part of the memory budget.
    pub fn is_reserved(&self) -> bool {
        self.reservation.is_some()
    }

    pub fn release(&mut self) {
        self.payloads.iter().for_each(Payload::release);
        self.loaded = 0;
        self.reservation = None;
    }
}

/// Keeps payloads loaded, and their memory reserved, until it is dropped.
pub(crate) struct LoadGuard(WorkingSet);

impl Drop for LoadGuard {
    fn drop(&mut self) {
        if self.0.is_reserved() {
            self.0.release();
        }
    }
}

impl Bus {
    /// Loads payloads within the memory budget, until the guard is dropped. `what` names them in the error if they
    /// would not fit under the memory cap.
    pub async fn hold_in_memory(
        &self,
        root: &str,
        what: &str,
        payloads: impl IntoIterator<Item = Payload>,
    ) -> Result<LoadGuard> {
        self.hold_within(&self.memory, root, what, payloads).await
    }

    /// Like [`Self::hold_in_memory`] with the caller's own budget, so that it may load more while it holds these.
    pub async fn hold_within(
        &self,
        budget: &Budget,
        root: &str,
        what: &str,
        payloads: impl IntoIterator<Item = Payload>,
    ) -> Result<LoadGuard> {
        let mut guard = LoadGuard(WorkingSet::new(root));
        guard.0.add(payloads);
        match guard.0.load_within(budget, self, None, || ()).await? {
            Loading::Done => Ok(guard),
            Loading::TooLarge(why) => Err(Error::system(format!("{what} {why}")).help("give this process more memory")),
        }
    }
}
