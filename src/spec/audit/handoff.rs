//! Holds what each step will be given against what it accepts.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::shape::{Field, Shape, field};
use super::{Finding, Level};
use crate::contract::diff::reads;
use crate::contract::{Contract, Schema};
use crate::json::field_path;
use crate::spec::template::{Name, names_in_expression, names_in_value, sole_expression};
use crate::spec::{Graph, OnError, Step, System, Workflow};
use crate::text::suggest;

/// One agent's or workflow's output that becomes another's input as it is.
pub(crate) struct Direct<'a> {
    pub place: String,
    pub producer: &'a str,
    pub consumer: &'a str,
    /// Whether the producing step can be skipped or fail, while the consuming one still runs.
    may_be_null: bool,
}

struct Flow<'a> {
    system: &'a System,
    name: &'a str,
    workflow: &'a Workflow,
    graph: Graph,
}

fn flows(system: &System) -> impl Iterator<Item = Flow<'_>> {
    system
        .workflows
        .iter()
        .filter_map(|(name, workflow)| Some(Flow { system, name, workflow, graph: Graph::of(workflow).ok()? }))
}

pub(crate) fn direct_handoffs(system: &System) -> Vec<Direct<'_>> {
    flows(system)
        .flat_map(|flow| flow.calls().into_iter().flat_map(|call| flow.direct(&call)).collect::<Vec<_>>())
        .collect()
}

pub(super) fn check(system: &System) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        direct_handoffs(system).iter().flat_map(|handoff| check_direct(system, handoff)).collect();
    for flow in flows(system) {
        for call in flow.calls().iter().filter(|call| flow.direct(call).is_empty()) {
            findings.extend(flow.check_composed(call));
        }
        (0..flow.workflow.steps.len()).for_each(|step| findings.extend(flow.check_reads(step)));
        findings.extend(flow.check_output());
    }
    findings.dedup();
    findings
}

/// One way in which a step calls somebody: as it is written, or through its gate's fallback.
struct Call<'a> {
    step: usize,
    callee: &'a str,
    template: Option<&'a Value>,
}

impl<'a> Flow<'a> {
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

    fn direct(&self, call: &Call<'a>) -> Vec<Direct<'a>> {
        let steps: &'a [Step] = &self.workflow.steps;
        let (step, &[needed], None) = (&steps[call.step], &self.graph.needs[call.step][..], call.template) else {
            return Vec::new();
        };
        let source = &steps[needed];
        let may_be_null = (source.when.is_some() || source.on_error == Some(OnError::Continue)) && step.when.is_none();
        let direct = |producer: &'a String| Direct {
            place: self.place(call.step),
            producer: origin(self.system, producer),
            consumer: call.callee,
            may_be_null,
        };
        source.callees().filter(|_| source.for_each.is_none() && step.for_each.is_none()).map(direct).collect()
    }

