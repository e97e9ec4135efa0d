//! Admission: which runs a leader drives now, and which must wait.
//!
//! Each target has a queue of its own at each depth of nesting, so neither another target's backlog nor a run's own
//! parents can keep the run waiting. The waiting messages are in a lane on the broker; a [`Queue`] only counts them.
//!
//! A queue may have `leader.concurrency` runs going, and may hold no more bytes than remain free. One busy queue alone
//! therefore stops at half of the memory, and some is always left for the next. A queue with no run going may always
//! start one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, oneshot};

use crate::bus::SendOrder;
use crate::contract::Lane;
use crate::replica::Gate;
use crate::run::{BASE_FOOTPRINT, Run};
use crate::sync::lock;

pub(super) struct Admission {
    capacity: Arc<Capacity>,
    queues: Mutex<HashMap<Lane, Arc<Queue>>>,
}

/// The limits that all queues share.
struct Capacity {
    /// How many runs each queue may have going.
    concurrency: usize,
    /// The memory for the state of all runs, and how much of it is in use.
    bytes: u64,
    used: AtomicU64,
    /// Notified when a permit or a ticket is dropped.
    changed: Arc<Notify>,
}

/// This leader's account of the runs of one target at one depth.
pub(super) struct Queue {
    pub lane: Lane,
    /// Lets only one run of this queue at a time wait for memory for its payloads.
    pub memory_waiters: tokio::sync::Mutex<()>,
    capacity: Arc<Capacity>,
    load: Mutex<Load>,
    /// Held by the ticket that is next, so that tickets are admitted in order.
    ticket_order: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Load {
    /// How many runs have a permit, and their total size.
    runs: usize,
    bytes: u64,
    tickets: usize,
    /// How many messages wait in the lane, as far as this leader knows.
    backlog: usize,
    /// How many messages are on their way to the lane.
    moving: usize,
    /// The end of the chain of [`SendOrder`]s that keeps those messages in order.
    last_move: Option<oneshot::Receiver<()>>,
}

/// Permission to drive one run. Dropping it makes room for another.
pub(super) struct RunPermit {
    queue: Arc<Queue>,
    bytes: u64,
}

/// Stands for a message that this leader has received and that waits for a permit, ahead of those still in the lane.
pub(super) struct Ticket(Arc<Queue>);

/// Stands for a message that is on its way to the end of the lane, so that later runs do not overtake it.
pub(super) struct PendingMove {
    pub queue: Arc<Queue>,
}

/// The answer to a run that asks for room.
pub(super) enum Arrival {
    Admitted(RunPermit),
    MustQueue(PendingMove, SendOrder),
}

impl Arrival {
    pub fn into_permit(self) -> Option<RunPermit> {
        match self {
            Self::Admitted(run_permit) => Some(run_permit),
            Self::MustQueue(..) => None,
        }
    }
}

impl Admission {
    pub fn new(concurrency: usize, bytes: u64) -> Self {
        let capacity = Capacity { concurrency, bytes, used: AtomicU64::new(0), changed: Arc::default() };
        Self { capacity: Arc::new(capacity), queues: Mutex::default() }
    }

    pub fn queue(&self, lane: Lane) -> Arc<Queue> {
        let new = |lane: &Lane| Queue {
            lane: lane.clone(),
            memory_waiters: Default::default(),
            capacity: self.capacity.clone(),
            load: Mutex::default(),
            ticket_order: Default::default(),
        };
        lock(&self.queues).entry(lane).or_insert_with_key(|lane| Arc::new(new(lane))).clone()
    }

    pub fn queue_of(&self, run: &Run) -> Arc<Queue> {
        self.queue(Lane::queue(run.depth(), &run.start.target))
    }
}

impl Queue {
    /// How many more runs of this size the queue may have going.
    fn room_for(&self, load: &Load, bytes: u64) -> usize {
        let free = self.capacity.bytes.saturating_sub(self.capacity.used.load(Ordering::Relaxed));
        // Each run counts twice, since it both adds to the queue's share and takes from what is free.
        let by_bytes = (free.saturating_sub(load.bytes) / (2 * bytes.max(1))) as usize;
        let by_bytes = if load.runs == 0 { by_bytes.max(1) } else { by_bytes };
        let by_count = self.capacity.concurrency.saturating_sub(load.runs);
        by_count.min(by_bytes)
    }

    fn grant(self: &Arc<Self>, load: &mut Load, bytes: u64) -> RunPermit {
        load.runs += 1;
        load.bytes += bytes;
        self.capacity.used.fetch_add(bytes, Ordering::Relaxed);
        RunPermit { queue: self.clone(), bytes }
    }

    /// Admits a run that has not waited in the lane, but only if there is also room for all the runs that are waiting.
    pub fn arrive(self: &Arc<Self>, bytes: u64) -> Arrival {
        let mut load = lock(&self.load);
        if self.room_for(&load, bytes) > load.tickets + load.backlog + load.moving {
            return Arrival::Admitted(self.grant(&mut load, bytes));
        }
        load.moving += 1;
        Arrival::MustQueue(PendingMove { queue: self.clone() }, SendOrder::after(&mut load.last_move))
    }

