//! The checks of one workflow: the ids of its steps, the keys of each step, and the names that its templates read.

use std::collections::BTreeSet;

use serde_json::Value;

use super::graph::{Graph, at_step};
use super::template::{Name, Scope, names_in_expression, names_in_value};
use super::{Approve, DefinitionError, OnError, Step, Workflow, check_name};
use crate::text::suggest;

impl Graph {
    /// Checks everything about a workflow that does not depend on the rest of the manifest.
    pub fn check(workflow: &Workflow) -> Result<(), DefinitionError> {
        let steps = &workflow.steps;
        if steps.is_empty() {
            return Err(DefinitionError::new(&[], "the workflow has no steps", "add a [[workflows.NAME.steps]] table"));
        }
        for (index, step) in steps.iter().enumerate() {
            check_name("a step", &step.id).map_err(|error| at_step(index, error.within(&["id"])))?;
            if steps[..index].iter().any(|earlier| earlier.id == step.id) {
                let cause = format!("two steps have the id `{}`", step.id);
                return Err(at_step(index, DefinitionError::new(&["id"], cause, "give each step its own id")));
            }
        }
        let graph = Self::of(workflow)?;
        for (index, step) in steps.iter().enumerate() {
            step.check_kind().map_err(|error| at_step(index, error))?;
            graph.check_keys(index, step).map_err(|error| at_step(index, error))?;
            graph.check_templates(steps, index).map_err(|error| at_step(index, error))?;
        }
        match &workflow.output {
            Some(output) => check_names("output", names_in_value(output), &common_variables(), steps.iter().collect()),
            None => Ok(()),
        }
    }

    /// Refuses a key that is out of range, or that would have no effect beside the step's other keys.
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
        } else if step.approve_when.is_some() && step.approve.is_none() {
            ("approve_when", "`approve_when` has no effect on its own", "add `approve = \"before\"` or `\"after\"`")
        } else if step.revise.as_ref().is_some_and(|revise| revise.condition.is_none()) && step.approve.is_none() {
            let remedy = if step.agent.is_empty() {
                "add `while` to `revise`"
            } else {
                "add `while` to `revise`, or `approve` to the step"
            };
            ("revise", "nothing can send this step round its loop", remedy)
        } else if step.for_each.is_some() && self.loops[index].len() > 1 {
            let remedy = "move the loop's steps into a workflow of their own, and run that for each item";
            ("revise", "one item of a `for_each` cannot send the whole run back to an earlier step", remedy)
        } else {
            return Ok(());
        };
        Err(DefinitionError::new(&[key], cause, remedy))
    }

    /// Checks each template and condition of a step against the variables that it will have when it is evaluated.
    fn check_templates(&self, steps: &[Step], index: usize) -> Result<(), DefinitionError> {
        let step = &steps[index];
        let visible = || self.ancestors[index].iter().map(|ancestor| &steps[*ancestor]).collect();
        let mut variables = common_variables();
        if self.loops.iter().any(|body| body.contains(&index)) {
            variables.push("revision");
        }
        if let Some(list) = &step.for_each {
            check_names("for_each", names_in_expression(list), &variables, visible())?;
            variables.push("item");
        }
        if let Some(condition) = &step.when {
            check_names("when", names_in_expression(condition), &variables, visible())?;
        }
        if let Some(input) = &step.input {
            check_names("input", names_in_value(input), &variables, visible())?;
        }
        if let Some(input) = step.fallback().and_then(|fallback| fallback.input.as_ref()) {
            check_names("gate", names_in_value(input), &variables, visible())?;
        }
        for (key, template) in step.wait_templates() {
            check_names(key, names_in_value(&Value::from(template.as_str())), &variables, visible())?;
        }
        let before_the_result = variables.clone();
        variables.extend(["output", "confidence"]);
        if let Some(condition) = &step.approve_when {
            let variables = if step.approve == Some(Approve::After) { &variables } else { &before_the_result };
            check_names("approve_when", names_in_expression(condition), variables, visible())?;
        }
        match step.revise.as_ref().and_then(|revise| revise.condition.as_ref()) {
            Some(condition) => check_names("revise", names_in_expression(condition), &variables, visible()),
            None => Ok(()),
        }
    }
}

/// The variables that every template of a workflow has.
fn common_variables() -> Vec<&'static str> {
    ["input", "steps"].into_iter().chain(Scope::STATES.map(|(name, _)| name)).collect()
}

/// Checks that the template at `key` compiles, and that each name that it reads will be there. `variables` are the
/// variables that it has, and `visible` are the steps that it may read under `steps`.
fn check_names(
    key: &str,
    names: Result<BTreeSet<Name>, String>,
    variables: &[&str],
    visible: Vec<&Step>,
) -> Result<(), DefinitionError> {
    const STEP_FIELDS: [&str; 5] = ["output", "status", "confidence", "sources", "errors"];
    const REVISION_FIELDS: [&str; 3] = ["round", "feedback", "previous"];
    let is_visible = |id: &str| visible.iter().any(|step| step.id == id);
    let names =
        names.map_err(|cause| DefinitionError::new(&[key], cause, "templates and conditions are written in Jinja"))?;
    // Jinja reads `steps.fetch-data` as a subtraction. A step is not a number, so that is an error even if there is
    // also a step `fetch`.
    for name in &names {
        if let Some(intended) = name.intended()
            && let (["steps", read @ ..], ["steps", id, ..]) = (&name.keys()[..], &intended.keys()[..])
            && read.first() != Some(id)
            && is_visible(id)
        {
            let cause = format!("`{key}` has `steps.{id}`, and Jinja does not read that as the step `{id}`");
            return Err(DefinitionError::new(&[key], cause, format!("write `{intended}`")));
        }
    }
    for name in names {
        let remedy = match name.keys()[..] {
            [root, ..] if !variables.contains(&root) => format!("here it can read: {}", variables.join(", ")),
            ["steps", id, ..] if !is_visible(id) => {
                let ids: Vec<&str> = visible.iter().map(|step| step.id.as_str()).collect();
                format!("it sees only the steps that it needs, directly or not: [{}]", ids.join(", "))
            }
            ["steps", _, field, ..] if !STEP_FIELDS.contains(&field) => suggest(field, STEP_FIELDS),
            ["revision", field, ..] if !REVISION_FIELDS.contains(&field) => suggest(field, REVISION_FIELDS),
            _ => continue,
        };
        let cause = format!("`{key}` reads `{name}`, which is not there");
        return Err(DefinitionError::new(&[key], cause, name.remedy(remedy)));
    }
    Ok(())
}
