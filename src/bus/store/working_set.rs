//! Payloads that are loaded together, within the process's budget of memory.

use std::collections::{HashMap, HashSet};

use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::memory::{LIGHT, Reservation, Weight};
use crate::protocol::Payload;

/// Payloads are added, loaded for as long as they are worked on, and released while their owner waits. Whoever has one
/// loaded must not load another set: each could be waiting for the other's memory.
#[derive(Default)]
pub(crate) struct WorkingSet {
    root: String,
    payloads: Vec<Payload>,
    addresses: HashSet<usize>,
    /// For each digest, the first payload that has it.
    first_with: HashMap<String, usize>,
    /// How many of the payloads are counted in `weight`, and how many are loaded.
    weighed: usize,
    loaded: usize,
    weight: Weight,
    reservation: Option<Reservation>,
}

#[must_use]
pub(crate) enum Loading {
    Done,
    /// It would not fit under the process's cap. The words follow a subject.
    TooLarge(String),
}

impl WorkingSet {
    pub fn new(root: &str) -> Self {
        Self { root: root.to_owned(), ..Self::default() }
    }

    pub fn add(&mut self, payloads: impl IntoIterator<Item = Payload>) {
        self.payloads.extend(payloads.into_iter().filter(|payload| self.addresses.insert(payload.address())));
    }

    /// Waits for memory if it must. Of the callers that share a `line`, one at a time does, so that a thousand of them
    /// delay others no more than one would. `before_waiting` drops what the caller has made of the payloads. Safe to
    /// call again after an error.
    pub async fn load(
        &mut self,
        bus: &Bus,
        line: Option<&tokio::sync::Mutex<()>>,
        before_waiting: impl FnOnce(),
    ) -> Result<Loading> {
        self.weigh(bus).await?;
        if let Err(why) = bus.memory_limits.admit(&self.weight) {
            return Ok(Loading::TooLarge(why));
        }
        let bytes = self.weight.most();
        if bytes > LIGHT && !self.try_reserve(bus, bytes) {
            self.release();
            before_waiting();
            let _first_in_line = match line {
                Some(line) => Some(line.lock().await),
                None => None,
            };
            self.reservation = Some(bus.memory.reserve(bytes).await);
        }
        while let Some(payload) = self.payloads.get(self.loaded) {
            if let Some(blob) = payload.missing() {
                match self.first_with.get(&blob.digest).filter(|first| **first < self.loaded) {
                    Some(first) => payload.share_content_of(&self.payloads[*first]),
                    None => bus.blobs().load(&self.root, vec![payload]).await?,
                }
            }
            self.loaded += 1;
        }
        Ok(Loading::Done)
    }

    fn try_reserve(&mut self, bus: &Bus, bytes: u64) -> bool {
        match &mut self.reservation {
            Some(held) => bus.memory.try_grow(held, bytes),
            none => {
                *none = bus.memory.try_reserve(bytes);
                none.is_some()
            }
        }
    }

    async fn weigh(&mut self, bus: &Bus) -> Result<()> {
        while let Some(payload) = self.payloads.get(self.weighed) {
            let first = payload.blob().map(|blob| *self.first_with.entry(blob.digest.clone()).or_insert(self.weighed));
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

    /// The memory that it takes while it is loaded, as of the last time that it was.
    pub fn bytes(&self) -> u64 {
        self.weight.most()
    }

    /// Whether it holds a part of the budget.
    pub fn is_reserved(&self) -> bool {
        self.reservation.is_some()
    }

    pub fn release(&mut self) {
        self.payloads.iter().for_each(Payload::release);
        (self.loaded, self.reservation) = (0, None);
    }
}

/// A set that is loaded until this is dropped.
pub(crate) struct Held(WorkingSet);

impl Drop for Held {
    fn drop(&mut self) {
        if self.0.is_reserved() {
            self.0.release();
        }
    }
}

impl Bus {
    /// Loads payloads for one use. `what` names them, for the error if they would not fit under the cap.
    pub async fn hold(&self, root: &str, what: &str, payloads: impl IntoIterator<Item = Payload>) -> Result<Held> {
        let mut held = Held(WorkingSet::new(root));
        held.0.add(payloads);
        match held.0.load(self, None, || ()).await? {
            Loading::Done => Ok(held),
            Loading::TooLarge(why) => Err(Error::system(format!("{what} {why}")).help("give this process more memory")),
        }
    }
}
