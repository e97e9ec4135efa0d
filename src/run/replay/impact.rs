//! What another result of one task would have done to the rest of its recorded run: which gates and conditions would go
//! the other way, and which consumers would refuse their input.
//!
//! Both results are tried in the same way, with today's definitions of the run's steps and today's contracts. Every
//! other step keeps the result that it had, since nothing is run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::record::RecordedTask;
use crate::protocol::{Changes, ContractId, Mismatch, Outcome, Payload, Side, States, TaskError};
use crate::run::decide::begin::reads_item;
use crate::run::state::step::{StepState, Unit, combine};
use crate::run::{Run, dry_run};
use crate::spec::template::Scope;
use crate::spec::{Approve, Step, System};
use crate::text::clip;

#[derive(Debug, Default)]
pub(crate) struct Impact {
    pub breaks: Vec<Break>,
    pub flips: Vec<Flip>,
}

/// A consumer that would refuse what it is given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Break {
    /// The consumer's step. It is null for the output of the workflow itself.
    pub step: Option<String>,
    /// The agent, workflow or team whose contract is broken.
    pub consumer: String,
    /// In words.
    pub message: String,
    /// The first places at which the payload breaks the contract.
    pub mismatches: Vec<Mismatch>,
}

/// A gate or a condition that would go the other way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Flip {
    /// The step that has it.
    pub step: String,
    /// `gate`, `when`, `approve_when` or `revise.while`.
    pub key: String,
    /// As in the manifest.
    pub condition: String,
    /// `true` or `false`, or for a gate `passes`, `caveat` or `refused`. A condition that cannot be worked out has
    /// `error`, and one for each item has a count.
    pub before: String,
    /// The same, for the new result.
    pub after: String,
}

/// How one gate or condition goes.
struct Verdict {
    step: String,
    key: &'static str,
    condition: String,
    /// One for each item that the condition is applied to.
    outcomes: Vec<&'static str>,
}

/// A payload that a later step, or the run's caller, would get. The error is that of a template.
struct Delivery {
    step: Option<String>,
    consumer: String,
    contract: Option<ContractId>,
    payload: Result<Value, String>,
    /// Whether it is the task's own output, as opposed to something that may be made from it.
    is_direct: bool,
}

/// The recorded run, with one result in the place of the task's.
struct Trial<'a> {
    run: &'a Run,
    system: &'a System,
    task: &'a RecordedTask,
    outcome: &'a Outcome,
    /// The later steps that would be skipped, whatever they did in the recorded run.
    skipped: Vec<usize>,
    verdicts: Vec<Verdict>,
    deliveries: Vec<Delivery>,
}

impl Run {
    /// `after` must be a success. A task that a handler or a team has asked for has no gates and no consumers that
    /// Muster knows of.
    pub fn impact(&self, system: &System, task: &RecordedTask, after: &Outcome) -> Impact {
        let before = &task.ended.outcome;
        let at = task.ended.at;
        if self.operation(at.step).is_some() || !self.plan.workflows.contains_key(&self.start.target) {
            return Impact::default();
        }
        // Trying an item takes time in proportion to its whole list.
        let is_same = |a: &Outcome, b: &Outcome| {
            (a.status, a.confidence, &a.contract, &a.changes) == (b.status, b.confidence, &b.contract, &b.changes)
                && *a.output.value() == *b.output.value()
        };
        if at.item.is_some() && is_same(before, after) {
            return Impact::default();
        }
        let has_failed = before.task_error().is_some();
        let before = Trial::of(self, system, task, before);
        let after = Trial::of(self, system, task, after);
        // A failure has met no gate and no condition.
        Impact { flips: if has_failed { Vec::new() } else { flips(&before, &after) }, breaks: breaks(&before, &after) }
    }
}

fn flips(before: &Trial<'_>, after: &Trial<'_>) -> Vec<Flip> {
    let describe = |outcomes: &[&str]| match outcomes {
        [only] => (*only).to_owned(),
        all => format!("true for {} of {} items", all.iter().filter(|outcome| **outcome == "true").count(), all.len()),
    };
    let flip = |new: &Verdict| {
        let old = before.verdicts.iter().find(|old| old.step == new.step && old.key == new.key)?;
        // A list that has only grown or shrunk is a changed field, and no condition has gone the other way.
        let is_uniform = |outcome: &&str| old.outcomes.iter().chain(&new.outcomes).all(|other| other == outcome);
        (old.outcomes != new.outcomes && !old.outcomes.iter().chain(&new.outcomes).any(is_uniform)).then(|| Flip {
            step: new.step.clone(),
            key: new.key.to_owned(),
            condition: clip(&new.condition, 300),
            before: describe(&old.outcomes),
            after: describe(&new.outcomes),
        })
    };
    after.verdicts.iter().filter_map(flip).collect()
}

