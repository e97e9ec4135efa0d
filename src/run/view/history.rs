//! When each thing happened to each unit. The state of a run keeps only what a decision needs, so a reader notes the
//! rest while it replays the log. An owner notes nothing, and pays nothing for this.

use std::collections::HashMap;

use crate::protocol::Timestamp;
use crate::run::Run;
use crate::run::event::{Event, PauseKind, UnitId};

/// The notes of one run. They are boxed, because a leader holds thousands of runs that have none.
#[derive(Debug, Default)]
pub(in crate::run) struct History(Option<Box<Notes>>);

#[derive(Debug, Default)]
struct Notes {
    /// Under `None` is what happened to the run as a whole.
    marks: HashMap<Option<UnitId>, Vec<(Timestamp, Mark)>>,
    /// The first and the last time at which each step did something.
    extents: HashMap<usize, (Timestamp, Timestamp)>,
    events: u64,
    attempts: usize,
    decisions: usize,
}

/// One thing that happened to a unit. A number is an index into the list of that name in the run's state.
#[derive(Debug, Clone)]
pub(super) enum Mark {
    Assigned {
        task: usize,
    },
    /// The task's next attempt was sent.
    Attempted,
    Resumed,
    Acked {
        replica: String,
    },
    /// The replica no longer holds the attempt.
    Released,
    /// The handler has asked for an operation, so it was at work by then. Only the first of a start is noted.
    Requested,
    Suspended,
    /// `is_rerouted` says that the last attempt went to a replica that was too old for its input.
    Postponed {
        until: Timestamp,
        is_rerouted: bool,
    },
    Paused {
        kind: PauseKind,
        until: Option<Timestamp>,
    },
    Asked {
        wait: usize,
    },
    Answered {
        wait: usize,
    },
    Reopened,
    KeyWanted {
        request: usize,
    },
    KeyGranted,
    /// The run's start time has come, and it has its key.
    Ready,
    Ended {
        attempt: usize,
    },
    Decided {
        decision: usize,
    },
}

impl History {
    pub(super) fn of(&self, at: Option<UnitId>) -> &[(Timestamp, Mark)] {
        self.0.as_ref().and_then(|notes| notes.marks.get(&at)).map_or(&[], Vec::as_slice)
    }

    pub(super) fn extent(&self, step: usize) -> Option<(Timestamp, Timestamp)> {
        self.0.as_ref()?.extents.get(&step).copied()
    }

    /// How many events have been noted.
    pub(super) fn events(&self) -> u64 {
        self.0.as_ref().map_or(0, |notes| notes.events)
    }
}

impl Notes {
    fn add(&mut self, now: Timestamp, at: Option<UnitId>, mark: Mark) {
        if let Some(at) = at.filter(|_| !matches!(mark, Mark::Decided { .. })) {
            self.extents.entry(at.step).or_insert((now, now)).1 = now;
        }
        let marks = self.marks.entry(at).or_default();
        if !matches!((&mark, marks.last()), (Mark::Requested, Some((_, Mark::Requested)))) {
            marks.push((now, mark));
        }
    }
}

impl Run {
    /// Notes an event that has just been applied.
    pub(super) fn note_in_history(&mut self, now: Timestamp, event: &Event) {
        let mark = self.mark_of(event);
        let notes = self.history.0.get_or_insert_default();
        notes.events += 1;
        if let Some((at, mark)) = mark {
            notes.add(now, at, mark);
        }
        // Many kinds of event end an attempt or explain something, and one cancel may end the attempts of many units.
        for attempt in notes.attempts..self.attempts.len() {
            notes.add(now, Some(self.attempts[attempt].at), Mark::Ended { attempt });
        }
        notes.attempts = self.attempts.len();
        for decision in notes.decisions..self.decisions.len() {
            notes.add(now, self.decisions[decision].at, Mark::Decided { decision });
        }
        notes.decisions = self.decisions.len();
    }

    fn mark_of(&self, event: &Event) -> Option<(Option<UnitId>, Mark)> {
        let of_task = |task: usize, mark: Mark| Some((Some(self.tasks[task].assignment.at), mark));
        match event {
            Event::Assigned(_) => {
                let task = self.tasks.len() - 1;
                of_task(task, Mark::Assigned { task })
            }
            Event::Attempted { task } => of_task(*task, Mark::Attempted),
            Event::Resumed { task } => of_task(*task, Mark::Resumed),
            Event::Acked { task, replica, .. } => of_task(*task, Mark::Acked { replica: replica.clone() }),
            Event::Queued { task, again: true, .. } => of_task(*task, Mark::Released),
            Event::Requested { task, .. } => of_task(*task, Mark::Requested),
            Event::Suspended { task, .. } => of_task(*task, Mark::Suspended),
            Event::Postponed { task, until, lane } => {
                of_task(*task, Mark::Postponed { until: *until, is_rerouted: lane.is_some() })
            }
            Event::Paused(pause) => {
                Some((Some(pause.at), Mark::Paused { kind: pause.kind.clone(), until: pause.until }))
            }
            Event::Asked(wait) => Some((wait.at, Mark::Asked { wait: self.waits.len() - 1 })),
            Event::Answered(answer) => {
                let wait = answer.wait as usize;
                Some((self.waits[wait].wait.at, Mark::Answered { wait }))
            }
            Event::Reopened { at, .. } => Some((Some(*at), Mark::Reopened)),
            Event::KeyWanted(wanted) => Some((wanted.at, Mark::KeyWanted { request: self.keys.requests.len() - 1 })),
            Event::KeyGranted { request } => Some((self.key_request(*request).at, Mark::KeyGranted)),
            Event::Ready {} => Some((None, Mark::Ready)),
            _ => None,
        }
    }
}
