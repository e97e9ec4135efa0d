//! The agents that a run still needs, so that a deploy can check that it keeps them.

use std::collections::{BTreeSet, HashSet};

use crate::protocol::LEADER;
use crate::run::Run;
use crate::run::event::{UnitId, WaitKind};
use crate::run::state::step::Phase;

impl Run {
    /// The agents that the run may still send a task to, directly or through a nested run that has yet to start.
    pub fn agents_ahead(&self) -> BTreeSet<String> {
        let names = self.targets_ahead();
        // A nested run may have passed on an undo whose target this run has no definition of.
        let undefined = names.iter().filter(|name| !self.plan.has(name) && *name != LEADER);
        self.plan.agents_under(&names).into_iter().chain(undefined).cloned().collect()
    }

    /// The `produces` of the steps that wait, and that may yet begin here or in a nested run that has yet to start.
    pub fn contracts_ahead(&self) -> BTreeSet<String> {
        let may_begin = |step: &usize| self.may_be_revised(*step) || !self.steps[*step].unstarted.is_empty();
        let own = self.own_steps.iter().copied().filter(|step| !self.was_stopped(*step)).filter(may_begin);
        let names = self.targets_ahead();
        let nested = self.plan.reachable(&names).into_iter().filter_map(|name| self.plan.workflows.get(name));
        let steps = own.map(|step| &self.workflow.steps[step]).chain(nested.flat_map(|workflow| &workflow.steps));
        steps.filter_map(|step| step.produces.clone()).collect()
    }

    fn targets_ahead(&self) -> Vec<String> {
        let waits = self.unanswered().map(|number| &self.waits[number].wait);
        let awaiting_approval: HashSet<UnitId> =
            waits.filter(|wait| wait.kind == WaitKind::ApproveOutput).filter_map(|wait| wait.at).collect();
        let mut names: Vec<String> = self.undo.owed.iter().map(|(_, owed)| owed.target.clone()).collect();
        for &index in self.own_steps.iter().chain(&self.operations.unfinished).filter(|step| !self.was_stopped(**step))
        {
            let step = &self.workflow.steps[index];
            if self.may_be_revised(index) || self.may_send_task(index, &awaiting_approval) {
                names.extend(step.producers().cloned());
            }
            if self.may_be_revised(index) || !self.steps[index].is_done() {
                names.extend(step.undo.clone());
            }
        }
        if let Some(team) = self.team().filter(|_| !self.is_ending()) {
            names.extend(team.members.iter().cloned());
        }
        names
    }

    /// Whether the step is in a revise loop that has not ended.
    fn may_be_revised(&self, step: usize) -> bool {
        let ends_open_loop = |end: &usize| self.workflow.steps[*end].revise.is_some() && !self.steps[*end].is_done();
        self.own_steps
            .iter()
            .copied()
            .filter(ends_open_loop)
            .any(|end| end == step || self.graph.loops[end].contains(&step))
    }

    fn may_send_task(&self, index: usize, awaiting_approval: &HashSet<UnitId>) -> bool {
        let step = &self.workflow.steps[index];
        self.steps[index].units().iter().enumerate().any(|(number, unit)| match unit.phase {
            Phase::Done(_) => false,
            // A nested run that has started lists its own agents. Only a gate would start it a second time.
            Phase::Working | Phase::Blocked | Phase::Paused => !self.plan.is_nested(&step.agent) || step.gate.is_some(),
            _ => !awaiting_approval.contains(&self.unit_id(index, number)),
        })
    }
}
