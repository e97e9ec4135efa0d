//! What `runs retry` carries over from an earlier run. It is copied, so the earlier run may expire.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::protocol::{Outcome, Payload, Retry, Status};
use crate::run::event::{At, Handoff};
use crate::run::view::versions::{Comparison, VersionToday};
use crate::run::{Run, request_digest};
use crate::spec::{Graph, Workflow};

#[derive(Debug, Default)]
pub(crate) struct Reuse {
    pub run_id: String,
    copies: HashMap<At, Copy>,
    notes: BTreeMap<usize, String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    run_id: String,
    copies: Vec<Copy>,
    /// By step: what the versions of its agents mean for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    notes: BTreeMap<usize, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Copy {
    at: At,
    pub agent: String,
    /// Set where something before the step runs again: the copy then holds only for the very same request.
    request: Option<String>,
    /// Absent for a nested run that did not complete. The new one reuses what that one finished.
    outcome: Option<Outcome>,
    task_id: Option<String>,
}

impl Reuse {
    pub fn read(stored: Option<&Payload>) -> Result<Self, String> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        let Stored { run_id, copies, notes } =
            stored.parse().map_err(|error| format!("what it reuses is unreadable: {error}"))?;
        Ok(Self { run_id, copies: copies.into_iter().map(|copy| (copy.at, copy)).collect(), notes })
    }

    fn matching(&self, at: At, handoff: &Handoff, agent: &str) -> Option<&Copy> {
        let same = |copy: &&Copy| {
            copy.request.as_ref().is_none_or(|request| *request == request_digest(agent, &handoff.payload))
        };
        self.copies.get(&at).filter(same)
    }

    pub fn outcome(&self, at: At, handoff: &Handoff, agent: &str) -> Option<Outcome> {
        self.matching(at, handoff, agent)?.outcome.clone()
    }

    pub fn nested(&self, at: At, handoff: &Handoff, agent: &str) -> Option<Retry> {
        let copy = self.matching(at, handoff, agent).filter(|copy| copy.agent == agent)?;
        Some(Retry { run_id: copy.task_id.clone()?, from: None })
    }

    pub fn note(&self, step: usize) -> Option<&String> {
        self.notes.get(&step)
    }

    pub fn take(&mut self, at: At) -> Option<Copy> {
        self.copies.remove(&at)
    }

    /// A revision wants new work from the step.
    pub fn forget(&mut self, step: usize) {
        self.copies.retain(|at, _| at.step != step);
        self.notes.remove(&step);
    }
}

impl Run {
    /// The work of this run that a new one, of today's `workflow`, need not do again.
    pub fn reusable(&self, workflow: &Workflow, from: Option<&str>, today: VersionToday) -> Result<Payload, String> {
        let graph = Graph::of(workflow).map_err(|problem| problem.error.message().to_owned())?;
        let position =
            |id| workflow.steps.iter().position(|step| step.id == id).ok_or(format!("there is no step `{id}`"));
        let from = from.map(position).transpose()?;
        // For each of today's steps: the earlier run's step, if its definition is the same.
        let earlier: Vec<Option<usize>> =
            workflow.steps.iter().map(|step| self.workflow.steps.iter().position(|old| old == step)).collect();
        let comparisons = self.compare_versions(today);
        let is_changed = |at: At| matches!(comparisons.get(&at), Some(Comparison::Changed(_)));
        let holds = |at: At| self.holds(at) && !is_changed(at);
        let intact = |step: &usize| {
            let needs_now: Vec<_> = graph.needs[*step].iter().map(|needed| earlier[*needed]).collect();
            earlier[*step].is_some_and(|old| {
                let state = &self.steps[old];
                let same_needs = self.graph.needs[old].iter().map(|needed| Some(*needed)).eq(needs_now);
                same_needs && state.result.is_some() && (0..state.units().len()).all(|unit| holds(self.at(old, unit)))
            })
        };
        let (mut copies, mut notes) = (Vec::new(), BTreeMap::new());
        for (step, old) in earlier.iter().enumerate().filter_map(|(step, old)| Some((step, (*old)?))) {
            if from.is_some_and(|from| from == step || graph.ancestors[step].contains(&from)) {
                continue;
            }
            let same_needs =
                self.graph.needs[old].iter().map(|n| Some(*n)).eq(graph.needs[step].iter().map(|n| earlier[*n]));
            let certain = same_needs && graph.ancestors[step].iter().all(intact);
            for (index, unit) in self.steps[old].units().iter().enumerate() {
                let at = self.at(old, index);
                let assignment = unit.task.map(|task| &self.tasks[task].assignment);
                let outcome = unit.outcome().filter(|_| holds(at)).cloned();
                let nested = match assignment {
                    _ if outcome.is_some() => None,
                    Some(assignment) => self.plan.is_nested(&assignment.agent).then_some(&assignment.task_id),
                    // This run has only reused the result.
                    None => unit.outcome().and_then(|done| Some(&done.metadata.nested.as_ref()?.run_id)),
                };
                if let Some(comparison) = comparisons.get(&at).filter(|_| is_changed(at) || !notes.contains_key(&step))
                {
                    notes.insert(step, comparison.to_string());
                }
                let request =
                    assignment.map(|assignment| request_digest(&assignment.agent, &assignment.handoff.payload));
                if (outcome.is_some() || nested.is_some()) && (certain || request.is_some()) {
                    copies.push(Copy {
                        at: At { step, item: at.item },
                        agent: assignment.map_or(&workflow.steps[step].agent, |assignment| &assignment.agent).clone(),
                        request: request.filter(|_| !certain || nested.is_some()),
                        outcome,
                        task_id: nested.cloned(),
                    });
                }
            }
        }
        Ok(Payload::of(&Stored { run_id: self.start.run_id.clone(), copies, notes }))
    }

    /// Whether a unit that is done needs no more work. A nested run that is partial may hold failures of its own.
    fn holds(&self, at: At) -> bool {
        let nested = self.plan.is_nested(&self.workflow.steps[at.step].agent);
        self.unit(at)
            .outcome()
            .is_none_or(|done| done.status == Status::Complete || (done.status == Status::Partial && !nested))
    }
}