/// The first payload that each consumer would refuse, of those that the new result has a part in.
fn breaks(before: &Trial<'_>, after: &Trial<'_>) -> Vec<Break> {
    let key = |delivery: &Delivery| {
        let payload = delivery.payload.as_ref().map(Value::to_string).map_err(String::clone);
        (delivery.step.clone(), delivery.contract.clone(), payload)
    };
    let earlier: std::collections::HashSet<_> = before.deliveries.iter().map(key).collect();
    let mut found: Vec<Break> = Vec::new();
    for delivery in after.deliveries.iter().filter(|delivery| delivery.is_direct || !earlier.contains(&key(delivery))) {
        if found.iter().any(|known| known.step == delivery.step) {
            continue;
        }
        let (message, mut mismatches) = match &delivery.payload {
            Err(why) => (why.clone(), Vec::new()),
            Ok(value) => match after.admit(delivery, &Payload::new(value.clone())) {
                Ok(()) => continue,
                Err(error) => {
                    (error.message, error.violation.map(|violation| violation.mismatches).unwrap_or_default())
                }
            },
        };
        mismatches.truncate(5);
        let message = clip(&message, 500);
        found.push(Break { step: delivery.step.clone(), consumer: delivery.consumer.clone(), message, mismatches });
    }
    found
}

impl<'a> Trial<'a> {
    fn of(run: &'a Run, system: &'a System, task: &'a RecordedTask, outcome: &'a Outcome) -> Self {
        let mut trial =
            Self { run, system, task, outcome, skipped: Vec::new(), verdicts: Vec::new(), deliveries: Vec::new() };
        trial.try_own_step();
        let own = task.ended.at.step;
        // The steps that would run, and have no recorded result. Nothing is known of what comes after them.
        let mut unknown = Vec::new();
        let mut later: Vec<usize> = run.own_steps.iter().copied().filter(|step| *step != own).collect();
        later.sort_by_key(|step| run.graph.ancestors[*step].len());
        for step in later {
            let ancestors = &run.graph.ancestors[step];
            let state = &run.steps[step];
            if ancestors.iter().any(|earlier| unknown.contains(earlier)) {
                unknown.push(step);
            } else if !ancestors.contains(&own) {
                unknown.extend((!state.is_done()).then_some(step));
            } else if !trial.try_later_step(step) {
                trial.skipped.push(step);
            } else if state.outcome().is_none() {
                unknown.push(step);
            }
        }
        if unknown.is_empty() {
            trial.try_output();
        }
        trial
    }

    /// Today's definition of a step. Only the leader knows the values of variables, so an input that has any stays as
    /// the run has it.
    fn step(&self, index: usize) -> Step {
        let recorded = &self.run.workflow.steps[index];
        let workflow = self.system.workflows.get(&self.run.start.target);
        let today = workflow.and_then(|workflow| workflow.steps.iter().find(|step| step.id == recorded.id));
        let mut step = today.unwrap_or(recorded).clone();
        if step.input.as_ref().is_some_and(|input| input.to_string().contains("${")) {
            step.input.clone_from(&recorded.input);
        }
        step
    }

    /// What templates see of a step.
    fn view(&self, index: usize) -> Value {
        let at = self.task.ended.at;
        let state = &self.run.steps[index];
        if self.skipped.contains(&index) {
            return StepState::single(Unit::default()).view();
        }
        if index != at.step {
            return state.view();
        }
        let whole = match at.item {
            None => self.outcome.clone(),
            Some(item) => {
                let units = state.units().iter().enumerate();
                let parts = units.map(|(other, unit)| if other == item { Some(self.outcome) } else { unit.outcome() });
                let outputs = parts.clone().map(|part| part.map(|part| part.output.clone()).unwrap_or_default());
                combine(Payload::list(outputs.collect()), parts.flatten())
            }
        };
        let errors = if at.item.is_some() { state.view()["errors"].take() } else { json!([]) };
        json!({
            "status": whole.status,
            "confidence": whole.confidence,
            "sources": whole.sources,
            "output": whole.output.to_value(),
            "errors": errors,
        })
    }

