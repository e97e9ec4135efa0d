//! What a run keeps for a task whose handler asks for operations: its journal, and its suspensions.

use std::collections::{BTreeSet, HashMap};

use super::step::Phase;
use super::task::{Task, TaskState};
use crate::protocol::{
    Action, JournalEntry, JournalPage, OperationRequest, Payload, Resumption, Suspension, Timestamp, Usage, codec,
};
use crate::run::Run;

/// A page takes no further entry once it is this large.
const PAGE_BYTES: usize = 256 * 1024;

/// The operations of one task, across all its attempts and suspensions.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    entries: Vec<JournalEntry>,
    /// The step of each operation, by its id.
    steps: HashMap<String, usize>,
    /// How many operations have each name.
    name_counts: HashMap<String, usize>,
    /// The steps of the operations that have not ended.
    open: BTreeSet<usize>,
    /// The length of the journal just after its last `Ended` entry.
    length_at_last_end: usize,
    reported: Option<Payload>,
    /// How many suspensions in a row have been [fruitless](Self::is_fruitless).
    pub fruitless_suspensions: u32,
    /// The journal's length at the last suspension, and how much of it the handler had seen.
    progress_at_suspension: (usize, usize),
    /// Set once the handler will not run again.
    pub is_over: bool,
    pub last_suspended: Option<SuspendedStart>,
}

/// A start of a handler that has ended in a suspension. It is no attempt, but it needs a span for its TASK.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SuspendedStart {
    pub slot: u32,
    pub resumptions: u32,
    pub sent_at: Timestamp,
    pub queued_at: Option<Timestamp>,
}

impl Journal {
    pub(super) fn open(&mut self, request: &OperationRequest, step: usize) {
        let OperationRequest { id, name, subject, .. } = request;
        self.entries.push(JournalEntry::Opened { id: id.clone(), name: name.clone(), subject: subject.clone() });
        self.steps.insert(id.clone(), step);
        *self.name_counts.entry(name.clone()).or_default() += 1;
        self.open.insert(step);
    }

    pub fn step_of(&self, id: &str) -> Option<usize> {
        self.steps.get(id).copied()
    }

    /// The step of each operation as it opens and again as it ends, in the order of the log, with whether it has ended.
    #[cfg(feature = "cli")]
    pub fn openings_and_endings(&self) -> impl Iterator<Item = (usize, bool)> {
        self.entries.iter().filter_map(|entry| match entry {
            JournalEntry::Opened { id, .. } => Some((self.step_of(id)?, false)),
            JournalEntry::Ended { id, .. } => Some((self.step_of(id)?, true)),
            JournalEntry::Accepted { .. } => None,
        })
    }

    pub fn count_named(&self, name: &str) -> usize {
        self.name_counts.get(name).copied().unwrap_or(0)
    }

    /// Whether the handler has waited in vain for a leader, and has come no further than at its last suspension.
    pub fn is_fruitless(&self, suspension: &Suspension) -> bool {
        suspension.unconfirmed && self.progress_at_suspension == (self.entries.len(), suspension.seen)
    }

    pub(super) fn keep_reported(&mut self, suspension: &Suspension) {
        self.reported.clone_from(&suspension.reported);
    }
}

impl Task {
    /// Notes that the handler will not run again. Returns the steps of its open operations, which must be cancelled.
    pub(super) fn end_journal(&mut self) -> Vec<usize> {
        let Some(journal) = &mut self.journal else { return Vec::new() };
        journal.is_over = true;
        std::mem::take(&mut journal.open).into_iter().collect()
    }

    /// What the task's TASK says about its journal, if it has one.
    pub(in crate::run) fn resumption(&self) -> Option<Resumption> {
        let journal = self.journal.as_ref()?;
        Some(Resumption {
            attempt: self.visible_attempt(),
            journal: journal.entries.len(),
            reported: journal.reported.clone(),
        })
    }
}

impl Run {
    pub fn journal_length(&self, task: usize) -> usize {
        self.tasks[task].journal.as_ref().map_or(0, |journal| journal.entries.len())
    }

