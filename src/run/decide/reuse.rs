//! The results that `muster runs retry` carries over from an earlier run.
//!
//! [`Run::reusable`] picks them from the earlier run, and the new run's first event stores copies, so the earlier run
//! may expire. The new run reads them as [`Reuse`], and looks there before it gives a unit a task.
//!
//! Work that was undone is never reused, and neither is a handler that had asked for it. A reused result has no task, so
//! the new run never owes its undo.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::protocol::{Action, Outcome, Payload, Retry, Status};
use crate::run::event::{Handoff, UnitId};
use crate::run::view::versions::{CurrentVersion, VersionChange};
use crate::run::{Run, request_digest};
use crate::spec::{Graph, Step, Workflow};

/// What a run may still reuse. It is empty unless the run is a retry.
#[derive(Debug, Default)]
pub(crate) struct Reuse {
    pub run_id: String,
    copies: HashMap<UnitId, ReusedUnit>,
    operations: BTreeMap<String, ReusedOperation>,
    notes: BTreeMap<usize, String>,
    is_undone: bool,
}

/// The stored format of [`Reuse`].
#[derive(Serialize, Deserialize)]
struct Stored {
    run_id: String,
    copies: Vec<ReusedUnit>,
    /// For each step, a line for the report on how the versions of its agents affect its reuse.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    notes: BTreeMap<usize, String>,
    /// By the key that an operation has in every run.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    operations: BTreeMap<String, ReusedOperation>,
    /// Whether work of the earlier run, or of a run around it, was undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_undone: bool,
}

/// What is kept of one operation of the earlier run. Its fields are as in [`ReusedUnit`].
#[derive(Debug, Serialize, Deserialize)]
struct ReusedOperation {
    agent: String,
    outcome: Option<Outcome>,
    task_id: Option<String>,
}

/// What is kept of one unit of the earlier run.
#[derive(Debug, Serialize, Deserialize)]
struct ReusedUnit {
    at: UnitId,
    agent: String,
    /// The digest of the unit's request. If it is set, the unit is reused only for the very same request. That is
    /// needed when an earlier step runs again, and for a nested run that is retried.
    request: Option<String>,
    /// `None` for a nested run that must run again.
    outcome: Option<Outcome>,
    /// The id of such a nested run, so that the new nested run can reuse what it finished.
    task_id: Option<String>,
}

