//! What a run must undo if it fails, is cancelled or passes its deadline, and what it cannot know to have been done.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::operations::{Operation, Origin};
use super::task::TaskState;
use crate::protocol::{Action, ErrorClass, LEADER, Outcome, Payload, Side, Timestamp, code};
use crate::run::Run;
use crate::run::event::UnitId;

/// One piece of finished work that has an `undo`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::run) struct Owed {
    /// The step that did the work. One of a nested run is `outer/inner`.
    pub step: String,
    pub target: String,
    pub input: Payload,
    pub output: Payload,
}

/// The stored format in which a nested run passes what it owes to its parent.
#[derive(Serialize, Deserialize)]
struct Handover {
    format: u32,
    owed: Vec<Owed>,
}

/// How much of a nested run's work the runs around it have undone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Undone {
    Nothing,
    /// Those of its steps and calls that have an `undo`.
    Parts,
    /// All of it, by the `undo` of a step or a call that led to it.
    Whole,
}

#[derive(Debug, Default)]
pub(in crate::run) struct UndoState {
    /// What has not been undone yet, in the order in which it finished, each with the unit that did it.
    pub owed: Vec<(UnitId, Owed)>,
    /// How many undos each unit has ever owed, without those that a person has given up. No count is 0.
    pub units: HashMap<UnitId, usize>,
    /// The unit whose work the latest undo is for.
    latest: Option<UnitId>,
    /// Those of them that have an `undo` of their own, as opposed to one inside their nested run.
    pub whole_units: HashSet<UnitId>,
    /// How many results the run had when it first owed something.
    pub first_owed_at: Option<usize>,
    /// The tasks whose own work is owed, so that a person's payload for the same task adds nothing.
    tasks: HashSet<usize>,
    /// The tasks that may have done their work, though they gave no result.
    interrupted: BTreeSet<usize>,
    /// What nested runs that failed have left undone, and each undo that a person has given up.
    pub caveats: Vec<String>,
}

impl Run {
    /// Whether the run has failed or been cancelled, and has work to undo.
    pub fn is_undoing(&self) -> bool {
        let Some(ending) = &self.ending else { return false };
        !self.undo.owed.is_empty()
            || self.operations.unfinished.last().is_some_and(|step| *step >= ending.first_undo_step)
    }

    /// Whether the run has failed or been cancelled after work that has an undo.
    pub(in crate::run) fn has_undone_work(&self) -> bool {
        self.is_ending() && !self.undo.units.is_empty()
    }

    /// How much of the nested run `child` is undone. `outside` is how much of this run the runs around it have undone.
    pub fn undone_of_child(&self, child: &str, outside: Undone) -> Undone {
        if outside == Undone::Nothing && !self.has_undone_work() {
            return Undone::Nothing;
        }
        let at = self.task_numbers.get(child).map(|task| self.tasks[*task].assignment.at);
        let mut units = std::iter::successors(at, |at| self.parent_step(at.step));
        if units.any(|at| self.undo.whole_units.contains(&at)) { Undone::Whole } else { outside.max(Undone::Parts) }
    }

    /// Whether the run is ending, and neither an attempt nor an undo is under way.
    pub(in crate::run) fn has_stopped(&self) -> bool {
        self.ending.is_some()
            && self.open_tasks.is_empty()
            && self.blocked_tasks.is_empty()
            && self.operations.unfinished.is_empty()
    }

    /// Whether the step was there when the run began to end, as opposed to being a part of its undo.
    pub(in crate::run) fn was_stopped(&self, step: usize) -> bool {
        self.ending.as_ref().is_some_and(|ending| step < ending.first_undo_step)
    }

    pub(in crate::run) fn is_undo(&self, step: usize) -> bool {
        self.operation(step).is_some_and(|operation| matches!(operation.origin, Origin::Undo))
    }

    /// Notes what an attempt's result means for the undo. This does not depend on whether the result is accepted: one
    /// that a gate, a person or a revise loop sends back has had its effects too.
    pub(super) fn track_undo(&mut self, task: usize, outcome: &Outcome) -> Result<(), String> {
        let at = self.tasks[task].assignment.at;
        let step = &self.workflow.steps[at.step];
        let is_nested = self.plan.is_nested(self.agent_of(task));
        if let Some(error) = outcome.task_error() {
            let is_cut_off = match error.code.as_str() {
                code::CANCELLED => outcome.metadata.replica.is_none(),
                code::TIMEOUT => error.class == ErrorClass::Retryable,
                code::CRASH_LOOP => true,
                _ => !outcome.metadata.starts.is_empty(),
            };
            let has_unusable_output = error.violation.is_some_and(|violation| violation.side == Side::Output);
            if is_nested {
                self.undo.caveats.extend(outcome.caveats.iter().map(|caveat| format!("{}/{caveat}", step.id)));
            } else if step.agent != LEADER && (is_cut_off || (has_unusable_output && step.undo.is_some())) {
                self.undo.interrupted.insert(task);
            }
            return Ok(());
        }
        if let Some(handover) = &outcome.undo {
            let Handover { owed, .. } =
                handover.parse().map_err(|error| format!("what a nested run owes is unreadable: {error}"))?;
            let outer = step.id.clone();
            for inner in owed {
                self.owe(at, Owed { step: format!("{outer}/{}", inner.step), ..inner });
            }
        }
        self.owe_for_task(task, &outcome.output);
        Ok(())
    }

