//! Starting a step or an item: its condition, its input, and the contract version that the input travels as.

use serde_json::Value;
use uuid::Uuid;

use super::Decider;
use crate::contract::{AcceptedVersions, Lane};
use crate::protocol::{Outcome, Payload, TaskError, Violation, code};
use crate::run::Run;
use crate::run::event::{Assignment, At, Event, Handoff, Wait, WaitKind};
use crate::spec::Approve;
use crate::spec::template::{Scope, TemplateError, names_in_expression};

pub(super) fn template_fault(key: &str, why: TemplateError) -> TaskError {
    let code = if matches!(why, TemplateError::Limit(_)) { code::LIMIT } else { code::TEMPLATE };
    TaskError::permanent(code, format!("cannot work out `{key}`: {why}"))
}

impl Run {
    /// The variables of a template that sees these steps.
    pub(super) fn scope_of(&self, steps: impl Iterator<Item = usize>) -> Scope {
        let views = steps.map(|step| (self.workflow.steps[step].id.clone(), self.steps[step].view()));
        let scope = Scope::default().with("input", &self.start.input.value());
        self.with_states(scope.with("steps", &Value::Object(views.collect())))
    }

    pub(crate) fn scope(&self, at: At) -> Scope {
        let shared =
            self.steps[at.step].scope.get_or_init(|| self.scope_of(self.graph.ancestors[at.step].iter().copied()));
        let scope = shared.clone().with("revision", &self.unit(at).revision_view());
        match self.item(at) {
            Some(item) => scope.with("item", &item),
            None => scope,
        }
    }

    fn item(&self, at: At) -> Option<Value> {
        self.steps[at.step].items.as_ref()?.value().get(at.item?).cloned()
    }
}

