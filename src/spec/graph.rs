//! The order among a workflow's steps, and the checks that need it.

use std::collections::BTreeSet;

use super::template::{Name, names_in_expression, names_in_value};
use super::{DefinitionError, OnError, Step, Workflow, check_name};
use crate::text::suggest;

type Steps = BTreeSet<usize>;

/// Steps are known by their position in the workflow.
#[derive(Debug)]
pub(crate) struct Graph {
    /// The steps that each one names in `needs`, in that order.
    pub needs: Vec<Vec<usize>>,
    /// All the steps that each one depends on, directly or not.
    pub ancestors: Vec<Steps>,
    /// For a step with `revise`: the steps that a revision runs again, itself included. Otherwise empty.
    pub loops: Vec<Steps>,
    /// What must be done before each step starts: its ancestors, and the end of each loop that could redo one.
    pub waits_for: Vec<Steps>,
}

impl Graph {
    /// Adds a step that needs no other.
    pub fn add_free_step(&mut self) {
        self.needs.push(Vec::new());
        [&mut self.ancestors, &mut self.loops, &mut self.waits_for].into_iter().for_each(|all| all.push(Steps::new()));
    }

    pub fn of(workflow: &Workflow) -> Result<Self, DefinitionError> {
        let steps = &workflow.steps;
        let find = |index: usize, key: &str, id: &str| {
            steps.iter().position(|step| step.id == id).ok_or_else(|| {
                let cause = format!("step `{}` names `{id}`, which is not a step of this workflow", steps[index].id);
                at_step(index, DefinitionError::new(&[key], cause, suggest(id, steps.iter().map(|step| &step.id))))
            })
        };
        let mut needs = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            needs.push(match &step.needs {
                Some(ids) => ids.iter().map(|id| find(index, "needs", id)).collect::<Result<Vec<_>, _>>()?,
                None => index.checked_sub(1).into_iter().collect(),
            });
        }
        let ancestors = closure(&needs).map_err(|index| {
            let cause = format!("step `{}` needs itself, directly or through other steps", steps[index].id);
            at_step(
                index,
                DefinitionError::new(&["needs"], cause, "break the cycle; to go back to an earlier step, use `revise`"),
            )
        })?;

        let mut loops = vec![Steps::new(); steps.len()];
        for (end, revise) in steps.iter().enumerate().filter_map(|(index, step)| Some((index, step.revise.as_ref()?))) {
            let from = revise.from.as_ref().map_or(Ok(end), |id| find(end, "revise", id))?;
            if from != end && !ancestors[end].contains(&from) {
                let cause =
                    format!("step `{}` revises from `{}`, which it does not need", steps[end].id, steps[from].id);
                return Err(at_step(
                    end,
                    DefinitionError::new(&["revise"], cause, "revise from an earlier step that it depends on"),
                ));
            }
            let between = ancestors[end].iter().copied().filter(|step| ancestors[*step].contains(&from));
            loops[end] = between.chain([from, end]).collect();
        }