    fn produced_by(&self, step: &Step) -> Option<&'a Arc<Contract>> {
        self.system.ports.get(origin(self.system, &step.agent))?.produces.as_ref()
    }

    /// The contract that a name reads from, and the fields below it.
    fn source<'n>(&self, name: &'n Name, own: Option<&Step>) -> Option<(&'a Arc<Contract>, Vec<&'n str>)> {
        match name.keys()[..] {
            ["input", ref fields @ ..] => {
                let shapes: Vec<_> = self.system.ports[self.name].accepts.shapes(&self.system.catalog).collect();
                <[_; 1]>::try_from(shapes).ok().map(|[only]| (only, fields.to_vec()))
            }
            ["steps", id, "output", ref fields @ ..] => {
                let step = self.workflow.steps.iter().find(|step| step.id == id && step.for_each.is_none())?;
                Some((self.produced_by(step)?, fields.to_vec()))
            }
            ["output", ref fields @ ..] => Some((self.produced_by(own?)?, fields.to_vec())),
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
        self.undeclared(&self.place(index), names.flatten().flatten().collect(), Some(step))
    }

    fn undeclared(&self, place: &str, names: BTreeSet<Name>, own: Option<&Step>) -> Vec<Finding> {
        let finding = |name: &Name| {
            let (contract, fields) = self.source(name, own)?;
            let Field::Undeclared(declared) = field(contract, &fields) else { return None };
            let message = format!("it reads `{name}`, which {} does not have", contract.id);
            let remedy = name.remedy(suggest(fields.last()?, declared));
            // Brackets are also the way to read a field that an open contract allows and does not declare.
            let level = if name.has_brackets { Level::Warning } else { Level::Error };
            Some(Finding { level, ..Finding::error(place, message, remedy) })
        };
        names.iter().filter_map(finding).collect()
    }

    fn check_composed(&self, call: &Call<'_>) -> Vec<Finding> {
        let (steps, mut shape) = (&self.workflow.steps, Shape::default());
        let output = |shape: &mut Shape, needed: usize, path: &str| match (
            self.produced_by(&steps[needed]),
            &steps[needed].for_each,
        ) {
            (Some(contract), None) => shape.part(contract, ""),
            (Some(contract), Some(_)) => json!({"type": "array", "items": shape.part(contract, "")}),
            (None, _) => shape.anything(path),
        };
        let root = match (call.template, &steps[call.step].for_each, &self.graph.needs[call.step][..]) {
            (Some(template), ..) => self.compose(&mut shape, template, "$"),
            (None, Some(_), _) => shape.anything("$"),
            (None, None, []) => self.compose(&mut shape, &json!("{{ input }}"), "$"),
            (None, None, [needed]) => output(&mut shape, *needed, "$"),
            (None, None, several) => {
                let field = |&needed: &usize| {
                    (steps[needed].id.clone(), output(&mut shape, needed, &format!("$.{}", steps[needed].id)))
                };
                Shape::object(several.iter().map(field).collect())
            }
        };
        let readers: Vec<_> = self.system.ports[call.callee].accepts.majors().collect();
        misfit(&self.place(call.step), &format!("its input does not fit `{}`", call.callee), &readers, &shape, &root)
    }

    fn check_output(&self) -> Vec<Finding> {
        let (place, mut shape) = (format!("{}.output", self.name), Shape::default());
        let last = self.workflow.steps.last().map(|step| json!(format!("{{{{ steps['{}'].output }}}}", step.id)));
        let Some(template) = self.workflow.output.as_ref().or(last.as_ref()) else { return Vec::new() };
        let root = self.compose(&mut shape, template, "$");
        let readers: Vec<_> = self.system.ports[self.name].produces.iter().collect();
        let names = self.workflow.output.iter().flat_map(names_in_value).flatten().collect();
        [self.undeclared(&place, names, None), misfit(&place, "it does not fit `produces`", &readers, &shape, &root)]
            .concat()
    }

    /// The schema of what a template gives, as far as that can be known.
    fn compose(&self, shape: &mut Shape, template: &Value, path: &str) -> Value {
        match template {
            Value::Object(fields) => Shape::object(
                fields
                    .iter()
                    .map(|(key, field)| (key.clone(), self.compose(shape, field, &field_path(path, key))))
                    .collect(),
            ),
            Value::String(text) if text.contains('{') => {
                let name = sole_expression(text).and_then(Name::of);
                match name
                    .as_ref()
                    .and_then(|name| self.source(name, None))
                    .map(|(contract, fields)| (contract, field(contract, &fields)))
                {
                    Some((contract, Field::Declared(pointer))) => shape.part(contract, &pointer),
                    _ => shape.anything(path),
                }
            }
            Value::Array(_) if template.to_string().contains("{{") || template.to_string().contains("{%") => {
                shape.anything(path)
            }
            literal => json!({"const": literal}),
        }
    }
}