    /// Admits a run that another leader was driving a moment ago, even without room: its tasks are under way anyway.
    pub fn take_over(self: &Arc<Self>, bytes: u64) -> RunPermit {
        self.grant(&mut lock(&self.load), bytes)
    }

    pub fn ticket(self: &Arc<Self>) -> Ticket {
        lock(&self.load).tickets += 1;
        Ticket(self.clone())
    }

    /// Returns a ticket for a message that has come from the lane, and takes the message out of the backlog.
    pub fn ticket_from_lane(self: &Arc<Self>) -> Ticket {
        let ticket = self.ticket();
        let mut load = lock(&self.load);
        load.backlog = load.backlog.saturating_sub(1);
        ticket
    }

    pub fn add_to_backlog(&self) {
        lock(&self.load).backlog += 1;
    }

    pub fn set_backlog(&self, messages: usize) {
        lock(&self.load).backlog = messages;
    }

    /// Keeps the lane from being pulled while there is no room.
    pub fn gate(self: &Arc<Self>) -> Gate {
        let queue = self.clone();
        let room = move || {
            let load = lock(&queue.load);
            queue.room_for(&load, BASE_FOOTPRINT).saturating_sub(load.tickets)
        };
        Gate { room: Box::new(room), changed: self.capacity.changed.clone() }
    }
}

impl Ticket {
    /// Waits until the tickets ahead have been admitted and there is room.
    pub async fn admit(self, bytes: u64) -> RunPermit {
        let queue = &self.0;
        let _first_in_line = queue.ticket_order.lock().await;
        loop {
            let changed = queue.capacity.changed.notified();
            {
                let mut load = lock(&queue.load);
                if queue.room_for(&load, bytes) > 0 {
                    return queue.grant(&mut load, bytes);
                }
            }
            changed.await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.0.load).tickets -= 1;
        self.0.capacity.changed.notify_waiters();
    }
}

impl PendingMove {
    /// Counts the message as part of the backlog, now that it is in the lane.
    pub fn complete(self) {
        self.queue.add_to_backlog();
    }
}

impl Drop for PendingMove {
    fn drop(&mut self) {
        lock(&self.queue.load).moving -= 1;
    }
}

impl RunPermit {
    /// Records the run's current size. Returns false if the run has grown past the budget, and must go back to its
    /// queue until there is room for that size. A small run never must, and neither must a queue's only run.
    pub fn resize(&mut self, bytes: u64) -> bool {
        const MIN_BYTES_TO_YIELD: u64 = 8 * BASE_FOOTPRINT;
        let capacity = &self.queue.capacity;
        let before = std::mem::replace(&mut self.bytes, bytes);
        let mut load = lock(&self.queue.load);
        load.bytes = load.bytes - before + bytes;
        capacity.used.fetch_add(bytes, Ordering::Relaxed);
        let used = capacity.used.fetch_sub(before, Ordering::Relaxed) - before;
        used <= capacity.bytes || load.runs == 1 || bytes <= before || bytes < MIN_BYTES_TO_YIELD
    }
}

impl Drop for RunPermit {
    fn drop(&mut self) {
        let mut load = lock(&self.queue.load);
        load.runs -= 1;
        load.bytes -= self.bytes;
        self.queue.capacity.used.fetch_sub(self.bytes, Ordering::Relaxed);
        drop(load);
        self.queue.capacity.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn fill(queue: &Arc<Queue>, bytes: u64) -> Vec<RunPermit> {
        std::iter::from_fn(|| queue.arrive(bytes).into_permit()).collect()
    }

    #[test]
    fn each_target_leaves_memory_for_the_next_and_none_gets_nothing() {
        let admission = Admission::new(1000, 100 * MIB);
        let [a, b, c] = ["a", "b", "c"].map(|target| admission.queue(Lane::queue(0, target)));
        let held = [fill(&a, MIB), fill(&b, MIB), fill(&c, 500 * MIB)];
        assert_eq!(held.each_ref().map(Vec::len), [50, 25, 1]);
    }

    #[test]
    fn a_new_run_does_not_pass_a_backlog() {
        let queue = Admission::new(2, 100 * MIB).queue(Lane::queue(0, "a"));
        queue.set_backlog(2);
        assert!(fill(&queue, 1).is_empty());
        queue.set_backlog(0);
        assert_eq!(fill(&queue, 1).len(), 2);
    }

    #[test]
    fn runs_that_outgrow_the_memory_make_way_but_for_the_last() {
        let queue = Admission::new(3, 100 * MIB).queue(Lane::queue(0, "a"));
        let mut permits = fill(&queue, MIB);
        assert!(permits[0].resize(90 * MIB) && !permits[1].resize(90 * MIB));
        permits.truncate(1);
        assert!(permits[0].resize(900 * MIB));
    }
}