    /// The states at the end of the run, with this result's changes in the place of the recorded one's.
    fn states(&self) -> States {
        let changes_of = |outcome: &Outcome| {
            let changes = outcome.changes.as_ref().and_then(|changes| changes.parse::<Changes>().ok());
            changes.unwrap_or_default().states.0
        };
        let mut given = self.task.shared().unwrap_or_default().states;
        let mut states = self.run.shared.states.clone();
        for (state, changed) in changes_of(&self.task.ended.outcome) {
            let earlier = |key: &String| (key.clone(), given.of(state).get(key).cloned().unwrap_or_default());
            states.apply(state, &changed.keys().map(earlier).collect());
        }
        for (state, changed) in changes_of(self.outcome) {
            states.apply(state, &changed);
        }
        states
    }

    fn scope(&self, steps: impl Iterator<Item = usize>, mut states: States) -> Scope {
        let views = steps.map(|step| (self.run.workflow.steps[step].id.clone(), self.view(step)));
        let revision = self.task.sent.context.as_ref().and_then(|context| context.revision.as_ref());
        let no_revision = || json!({"round": 0, "feedback": null, "previous": null});
        let mut scope = Scope::default()
            .with("input", &self.run.start.input.value())
            .with("steps", &Value::Object(views.collect()))
            .with("revision", &revision.map_or_else(no_revision, Payload::to_value));
        for (name, state) in Scope::STATES {
            scope = scope.with(name, &Value::Object(std::mem::take(states.of(state))));
        }
        scope
    }