impl Reuse {
    pub fn read(stored: Option<&Payload>) -> Result<Self, String> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        let Stored { run_id, copies, notes, operations, is_undone } =
            stored.parse().map_err(|error| format!("what it reuses is unreadable: {error}"))?;
        Ok(Self {
            run_id,
            copies: copies.into_iter().map(|reused| (reused.at, reused)).collect(),
            operations,
            notes,
            is_undone,
        })
    }

    fn matching(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<&ReusedUnit> {
        let reused = self.copies.get(&at)?;
        let fits = reused.request.as_ref().is_none_or(|request| *request == request_digest(agent, &handoff.payload));
        fits.then_some(reused)
    }

    pub fn outcome(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<Outcome> {
        self.matching(at, handoff, agent)?.outcome.clone()
    }

    /// The earlier nested run that a new nested run for this unit is a retry of.
    pub fn nested_retry(&self, at: UnitId, handoff: &Handoff, agent: &str) -> Option<Retry> {
        let reused = self.matching(at, handoff, agent).filter(|reused| reused.agent == agent)?;
        Some(Retry { run_id: reused.task_id.clone()?, from: None, undone: self.is_undone })
    }

    /// The outcome of a step that only waits. It is kept only if everything before the step is reused too.
    pub fn outcome_of_wait(&self, at: UnitId) -> Option<Outcome> {
        self.copies.get(&at)?.outcome.clone()
    }

    pub fn operation_outcome(&self, key: &str) -> Option<&Outcome> {
        self.operations.get(key)?.outcome.as_ref()
    }

    /// Like [`Self::nested_retry`], for a call.
    pub fn operation_retry(&self, key: &str) -> Option<Retry> {
        Some(Retry { run_id: self.operations.get(key)?.task_id.clone()?, from: None, undone: self.is_undone })
    }

    /// Like [`Self::take`], for an operation.
    pub fn take_operation(&mut self, key: &str) -> Option<String> {
        self.operations.remove(key).map(|reused| reused.agent)
    }

    pub fn note(&self, step: usize) -> Option<&String> {
        self.notes.get(&step)
    }

    /// Drops what is kept of a unit that is done, and returns the agent that did its work in the earlier run.
    pub fn take(&mut self, at: UnitId) -> Option<String> {
        self.copies.remove(&at).map(|reused| reused.agent)
    }

    /// Drops what is kept of a step, because a revision needs new work from it.
    pub fn forget(&mut self, step: usize) {
        self.copies.retain(|at, _| at.step != step);
        self.notes.remove(&step);
    }
}

impl Run {
    /// Picks the work of this run that a retry need not do again, and returns it in its stored form.
    ///
    /// `workflow` is the current definition. The step `from`, and every step that depends on it, always runs again.
    /// `is_undone_outside` says that a run around this one has undone its work.
    pub fn reusable(
        &self,
        workflow: &Workflow,
        from: Option<&str>,
        is_undone_outside: bool,
        current_version: CurrentVersion,
    ) -> Result<Payload, String> {
        let graph = Graph::of(workflow).map_err(|invalid| invalid.error.message().to_owned())?;
        let position =
            |id| workflow.steps.iter().position(|step| step.id == id).ok_or(format!("there is no step `{id}`"));
        let from = from.map(position).transpose()?;
        let old_index = |step: &Step| self.own_steps.iter().copied().find(|old| self.workflow.steps[*old] == *step);
        let is_undone = is_undone_outside || self.has_undone_work();
        let mut planner = RetryPlanner {
            earlier: self,
            graph: &graph,
            old_steps: workflow.steps.iter().map(old_index).collect(),
            version_changes: self.compare_versions(current_version),
            outdated: HashSet::new(),
            is_undone_outside,
        };
        planner.find_outdated(is_undone);
        let mut stored = Stored {
            run_id: self.start.run_id.clone(),
            copies: Vec::new(),
            notes: BTreeMap::new(),
            operations: BTreeMap::new(),
            is_undone,
        };
        let mut without_operations = HashSet::new();
        for step in 0..workflow.steps.len() {
            let must_run_again = from.is_some_and(|from| from == step || graph.ancestors[step].contains(&from));
            if !must_run_again {
                planner.copy_step(step, &mut stored);
            }
            if must_run_again || (planner.is_fully_reused(step) && planner.has_same_input(step)) {
                without_operations.insert(workflow.steps[step].id.as_str());
            }
        }
        planner.copy_operations(&without_operations, &mut stored);
        Ok(Payload::of(&stored))
    }
}

/// Compares an earlier run with the current workflow. Here `step` is an index into the current workflow, and `old` is
/// an index into the earlier run's.
struct RetryPlanner<'a> {
    earlier: &'a Run,
    graph: &'a Graph,
    /// For each current step, the earlier run's step with the same definition, if there is one.
    old_steps: Vec<Option<usize>>,
    version_changes: HashMap<UnitId, VersionChange>,
    /// The units whose work was undone or is of an earlier version, and those whose handlers had asked for such work.
    outdated: HashSet<UnitId>,
    is_undone_outside: bool,
}

