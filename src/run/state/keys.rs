//! A run's requests for keys: one for its own target, and one for each task of an agent that has `per_key`.
//!
//! A request gets a ticket in the queue of its key, and then checks once whether that is at the front. If not, whoever
//! moves it there tells the run. When the work has ended, the ticket leaves the queue.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::step::Phase;
use crate::protocol::{KeyNotice, KeyTicket, Timestamp};
use crate::run::event::{KeyWanted, UnitId};
use crate::run::{Effect, Run};
use crate::spec::Key;

/// How many of a run's tickets are checked at once, and how many leave at once.
const MAX_AT_ONCE: usize = 64;
/// A run that is woken after this long checks its tickets again, in case the broker has lost one.
const RECHECK_AFTER: Duration = Duration::from_secs(1800);

#[derive(Debug)]
pub(crate) struct KeyRequest {
    /// `None` if the key is that of the run's own target.
    pub at: Option<UnitId>,
    pub target: String,
    pub key: Key,
    /// The sequence of its ticket, for as long as that is in the queue.
    pub sequence: Option<u64>,
    /// The sequence of a ticket that the broker has lost.
    pub lost: Option<u64>,
    pub stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Waiting,
    Held,
    Ended,
}

/// What a run's log says about a ticket that names the run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum TicketUse {
    /// The run has the key, or waits for it with this ticket.
    Used,
    /// The run may yet log the ticket as its own.
    Unsettled,
    /// The run will never use it.
    Stray,
}

/// The sets hold numbers of requests, so that no decision has to look at all of them.
#[derive(Debug, Default)]
pub(in crate::run) struct Keys {
    pub requests: Vec<KeyRequest>,
    /// The request of each unit, and under `None` that of the run, until it ends.
    current: HashMap<Option<UnitId>, usize>,
    pub waiting: BTreeSet<usize>,
    /// Those of `waiting` that have no ticket.
    unqueued: BTreeSet<usize>,
    /// Those of `waiting` that do not know where their tickets stand.
    pub unchecked: BTreeSet<usize>,
    /// The requests that have ended, and still have a ticket.
    pub leaving: BTreeSet<usize>,
    checked_at: Timestamp,
    /// The attempts that have timed out under a key, each with its task. Their handlers may still be at work.
    pub timed_out: Vec<(usize, String)>,
}

impl KeyRequest {
    pub fn ticket(&self) -> Option<KeyTicket> {
        Some(KeyTicket { key: self.key.digest.clone(), sequence: self.sequence? })
    }
}

impl Keys {
    pub fn current(&self, at: Option<UnitId>) -> Option<&KeyRequest> {
        Some(&self.requests[*self.current.get(&at)?])
    }

    /// Tickets are taken one after another, so that the items of a list keep their order.
    pub fn effects(&self) -> impl Iterator<Item = Effect> {
        let queue = self.unqueued.first().map(|&request| Effect::QueueForKey { request });
        let checks = self.unchecked.iter().take(MAX_AT_ONCE).map(|&request| Effect::CheckKey { request });
        let leaves = self.leaving.iter().take(MAX_AT_ONCE).map(|&request| Effect::LeaveKey { request });
        queue.into_iter().chain(checks).chain(leaves)
    }

    pub fn end(&mut self, at: Option<UnitId>) {
        let Some(number) = self.current.remove(&at) else { return };
        self.stop_waiting(number);
        let request = &mut self.requests[number];
        request.stage = Stage::Ended;
        if request.sequence.is_some() {
            self.leaving.insert(number);
        }
    }

    fn stop_waiting(&mut self, number: usize) {
        self.waiting.remove(&number);
        self.unqueued.remove(&number);
        self.unchecked.remove(&number);
    }

    pub(super) fn apply_queued(&mut self, number: usize, sequence: Option<u64>) -> Result<(), String> {
        let request = self.requests.get_mut(number).ok_or("no such request for a key")?;
        request.lost = std::mem::replace(&mut request.sequence, sequence);
        self.unqueued.remove(&number);
        self.unchecked.remove(&number);
        match (request.stage, sequence) {
            (Stage::Waiting, None) => self.unqueued.insert(number),
            (Stage::Waiting, Some(_)) => self.unchecked.insert(number),
            (Stage::Ended, Some(_)) => self.leaving.insert(number),
            _ => return Err(format!("request {number} does not wait for a key")),
        };
        Ok(())
    }

    pub(super) fn apply_busy(&mut self, now: Timestamp, number: usize) {
        self.unchecked.remove(&number);
        self.checked_at = now;
    }

    pub(super) fn apply_left(&mut self, number: usize) {
        if self.leaving.remove(&number) {
            self.requests[number].sequence = None;
        }
    }

    pub(super) fn recheck_if_due(&mut self, now: Timestamp) {
        if now.since(self.checked_at) > RECHECK_AFTER {
            self.unchecked = &self.waiting - &self.unqueued;
        }
    }
}

