//! Matches what a handler asks for with its task's journal. No I/O and no clock.
//!
//! | A request is | If | Until |
//! |---|---|---|
//! | matched | the journal has its id | its operation ends, which gives an [`Ended`] |
//! | unconfirmed | it is new: the journal is complete, and all of its name are claimed | the journal has it |
//! | held | it may be a changed form of a recorded operation | it turns out to be new, or the handler is idle |
//!
//! Holding is what tells two branches with one name apart: the other branch may still come and claim its operation.
//!
//! Requests that are the very same, such as two waits for one signal, can be told apart only by their order. So a
//! replay keeps the order of the first start: a result is *early*, and is kept back, until every operation that was
//! opened before it came has been claimed.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use super::asked::Asked;
use crate::protocol::{Action, JournalEntry, JournalPage, OperationRequest, OperationResult};

/// Numbers the requests of a job in the order in which they were made.
pub(crate) type Ticket = u64;

/// The result for a request.
pub(super) struct Ended {
    pub ticket: Ticket,
    /// Where the result is in the journal.
    pub position: usize,
    pub result: Arc<OperationResult>,
}

/// A request that contradicts the recorded operation with this id.
pub(super) struct Changed {
    pub id: String,
    pub asked: Action,
}

#[derive(Default)]
pub(super) struct Matcher {
    /// How many entries of the journal have been applied.
    seen: usize,
    /// The greatest length that the journal is known to have.
    total: usize,
    recorded: Vec<Recorded>,
    /// Indexes into `recorded`.
    recorded_ids: HashMap<String, usize>,
    names: HashMap<String, Name>,
    /// How often this start of the handler has asked for each [`Asked::key`].
    repeats: HashMap<String, u32>,
    next_ticket: Ticket,
    /// The requests that are held or unconfirmed.
    requests: HashMap<Ticket, Request>,
    request_ids: HashMap<String, Ticket>,
    held: BTreeSet<Ticket>,
    unconfirmed: BTreeSet<Ticket>,
    unsent: BTreeSet<Ticket>,
    /// The early results, by their position.
    early: BTreeMap<usize, Ended>,
    /// No result waits for the operations before this index of `recorded`. Each is claimed, or has been given up on.
    passed: usize,
    is_unordered: bool,
    /// The results that have yet to be taken.
    pub ended: Vec<Ended>,
}

struct Recorded {
    id: String,
    name: String,
    subject: String,
    /// Where in the journal it was opened.
    position: usize,
    is_accepted: bool,
    claimed_by: Option<Ticket>,
    result: Option<(usize, Arc<OperationResult>)>,
}

/// The operations and requests of one name.
#[derive(Default)]
struct Name {
    recorded: usize,
    unclaimed: BTreeSet<usize>,
    held: BTreeSet<Ticket>,
    unconfirmed: VecDeque<Ticket>,
}

struct Request {
    id: String,
    asked: Asked,
    ordinal: usize,
}

impl Matcher {
    /// `total` is the length that the journal is known to have.
    pub fn new(total: usize) -> Self {
        Self { total, ..Self::default() }
    }

    pub fn seen(&self) -> usize {
        self.seen
    }

    pub fn is_complete(&self) -> bool {
        self.seen >= self.total
    }

    pub fn oldest_unconfirmed(&self) -> Option<Ticket> {
        self.unconfirmed.first().copied()
    }

