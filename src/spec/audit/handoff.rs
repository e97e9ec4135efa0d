//! Compares the input that each step of a workflow will get with the contracts that its callee accepts.
//!
//! A handoff is *direct* if one step's output becomes the next step's input unchanged, so two contracts can be
//! compared. Any other input is *composed*, and its schema is first built from the step's template or its `needs`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::composed::{ComposedSchema, Field, find_field};
use super::direct::{DirectHandoff, check_direct};
use super::fit::check_fit;
use super::producer::{Producer, through_sleeps};
use super::{Finding, Level};
use crate::contract::Contract;
use crate::json::field_path;
use crate::spec::template::{Name, names_in_expression, names_in_value, sole_expression};
use crate::spec::{Graph, OnError, Step, System, Workflow};
use crate::text::suggest;

/// One workflow that is being checked.
struct WorkflowAudit<'a> {
    system: &'a System,
    name: &'a str,
    workflow: &'a Workflow,
    graph: Graph,
}

fn workflow_audits(system: &System) -> impl Iterator<Item = WorkflowAudit<'_>> {
    system
        .workflows
        .iter()
        .filter_map(|(name, workflow)| Some(WorkflowAudit { system, name, workflow, graph: Graph::of(workflow).ok()? }))
}

/// Lists the direct handoffs of all workflows.
pub(crate) fn direct_handoffs(system: &System) -> Vec<DirectHandoff<'_>> {
    let mut handoffs = Vec::new();
    for audit in workflow_audits(system) {
        for call in audit.calls() {
            handoffs.extend(audit.direct_handoffs_into(&call));
        }
    }
    handoffs
}

pub(super) fn check(system: &System) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        direct_handoffs(system).iter().flat_map(|handoff| check_direct(system, handoff)).collect();
    for audit in workflow_audits(system) {
        for call in audit.calls().iter().filter(|call| audit.direct_handoffs_into(call).is_empty()) {
            findings.extend(audit.check_composed(call));
        }
        findings.extend(audit.calls().iter().flat_map(|call| audit.check_undo(call)));
        for step in 0..audit.workflow.steps.len() {
            findings.extend(audit.check_reads(step));
        }
        findings.extend(audit.check_output());
    }
    findings.dedup();
    findings
}

/// One call that a step can make: its usual one, or that of its gate's fallback.
struct Call<'a> {
    step: usize,
    callee: &'a str,
    template: Option<&'a Value>,
}