/// Whose contract a workflow's output has: its own, or else that of its last step.
fn origin<'a>(system: &'a System, mut name: &'a str) -> &'a str {
    while let Some(last) =
        system.workflows.get(name).filter(|flow| flow.output.is_none()).and_then(|flow| flow.steps.last())
        && system.ports[name].produces.is_none()
        && last.for_each.is_none()
    {
        name = &last.agent;
    }
    name
}

fn check_direct(system: &System, handoff: &Direct<'_>) -> Vec<Finding> {
    let Direct { place, producer, consumer, may_be_null } = handoff;
    let intake = &system.ports[*consumer].accepts;
    let mut findings = Vec::new();
    if *may_be_null && intake.identify(&crate::protocol::Payload::default(), |_| false).is_err() {
        let message =
            format!("`{consumer}` gets null, which it does not accept, whenever `{producer}` is skipped or fails");
        findings.push(Finding::warning(place, message, "give this step a `when`, or an `input` that covers that case"));
    }
    let Some(given) = &system.ports[*producer].produces else {
        let message = format!("`{producer}` has no contract, so this handoff is checked only when it happens");
        findings.extend(
            intake.majors().next().map(|_| Finding::warning(place, message, format!("give `{producer}` a `produces`"))),
        );
        return findings;
    };
    let readers: Vec<_> = match intake.major_of(&given.id) {
        Some(same) if same.id >= given.id => return findings,
        Some(older) => vec![older],
        None if intake.knows(&given.id.name) => {
            let (name, major) = (&given.id.name, given.id.version.major);
            let message = format!("`{producer}` produces {}, which `{consumer}` does not accept", given.id);
            return vec![Finding::error(
                place,
                message,
                format!("add \"{name}@{major}\" to the `accepts` of `{consumer}`"),
            )];
        }
        None => intake.majors().collect(),
    };
    let mut shape = Shape::default();
    let root = shape.part(given, "");
    findings.extend(misfit(
        place,
        &format!("{} from `{producer}` does not fit `{consumer}`", given.id),
        &readers,
        &shape,
        &root,
    ));
    // A renamed field that the consumer takes as optional passes every schema, and arrives as nothing.
    if let ([reader], Field::Undeclared(sent)) = (&readers[..], field(given, &["\0"]))
        && let Field::Undeclared(read) = field(reader, &["\0"])
        && let Some(missing) = read.iter().find(|name| !sent.contains(name))
        && let Some(unread) = sent.iter().find(|name| !read.contains(name))
        && findings.is_empty()
        && reader.id.name != given.id.name
    {
        let message = format!("`{consumer}` reads `{missing}`, which `{producer}` never sends, and ignores `{unread}`");
        findings.push(Finding::warning(place, message, "if they are the same field, map it with `input`"));
    }
    findings
}

/// An error unless one of the readers takes every payload of this shape.
fn misfit(place: &str, what: &str, readers: &[&Arc<Contract>], shape: &Shape, root: &Value) -> Vec<Finding> {
    if shape.is_unknown("$") || readers.is_empty() {
        return Vec::new();
    }
    let writer = match Schema::compile(shape.finish(root)) {
        Ok(writer) => writer,
        Err(why) => {
            return vec![Finding::error(
                place,
                format!("the handoff cannot be judged: {why}"),
                "simplify the contracts' references",
            )];
        }
    };
    let faults = |reader: &Arc<Contract>| {
        let known = reads(&reader.schema, &writer).into_iter().filter(|change| !shape.is_unknown(&change.path));
        known.map(|change| format!("\n  {}: {}", change.path, change.text)).collect::<Vec<_>>()
    };
    let nearest = readers.iter().map(|reader| (faults(reader), &reader.id)).min_by_key(|(faults, _)| faults.len());
    let finding = |(faults, id): (Vec<String>, _)| {
        Finding::error(
            place,
            format!("{what} ({id}):{}", faults.concat()),
            "change a contract, or shape the payload with a template",
        )
    };
    nearest.filter(|(faults, _)| !faults.is_empty()).map(finding).into_iter().collect()
}