impl RetryPlanner<'_> {
    fn find_outdated(&mut self, is_undone: bool) {
        let undone = self.earlier.undo.units.iter().filter(|_| is_undone);
        let changed = self.version_changes.keys().filter(|unit| self.has_new_version(**unit));
        let mut pending: Vec<UnitId> = undone.chain(changed).copied().collect();
        while let Some(unit) = pending.pop() {
            if self.outdated.insert(unit) {
                pending.extend(self.earlier.parent_step(unit.step));
            }
        }
    }

    /// Keeps the operations of every step but those with the given ids.
    ///
    /// An answer, a signal or a sleep that has ended after work that was undone may have been about that work, so it is
    /// not kept. A `first` is not kept either: its winner is, and wins again at once.
    fn copy_operations(&self, left_out: &HashSet<&str>, stored: &mut Stored) {
        let earlier = self.earlier;
        let undone_from = match earlier.undo.first_owed_at {
            _ if self.is_undone_outside => 0,
            Some(position) if stored.is_undone => position,
            _ => earlier.attempts.len(),
        };
        let ended_before: HashSet<UnitId> = earlier.attempts[..undone_from].iter().map(|attempt| attempt.at).collect();
        for (&step, operation) in &earlier.operations.by_step {
            let at = UnitId::of(step);
            let is_of_undo = earlier.is_ending() && !earlier.was_stopped(step);
            let may_be_kept = match operation.action {
                Action::Call { .. } => true,
                Action::First { .. } => false,
                _ => ended_before.contains(&at),
            };
            let is_loser = operation.is_cancelled
                && earlier.parent_step(step).is_some_and(|parent| !earlier.contenders(parent.step).is_empty());
            if is_of_undo
                || is_loser
                || !may_be_kept
                || left_out.contains(earlier.workflow.steps[operation.root.step].id.as_str())
            {
                continue;
            }
            if let Some(ReusedUnit { agent, outcome, task_id, .. }) = self.copy_unit(step, at, true) {
                stored.operations.insert(operation.reuse_key.clone(), ReusedOperation { agent, outcome, task_id });
            }
        }
    }

    /// Whether the step is sure to get the input that it had in the earlier run.
    fn has_same_input(&self, step: usize) -> bool {
        self.old_steps[step].is_some_and(|old| self.has_same_needs(step, old))
            && self.graph.ancestors[step].iter().all(|ancestor| self.is_fully_reused(*ancestor))
    }

    fn copy_step(&self, step: usize, stored: &mut Stored) {
        let Some(old) = self.old_steps[step] else { return };
        let has_same_input = self.has_same_input(step);
        for index in 0..self.earlier.steps[old].units().len() {
            let old_unit = self.earlier.unit_id(old, index);
            // A step has one note, and a version that has changed matters more than one that is unknown.
            if let Some(change) = self.version_changes.get(&old_unit)
                && (self.has_new_version(old_unit) || !stored.notes.contains_key(&step))
            {
                stored.notes.insert(step, change.to_string());
            }
            stored.copies.extend(self.copy_unit(step, old_unit, has_same_input));
        }
    }

    /// `has_same_input` says whether the unit is sure to get the input that it had in the earlier run.
    fn copy_unit(&self, step: usize, old_unit: UnitId, has_same_input: bool) -> Option<ReusedUnit> {
        let earlier = self.earlier;
        let unit = earlier.unit(old_unit);
        let assignment = unit.task.map(|task| &earlier.tasks[task].assignment);
        let outcome = if self.needs_more_work(old_unit) {
            None
        } else {
            unit.outcome().map(|done| Outcome { undo: None, ..done.clone() })
        };
        let nested_run = match assignment {
            _ if outcome.is_some() => None,
            Some(assignment) => earlier.plan.is_nested(&assignment.agent).then_some(&assignment.task_id),
            // The earlier run had no task for the unit, because it reused the result itself.
            None => unit.outcome().and_then(|done| Some(&done.metadata.nested.as_ref()?.run_id)),
        };
        let request = assignment.map(|assignment| request_digest(&assignment.agent, &assignment.handoff.payload));
        let has_work_to_keep = outcome.is_some() || nested_run.is_some();
        let can_match_input = has_same_input || request.is_some();
        if !has_work_to_keep || !can_match_input {
            return None;
        }
        let agent = assignment.map_or(&earlier.workflow.steps[old_unit.step].agent, |assignment| &assignment.agent);
        Some(ReusedUnit {
            at: UnitId { step, item: old_unit.item },
            agent: agent.clone(),
            request: if has_same_input && nested_run.is_none() { None } else { request },
            outcome,
            task_id: nested_run.cloned(),
        })
    }

    fn has_same_needs(&self, step: usize, old: usize) -> bool {
        let needs_then = self.earlier.graph.needs[old].iter().map(|needed| Some(*needed));
        let needs_now = self.graph.needs[step].iter().map(|needed| self.old_steps[*needed]);
        needs_then.eq(needs_now)
    }

    /// Whether the step is unchanged and done, and none of its units needs more work.
    fn is_fully_reused(&self, step: usize) -> bool {
        let Some(old) = self.old_steps[step] else { return false };
        let state = &self.earlier.steps[old];
        self.has_same_needs(step, old)
            && state.is_done()
            && (0..state.units().len()).all(|index| !self.needs_more_work(self.earlier.unit_id(old, index)))
    }

    fn has_new_version(&self, old_unit: UnitId) -> bool {
        matches!(self.version_changes.get(&old_unit), Some(VersionChange::Changed(_)))
    }

    /// Whether a unit that is done must run again.
    fn needs_more_work(&self, old_unit: UnitId) -> bool {
        let earlier = self.earlier;
        let has_failure = match earlier.unit(old_unit).outcome().map(|outcome| outcome.status) {
            Some(Status::Failed) => true,
            // A partial nested run may have tolerated failures of its own.
            Some(Status::Partial) => earlier.plan.is_nested(&earlier.workflow.steps[old_unit.step].agent),
            Some(Status::Complete) | None => false,
        };
        let unit = earlier.unit(old_unit);
        let is_stale_wait = unit.timed_out || (unit.pause.is_some() && self.is_undone_outside);
        has_failure || is_stale_wait || self.outdated.contains(&old_unit)
    }
}
