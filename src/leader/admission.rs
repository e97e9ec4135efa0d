//! Which runs a leader drives now. Each target has a queue of its own at each depth of nesting, so neither another
//! target's backlog nor a run's own parents can keep it waiting.
//!
//! A queue may have `leader.concurrency` runs going, and as many bytes as are still free. So one busy target gets half of
//! the memory, and there is always some left for the next. A queue with no run going always gets one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, oneshot};

use crate::bus::Turn;
use crate::contract::Lane;
use crate::replica::Gate;
use crate::run::BASE_FOOTPRINT;
use crate::sync::lock;

pub(super) struct Admission {
    room: Arc<Room>,
    queues: Mutex<HashMap<Lane, Arc<Queue>>>,
}

struct Room {
    concurrency: usize,
    bytes: u64,
    used: AtomicU64,
    changed: Arc<Notify>,
}

pub(super) struct Queue {
    pub lane: Lane,
    /// In which its runs wait for memory to load their payloads.
    pub line: tokio::sync::Mutex<()>,
    room: Arc<Room>,
    load: Mutex<Load>,
    /// In which its tickets wait.
    tickets: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Load {
    runs: usize,
    bytes: u64,
    tickets: usize,
    /// How many messages wait in the lane, as far as this leader knows, and how many are on their way there.
    backlog: usize,
    moving: usize,
    last_move: Option<oneshot::Receiver<()>>,
}

/// A run's right to be driven.
pub(super) struct RunPermit {
    queue: Arc<Queue>,
    bytes: u64,
}

/// The place of a message that this leader has in hand, ahead of those in the lane.
pub(super) struct Ticket(Arc<Queue>);

/// A message on its way to the end of the lane.
pub(super) struct Move(pub Arc<Queue>);

pub(super) enum Arrival {
    Admitted(RunPermit),
    MustQueue(Move, Turn),
}

impl Admission {
    pub fn new(concurrency: usize, bytes: u64) -> Self {
        let room = Room { concurrency, bytes, used: AtomicU64::new(0), changed: Arc::default() };
        Self { room: Arc::new(room), queues: Mutex::default() }
    }

    pub fn queue(&self, lane: Lane) -> Arc<Queue> {
        let new = |lane: &Lane| Queue {
            lane: lane.clone(),
            line: Default::default(),
            room: self.room.clone(),
            load: Mutex::default(),
            tickets: Default::default(),
        };
        lock(&self.queues).entry(lane).or_insert_with_key(|lane| Arc::new(new(lane))).clone()
    }
}

impl Queue {
    /// How many more runs of this size it may have going.
    fn room_for(&self, load: &Load, bytes: u64) -> usize {
        let free = self.room.bytes.saturating_sub(self.room.used.load(Ordering::Relaxed));
        // Each one adds to its share and takes from what is free.
        let by_bytes = (free.saturating_sub(load.bytes) / (2 * bytes.max(1))) as usize;
        self.room.concurrency.saturating_sub(load.runs).min(by_bytes.max(usize::from(load.runs == 0)))
    }

    fn grant(self: &Arc<Self>, load: &mut Load, bytes: u64) -> RunPermit {
        (load.runs, load.bytes) = (load.runs + 1, load.bytes + bytes);
        self.room.used.fetch_add(bytes, Ordering::Relaxed);
        RunPermit { queue: self.clone(), bytes }
    }

    /// A run that comes from outside the lane goes ahead only if there is room for all that wait, too.
    pub fn arrive(self: &Arc<Self>, bytes: u64) -> Arrival {
        let mut load = lock(&self.load);
        if self.room_for(&load, bytes) > load.tickets + load.backlog + load.moving {
            return Arrival::Admitted(self.grant(&mut load, bytes));
        }
        load.moving += 1;
        Arrival::MustQueue(Move(self.clone()), Turn::after(&mut load.last_move))
    }

    /// For a run that another leader was driving a moment ago. Its tasks are under way whatever this one does.
    pub fn take_over(self: &Arc<Self>, bytes: u64) -> RunPermit {
        self.grant(&mut lock(&self.load), bytes)
    }

    pub fn ticket(self: &Arc<Self>) -> Ticket {
        lock(&self.load).tickets += 1;
        Ticket(self.clone())
    }

    /// For a message that has come from the lane.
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
        Gate { room: Box::new(room), changed: self.room.changed.clone() }
    }
}

impl Ticket {
    pub async fn admit(self, bytes: u64) -> RunPermit {
        let queue = &self.0;
        let _first = queue.tickets.lock().await;
        loop {
            let changed = queue.room.changed.notified();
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
        self.0.room.changed.notify_waiters();
    }
}

impl Move {
    pub fn has_arrived(self) {
        self.0.add_to_backlog();
    }
}

impl Drop for Move {
    fn drop(&mut self) {
        lock(&self.0.load).moving -= 1;
    }
}

impl RunPermit {
    /// Follows a run as it grows. Returns false if it must make way, and come back when there is room for its size.
    pub fn resize(&mut self, bytes: u64) -> bool {
        const WORTH_THE_TROUBLE: u64 = 8 * BASE_FOOTPRINT;
        let (room, before) = (&self.queue.room, std::mem::replace(&mut self.bytes, bytes));
        let mut load = lock(&self.queue.load);
        load.bytes = load.bytes - before + bytes;
        room.used.fetch_add(bytes, Ordering::Relaxed);
        let used = room.used.fetch_sub(before, Ordering::Relaxed) - before;
        used <= room.bytes || load.runs == 1 || bytes <= before || bytes < WORTH_THE_TROUBLE
    }
}

impl Drop for RunPermit {
    fn drop(&mut self) {
        let mut load = lock(&self.queue.load);
        (load.runs, load.bytes) = (load.runs - 1, load.bytes - self.bytes);
        self.queue.room.used.fetch_sub(self.bytes, Ordering::Relaxed);
        drop(load);
        self.queue.room.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn fill(queue: &Arc<Queue>, bytes: u64) -> Vec<RunPermit> {
        let admitted = || if let Arrival::Admitted(run_permit) = queue.arrive(bytes) { Some(run_permit) } else { None };
        std::iter::from_fn(admitted).collect()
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
