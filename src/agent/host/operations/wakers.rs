//! Finds out whether a Rust handler waits for nothing but operations.
//!
//! A future that is pending must keep a clone of its waker. So each poll of the handler gets a new waker, and its
//! clones are counted afterwards. An operation keeps none, because every result wakes the handler anyway. Any clone
//! therefore belongs to other work, such as a socket or a timer.
//!
//! The exception is a combinator that gives its children wakers of their own, such as `FuturesUnordered` or a spawned
//! task. It keeps one clone for all of its children, and nothing shows which clone that is. So each such *foreign*
//! waker that an operation holds excuses one clone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};

use super::matching::Ticket;

struct CountedWaker {
    outer: Waker,
    is_woken: AtomicBool,
    thread: ThreadId,
}

impl Wake for CountedWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        self.outer.wake_by_ref();
    }
}

/// The wakers of one job's operations. A worker's job has only foreign ones.
#[derive(Default)]
pub(super) struct Wakers {
    /// The waker of the handler's latest poll.
    current: Option<Arc<CountedWaker>>,
    /// The operations that the latest poll has reached with that waker.
    direct: HashSet<Ticket>,
    foreign: HashMap<Ticket, Waker>,
    /// How many operations hold each foreign waker, by its address.
    holders: HashMap<usize, usize>,
    /// How many other methods of the task are under way.
    pub other_work: usize,
    pub is_polling: bool,
    /// Whether a task that the handler has spawned uses operations. What such a task does in between is unknown.
    pub has_spawned: bool,
}

impl Wakers {
    /// Returns the waker to poll the handler with. Drop it before [`Self::end_poll`].
    pub fn begin_poll(&mut self, outer: &Waker) -> Waker {
        let waker = CountedWaker { outer: outer.clone(), is_woken: false.into(), thread: thread::current().id() };
        self.direct.clear();
        self.is_polling = true;
        self.current.insert(Arc::new(waker)).clone().into()
    }

    /// Returns whether the handler, if it is pending, is idle.
    pub fn end_poll(&mut self) -> bool {
        self.is_polling = false;
        let Some(current) = &self.current else { return false };
        // The count is read first: a clone that has been used up since the poll has set `is_woken` by then.
        let clones = Arc::strong_count(current) - 1;
        std::sync::atomic::fence(Ordering::SeqCst);
        let waits_for_an_operation = !self.direct.is_empty() || !self.foreign.is_empty();
        waits_for_an_operation
            && self.other_work == 0
            && clones <= self.holders.len()
            && !current.is_woken.load(Ordering::SeqCst)
    }

    pub fn register(&mut self, ticket: Ticket, waker: &Waker) {
        self.remove(ticket);
        if self.current.as_ref().is_some_and(|current| Arc::as_ptr(current).cast() == waker.data()) {
            self.direct.insert(ticket);
        } else {
            *self.holders.entry(waker.data().addr()).or_default() += 1;
            self.foreign.insert(ticket, waker.clone());
            self.has_spawned |= self.poll_again_if_elsewhere();
        }
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Waker> {
        self.direct.remove(&ticket);
        let waker = self.foreign.remove(&ticket)?;
        let address = waker.data().addr();
        match self.holders.get_mut(&address) {
            Some(holders) if *holders > 1 => *holders -= 1,
            _ => _ = self.holders.remove(&address),
        }
        Some(waker)
    }

    /// Wakes whatever waits for this operation, and the handler.
    pub fn wake(&mut self, ticket: Ticket) {
        if let Some(waker) = self.remove(ticket) {
            waker.wake();
        }
        if let Some(current) = &self.current {
            current.wake_by_ref();
        }
    }

    /// Idleness is judged at the end of a poll, so a change that another thread makes must cause one. Returns whether
    /// this is another thread.
    pub fn poll_again_if_elsewhere(&self) -> bool {
        let elsewhere = self.current.as_ref().filter(|current| current.thread != thread::current().id());
        elsewhere.inspect(|current| current.wake_by_ref()).is_some()
    }
}
