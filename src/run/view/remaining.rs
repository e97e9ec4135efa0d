//! The agents that a run still needs, so that a deploy can check that it keeps them.

use std::collections::{BTreeSet, HashSet};

use crate::run::Run;
use crate::run::event::{UnitId, WaitKind};
use crate::run::state::step::Phase;

impl Run {
    /// The agents that the run may still send a task to, directly or through a nested run that has yet to start.
    pub fn agents_ahead(&self) -> BTreeSet<String> {
        if self.ending.is_some() {
            return BTreeSet::new();
        }
        let waits = self.unanswered().map(|number| &self.waits[number].wait);
        let awaiting_approval: HashSet<UnitId> =
            waits.filter(|wait| wait.kind == WaitKind::ApproveOutput).filter_map(|wait| wait.at).collect();
        let mut names = Vec::new();
        for (index, step) in self.workflow.steps.iter().enumerate() {
            if self.may_be_revised(index) || self.may_send_task(index, &awaiting_approval) {
                names.extend(step.callees().cloned());
            }
        }
        if let Some(team) = self.team() {
            names.extend(team.members.iter().cloned());
        }
        self.plan.agents_under(&names).into_iter().cloned().collect()
    }

    /// Whether the step is in a revise loop that has not ended.
    fn may_be_revised(&self, step: usize) -> bool {
        let ends_open_loop = |end: &usize| self.workflow.steps[*end].revise.is_some() && !self.steps[*end].is_done();
        (0..self.steps.len()).filter(ends_open_loop).any(|end| end == step || self.graph.loops[end].contains(&step))
    }

    fn may_send_task(&self, index: usize, awaiting_approval: &HashSet<UnitId>) -> bool {
        let step = &self.workflow.steps[index];
        self.steps[index].units().iter().enumerate().any(|(number, unit)| match unit.phase {
            Phase::Done(_) => false,
            // A nested run that has started lists its own agents. Only a gate would start it a second time.
            Phase::Working | Phase::Blocked => !self.plan.is_nested(&step.agent) || step.gate.is_some(),
            _ => !awaiting_approval.contains(&self.unit_id(index, number)),
        })
    }
}