    /// Whether the leader is known to have all that the handler has asked for.
    pub fn is_confirmed(&self) -> bool {
        self.is_complete() && self.requests.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn ask(&mut self, asked: Asked) -> Ticket {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        let repeats = self.repeats.entry(asked.key.clone()).or_default();
        let (id, recorded) = loop {
            let id = asked.id(*repeats);
            *repeats += 1;
            // A request with another duration may have taken the operation that has this id.
            match self.recorded_ids.get(&id) {
                Some(&index) if self.recorded[index].claimed_by.is_some() => {}
                recorded => break (id, recorded.copied()),
            }
        };
        let name = asked.name.clone();
        match recorded {
            Some(index) => self.claim(ticket, index),
            None => {
                self.names.entry(name.clone()).or_default().held.insert(ticket);
                self.held.insert(ticket);
                self.request_ids.insert(id.clone(), ticket);
                self.requests.insert(ticket, Request { id, asked, ordinal: 0 });
            }
        }
        self.release_if_new(&name);
        self.release_results();
        ticket
    }

    /// Applies the entries that come next. A page that leaves a gap only says how long the journal is.
    pub fn receive(&mut self, page: JournalPage) {
        self.total = self.total.max(page.total);
        let Some(known) = self.seen.checked_sub(page.from) else { return };
        for entry in page.entries.into_iter().skip(known) {
            self.apply(entry);
            self.seen += 1;
        }
        let names: BTreeSet<String> = self.held.iter().map(|ticket| self.requests[ticket].asked.name.clone()).collect();
        for name in names {
            self.release_if_new(&name);
        }
        self.release_results();
    }

    /// The requests to send, in order: those that have not been sent, or with `again` all that are unconfirmed.
    pub fn take_requests(&mut self, again: bool) -> Vec<OperationRequest> {
        let unsent = std::mem::take(&mut self.unsent);
        let to_request = |ticket| {
            let Request { id, asked: Asked { name, subject, action, .. }, ordinal } = &self.requests[ticket];
            OperationRequest {
                id: id.clone(),
                name: name.clone(),
                ordinal: *ordinal,
                subject: subject.clone(),
                action: action.clone(),
            }
        };
        if again { &self.unconfirmed } else { &unsent }.iter().map(to_request).collect()
    }

    pub fn has_early_results(&self) -> bool {
        !self.early.is_empty()
    }

    /// From now on, no result is kept back.
    pub fn stop_ordering(&mut self) {
        self.is_unordered = true;
        self.release_results();
    }

    /// For a handler that is idle, and so will claim nothing more: gives up on what the earliest result waits for,
    /// which a deploy may have removed, and gives held requests the recorded operations that they stand for. It stops
    /// once there is a result, since the handler can then go on.
    pub fn settle_held(&mut self) -> Result<(), Changed> {
        self.release_earliest_result();
        while self.is_complete()
            && self.ended.is_empty()
            && let Some(&oldest) = self.held.first()
        {
            let before = self.held.len();
            // A request that only an accepted operation can stand for goes first, so that no other takes that one.
            let mut held: Vec<Ticket> = self.held.iter().copied().collect();
            held.sort_by_cached_key(|ticket| self.find_unclaimed(*ticket, false).is_some());
            for ticket in held {
                if self.held.contains(&ticket)
                    && let Some(index) = self.find_unclaimed(ticket, true)
                {
                    self.claim(ticket, index);
                    self.release_if_new(&self.recorded[index].name.clone());
                }
            }
            self.release_earliest_result();
            if self.held.len() == before {
                let asked = &self.requests[&oldest].asked;
                let index = self.names[&asked.name].unclaimed.first().expect("otherwise the request would be new");
                return Err(Changed { id: self.recorded[*index].id.clone(), asked: asked.action.clone() });
            }
        }
        Ok(())
    }

    /// Forgets all but the journal, for a handler that starts again from its top.
    pub fn restart(&mut self) {
        let mut names: HashMap<String, Name> = HashMap::new();
        for (index, operation) in self.recorded.iter_mut().enumerate() {
            operation.claimed_by = None;
            let name = names.entry(operation.name.clone()).or_default();
            name.recorded += 1;
            name.unclaimed.insert(index);
        }
        let Self { seen, total, recorded, recorded_ids, next_ticket, .. } = std::mem::take(self);
        *self = Self { seen, total, recorded, recorded_ids, names, next_ticket, ..Self::default() };
    }

    fn release_earliest_result(&mut self) {
        if let Some(&position) = self.early.keys().next().filter(|_| self.ended.is_empty()) {
            self.passed = self.passed.max(self.recorded.partition_point(|operation| operation.position < position));
        }
        self.release_results();
    }

    /// Moves the results that are no longer early to `ended`.
    fn release_results(&mut self) {
        while self.recorded.get(self.passed).is_some_and(|operation| operation.claimed_by.is_some()) {
            self.passed += 1;
        }
        let unclaimed = self.recorded.get(self.passed).filter(|_| !self.is_unordered);
        let limit = unclaimed.map_or(usize::MAX, |operation| operation.position);
        while let Some(entry) = self.early.first_entry().filter(|entry| *entry.key() < limit) {
            self.ended.push(entry.remove());
        }
    }

    fn find_unclaimed(&self, ticket: Ticket, or_accepted: bool) -> Option<usize> {
        let asked = &self.requests[&ticket].asked;
        self.names[&asked.name].unclaimed.iter().copied().find(|index| {
            let operation = &self.recorded[*index];
            operation.subject == asked.subject || (or_accepted && operation.is_accepted)
        })
    }

    fn apply(&mut self, entry: JournalEntry) {
        match entry {
            JournalEntry::Opened { id, name, subject } => self.open(id, name, subject),
            JournalEntry::Ended { id, result } => {
                let Some(&index) = self.recorded_ids.get(&id) else { return };
                let operation = &mut self.recorded[index];
                let result = Arc::<OperationResult>::from(result);
                if let Some(ticket) = operation.claimed_by {
                    self.early.insert(self.seen, Ended { ticket, position: self.seen, result: result.clone() });
                }
                operation.result = Some((self.seen, result));
            }
            JournalEntry::Accepted { id } => {
                if let Some(&index) = self.recorded_ids.get(&id) {
                    self.recorded[index].is_accepted = true;
                }
            }
        }
    }

    fn open(&mut self, id: String, name: String, subject: String) {
        let index = self.recorded.len();
        let own = self.request_ids.get(&id).copied();
        let same_name = self.names.entry(name.clone()).or_default();
        same_name.recorded += 1;
        same_name.unclaimed.insert(index);
        if own.is_some() && own.as_ref() == same_name.unconfirmed.front() {
            same_name.unconfirmed.pop_front();
        } else {
            // An earlier start or a second live copy has asked for this one, so the ordinals of these are wrong.
            for ticket in same_name.unconfirmed.drain(..) {
                self.unconfirmed.remove(&ticket);
                self.unsent.remove(&ticket);
                self.held.insert(ticket);
                same_name.held.insert(ticket);
            }
        }
        self.recorded_ids.insert(id.clone(), index);
        let position = self.seen;
        self.recorded.push(Recorded {
            id,
            name,
            subject,
            position,
            is_accepted: false,
            claimed_by: None,
            result: None,
        });
        if let Some(ticket) = own {
            self.claim(ticket, index);
        }
    }

    fn claim(&mut self, ticket: Ticket, index: usize) {
        let operation = &mut self.recorded[index];
        operation.claimed_by = Some(ticket);
        if let Some((position, result)) = operation.result.clone() {
            self.early.insert(position, Ended { ticket, position, result });
        }
        let name = self.names.get_mut(&operation.name).expect("a recorded name is listed");
        name.unclaimed.remove(&index);
        if let Some(request) = self.requests.remove(&ticket) {
            self.request_ids.remove(&request.id);
            for tickets in [&mut name.held, &mut self.held, &mut self.unconfirmed, &mut self.unsent] {
                tickets.remove(&ticket);
            }
        }
    }

    /// Makes the held requests of a name unconfirmed, if no recorded operation is left that they could stand for.
    fn release_if_new(&mut self, name: &str) {
        let is_complete = self.is_complete();
        let Some(name) = self.names.get_mut(name).filter(|name| is_complete && name.unclaimed.is_empty()) else {
            return;
        };
        for ticket in std::mem::take(&mut name.held) {
            let request = self.requests.get_mut(&ticket).expect("a held request is listed");
            request.ordinal = name.recorded + name.unconfirmed.len();
            name.unconfirmed.push_back(ticket);
            self.held.remove(&ticket);
            self.unconfirmed.insert(ticket);
            self.unsent.insert(ticket);
        }
    }
}