impl Decider<'_> {
    pub fn begin(&mut self, at: At) {
        if let Err(fault) = self.try_begin(at) {
            self.fail(at, fault);
        }
    }

    fn try_begin(&mut self, at: At) -> Result<(), TaskError> {
        let step = self.step(at);
        let whole_list = step.for_each.as_ref().filter(|_| at.item.is_none()).cloned();
        if let Some(condition) = step.when.clone() {
            // A condition that does not read `item` is judged before the list, which it may be guarding.
            let reads_item =
                || names_in_expression(&condition).is_ok_and(|names| names.iter().any(|name| name.keys()[0] == "item"));
            let judged_here = whole_list.is_none() || !reads_item();
            let limits = &self.env.system.limits;
            if judged_here
                && !self.run.scope(at).holds(&condition, limits).map_err(|why| template_fault("when", why))?
            {
                self.say(at, format!("skipped, because `{condition}` is false"));
                self.settle(at, None);
                return Ok(());
            }
        }
        if let Some(note) = self.run.reuse.note(at.step).filter(|_| at.item.is_none()) {
            self.say(at, note.clone());
        }
        match whole_list {
            Some(list) => self.expand(at, &list),
            None => self.assign(at),
        }
    }

    fn expand(&mut self, at: At, list: &str) -> Result<(), TaskError> {
        let limits = &self.env.system.limits;
        let items = self.run.scope(at).items(list, limits).map_err(|why| template_fault("for_each", why))?;
        match items.as_array() {
            None => Err(template_fault(
                "for_each",
                TemplateError::Invalid(format!(
                    "`{list}` is {}, not a list",
                    crate::text::clip(&items.to_string(), 80)
                )),
            )),
            Some(list) => {
                let count = Some(list.len());
                self.emit(Event::Expanded { step: at.step, items: Payload::new(items), count });
                Ok(())
            }
        }
    }

    fn assign(&mut self, at: At) -> Result<(), TaskError> {
        let (agent, mut handoff) = self.prepare(at)?;
        if let Some(outcome) = self.run.reuse.outcome(at, &handoff, &agent) {
            if at.item.is_none() {
                self.say(at, format!("reused the result of run {}", self.run.reuse.run_id));
            }
            self.settle(at, Some(outcome));
            return Ok(());
        }
        let admitted = self.env.system.limits.admit(&handoff.payload);
        admitted.map_err(|why| TaskError::permanent(code::LIMIT, format!("the input {why}")))?;
        let needs_approval = self.step(at).approve == Some(Approve::Before) && !self.run.unit(at).approved;
        match self.route(&agent, &mut handoff) {
            Err(violation) => self.escalate_input(at, &agent, &handoff, violation.into()),
            Ok(_) if needs_approval => self.ask(Wait {
                kind: WaitKind::ApproveInput,
                at: Some(at),
                reason: format!("`{agent}` starts on this input once it is approved"),
                producer: Some(handoff.producer),
                consumer: Some(agent),
                subject: Outcome { contract: handoff.contract, ..Outcome::complete(handoff.payload) },
            }),
            Ok(lane) => {
                let name = format!("{}/{}", self.run.start.seed, self.run.tasks.len());
                let task_id = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).to_string();
                self.emit(Event::Assigned(Box::new(Assignment { at, task_id, agent, lane, handoff })));
            }
        }
        Ok(())
    }

    pub fn escalate_input(&mut self, at: At, agent: &str, handoff: &Handoff, fault: TaskError) {
        self.ask(Wait {
            kind: WaitKind::BadInput,
            at: Some(at),
            reason: format!("from `{}` to `{agent}`, {}", handoff.producer, fault.message),
            producer: Some(handoff.producer.clone()),
            consumer: Some(agent.to_owned()),
            subject: Outcome { output: handoff.payload.clone(), ..Outcome::failed(fault) },
        });
    }

    /// Who gets the task, and with what.
    fn prepare(&self, at: At) -> Result<(String, Handoff), TaskError> {
        let (run, step, unit) = (&*self.run, self.step(at), self.run.unit(at));
        let fallback = step.fallback().filter(|_| !unit.doubted.is_empty());
        let agent = fallback.and_then(|fallback| fallback.agent.clone()).unwrap_or_else(|| step.agent.clone());
        let own =
            |value: Value| Handoff { payload: Payload::new(value), contract: None, producer: run.start.target.clone() };
        let template = fallback.and_then(|fallback| fallback.input.as_ref()).or(step.input.as_ref());
        if let Some(given) = unit.given.as_ref().filter(|_| unit.supplied.is_none()) {
            return Ok((agent, Handoff { payload: given.clone(), contract: None, producer: run.start.target.clone() }));
        }
        let handoff = match (&unit.supplied, template, run.item(at), &run.graph.needs[at.step][..]) {
            (Some(supplied), ..) => {
                Handoff { payload: supplied.clone(), contract: None, producer: crate::protocol::OPERATOR.to_owned() }
            }
            (_, Some(template), ..) => own(run
                .scope(at)
                .render(template, &self.env.system.limits)
                .map_err(|why| template_fault("input", why))?),
            (_, _, Some(item), _) => own(item),
            (.., []) => Handoff {
                payload: run.start.input.clone(),
                contract: run.start.contract.clone(),
                // A workflow that has checked and lifted its input is the sender of what it passes on.
                producer: if run.start.received.is_some() { &run.start.target } else { &run.start.producer }.clone(),
            },
            (.., [needed]) => {
                let task = run.steps[*needed].units().first().and_then(|unit| unit.task);
                Handoff {
                    payload: run.steps[*needed].output(),
                    contract: run.steps[*needed].outcome().and_then(|outcome| outcome.contract.clone()),
                    producer: task
                        .map_or(&run.workflow.steps[*needed].agent, |task| &run.tasks[task].assignment.agent)
                        .clone(),
                }
            }
            (.., several) => {
                let output = |&step: &usize| (run.workflow.steps[step].id.clone(), run.steps[step].output().to_value());
                own(Value::Object(several.iter().map(output).collect()))
            }
        };
        Ok((agent, handoff))
    }

    /// Labels a handoff with a version that its consumer takes, and picks the lane.
    ///
    /// A producer's own label is believed, since the consumer checks the payload again. Live replicas count as
    /// much as the manifest does: during a deploy, the leader may be the last to learn of a new version.
    fn route(&self, agent: &str, handoff: &mut Handoff) -> Result<Lane, Violation> {
        let unknown = AcceptedVersions::default();
        let intake = self.env.system.ports.get(agent).map_or(&unknown, |ports| &ports.accepts);
        let lane = match &handoff.contract {
            Some(label) if intake.major_of(label).is_some() || self.env.fleet.serves(agent, label) => {
                Lane::major(label)
            }
            Some(label) if intake.knows(&label.name) => return Err(intake.unaccepted(label)),
            _ => match intake.identify(&handoff.payload, |id| self.env.fleet.serves(agent, id))? {
                Some(contract) => Lane::major(handoff.contract.insert(contract.id.clone())),
                None => Lane::any(),
            },
        };
        Ok(if self.run.plan.is_nested(agent) { Lane::runs(self.run.depth() + 1) } else { lane })
    }
}