    fn holds(&self, scope: &Scope, condition: &str) -> &'static str {
        match scope.holds(condition, &self.system.limits) {
            Ok(true) => "true",
            Ok(false) => "false",
            Err(_) => "error",
        }
    }

    fn note(&mut self, step: &Step, key: &'static str, condition: &str, outcomes: Vec<&'static str>) {
        self.verdicts.push(Verdict { step: step.id.clone(), key, condition: condition.to_owned(), outcomes });
    }

    fn try_own_step(&mut self) {
        let at = self.task.ended.at;
        let step = self.step(at.step);
        let confidence = self.outcome.confidence;
        if let Some(gate) = &step.gate {
            let outcome = match confidence {
                _ if confidence < gate.retry_below => "refused",
                _ if confidence < gate.caveat_below => "caveat",
                _ => "passes",
            };
            let condition = format!("retry_below = {}, caveat_below = {}", gate.retry_below, gate.caveat_below);
            self.note(&step, "gate", &condition, vec![outcome]);
        }
        let revise = step.revise.as_ref().and_then(|revise| revise.condition.as_ref());
        let approve = step.approve_when.as_ref().filter(|_| step.approve == Some(Approve::After));
        for (key, condition) in [("revise.while", revise), ("approve_when", approve)] {
            let Some(condition) = condition else { continue };
            let given = self.task.shared().unwrap_or_default().states;
            let mut scope = self
                .scope(self.run.graph.ancestors[at.step].iter().copied(), given)
                .with("output", &self.outcome.output.value())
                .with("confidence", &json!(confidence));
            if let (Some(items), Some(item)) = (&self.run.steps[at.step].items, at.item) {
                scope = scope.with("item", &items.value()[item]);
            }
            self.note(&step, key, condition, vec![self.holds(&scope, condition)]);
        }
    }

    /// Returns false if the step would be skipped.
    fn try_later_step(&mut self, index: usize) -> bool {
        let step = self.step(index);
        let scope = self.scope(self.run.graph.ancestors[index].iter().copied(), self.states());
        let is_for_each_item = step.for_each.is_some() && step.when.as_deref().is_some_and(reads_item);
        if let Some(condition) = step.when.as_ref().filter(|_| !is_for_each_item) {
            let outcome = self.holds(&scope, condition);
            self.note(&step, "when", condition, vec![outcome]);
            if outcome != "true" {
                return false;
            }
        }
        let mut items: Vec<Option<Value>> =
            match step.for_each.as_ref().map(|list| scope.items(list, &self.system.limits)) {
                None => vec![None],
                Some(Ok(Value::Array(items))) => items.into_iter().map(Some).collect(),
                Some(not_a_list) => {
                    let why = not_a_list.map_or_else(|why| why.to_string(), |_| "it is not a list".to_owned());
                    self.deliver(&step, None, Err(format!("cannot work out `for_each`: {why}")), false);
                    return true;
                }
            };
        let scope_of =
            |item: &Option<Value>| item.as_ref().map_or_else(|| scope.clone(), |item| scope.clone().with("item", item));
        if let Some(condition) = step.when.as_ref().filter(|_| is_for_each_item) {
            let outcomes: Vec<_> = items.iter().map(|item| self.holds(&scope_of(item), condition)).collect();
            let mut holds = outcomes.iter();
            items.retain(|_| holds.next() == Some(&"true"));
            self.note(&step, "when", condition, outcomes);
        }
        if let Some(condition) = step.approve_when.as_ref().filter(|_| step.approve == Some(Approve::Before)) {
            let outcomes = items.iter().map(|item| self.holds(&scope_of(item), condition)).collect();
            self.note(&step, "approve_when", condition, outcomes);
        }
        for item in items.into_iter().filter(|_| !step.agent.is_empty()) {
            match (&step.input, item) {
                (Some(template), item) => {
                    let rendered = scope_of(&item).render(template, &self.system.limits);
                    self.deliver(&step, None, rendered.map_err(|why| format!("cannot work out `input`: {why}")), false);
                }
                (None, Some(item)) => self.deliver(&step, None, Ok(item), false),
                (None, None) => self.deliver_outputs(&step, &self.run.graph.needs[index]),
            }
        }
        true
    }

    /// The input of a step that has no template: the outputs of the steps that it needs.
    fn deliver_outputs(&mut self, step: &Step, needs: &[usize]) {
        let at = self.task.ended.at;
        let output = |needed: usize| self.view(needed)["output"].take();
        match needs {
            [needed] if *needed == at.step && at.item.is_none() => {
                self.deliver(step, self.outcome.contract.clone(), Ok(output(*needed)), true);
            }
            // A step that sleeps passes its input on.
            [needed] if self.run.workflow.steps[*needed].sleep.is_some() && self.step(*needed).input.is_none() => {
                self.deliver_outputs(step, &self.run.graph.needs[*needed]);
            }
            _ if !needs.iter().any(|needed| *needed == at.step || self.skipped.contains(needed)) => {}
            [needed] => self.deliver(step, None, Ok(output(*needed)), false),
            several => {
                let named = several.iter().map(|needed| (self.run.workflow.steps[*needed].id.clone(), output(*needed)));
                self.deliver(step, None, Ok(Value::Object(named.collect())), false);
            }
        }
    }

    fn deliver(&mut self, step: &Step, contract: Option<ContractId>, payload: Result<Value, String>, is_direct: bool) {
        let consumer = step.agent.clone();
        self.deliveries.push(Delivery { step: Some(step.id.clone()), consumer, contract, payload, is_direct });
    }

    fn try_output(&mut self) {
        let run = self.run;
        let workflow = self.system.workflows.get(&run.start.target).unwrap_or(&run.workflow);
        let payload = match &workflow.output {
            Some(template) => {
                let scope = self.scope(run.own_steps.iter().copied(), self.states());
                scope.render(template, &self.system.limits).map_err(|why| format!("cannot work out `output`: {why}"))
            }
            None => {
                let mut views = run.own_steps.iter().rev().map(|step| self.view(*step));
                Ok(views.find(|view| view["status"] != "skipped").unwrap_or_default()["output"].take())
            }
        };
        let consumer = run.start.target.clone();
        self.deliveries.push(Delivery { step: None, consumer, contract: None, payload, is_direct: false });
    }

    fn admit(&self, delivery: &Delivery, payload: &Payload) -> Result<(), TaskError> {
        let Some(interface) = self.system.interfaces.get(&delivery.consumer) else { return Ok(()) };
        if delivery.step.is_none() {
            let contract = interface.produces.as_ref();
            return Ok(contract.map_or(Ok(()), |contract| contract.check(Side::Output, &payload.value()))?);
        }
        interface.accepts.admit(&self.system.catalog, delivery.contract.as_ref(), payload)?;
        // A workflow without a contract of its own passes the payload on to its first steps.
        match dry_run(self.system, &delivery.consumer, payload) {
            Err(error) if error.violation.is_some() && interface.accepts.versions().is_empty() => Err(error),
            _ => Ok(()),
        }
    }
}