impl Run {
    pub(super) fn apply_key_wanted(&mut self, wanted: &KeyWanted) -> Result<(), String> {
        let KeyWanted { at, target, key, sequence } = wanted.clone();
        if let Some(at) = at {
            self.set_phase(at, Phase::Paused)?;
        }
        let keys = &mut self.keys;
        keys.end(at);
        let number = keys.requests.len();
        keys.requests.push(KeyRequest { at, target, key, sequence: None, lost: None, stage: Stage::Waiting });
        keys.current.insert(at, number);
        keys.waiting.insert(number);
        keys.apply_queued(number, sequence)
    }

    pub(super) fn apply_key_granted(&mut self, number: usize) -> Result<(), String> {
        if !self.keys.waiting.contains(&number) {
            return Err(format!("request {number} does not wait for a key"));
        }
        self.keys.stop_waiting(number);
        self.keys.requests[number].stage = Stage::Held;
        match self.keys.requests[number].at {
            Some(at) => self.set_phase(at, Phase::New).map(drop),
            None => Ok(()),
        }
    }

    /// For a run that begins to end. A key stays held while an attempt is in flight, and the run's own through its
    /// undo.
    pub(super) fn end_idle_keys(&mut self) {
        let is_idle = |at: &Option<UnitId>| match at {
            Some(at) => self.unit(*at).task.is_none_or(|task| self.tasks[task].in_flight().is_none()),
            None => !self.holds_own_key(),
        };
        let idle: Vec<Option<UnitId>> = self.keys.current.keys().copied().filter(is_idle).collect();
        for at in idle {
            self.keys.end(at);
        }
    }

    pub(in crate::run) fn holds_own_key(&self) -> bool {
        self.keys.current(None).is_some_and(|request| request.stage == Stage::Held)
    }

    /// The digests of the keys whose turns a unit has: its own, and those of the handlers and runs around it.
    pub(in crate::run) fn keys_over(&self, at: UnitId) -> Vec<String> {
        if self.keys.current.is_empty() {
            return self.start.shared_keys.clone();
        }
        let holders = std::iter::successors(Some(at), |at| self.parent_step(at.step)).map(Some).chain([None]);
        let held = holders.filter_map(|at| self.keys.current(at)).filter(|request| request.stage == Stage::Held);
        held.map(|request| &request.key.digest).chain(&self.start.shared_keys).cloned().collect()
    }

    /// Whether the task works in the turn of some key.
    pub fn is_under_key(&self, task: usize) -> bool {
        !self.keys_over(self.tasks[task].assignment.at).is_empty()
    }

    /// The attempts that must have stopped before a request's key is freed, or with `None` before the run is over. Each
    /// comes with its agent.
    pub fn timed_out_attempts(&self, request: Option<usize>) -> Vec<(String, String)> {
        let holder = request.and_then(|number| self.keys.requests[number].at);
        let is_under_holder = |task: usize| {
            let mut units = std::iter::successors(Some(self.tasks[task].assignment.at), |at| self.parent_step(at.step));
            holder.is_none_or(|holder| units.any(|at| at == holder))
        };
        let attempts = self.keys.timed_out.iter().filter(|(task, _)| is_under_holder(*task));
        attempts.map(|(task, attempt)| (self.agent_of(*task).to_owned(), attempt.clone())).collect()
    }

    pub fn key_request(&self, number: usize) -> &KeyRequest {
        &self.keys.requests[number]
    }

    pub fn waits_for_key(&self) -> bool {
        !self.keys.waiting.is_empty()
    }

    /// Whether a notice would change the run.
    pub fn heeds(&self, notice: &KeyNotice) -> bool {
        let request = self.keys.requests.get(notice.request);
        match request.filter(|request| request.sequence == Some(notice.sequence)).map(|request| request.stage) {
            Some(Stage::Waiting) => true,
            Some(Stage::Held) => notice.replaced_by.is_some() && !self.is_ending(),
            Some(Stage::Ended) | None => false,
        }
    }

    /// The tickets that a finished run may still have, each with its target. The last come first, so that the run is
    /// not told of turns that it has no use for.
    pub fn remaining_tickets(&self) -> Vec<(&str, KeyTicket)> {
        let requests = self.keys.requests.iter().rev();
        let mut tickets: Vec<_> = requests.filter_map(|request| Some((&*request.target, request.ticket()?))).collect();
        let of_submit = self.start.ticket.as_ref().filter(|ticket| tickets.iter().all(|(_, known)| known != *ticket));
        tickets.extend(of_submit.map(|ticket| (&*self.start.target, ticket.clone())));
        tickets
    }

    /// `number` is the request that the ticket's record names.
    pub fn use_of(&self, ticket: &KeyTicket, number: usize) -> TicketUse {
        match self.keys.requests.get(number) {
            _ if self.finished.is_some() => TicketUse::Stray,
            None if self.is_in_prelude() && self.start.ticket.as_ref() == Some(ticket) => TicketUse::Unsettled,
            None if self.key_when_due().is_some_and(|(key, _)| key == ticket.key) => TicketUse::Unsettled,
            Some(request) if request.stage != Stage::Ended && request.key.digest == ticket.key => {
                match request.sequence {
                    None => TicketUse::Unsettled,
                    Some(sequence) if sequence == ticket.sequence => TicketUse::Used,
                    Some(_) => TicketUse::Stray,
                }
            }
            _ => TicketUse::Stray,
        }
    }
}
