//! Admission: which runs a leader drives now, and which must wait.
//!
//! Each target has a queue of its own at each depth of nesting, so neither another target's backlog nor a run's own
//! parents can keep the run waiting. The waiting messages are in a lane on the broker; a [`Queue`] only counts them.
//!
//! A queue may have `leader.concurrency` runs going, and may hold no more bytes than remain free. One busy queue alone
//! therefore stops at half of the memory, and some is always left for the next. A queue with no run going may always
//! start one.
//!
//! Each priority has a queue of its own too. The runs of a higher priority, going or waiting, count against the
//! `leader.concurrency` of the lower ones, and not the other way round. So an urgent run never waits for a slow one of
//! a lower priority to end. A queue that is left with no room still gets its [`Turns`].

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, oneshot};

use crate::bus::{SendOrder, Turns};
use crate::contract::Lane;
use crate::protocol::Priority;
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

/// This leader's account of the runs of one target, at one depth and one priority.
pub(super) struct Queue {
    pub lane: Lane,
    /// Lets only one run of this queue at a time wait for memory for its payloads.
    pub memory_waiters: tokio::sync::Mutex<()>,
    priority: Priority,
    capacity: Arc<Capacity>,
    loads: Arc<Mutex<Loads>>,
    /// Held by the ticket that is next, so that tickets are admitted in order.
    ticket_order: tokio::sync::Mutex<()>,
}

/// What the queues of one target and depth share.
#[derive(Default)]
struct Loads {
    by_rank: [Load; Priority::ALL.len()],
    turns: Turns,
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

impl Loads {
    fn of(&mut self, priority: Priority) -> &mut Load {
        &mut self.by_rank[priority.rank()]
    }
}

impl Load {
    fn waiting(&self) -> usize {
        self.tickets + self.backlog + self.moving
    }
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
        let mut queues = lock(&self.queues);
        if !queues.contains_key(&lane) {
            let loads = Arc::<Mutex<Loads>>::default();
            for priority in Priority::ALL {
                let queue = Queue {
                    lane: lane.with_priority(priority),
                    memory_waiters: Default::default(),
                    priority,
                    capacity: self.capacity.clone(),
                    loads: loads.clone(),
                    ticket_order: Default::default(),
                };
                queues.insert(queue.lane.clone(), Arc::new(queue));
            }
        }
        queues[&lane].clone()
    }

    pub fn queue_of(&self, run: &Run) -> Arc<Queue> {
        self.queue(Lane::queue(run.depth(), &run.start.target).with_priority(run.start.priority))
    }
}

impl Queue {
    /// How many more runs of this size the queue may have going.
    fn room_for(&self, loads: &Loads, bytes: u64) -> usize {
        let load = &loads.by_rank[self.priority.rank()];
        let free = self.capacity.bytes.saturating_sub(self.capacity.used.load(Ordering::Relaxed));
        // Each run counts twice, since it both adds to the queue's share and takes from what is free.
        let by_bytes = (free.saturating_sub(load.bytes) / (2 * bytes.max(1))) as usize;
        let by_bytes = if load.runs == 0 { by_bytes.max(1) } else { by_bytes };
        let places = self.capacity.concurrency.saturating_sub(load.runs);
        let higher: usize = loads.by_rank[..self.priority.rank()].iter().map(|load| load.runs + load.waiting()).sum();
        let by_count = places.saturating_sub(higher).max(loads.turns.owed_to(self.priority).min(places));
        by_count.min(by_bytes)
    }

    fn grant(self: &Arc<Self>, loads: &mut Loads, bytes: u64) -> RunPermit {
        loads.turns.record(self.priority, 1);
        for priority in Priority::ALL {
            if loads.of(priority).waiting() == 0 {
                loads.turns.clear(priority);
            }
        }
        let load = loads.of(self.priority);
        load.runs += 1;
        load.bytes += bytes;
        self.capacity.used.fetch_add(bytes, Ordering::Relaxed);
        RunPermit { queue: self.clone(), bytes }
    }

    /// Admits a run that has not waited in the lane, but only if there is also room for all the runs that are waiting.
    pub fn arrive(self: &Arc<Self>, bytes: u64) -> Arrival {
        let mut loads = lock(&self.loads);
        if self.room_for(&loads, bytes) > loads.of(self.priority).waiting() {
            return Arrival::Admitted(self.grant(&mut loads, bytes));
        }
        let load = loads.of(self.priority);
        load.moving += 1;
        Arrival::MustQueue(PendingMove { queue: self.clone() }, SendOrder::after(&mut load.last_move))
    }

    /// Admits a run that another leader was driving a moment ago, even without room: its tasks are under way anyway.
    pub fn take_over(self: &Arc<Self>, bytes: u64) -> RunPermit {
        self.grant(&mut lock(&self.loads), bytes)
    }

    pub fn ticket(self: &Arc<Self>) -> Ticket {
        lock(&self.loads).of(self.priority).tickets += 1;
        Ticket(self.clone())
    }

    /// Returns a ticket for a message that has come from the lane, and takes the message out of the backlog.
    pub fn ticket_from_lane(self: &Arc<Self>) -> Ticket {
        let ticket = self.ticket();
        let mut loads = lock(&self.loads);
        let load = loads.of(self.priority);
        load.backlog = load.backlog.saturating_sub(1);
        ticket
    }

    pub fn add_to_backlog(&self) {
        lock(&self.loads).of(self.priority).backlog += 1;
    }

    pub fn set_backlog(&self, messages: usize) {
        let before = std::mem::replace(&mut lock(&self.loads).of(self.priority).backlog, messages);
        // Another leader has taken runs for which a lower priority was leaving room here.
        if messages < before {
            self.capacity.changed.notify_waiters();
        }
    }

    /// Keeps the lane from being pulled while there is no room.
    pub fn gate(self: &Arc<Self>) -> Gate {
        let queue = self.clone();
        let room = move || {
            let mut loads = lock(&queue.loads);
            queue.room_for(&loads, BASE_FOOTPRINT).saturating_sub(loads.of(queue.priority).tickets)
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
                let mut loads = lock(&queue.loads);
                if queue.room_for(&loads, bytes) > 0 {
                    return queue.grant(&mut loads, bytes);
                }
            }
            changed.await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.0.loads).of(self.0.priority).tickets -= 1;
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
        lock(&self.queue.loads).of(self.queue.priority).moving -= 1;
    }
}

impl RunPermit {
    /// Records the run's current size. Returns false if the run has grown past the budget, and must go back to its
    /// queue until there is room for that size. A small run never must, and neither must a queue's only run.
    pub fn resize(&mut self, bytes: u64) -> bool {
        const MIN_BYTES_TO_YIELD: u64 = 8 * BASE_FOOTPRINT;
        let capacity = &self.queue.capacity;
        let before = std::mem::replace(&mut self.bytes, bytes);
        let mut loads = lock(&self.queue.loads);
        let load = loads.of(self.queue.priority);
        load.bytes = load.bytes - before + bytes;
        capacity.used.fetch_add(bytes, Ordering::Relaxed);
        let used = capacity.used.fetch_sub(before, Ordering::Relaxed) - before;
        used <= capacity.bytes || load.runs == 1 || bytes <= before || bytes < MIN_BYTES_TO_YIELD
    }
}

impl Drop for RunPermit {
    fn drop(&mut self) {
        let mut loads = lock(&self.queue.loads);
        let load = loads.of(self.queue.priority);
        load.runs -= 1;
        load.bytes -= self.bytes;
        self.queue.capacity.used.fetch_sub(self.bytes, Ordering::Relaxed);
        drop(loads);
        self.queue.capacity.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests;
