//! The order among a workflow's steps, which follows from their `needs` and their revise loops.

use std::collections::BTreeSet;

use super::{DefinitionError, Step, Workflow};
use crate::text::suggest;

/// A set of steps, by their positions.
type Steps = BTreeSet<usize>;

/// The dependencies among the steps of one workflow. A step is identified by its position in the workflow, and each
/// list here has one entry for each step.
///
/// A graph is never stored. [`Graph::of`] builds it when a manifest is checked, and again from a run's copy of the
/// workflow. It changes only in a team's run, which gains steps as it goes.
#[derive(Debug)]
pub(crate) struct Graph {
    /// The steps that each one names in `needs`, in that order. A step without `needs` has the step before it.
    pub needs: Vec<Vec<usize>>,
    /// All the steps that each one depends on, directly or not.
    pub ancestors: Vec<Steps>,
    /// For a step with `revise`: the steps that a revision runs again, itself included. Otherwise empty.
    pub loops: Vec<Steps>,
    /// The steps that must be done before each step starts: its ancestors, and the last step of each loop that could
    /// run one of them again.
    pub waits_for: Vec<Steps>,
}

impl Graph {
    /// Adds a step that needs no other.
    pub fn add_independent_step(&mut self) {
        self.needs.push(Vec::new());
        self.ancestors.push(Steps::new());
        self.loops.push(Steps::new());
        self.waits_for.push(Steps::new());
    }

    /// Builds the graph. It fails if a step names one that does not exist, or if steps would wait for each other.
    pub fn of(workflow: &Workflow) -> Result<Self, DefinitionError> {
        let steps = &workflow.steps;
        let needs = direct_needs(steps)?;
        let ancestors = transitive_closure(&needs).map_err(|index| {
            let cause = format!("step `{}` needs itself, directly or through other steps", steps[index].id);
            let remedy = "break the cycle; to go back to an earlier step, use `revise`";
            at_step(index, DefinitionError::new(&["needs"], cause, remedy))
        })?;
        let loops = loop_bodies(steps, &ancestors)?;

        // Making a step wait for the end of one loop can put it behind another loop, so repeat until no wait is
        // missing.
        let mut edges = needs.clone();
        let mut waits_for = ancestors.clone();
        while let Some((step, loop_end)) = find_missing_wait(&loops, &waits_for) {
            edges[step].push(loop_end);
            waits_for = transitive_closure(&edges).map_err(|index| {
                let cause =
                    format!("step `{}` is caught between revise loops that redo the same step", steps[index].id);
                let remedy = "put one reviewer after the other, or join them in one step that revises";
                at_step(index, DefinitionError::new(&[], cause, remedy))
            })?;
        }
        Ok(Self { needs, ancestors, loops, waits_for })
    }
}

/// Finds the position of the step `id`, which the step at `index` names under `key`.
fn find_step(steps: &[Step], index: usize, key: &str, id: &str) -> Result<usize, DefinitionError> {
    steps.iter().position(|step| step.id == id).ok_or_else(|| {
        let cause = format!("step `{}` names `{id}`, which is not a step of this workflow", steps[index].id);
        at_step(index, DefinitionError::new(&[key], cause, suggest(id, steps.iter().map(|step| &step.id))))
    })
}

/// Computes [`Graph::needs`].
fn direct_needs(steps: &[Step]) -> Result<Vec<Vec<usize>>, DefinitionError> {
    let mut needs = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        needs.push(match &step.needs {
            Some(ids) => ids.iter().map(|id| find_step(steps, index, "needs", id)).collect::<Result<Vec<_>, _>>()?,
            None if index == 0 => Vec::new(),
            None => vec![index - 1],
        });
    }
    Ok(needs)
}

/// Computes [`Graph::loops`].
fn loop_bodies(steps: &[Step], ancestors: &[Steps]) -> Result<Vec<Steps>, DefinitionError> {
    let mut loops = vec![Steps::new(); steps.len()];
    for (end, step) in steps.iter().enumerate() {
        let Some(revise) = &step.revise else { continue };
        let from = match &revise.from {
            Some(id) => find_step(steps, end, "revise", id)?,
            None => end,
        };
        if from != end && !ancestors[end].contains(&from) {
            let cause = format!("step `{}` revises from `{}`, which it does not need", step.id, steps[from].id);
            let remedy = "revise from an earlier step that it depends on";
            return Err(at_step(end, DefinitionError::new(&["revise"], cause, remedy)));
        }
        let between = ancestors[end].iter().copied().filter(|ancestor| ancestors[*ancestor].contains(&from));
        loops[end] = between.chain([from, end]).collect();
    }
    Ok(loops)
}

/// Finds a step outside a loop that waits for a step of that loop, but not yet for the loop's last step. Returns the
/// step and the loop's last step.
fn find_missing_wait(loops: &[Steps], waits_for: &[Steps]) -> Option<(usize, usize)> {
    for (step, awaited) in waits_for.iter().enumerate() {
        for (end, body) in loops.iter().enumerate() {
            if !body.contains(&step) && !awaited.is_disjoint(body) && !awaited.contains(&end) {
                return Some((step, end));
            }
        }
    }
    None
}

/// Places an error in the step at `index`.
pub(super) fn at_step(index: usize, error: DefinitionError) -> DefinitionError {
    error.within(&["steps", &index.to_string()])
}

/// Returns all the nodes that each node can reach. If there is a cycle, the error is a node that reaches itself.
pub(super) fn transitive_closure(edges: &[Vec<usize>]) -> Result<Vec<Steps>, usize> {
    let reach = |start: usize| {
        let mut reached = Steps::new();
        let mut frontier = edges[start].clone();
        while let Some(node) = frontier.pop() {
            if reached.insert(node) {
                frontier.extend(&edges[node]);
            }
        }
        if reached.contains(&start) { Err(start) } else { Ok(reached) }
    };
    (0..edges.len()).map(reach).collect()
}