impl<'a> WorkflowAudit<'a> {
    fn calls(&self) -> Vec<Call<'a>> {
        let calls = |(index, step): (usize, &'a Step)| {
            let usual = Call { step: index, callee: &step.agent, template: step.input.as_ref() };
            let fallback = step.fallback().map(|other| Call {
                callee: other.agent.as_deref().unwrap_or(usual.callee),
                template: other.input.as_ref().or(usual.template),
                ..usual
            });
            [usual].into_iter().chain(fallback)
        };
        self.workflow.steps.iter().enumerate().filter(|(_, step)| !step.agent.is_empty()).flat_map(calls).collect()
    }

    fn place(&self, step: usize) -> String {
        format!("{}.{}", self.name, self.workflow.steps[step].id)
    }

    /// Returns the direct handoffs into a call, one for each callee of the step that it needs. There are none if the
    /// call's input is composed.
    fn direct_handoffs_into(&self, call: &Call<'a>) -> Vec<DirectHandoff<'a>> {
        let steps: &'a [Step] = &self.workflow.steps;
        let &[needed] = &self.graph.needs[call.step][..] else { return Vec::new() };
        let step = &steps[call.step];
        let source = &steps[self.source_step(needed)];
        if call.template.is_some() || source.for_each.is_some() || step.for_each.is_some() {
            return Vec::new();
        }
        let may_give_nothing = |step: &&Step| step.when.is_some() || step.on_error == Some(OnError::Continue);
        let passed_through = through_sleeps(self.workflow, &self.graph, needed);
        let optional = passed_through.into_iter().map(|index| &steps[index]).find(may_give_nothing);
        let handoff = |producer: Producer<'a>| {
            let null_whenever = match optional {
                _ if step.when.is_some() => None,
                Some(sleep) if sleep.sleep.is_some() => Some(format!("`{}` is skipped or fails", sleep.id)),
                Some(_) => Some(format!("`{}` is skipped or fails", producer.name())),
                None => producer.may_time_out().then(|| format!("`{}` reaches its timeout", producer.name())),
            };
            DirectHandoff { place: self.place(call.step), producer, consumer: call.callee, null_whenever }
        };
        let fallback = source.fallback().and_then(|fallback| fallback.agent.as_ref());
        let fallback = fallback.map(|name| Producer::of_target(self.system, name));
        Producer::of_step(self.system, source).into_iter().chain(fallback).map(handoff).collect()
    }

    /// Returns the step whose output this one gives: itself, unless it is a sleep.
    fn source_step(&self, index: usize) -> usize {
        through_sleeps(self.workflow, &self.graph, index).pop().unwrap_or(index)
    }

    /// Returns the producer of a step's whole output. There is none if that is a list of items, or is composed.
    fn producer_of(&self, index: usize) -> Option<Producer<'a>> {
        let source = &self.workflow.steps[self.source_step(index)];
        Producer::of_step(self.system, source).filter(|_| source.for_each.is_none())
    }

    /// Returns the contract of a step's whole output.
    fn output_contract(&self, index: usize) -> Option<&'a Arc<Contract>> {
        let source = self.source_step(index);
        let step = &self.workflow.steps[source];
        if step.sleep.is_some() && step.for_each.is_none() && self.graph.needs[source].is_empty() {
            return self.input_contract();
        }
        self.producer_of(index)?.contract(self.system)
    }

    /// If the workflow accepts several shapes, it is not known which one the input has.
    fn input_contract(&self) -> Option<&'a Arc<Contract>> {
        let mut shapes = self.system.interfaces[self.name].accepts.handler_versions(&self.system.catalog);
        shapes.next().filter(|_| shapes.next().is_none())
    }

    fn position(&self, id: &str) -> Option<usize> {
        self.workflow.steps.iter().position(|step| step.id == id)
    }

    /// Returns the contract of the value that `name` reads, and the path of fields below that value. `own_step` is the
    /// step whose output the variable `output` holds.
    fn source<'n>(&self, name: &'n Name, own_step: Option<usize>) -> Option<(&'a Arc<Contract>, Vec<&'n str>)> {
        match name.keys()[..] {
            ["input", ref fields @ ..] => Some((self.input_contract()?, fields.to_vec())),
            ["steps", id, "output", ref fields @ ..] => {
                Some((self.output_contract(self.position(id)?)?, fields.to_vec()))
            }
            ["output", ref fields @ ..] => {
                let contract = match Producer::of_step(self.system, &self.workflow.steps[own_step?]) {
                    Some(producer) => producer.contract(self.system),
                    None => self.output_contract(own_step?),
                };
                Some((contract?, fields.to_vec()))
            }
            _ => None,
        }
    }

    /// Finds fields that a step's templates and conditions read, and that no contract has.
    fn check_reads(&self, index: usize) -> Vec<Finding> {
        let step = &self.workflow.steps[index];
        let conditions = [&step.when, &step.for_each, &step.approve_when]
            .into_iter()
            .flatten()
            .chain(step.revise.iter().flat_map(|revise| &revise.condition));
        let of_waits: Vec<Value> = step.wait_templates().map(|(_, text)| text.as_str().into()).collect();
        let fallback = step.fallback().and_then(|fallback| fallback.input.as_ref());
        let templates = || step.input.iter().chain(fallback).chain(&of_waits);
        let names = conditions.map(|condition| names_in_expression(condition)).chain(templates().map(names_in_value));
        let mut findings = self.check_declared(&self.place(index), names.flatten().flatten().collect(), Some(index));
        if step.when.is_none() {
            findings.extend(templates().flat_map(|template| self.check_timeouts(&self.place(index), template)));
        }
        findings
    }

    /// Warns where a template reads a field of an output that is null after a timeout. Only a string that is nothing
    /// but the field's name counts, since a longer one may cover that case.
    fn check_timeouts(&self, place: &str, template: &Value) -> Vec<Finding> {
        let finding = |text: &str| {
            let name = Name::of(sole_expression(text)?)?;
            let ["steps", id, "output", _, ..] = name.keys()[..] else { return None };
            let producer = self.producer_of(self.position(id)?).filter(|producer| producer.may_time_out())?;
            let message = format!("it reads `{name}`, which is not there if `{}` reaches its timeout", producer.name());
            Some(Finding::warning(place, message, "cover that case in the template, or with a `when` on the step"))
        };
        strings_in(template).into_iter().filter_map(finding).collect()
    }

    /// Reports each of `names` that reads a field which its contract does not declare.
    fn check_declared(&self, place: &str, names: BTreeSet<Name>, own_step: Option<usize>) -> Vec<Finding> {
        let finding = |name: &Name| {
            let (contract, fields) = self.source(name, own_step)?;
            let Field::Undeclared(declared) = find_field(contract, &fields) else { return None };
            let message = format!("it reads `{name}`, which {} does not have", contract.id);
            let remedy = name.remedy(suggest(fields.last()?, declared));
            // A name in brackets gets only a warning, because brackets are also how a template reads a field that an
            // open contract allows but does not declare.
            let level = if name.has_brackets { Level::Warning } else { Level::Error };
            Some(Finding { level, ..Finding::error(place, message, remedy) })
        };
        names.iter().filter_map(finding).collect()
    }

    /// Builds the schema of a step's output, which is a list if the step has `for_each`.
    fn output_schema(&self, schema: &mut ComposedSchema, index: usize, path: &str) -> Value {
        let step = &self.workflow.steps[index];
        let Some(producer) = Producer::of_step(self.system, step) else {
            return self.input_schema(schema, index, None, path);
        };
        match (producer.contract(self.system), &step.for_each) {
            (Some(contract), None) => schema.part(contract, ""),
            (Some(contract), Some(_)) => json!({"type": "array", "items": schema.part(contract, "")}),
            (None, _) => schema.anything(path),
        }
    }

    /// Builds the schema of what a step gets: the result of `template`, or else its default input.
    fn input_schema(&self, schema: &mut ComposedSchema, index: usize, template: Option<&Value>, path: &str) -> Value {
        let steps = &self.workflow.steps;
        match (template, &steps[index].for_each, &self.graph.needs[index][..]) {
            (Some(template), ..) => self.compose(schema, template, path),
            (None, Some(_), _) => schema.anything(path),
            (None, None, []) => self.compose(schema, &json!("{{ input }}"), path),
            (None, None, [needed]) => self.output_schema(schema, *needed, path),
            (None, None, several) => {
                let field = |needed: &usize| {
                    let id = &steps[*needed].id;
                    (id.clone(), self.output_schema(schema, *needed, &format!("{path}.{id}")))
                };
                ComposedSchema::object(several.iter().map(field).collect())
            }
        }
    }

    /// Checks a composed input against the contracts that the callee accepts.
    fn check_composed(&self, call: &Call<'_>) -> Vec<Finding> {
        let mut schema = ComposedSchema::default();
        let root = self.input_schema(&mut schema, call.step, call.template, "$");
        let readers: Vec<_> = self.system.interfaces[call.callee].accepts.majors().collect();
        let what = format!("its input does not fit `{}`", call.callee);
        check_fit(&self.place(call.step), &what, &readers, &schema, &root)
    }

    /// Checks that the step's `undo` accepts the input and the output of this call.
    fn check_undo(&self, call: &Call<'a>) -> Vec<Finding> {
        let Some(undo) = &self.workflow.steps[call.step].undo else { return Vec::new() };
        let mut schema = ComposedSchema::default();
        let input = self.input_schema(&mut schema, call.step, call.template, "$.input");
        let output = match Producer::of_target(self.system, call.callee).contract(self.system) {
            Some(contract) => schema.part(contract, ""),
            None => schema.anything("$.output"),
        };
        let root =
            ComposedSchema::object([("input".to_owned(), input), ("output".to_owned(), output)].into_iter().collect());
        let readers: Vec<_> = self.system.interfaces[undo].accepts.majors().collect();
        let what = format!("its undo `{undo}` does not accept the step's `input` and `output`");
        let remedy =
            format!("make `{undo}` accept {{\"input\": …, \"output\": …}}, or undo with a workflow that shapes it");
        let findings = check_fit(&self.place(call.step), &what, &readers, &schema, &root);
        findings.into_iter().map(|finding| Finding { remedy: remedy.clone(), ..finding }).collect()
    }

    /// Checks the workflow's output against its `produces`.
    fn check_output(&self) -> Vec<Finding> {
        let place = format!("{}.output", self.name);
        let mut schema = ComposedSchema::default();
        let last = self.workflow.steps.last().map(|step| json!(format!("{{{{ steps['{}'].output }}}}", step.id)));
        let Some(template) = self.workflow.output.as_ref().or(last.as_ref()) else { return Vec::new() };
        let root = self.compose(&mut schema, template, "$");
        let readers: Vec<_> = self.system.interfaces[self.name].produces.iter().collect();
        let names = self.workflow.output.iter().flat_map(names_in_value).flatten().collect();
        let mut findings = self.check_declared(&place, names, None);
        findings.extend(check_fit(&place, "it does not fit `produces`", &readers, &schema, &root));
        findings.extend(self.check_timeouts(&place, template));
        if self.workflow.output.is_none()
            && let Some(producer) = self.producer_of(self.workflow.steps.len() - 1)
            && producer.may_time_out()
            && readers.iter().any(|contract| contract.schema.check(&Value::Null).is_err())
        {
            let message = format!(
                "it is null, which does not fit `produces`, whenever `{}` reaches its timeout",
                producer.name()
            );
            findings.push(Finding::warning(place, message, "give the workflow an `output` that covers that case"));
        }
        findings
    }

    /// Builds the schema of a template's result, as far as that can be known before the run.
    fn compose(&self, schema: &mut ComposedSchema, template: &Value, path: &str) -> Value {
        match template {
            Value::Object(fields) => ComposedSchema::object(
                fields
                    .iter()
                    .map(|(key, field)| (key.clone(), self.compose(schema, field, &field_path(path, key))))
                    .collect(),
            ),
            Value::String(text) if text.contains('{') => {
                let name = sole_expression(text).and_then(Name::of);
                if let Some((contract, fields)) = name.as_ref().and_then(|name| self.source(name, None))
                    && let Field::Declared(pointer) = find_field(contract, &fields)
                {
                    schema.part(contract, &pointer)
                } else {
                    schema.anything(path)
                }
            }
            Value::Array(_) if template.to_string().contains("{{") || template.to_string().contains("{%") => {
                schema.anything(path)
            }
            literal => json!({"const": literal}),
        }
    }
}

/// Returns the strings of a template, at any depth.
fn strings_in(template: &Value) -> Vec<&str> {
    match template {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings_in).collect(),
        Value::Object(fields) => fields.values().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}