    /// A suspended handler is cut off at a known point, but its step's own undo needs an output that it will never
    /// give.
    pub(super) fn note_stopped_while_suspended(&mut self, task: usize) {
        if self.workflow.steps[self.tasks[task].assignment.at.step].undo.is_some() {
            self.undo.interrupted.insert(task);
        }
    }

    /// Notes that a task has done its work, and has this output.
    pub(super) fn owe_for_task(&mut self, task: usize, output: &Payload) {
        self.undo.interrupted.remove(&task);
        let assignment = &self.tasks[task].assignment;
        let step = &self.workflow.steps[assignment.at.step];
        if let Some(target) = step.undo.clone()
            && self.undo.tasks.insert(task)
        {
            let input = assignment.handoff.payload.clone();
            self.undo.whole_units.insert(assignment.at);
            self.owe(assignment.at, Owed { step: step.id.clone(), target, input, output: output.clone() });
        }
    }

    /// The work of an undo is never undone itself.
    fn owe(&mut self, at: UnitId, owed: Owed) {
        if self.ending.is_none() || self.was_stopped(at.step) {
            self.undo.first_owed_at.get_or_insert(self.attempts.len());
            *self.undo.units.entry(at).or_default() += 1;
            self.undo.owed.push((at, owed));
        }
    }

    /// Adds the step that undoes the last piece of work that is still owed.
    pub(super) fn apply_undoing(&mut self, now: Timestamp, input: &Payload) -> Result<(), String> {
        let (at, Owed { step, target, .. }) = self.undo.owed.pop().ok_or("nothing is left to undo")?;
        self.undo.latest = Some(at);
        self.add_operation(Operation {
            origin: Origin::Undo,
            name: format!("undo:{step}"),
            action: Action::Call { target, input: input.clone(), undo: None },
            root: self.operation(at.step).map_or(at, |operation| operation.root),
            reuse_key: String::new(),
            parent_span: None,
            started_at: now,
            is_cancelled: false,
        });
        Ok(())
    }

    /// Notes that a person has given up the latest undo. Its work stands, so a retry must not do it a second time.
    pub(super) fn give_up_undo(&mut self, caveat: String) {
        let undo = &mut self.undo;
        undo.caveats.push(caveat);
        let Some(at) = undo.latest.take() else { return };
        if let Some(count) = undo.units.remove(&at).filter(|count| *count > 1) {
            undo.units.insert(at, count - 1);
        } else {
            undo.whole_units.remove(&at);
        }
    }

    /// What a nested run that has succeeded passes to its parent. Its payloads must be loaded.
    pub(in crate::run) fn undo_handover(&self) -> Option<Payload> {
        let owed: Vec<Owed> = self.undo.owed.iter().map(|(_, owed)| owed.clone()).collect();
        (!owed.is_empty()).then(|| Payload::of(&Handover { format: 1, owed }))
    }

    /// The tasks that were cut off, and get no further attempt.
    pub(in crate::run) fn interrupted_tasks(&self) -> impl Iterator<Item = usize> {
        self.undo.interrupted.iter().copied().filter(|task| matches!(self.tasks[*task].state, TaskState::Closed))
    }

    /// What a person must look at by hand, because it may have had an effect that no undo has reversed.
    pub(in crate::run) fn undo_caveats(&self) -> Vec<String> {
        let describe = |task: usize| {
            let at = self.tasks[task].assignment.at;
            let step = &self.workflow.steps[at.step];
            let item = at.item.map(|item| format!("[{item}]")).unwrap_or_default();
            let undo = step.undo.as_ref()?;
            let agent = self.agent_of(task);
            Some(format!(
                "{}{item}: it is not known whether `{agent}` did its work, so `{undo}` was not called",
                step.id
            ))
        };
        self.interrupted_tasks().filter_map(describe).chain(self.undo.caveats.iter().cloned()).collect()
    }
}
