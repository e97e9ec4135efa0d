//! The steps of an outline, with the order in which a graph shows them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::millis_between;
use crate::protocol::{LEADER, Outcome};
use crate::run::event::UnitId;
use crate::run::{Run, StepReport};

/// An operation follows at most this many others. Two rounds of a thousand calls would otherwise have a million edges.
const MAX_FOLLOWED: usize = 32;

/// A step as in a report, but with a `confidence` that is null unless an agent has stated one.
#[derive(Debug, Serialize, JsonSchema)]
pub(super) struct StepOutline {
    #[serde(flatten)]
    report: StepReport,
    /// The steps that it visibly comes after. For a step of a workflow, those are its `needs`. For an operation, they
    /// are at most 32 of the same handler that had ended when it began.
    follows: Vec<String>,
    /// Whether it is a call to a team's own model.
    is_model_turn: bool,
    /// For an operation: the item of `parent` whose handler asked for it.
    parent_item: Option<usize>,
    /// For a step without items: the run that does its work.
    nested_run_id: Option<String>,
    /// For a `for_each`: how many of its items have failed.
    items_failed: Option<u32>,
    /// From its first start to its end, once it is done.
    duration_ms: Option<u64>,
}

impl Run {
    pub(super) fn step_outlines(&self, from: usize) -> Vec<StepOutline> {
        let mut followed = HashMap::new();
        self.order_team_steps(&mut followed);
        self.order_operations(&mut followed);
        self.order_undos(&mut followed);
        // A reader that asks for more than there is has seen a log that the broker has since lost.
        let from = if from > self.steps.len() { 0 } else { from };
        let shown = (0..self.steps.len()).filter(|step| *step >= from || self.operation(*step).is_none());
        shown.map(|step| self.step_outline(step, followed.get(&step))).collect()
    }

    fn step_outline(&self, index: usize, followed: Option<&Vec<usize>>) -> StepOutline {
        let state = &self.steps[index];
        let confidence = state.outcome().and_then(Outcome::stated_confidence);
        let report = StepReport { confidence, ..self.step_report(index) };
        let follows = match followed {
            Some(steps) => steps.iter().map(|step| self.workflow.steps[*step].id.clone()).collect(),
            None => report.needs.clone(),
        };
        let extent = self.history.extent(index).filter(|(first, last)| state.is_done() && first != last);
        StepOutline {
            report,
            follows,
            is_model_turn: self.workflow.steps[index].agent == LEADER,
            parent_item: self.parent_step(index).and_then(|parent| parent.item),
            nested_run_id: if state.items.is_none() { self.nested_run_of(UnitId::of(index)) } else { None },
            items_failed: state.items.is_some().then_some(state.failures),
            duration_ms: extent.map(|(first, last)| millis_between(first, last)),
        }
    }

    /// The run that does a unit's work, or that did it for the earlier run from which its result is reused.
    pub(super) fn nested_run_of(&self, at: UnitId) -> Option<String> {
        let unit = self.unit(at);
        match unit.task {
            Some(task) => self.plan.is_nested(self.agent_of(task)).then(|| self.tasks[task].assignment.task_id.clone()),
            None => Some(unit.outcome()?.metadata.nested.as_ref()?.run_id.clone()),
        }
    }

    /// A delegation follows the call to the model that ordered it, and the next call follows all of those.
    fn order_team_steps(&self, followed: &mut HashMap<usize, Vec<usize>>) {
        if self.team().is_none() {
            return;
        }
        let mut model_call = Vec::new();
        let mut delegations = Vec::new();
        for &step in &self.own_steps {
            if self.workflow.steps[step].agent == LEADER {
                let earlier = if delegations.is_empty() { model_call } else { std::mem::take(&mut delegations) };
                followed.insert(step, earlier);
                model_call = vec![step];
            } else {
                followed.insert(step, model_call.clone());
                delegations.push(step);
            }
        }
    }

    /// An operation follows those of its handler that had ended when it began, and that no such one follows itself.
    fn order_operations(&self, followed: &mut HashMap<usize, Vec<usize>>) {
        for journal in self.tasks.iter().filter_map(|task| task.journal.as_ref()) {
            let mut latest: Vec<usize> = Vec::new();
            for (step, has_ended) in journal.openings_and_endings() {
                if !has_ended {
                    followed.insert(step, latest.clone());
                    continue;
                }
                if let Some(earlier) = followed.get(&step) {
                    latest.retain(|other| !earlier.contains(other));
                }
                if latest.len() == MAX_FOLLOWED {
                    latest.remove(0);
                }
                latest.push(step);
            }
        }
    }

    /// The first undo follows the step that failed, or else the step that it undoes. The others go one by one.
    fn order_undos(&self, followed: &mut HashMap<usize, Vec<usize>>) {
        let Some(ending) = &self.ending else { return };
        let mut previous = self.ending_error().and_then(|index| self.errors[index].at).map(|at| at.step);
        for step in (ending.first_undo_step..self.steps.len()).filter(|step| self.is_undo(*step)) {
            let earlier = previous.or_else(|| Some(self.operation(step)?.root.step));
            followed.insert(step, earlier.into_iter().collect());
            previous = Some(step);
        }
    }
}