        // Waiting for the end of one loop can put a step behind another loop, hence the repetition.
        let (mut waits, mut waits_for) = (needs.clone(), ancestors.clone());
        while let Some((step, end)) =
            (0..steps.len()).flat_map(|step| (0..steps.len()).map(move |end| (step, end))).find(|(step, end)| {
                let (body, waited) = (&loops[*end], &waits_for[*step]);
                !body.contains(step) && !waited.is_disjoint(body) && !waited.contains(end)
            })
        {
            waits[step].push(end);
            waits_for = closure(&waits).map_err(|index| {
                let cause =
                    format!("step `{}` is caught between revise loops that redo the same step", steps[index].id);
                let remedy = "put one reviewer after the other, or join them in one step that revises";
                at_step(index, DefinitionError::new(&[], cause, remedy))
            })?;
        }
        Ok(Self { needs, ancestors, loops, waits_for })
    }

    /// Checks everything about a workflow that does not depend on the rest of the manifest.
    pub fn check(workflow: &Workflow) -> Result<(), DefinitionError> {
        let steps = &workflow.steps;
        if steps.is_empty() {
            return Err(DefinitionError::new(&[], "the workflow has no steps", "add a [[workflows.NAME.steps]] table"));
        }
        for (index, step) in steps.iter().enumerate() {
            check_name("a step", &step.id).map_err(|problem| at_step(index, problem.within(&["id"])))?;
            if steps[..index].iter().any(|earlier| earlier.id == step.id) {
                let cause = format!("two steps have the id `{}`", step.id);
                return Err(at_step(index, DefinitionError::new(&["id"], cause, "give each step its own id")));
            }
        }
        let graph = Self::of(workflow)?;
        for (index, step) in steps.iter().enumerate() {
            let checked = graph.check_keys(index, step).and_then(|()| graph.check_templates(steps, index));
            checked.map_err(|problem| at_step(index, problem))?;
        }
        match &workflow.output {
            Some(output) => check_names("output", names_in_value(output), &everywhere(), steps.iter().collect()),
            None => Ok(()),
        }
    }

    fn check_keys(&self, index: usize, step: &Step) -> Result<(), DefinitionError> {
        let gate = step.gate.as_ref();
        let in_range = |bound: f64| (0.0..=1.0).contains(&bound);
        let (key, cause, remedy) = if step.max_parallel.is_some() && step.for_each.is_none() {
            ("max_parallel", "`max_parallel` has no effect without `for_each`", "add `for_each`, or remove it")
        } else if step.max_failures.is_some() && step.on_error != Some(OnError::Continue) {
            ("max_failures", "`max_failures` has no effect on its own", "add `on_error = \"continue\"`, or remove it")
        } else if gate.is_some_and(|gate| !in_range(gate.retry_below) || !in_range(gate.caveat_below)) {
            ("gate", "a gate's bound is not between 0 and 1", "write a confidence of 60% as 0.6")
        } else if gate.is_some_and(|gate| gate.fallback.is_some() && (gate.retry_below == 0.0 || gate.retries == 0)) {
            ("gate", "this gate never retries, so its `fallback` has no effect", "set `retry_below`, or remove it")
        } else if step.revise.as_ref().is_some_and(|revise| revise.condition.is_none()) && step.approve.is_none() {
            ("revise", "nothing can send this step round its loop", "add `while` to `revise`, or `approve` to the step")
        } else if step.for_each.is_some() && self.loops[index].len() > 1 {
            let remedy = "move the loop's steps into a workflow of their own, and run that for each item";
            ("revise", "one item of a `for_each` cannot send the whole run back to an earlier step", remedy)
        } else {
            return Ok(());
        };
        Err(DefinitionError::new(&[key], cause, remedy))
    }

    fn check_templates(&self, steps: &[Step], index: usize) -> Result<(), DefinitionError> {
        let step = &steps[index];
        let visible = || self.ancestors[index].iter().map(|ancestor| &steps[*ancestor]).collect();
        let mut roots = everywhere();
        roots.extend(self.loops.iter().any(|body| body.contains(&index)).then_some("revision"));
        if let Some(list) = &step.for_each {
            check_names("for_each", names_in_expression(list), &roots, visible())?;
            roots.push("item");
        }
        if let Some(condition) = &step.when {
            check_names("when", names_in_expression(condition), &roots, visible())?;
        }
        for (key, input) in [("input", step.input.as_ref()), ("gate", step.fallback().and_then(|f| f.input.as_ref()))] {
            input.map_or(Ok(()), |input| check_names(key, names_in_value(input), &roots, visible()))?;
        }
        roots.extend(["output", "confidence"]);
        match step.revise.as_ref().and_then(|revise| revise.condition.as_ref()) {
            Some(condition) => check_names("revise", names_in_expression(condition), &roots, visible()),
            None => Ok(()),
        }
    }
}

/// What every template sees.
fn everywhere() -> Vec<&'static str> {
    ["input", "steps"].into_iter().chain(super::template::Scope::STATES.map(|(name, _)| name)).collect()
}

fn check_names(
    key: &str,
    names: Result<BTreeSet<Name>, String>,
    roots: &[&str],
    visible: Vec<&Step>,
) -> Result<(), DefinitionError> {
    const OF_A_STEP: [&str; 5] = ["output", "status", "confidence", "sources", "errors"];
    const OF_A_REVISION: [&str; 3] = ["round", "feedback", "previous"];
    let is_visible = |id: &str| visible.iter().any(|step| step.id == id);
    let names =
        names.map_err(|cause| DefinitionError::new(&[key], cause, "templates and conditions are written in Jinja"))?;
    // Nothing can be subtracted from a step, so `steps.fetch-data` is wrong even if there is a step `fetch`.
    for name in &names {
        if let Some(meant) = name.meant()
            && let (["steps", read @ ..], ["steps", id, ..]) = (&name.keys()[..], &meant.keys()[..])
            && read.first() != Some(id)
            && is_visible(id)
        {
            let cause = format!("`{key}` has `steps.{id}`, and Jinja does not read that as the step `{id}`");
            return Err(DefinitionError::new(&[key], cause, format!("write `{meant}`")));
        }
    }
    for name in names {
        let remedy = match name.keys()[..] {
            [root, ..] if !roots.contains(&root) => format!("here it can read: {}", roots.join(", ")),
            ["steps", id, ..] if !is_visible(id) => {
                let ids: Vec<&str> = visible.iter().map(|step| step.id.as_str()).collect();
                format!("it sees only the steps that it needs, directly or not: [{}]", ids.join(", "))
            }
            ["steps", _, field, ..] if !OF_A_STEP.contains(&field) => suggest(field, OF_A_STEP),
            ["revision", field, ..] if !OF_A_REVISION.contains(&field) => suggest(field, OF_A_REVISION),
            _ => continue,
        };
        return Err(DefinitionError::new(
            &[key],
            format!("`{key}` reads `{name}`, which is not there"),
            name.remedy(remedy),
        ));
    }
    Ok(())
}

fn at_step(index: usize, problem: DefinitionError) -> DefinitionError {
    problem.within(&["steps", &index.to_string()])
}

/// Everything that each node reaches, or a node that reaches itself.
pub(super) fn closure(edges: &[Vec<usize>]) -> Result<Vec<Steps>, usize> {
    let reach = |start: usize| {
        let (mut reached, mut frontier) = (Steps::new(), edges[start].clone());
        while let Some(node) = frontier.pop() {
            if reached.insert(node) {
                frontier.extend(&edges[node]);
            }
        }
        if reached.contains(&start) { Err(start) } else { Ok(reached) }
    };
    (0..edges.len()).map(reach).collect()
}
