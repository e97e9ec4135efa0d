//! A run's signals. The root run keeps them all, and gives each to the wait that has wanted one of its name the
//! longest.
//!
//! For a wait in a nested run, the two logs agree through the messages of [`SignalBody`]. The nested run's log decides
//! whether the signal was taken. If it was not, the nested run withdraws, and the signal becomes unread again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;

use crate::protocol::{Payload, Signal, SignalBody};
use crate::run::Run;

/// A pause that waits for a signal: the id of its run, and its number there.
pub(in crate::run) type Waiter = (String, usize);

#[derive(Debug, Default)]
pub(in crate::run) struct Signals {
    /// A signal's number is its index here.
    pub all: Vec<Signal>,
    /// The number of each signal, by its name and its key.
    numbers: HashMap<(String, String), usize>,
    /// How often a signal with each name and key has been refused, and the last reason.
    refusals: HashMap<(String, String), (usize, String)>,
    by_name: HashMap<String, Queues>,
    /// The names that have both an unread signal and a waiter.
    matched: BTreeSet<String>,
    pub unread: usize,
    /// The name that each waiter waits for, and its position among the waiters of that name.
    waiting: HashMap<Waiter, (String, usize)>,
    /// Every waiter that has come or gone, so that a message about it which is late or repeated changes nothing.
    known: HashSet<Waiter>,
    /// The signal that has been sent to each waiter of a nested run.
    forwarded: HashMap<Waiter, usize>,
    /// In a nested run: the signal that has come for each open pause, in the order in which they came.
    pub delivered: IndexMap<usize, Payload>,
    /// The messages to other runs that have yet to be stored in the leader's inbox, each with that run's id.
    pub outbox: BTreeMap<usize, (String, SignalBody)>,
    messages: usize,
}

#[derive(Debug, Default)]
struct Queues {
    unread: BTreeSet<usize>,
    waiters: BTreeMap<usize, Waiter>,
}

impl Signals {
    pub fn has(&self, signal: &Signal) -> bool {
        self.numbers.contains_key(&(signal.name.clone(), signal.key.clone()))
    }

    pub fn is_awaited(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(|queues| queues.waiters.len() > queues.unread.len())
    }

    pub fn knows(&self, waiter: &Waiter) -> bool {
        self.known.contains(waiter)
    }

    /// The oldest unread signal that is waited for, and its waiter.
    pub fn next_match(&self) -> Option<(usize, Waiter)> {
        let queues = self.matched.iter().map(|name| &self.by_name[name]).min_by_key(|queues| queues.unread.first())?;
        Some((*queues.unread.first()?, queues.waiters.first_key_value()?.1.clone()))
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut Queues)) {
        let queues = self.by_name.entry(name.to_owned()).or_default();
        self.unread -= queues.unread.len();
        change(queues);
        self.unread += queues.unread.len();
        if queues.unread.is_empty() || queues.waiters.is_empty() {
            self.matched.remove(name);
        } else {
            self.matched.insert(name.to_owned());
        }
    }

    pub(super) fn add(&mut self, signal: &Signal) {
        let number = self.all.len();
        self.numbers.insert((signal.name.clone(), signal.key.clone()), number);
        self.all.push(signal.clone());
        self.change(&signal.name, |queues| _ = queues.unread.insert(number));
    }

    pub(super) fn refuse(&mut self, name: &str, key: &str, why: &str) {
        let refusal = self.refusals.entry((name.to_owned(), key.to_owned())).or_default();
        *refusal = (refusal.0 + 1, why.to_owned());
    }

    pub(super) fn take(&mut self, number: usize) -> Result<(), String> {
        let name = self.all.get(number).ok_or("no such signal")?.name.clone();
        self.change(&name, |queues| _ = queues.unread.remove(&number));
        Ok(())
    }

    pub(super) fn add_waiter(&mut self, waiter: Waiter, name: &str) {
        let position = self.known.len();
        self.known.insert(waiter.clone());
        self.waiting.insert(waiter.clone(), (name.to_owned(), position));
        self.change(name, |queues| _ = queues.waiters.insert(position, waiter));
    }

    fn remove_waiter(&mut self, waiter: &Waiter) {
        if let Some((name, position)) = self.waiting.remove(waiter) {
            self.change(&name, |queues| _ = queues.waiters.remove(&position));
        }
    }

    pub(super) fn forward(&mut self, number: usize, waiter: Waiter) -> Result<(), String> {
        self.take(number)?;
        self.remove_waiter(&waiter);
        self.send(waiter.0.clone(), SignalBody::Deliver { pause: waiter.1, payload: self.all[number].payload.clone() });
        self.forwarded.insert(waiter, number);
        Ok(())
    }

    pub(super) fn withdraw(&mut self, waiter: Waiter) {
        self.remove_waiter(&waiter);
        if let Some(number) = self.forwarded.remove(&waiter) {
            let name = self.all[number].name.clone();
            self.change(&name, |queues| _ = queues.unread.insert(number));
        }
        self.known.insert(waiter);
    }

    fn send(&mut self, run: String, body: SignalBody) {
        self.outbox.insert(self.messages, (run, body));
        self.messages += 1;
    }
}

impl Run {
    /// The payload of the signal with this name and key, if the run has accepted one.
    pub fn signal(&self, name: &str, key: &str) -> Option<&Payload> {
        Some(&self.signals.all[*self.signals.numbers.get(&(name.to_owned(), key.to_owned()))?].payload)
    }

    /// How often the run has refused a signal with this name and key, and the last reason.
    pub fn signal_refusals(&self, name: &str, key: &str) -> (usize, &str) {
        let refusals = self.signals.refusals.get(&(name.to_owned(), key.to_owned()));
        refusals.map_or((0, ""), |(count, why)| (*count, why))
    }

    /// The run to which an [`Effect::SendSignal`](crate::run::Effect::SendSignal) goes, and its message.
    pub fn outgoing_signal(&self, number: usize) -> &(String, SignalBody) {
        &self.signals.outbox[&number]
    }

    pub(super) fn want_signal(&mut self, pause: usize, name: &str) {
        let run = self.start.run_id.clone();
        if self.start.parent.is_some() {
            self.signals.send(self.start.root_id.clone(), SignalBody::Want { run, pause, name: name.to_owned() });
        } else {
            self.signals.add_waiter((run, pause), name);
        }
    }

    /// `is_unmet` says that the pause has ended without a signal.
    pub(super) fn stop_wanting_signal(&mut self, pause: usize, is_unmet: bool) {
        let run = self.start.run_id.clone();
        self.signals.delivered.shift_remove(&pause);
        if self.start.parent.is_none() {
            self.signals.remove_waiter(&(run, pause));
        } else if is_unmet {
            self.signals.send(self.start.root_id.clone(), SignalBody::Withdraw { run, pause });
        }
    }
}
