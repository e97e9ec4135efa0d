//! Goes through the rest of a recorded workflow with one result in the place of a task's, and notes how each gate and
//! condition goes and what each later step is given. Nothing is run, so every other step keeps its recorded result.

use serde_json::{Value, json};

use super::record::RecordedTask;
use crate::protocol::{Changes, ContractId, Outcome, Payload, Side, States, TaskError};
use crate::run::decide::begin::reads_item;
use crate::run::state::step::{StepState, Unit, combine};
use crate::run::{Run, dry_run};
use crate::spec::template::Scope;
use crate::spec::{Approve, Step, System};

/// How one gate or condition goes.
pub(super) struct Verdict {
    pub step: String,
    pub key: &'static str,
    pub condition: String,
    /// One for each item that the condition is applied to.
    pub outcomes: Vec<&'static str>,
}

/// A payload that a later step, or the run's caller, would get. The error is that of a template.
pub(super) struct Delivery {
    pub step: Option<String>,
    pub consumer: String,
    pub contract: Option<ContractId>,
    pub payload: Result<Value, String>,
    /// Whether it is the task's own output, as opposed to something that may be made from it.
    pub is_direct: bool,
}

/// The recorded run, with one result in the place of the task's.
pub(super) struct Trial<'a> {
    run: &'a Run,
    system: &'a System,
    task: &'a RecordedTask,
    outcome: &'a Outcome,
    /// The later steps that would be skipped, whatever they did in the recorded run.
    skipped: Vec<usize>,
    /// The steps that would run and have no recorded result, and those that come after them.
    unknown: Vec<usize>,
    pub verdicts: Vec<Verdict>,
    pub deliveries: Vec<Delivery>,
}

/// A later step that would run.
struct Begun {
    index: usize,
    step: Step,
    scope: Scope,
    /// A step without `for_each` has one `None`.
    items: Vec<Option<Value>>,
}

impl Begun {
    /// Leaves out the items that are the same in both trials, unless the step reads more than its item and the run's
    /// input. Otherwise each item of a long list would be tried again with every other.
    fn keep_differing_items(a: &mut Self, b: &mut Self) {
        let templates = json!([a.step.when, a.step.approve_when, a.step.input]).to_string();
        if a.step.for_each.is_none() || ["steps", "_state"].iter().any(|name| templates.contains(name)) {
            return;
        }
        let is_same: Vec<bool> = a.items.iter().zip(&b.items).map(|(a, b)| a == b).collect();
        // A list of another length has other places for its items, and is tried whole.
        if a.items.len() == b.items.len() {
            for items in [&mut a.items, &mut b.items] {
                let mut is_same = is_same.iter();
                items.retain(|_| is_same.next() == Some(&false));
            }
        }
    }
}

impl<'a> Trial<'a> {
    /// The two trials go through the later steps together, so that they can leave out what they have in common.
    pub fn of_both(run: &'a Run, system: &'a System, task: &'a RecordedTask, outcomes: [&'a Outcome; 2]) -> [Self; 2] {
        let mut trials = outcomes.map(|outcome| Self {
            run,
            system,
            task,
            outcome,
            skipped: Vec::new(),
            unknown: Vec::new(),
            verdicts: Vec::new(),
            deliveries: Vec::new(),
        });
        trials.iter_mut().for_each(Self::try_own_step);
        let mut others: Vec<usize> = run.own_steps.iter().copied().filter(|step| *step != task.ended.at.step).collect();
        others.sort_by_key(|step| run.graph.ancestors[*step].len());
        for step in others {
            let mut begun = trials.each_mut().map(|trial| trial.begin(step));
            if let [Some(a), Some(b)] = &mut begun {
                Begun::keep_differing_items(a, b);
            }
            for (trial, begun) in trials.iter_mut().zip(begun) {
                if let Some(begun) = begun {
                    trial.try_items(begun);
                }
            }
        }
        trials.iter_mut().filter(|trial| trial.unknown.is_empty()).for_each(Self::try_output);
        trials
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
        let has_errors = at.item.is_some() && state.failures > 0;
        let errors = if has_errors { state.view()["errors"].take() } else { json!([]) };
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

    /// Returns `None` if the step does not depend on the task, if it would be skipped, or if nothing is known of it.
    fn begin(&mut self, index: usize) -> Option<Begun> {
        let ancestors = &self.run.graph.ancestors[index];
        let state = &self.run.steps[index];
        let is_later = ancestors.contains(&self.task.ended.at.step);
        if ancestors.iter().any(|earlier| self.unknown.contains(earlier)) || (!is_later && !state.is_done()) {
            self.unknown.push(index);
            return None;
        }
        if !is_later {
            return None;
        }
        let step = self.step(index);
        let scope = self.scope(ancestors.iter().copied(), self.states());
        if let Some(condition) = step.when.as_ref().filter(|_| !has_condition_for_each_item(&step)) {
            let outcome = self.holds(&scope, condition);
            self.note(&step, "when", condition, vec![outcome]);
            if outcome != "true" {
                self.skipped.push(index);
                return None;
            }
        }
        if state.outcome().is_none() {
            self.unknown.push(index);
        }
        let items = match step.for_each.as_ref().map(|list| scope.items(list, &self.system.limits)) {
            None => vec![None],
            Some(Ok(Value::Array(items))) => items.into_iter().map(Some).collect(),
            Some(not_a_list) => {
                let why = not_a_list.map_or_else(|why| why.to_string(), |_| "it is not a list".to_owned());
                self.deliver(&step, None, Err(format!("cannot work out `for_each`: {why}")), false);
                return None;
            }
        };
        Some(Begun { index, step, scope, items })
    }

    fn try_items(&mut self, Begun { index, step, scope, mut items }: Begun) {
        let scope_of =
            |item: &Option<Value>| item.as_ref().map_or_else(|| scope.clone(), |item| scope.clone().with("item", item));
        if let Some(condition) = step.when.as_ref().filter(|_| has_condition_for_each_item(&step)) {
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
        let has_contract = self.system.interfaces.get(&run.start.target).is_some_and(|own| own.produces.is_some());
        if workflow.output.is_none() && !has_contract {
            return;
        }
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

    pub fn admit(&self, delivery: &Delivery, payload: &Payload) -> Result<(), TaskError> {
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

fn has_condition_for_each_item(step: &Step) -> bool {
    step.for_each.is_some() && step.when.as_deref().is_some_and(reads_item)
}
