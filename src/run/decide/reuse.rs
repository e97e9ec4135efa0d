//! The results that `muster runs retry` carries over from an earlier run.
//!
//! [`Run::reusable`] picks them from the earlier run, and the new run's first event stores copies, so the earlier run
//! may expire. The new run reads them as [`Reuse`], and looks there before it gives a unit a task.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::protocol::{Outcome, Payload, Retry, Status};
use crate::run::event::{Handoff, UnitId};
use crate::run::view::versions::{CurrentVersion, VersionChange};
use crate::run::{Run, request_digest};
use crate::spec::{Graph, Workflow};

/// What a run may still reuse. It is empty unless the run is a retry.
#[derive(Debug, Default)]
pub(crate) struct Reuse {
    pub run_id: String,
    copies: HashMap<UnitId, ReusedUnit>,
    notes: BTreeMap<usize, String>,
}

/// The stored format of [`Reuse`].
#[derive(Serialize, Deserialize)]
struct Stored {
    run_id: String,
    copies: Vec<ReusedUnit>,
    /// For each step, a line for the report on how the versions of its agents affect its reuse.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    notes: BTreeMap<usize, String>,
}

/// What is kept of one unit of the earlier run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ReusedUnit {
    at: UnitId,
    pub agent: String,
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
        let Stored { run_id, copies, notes } =
            stored.parse().map_err(|error| format!("what it reuses is unreadable: {error}"))?;
        Ok(Self { run_id, copies: copies.into_iter().map(|reused| (reused.at, reused)).collect(), notes })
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
        Some(Retry { run_id: reused.task_id.clone()?, from: None })
    }

    pub fn note(&self, step: usize) -> Option<&String> {
        self.notes.get(&step)
    }

    pub fn take(&mut self, at: UnitId) -> Option<ReusedUnit> {
        self.copies.remove(&at)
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
    pub fn reusable(
        &self,
        workflow: &Workflow,
        from: Option<&str>,
        current_version: CurrentVersion,
    ) -> Result<Payload, String> {
        let graph = Graph::of(workflow).map_err(|invalid| invalid.error.message().to_owned())?;
        let position =
            |id| workflow.steps.iter().position(|step| step.id == id).ok_or(format!("there is no step `{id}`"));
        let from = from.map(position).transpose()?;
        let old_index = |step| self.workflow.steps.iter().position(|old| old == step);
        let planner = RetryPlanner {
            earlier: self,
            graph: &graph,
            old_steps: workflow.steps.iter().map(old_index).collect(),
            version_changes: self.compare_versions(current_version),
        };
        let mut stored = Stored { run_id: self.start.run_id.clone(), copies: Vec::new(), notes: BTreeMap::new() };
        for step in 0..workflow.steps.len() {
            let must_run_again = from.is_some_and(|from| from == step || graph.ancestors[step].contains(&from));
            if !must_run_again {
                planner.copy_step(step, &mut stored);
            }
        }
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
}

impl RetryPlanner<'_> {
    fn copy_step(&self, step: usize, stored: &mut Stored) {
        let Some(old) = self.old_steps[step] else { return };
        let has_same_input = self.has_same_needs(step, old)
            && self.graph.ancestors[step].iter().all(|ancestor| self.is_fully_reused(*ancestor));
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
        let outcome = if self.needs_more_work(old_unit) { None } else { unit.outcome().cloned() };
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
        has_failure || self.has_new_version(old_unit)
    }
}
