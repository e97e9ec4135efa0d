//! Compares the input that each step of a workflow will get with the contracts that its callee accepts.
//!
//! A handoff is *direct* if one step's output becomes the next step's input unchanged, so two contracts can be
//! compared. Any other input is *composed*, and its schema is first built from the step's template or its `needs`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::composed::{ComposedSchema, Field, find_field, top_level_fields};
use super::{Finding, Level};
use crate::contract::diff::reads;
use crate::contract::{Contract, Schema};
use crate::json::field_path;
use crate::protocol::Payload;
use crate::spec::template::{Name, names_in_expression, names_in_value, sole_expression};
use crate::spec::{Graph, OnError, Step, System, Workflow};
use crate::text::suggest;

/// A handoff in which the producer's output becomes the consumer's input unchanged.
pub(crate) struct DirectHandoff<'a> {
    pub place: String,
    pub producer: &'a str,
    pub consumer: &'a str,
    /// Whether the producing step can be skipped or fail, while the consuming one still runs.
    may_be_null: bool,
}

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
        self.workflow.steps.iter().enumerate().flat_map(calls).collect()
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
        let source = &steps[needed];
        if call.template.is_some() || source.for_each.is_some() || step.for_each.is_some() {
            return Vec::new();
        }
        let may_be_null = (source.when.is_some() || source.on_error == Some(OnError::Continue)) && step.when.is_none();
        let handoff = |producer: &'a String| DirectHandoff {
            place: self.place(call.step),
            producer: real_producer(self.system, producer),
            consumer: call.callee,
            may_be_null,
        };
        source.callees().map(handoff).collect()
    }

    fn produced_by(&self, step: &Step) -> Option<&'a Arc<Contract>> {
        self.system.interfaces.get(real_producer(self.system, &step.agent))?.produces.as_ref()
    }

    /// Returns the contract of the value that `name` reads, and the path of fields below that value. `own_step` is the
    /// step whose output the variable `output` holds.
    fn source<'n>(&self, name: &'n Name, own_step: Option<&Step>) -> Option<(&'a Arc<Contract>, Vec<&'n str>)> {
        match name.keys()[..] {
            ["input", ref fields @ ..] => {
                let shapes: Vec<_> =
                    self.system.interfaces[self.name].accepts.handler_versions(&self.system.catalog).collect();
                // If the workflow accepts several shapes, it is not known which one the input has.
                let [only] = shapes[..] else { return None };
                Some((only, fields.to_vec()))
            }
            ["steps", id, "output", ref fields @ ..] => {
                let step = self.workflow.steps.iter().find(|step| step.id == id && step.for_each.is_none())?;
                Some((self.produced_by(step)?, fields.to_vec()))
            }
            ["output", ref fields @ ..] => Some((self.produced_by(own_step?)?, fields.to_vec())),
            _ => None,
        }
    }

    /// Finds fields that a step's templates and conditions read, and that no contract has.
    fn check_reads(&self, index: usize) -> Vec<Finding> {
        let step = &self.workflow.steps[index];
        let conditions = [&step.when, &step.for_each]
            .into_iter()
            .flatten()
            .chain(step.revise.iter().flat_map(|revise| &revise.condition));
        let templates = step.input.iter().chain(step.fallback().and_then(|fallback| fallback.input.as_ref()));
        let names = conditions.map(|condition| names_in_expression(condition)).chain(templates.map(names_in_value));
        self.check_declared(&self.place(index), names.flatten().flatten().collect(), Some(step))
    }

    /// Reports each of `names` that reads a field which its contract does not declare.
    fn check_declared(&self, place: &str, names: BTreeSet<Name>, own_step: Option<&Step>) -> Vec<Finding> {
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
    fn output_schema(&self, schema: &mut ComposedSchema, step: &Step, path: &str) -> Value {
        match (self.produced_by(step), &step.for_each) {
            (Some(contract), None) => schema.part(contract, ""),
            (Some(contract), Some(_)) => json!({"type": "array", "items": schema.part(contract, "")}),
            (None, _) => schema.anything(path),
        }
    }

    /// Checks a composed input against the contracts that the callee accepts.
    fn check_composed(&self, call: &Call<'_>) -> Vec<Finding> {
        let steps = &self.workflow.steps;
        let mut schema = ComposedSchema::default();
        let root = match (call.template, &steps[call.step].for_each, &self.graph.needs[call.step][..]) {
            (Some(template), ..) => self.compose(&mut schema, template, "$"),
            (None, Some(_), _) => schema.anything("$"),
            (None, None, []) => self.compose(&mut schema, &json!("{{ input }}"), "$"),
            (None, None, [needed]) => self.output_schema(&mut schema, &steps[*needed], "$"),
            (None, None, several) => {
                let field = |needed: &usize| {
                    let step = &steps[*needed];
                    (step.id.clone(), self.output_schema(&mut schema, step, &format!("$.{}", step.id)))
                };
                ComposedSchema::object(several.iter().map(field).collect())
            }
        };
        let readers: Vec<_> = self.system.interfaces[call.callee].accepts.majors().collect();
        let what = format!("its input does not fit `{}`", call.callee);
        check_fit(&self.place(call.step), &what, &readers, &schema, &root)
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

/// Returns the target whose contract describes the output of `name`. That is `name` itself, unless it is a workflow
/// that has no contract and only passes on the output of its last step.
fn real_producer<'a>(system: &'a System, mut name: &'a str) -> &'a str {
    while let Some(last) = system
        .workflows
        .get(name)
        .filter(|workflow| workflow.output.is_none())
        .and_then(|workflow| workflow.steps.last())
        && system.interfaces[name].produces.is_none()
        && last.for_each.is_none()
    {
        name = &last.agent;
    }
    name
}

fn check_direct(system: &System, handoff: &DirectHandoff<'_>) -> Vec<Finding> {
    let DirectHandoff { place, producer, consumer, may_be_null } = handoff;
    let accepted = &system.interfaces[*consumer].accepts;
    let mut findings = Vec::new();
    if *may_be_null && accepted.identify(&Payload::default(), |_| false).is_err() {
        let message =
            format!("`{consumer}` gets null, which it does not accept, whenever `{producer}` is skipped or fails");
        findings.push(Finding::warning(place, message, "give this step a `when`, or an `input` that covers that case"));
    }
    let Some(produced) = &system.interfaces[*producer].produces else {
        if accepted.majors().next().is_some() {
            let message = format!("`{producer}` has no contract, so this handoff is checked only when it happens");
            findings.push(Finding::warning(place, message, format!("give `{producer}` a `produces`")));
        }
        return findings;
    };
    let readers: Vec<_> = match accepted.major_of(&produced.id) {
        Some(same) if same.id >= produced.id => return findings,
        Some(older) => vec![older],
        None if accepted.knows(&produced.id.name) => {
            let (name, major) = (&produced.id.name, produced.id.version.major);
            let message = format!("`{producer}` produces {}, which `{consumer}` does not accept", produced.id);
            let remedy = format!("add \"{name}@{major}\" to the `accepts` of `{consumer}`");
            return vec![Finding::error(place, message, remedy)];
        }
        None => accepted.majors().collect(),
    };
    let mut schema = ComposedSchema::default();
    let root = schema.part(produced, "");
    let what = format!("{} from `{producer}` does not fit `{consumer}`", produced.id);
    findings.extend(check_fit(place, &what, &readers, &schema, &root));
    // If the two contracts have different names for a field and the consumer's is optional, every payload is valid, but
    // the value never arrives. So warn when each side has a field that the other lacks.
    if let [reader] = &readers[..]
        && let Some(sent) = top_level_fields(produced)
        && let Some(read) = top_level_fields(reader)
        && let Some(missing) = read.iter().find(|name| !sent.contains(name))
        && let Some(unread) = sent.iter().find(|name| !read.contains(name))
        && findings.is_empty()
        && reader.id.name != produced.id.name
    {
        let message = format!("`{consumer}` reads `{missing}`, which `{producer}` never sends, and ignores `{unread}`");
        findings.push(Finding::warning(place, message, "if they are the same field, map it with `input`"));
    }
    findings
}

/// Returns an error unless one of `readers` accepts every payload of the composed schema. The error lists the
/// mismatches with the reader that comes closest.
fn check_fit(
    place: &str,
    what: &str,
    readers: &[&Arc<Contract>],
    schema: &ComposedSchema,
    root: &Value,
) -> Vec<Finding> {
    if schema.is_unknown("$") || readers.is_empty() {
        return Vec::new();
    }
    let writer = match Schema::compile(schema.finish(root)) {
        Ok(writer) => writer,
        Err(why) => {
            return vec![Finding::error(
                place,
                format!("the handoff cannot be judged: {why}"),
                "simplify the contracts' references",
            )];
        }
    };
    let mismatches = |reader: &Arc<Contract>| {
        let known = reads(&reader.schema, &writer).into_iter().filter(|change| !schema.is_unknown(&change.path));
        known.map(|change| format!("\n  {}: {}", change.path, change.text)).collect::<Vec<_>>()
    };
    let nearest =
        readers.iter().map(|reader| (mismatches(reader), &reader.id)).min_by_key(|(mismatches, _)| mismatches.len());
    match nearest {
        Some((mismatches, id)) if !mismatches.is_empty() => {
            let remedy = "change a contract, or shape the payload with a template";
            vec![Finding::error(place, format!("{what} ({id}):{}", mismatches.concat()), remedy)]
        }
        _ => Vec::new(),
    }
}