    /// As many entries of a task's journal, from a position on, as fit into a frame.
    pub fn journal_page(&self, task: usize, from: usize) -> JournalPage {
        let all = self.tasks[task].journal.as_ref().map_or(&[][..], |journal| &journal.entries);
        let from = from.min(all.len());
        let mut bytes = 0;
        let fitting = all[from..].iter().take_while(|entry| {
            let has_room = bytes < PAGE_BYTES;
            bytes += codec::encode(entry).len();
            has_room
        });
        JournalPage { from, total: all.len(), entries: fitting.cloned().collect() }
    }

    pub fn last_suspended(&self, task: usize) -> Option<SuspendedStart> {
        self.tasks[task].journal.as_ref()?.last_suspended
    }

    /// An operation that ends makes its handler due, if that is suspended.
    pub(super) fn add_to_journal(&mut self, number: usize, entry: JournalEntry) {
        let task = &mut self.tasks[number];
        let journal = task.journal.get_or_insert_default();
        if let JournalEntry::Ended { id, .. } = &entry {
            journal.length_at_last_end = journal.entries.len() + 1;
            if let Some(step) = journal.steps.get(id) {
                journal.open.remove(step);
            }
            if matches!(task.state, TaskState::Suspended) {
                self.due_handlers.insert(number);
            }
        }
        journal.entries.push(entry);
    }

    pub(super) fn apply_suspended(
        &mut self,
        number: usize,
        suspension: &Suspension,
        usage: Option<Usage>,
    ) -> Result<(), String> {
        let attempt = std::mem::take(self.in_flight_mut(number)?);
        let task = &mut self.tasks[number];
        task.state = TaskState::Suspended;
        task.earlier_usage.add(&usage.unwrap_or_default());
        let journal = task.journal.get_or_insert_default();
        journal.keep_reported(suspension);
        journal.fruitless_suspensions =
            if journal.is_fruitless(suspension) { journal.fruitless_suspensions + 1 } else { 0 };
        journal.progress_at_suspension = (journal.entries.len(), suspension.seen);
        journal.last_suspended = Some(SuspendedStart {
            slot: task.attempt,
            resumptions: task.resumptions,
            sent_at: attempt.sent_at,
            queued_at: attempt.queued_at,
        });
        // With no open operation nothing would ever resume the handler. That happens when the broker has been restored
        // from a copy that lacks what the handler has seen.
        let has_missed_something =
            journal.length_at_last_end > suspension.seen || journal.entries.len() < suspension.seen;
        if suspension.unconfirmed || has_missed_something || journal.open.is_empty() {
            self.due_handlers.insert(number);
        }
        self.usage.add(&usage.unwrap_or_default());
        self.open_tasks.remove(&number);
        // A handler keeps its place under `max_parallel` only while work is being done for it.
        let phase = if self.has_open_call(number) { Phase::Working } else { Phase::Paused };
        self.set_phase(self.tasks[number].assignment.at, phase).map(drop)
    }

    fn has_open_call(&self, task: usize) -> bool {
        let open = self.tasks[task].journal.iter().flat_map(|journal| &journal.open);
        let mut steps = open.flat_map(|&step| step..self.contenders(step).end);
        steps.any(|step| matches!(self.operations.by_step[&step].action, Action::Call { .. }))
    }

    /// Starts a handler again, after a suspension or after a person has settled its escalation.
    pub(super) fn apply_resumed(&mut self, now: Timestamp, number: usize) -> Result<(), String> {
        let task = self.tasks.get_mut(number).ok_or("no task to resume")?;
        match task.state {
            TaskState::Suspended => task.resume_attempt(now),
            TaskState::Closed => {
                // A person's retry comes with all the attempts of a new task.
                task.uncounted_attempts = task.visible_attempt();
                task.start_attempt(now);
            }
            TaskState::InFlight(_) | TaskState::Backoff { .. } => return Err(format!("task {number} is under way")),
        }
        self.due_handlers.remove(&number);
        self.open_tasks.insert(number);
        self.set_phase(self.tasks[number].assignment.at, Phase::Working).map(drop)
    }
}
