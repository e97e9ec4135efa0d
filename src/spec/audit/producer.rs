//! Finds where the output of a step really comes from, behind sleeps and behind workflows that only pass it on.

use std::sync::Arc;

use crate::contract::Contract;
use crate::spec::{Graph, Step, System, Workflow, resolve_contract};

/// What makes a payload, and so has its contract.
#[derive(Clone, Copy)]
pub(crate) enum Producer<'a> {
    Target(&'a str),
    /// A step with `wait_for` or `ask`, whose output comes from outside the run.
    Outside(&'a Step),
}

impl<'a> Producer<'a> {
    /// Returns the producer whose contract describes the output of the target `name`. That is `name` itself, unless it
    /// is a workflow that has no contract and only passes on the output of its last step.
    pub(super) fn of_target(system: &'a System, name: &'a str) -> Self {
        let passes_on = |workflow: &&Workflow| workflow.output.is_none() && system.interfaces[name].produces.is_none();
        let inner = system.workflows.get(name).filter(passes_on).and_then(|workflow| {
            let graph = Graph::of(workflow).ok()?;
            let source = *through_sleeps(workflow, &graph, workflow.steps.len().checked_sub(1)?).last()?;
            Self::of_step(system, Some(&workflow.steps[source]).filter(|step| step.for_each.is_none())?)
        });
        inner.unwrap_or(Self::Target(name))
    }

    /// Returns the usual producer of a step's output, or of each item of it. A sleep has none of its own.
    pub(super) fn of_step(system: &'a System, step: &'a Step) -> Option<Self> {
        if step.sleep.is_some() {
            None
        } else if step.agent.is_empty() {
            Some(Self::Outside(step))
        } else {
            Some(Self::of_target(system, &step.agent))
        }
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Target(name) => name,
            Self::Outside(step) => &step.id,
        }
    }

    pub fn contract(self, system: &'a System) -> Option<&'a Arc<Contract>> {
        match self {
            Self::Target(name) => system.interfaces.get(name)?.produces.as_ref(),
            Self::Outside(step) => resolve_contract(&system.catalog, "produces", step.produces.as_ref()?).ok(),
        }
    }

    /// Whether it gives null when nothing has come in time.
    pub(super) fn may_time_out(self) -> bool {
        matches!(self, Self::Outside(step) if step.timeout.is_some())
    }
}

/// Returns `step`, and then the steps before it for as long as each is a sleep that passes on the output of one other.
/// So the last of them is the step whose output `step` gives.
pub(super) fn through_sleeps(workflow: &Workflow, graph: &Graph, step: usize) -> Vec<usize> {
    let passed_on_from = |index: &usize| match (&workflow.steps[*index], &graph.needs[*index][..]) {
        (Step { sleep: Some(_), for_each: None, .. }, [needed]) => Some(*needed),
        _ => None,
    };
    std::iter::successors(Some(step), passed_on_from).collect()
}
