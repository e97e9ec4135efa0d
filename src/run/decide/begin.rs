//! Starting a unit, which is a step or one item of its `for_each`: evaluating its `when` and its input, choosing the
//! contract version of that input, and assigning its task.

use serde_json::Value;
use uuid::Uuid;

use super::Decider;
use crate::contract::{AcceptedVersions, Lane};
use crate::protocol::{Action, OPERATOR, Outcome, Payload, TaskError, Violation, code};
use crate::run::Run;
use crate::run::event::{Assignment, Event, Handoff, UnitId, Wait, WaitKind};
use crate::spec::Approve;
use crate::spec::template::{Scope, TemplateError, names_in_expression};
use crate::text::clip;

pub(super) fn template_error(key: &str, why: TemplateError) -> TaskError {
    let code = if matches!(why, TemplateError::Limit(_)) { code::LIMIT } else { code::TEMPLATE };
    TaskError::permanent(code, format!("cannot work out `{key}`: {why}"))
}

pub(in crate::run) fn reads_item(expression: &str) -> bool {
    names_in_expression(expression).is_ok_and(|names| names.iter().any(|name| name.keys()[0] == "item"))
}

impl Run {
    /// The variables of a template that sees these steps.
    pub(super) fn scope_of(&self, steps: impl Iterator<Item = usize>) -> Scope {
        let views = steps.map(|step| (self.workflow.steps[step].id.clone(), self.steps[step].view()));
        let scope = Scope::default().with("input", &self.start.input.value());
        self.with_states(scope.with("steps", &Value::Object(views.collect())))
    }

    /// The variables of a unit's templates.
    pub(super) fn scope(&self, at: UnitId) -> Scope {
        let shared =
            self.steps[at.step].scope.get_or_init(|| self.scope_of(self.graph.ancestors[at.step].iter().copied()));
        let scope = shared.clone().with("revision", &self.unit(at).revision_view());
        match self.item(at) {
            Some(item) => scope.with("item", &item),
            None => scope,
        }
    }

    fn item(&self, at: UnitId) -> Option<Value> {
        self.steps[at.step].items.as_ref()?.value().get(at.item?).cloned()
    }

    /// A handoff whose producer is the workflow or the team itself.
    fn own_handoff(&self, payload: Payload) -> Handoff {
        Handoff { payload, contract: None, producer: self.start.target.clone() }
    }

    /// The default input of a step with these `needs`: the run's input, one step's output, or an object of outputs.
    fn handoff_from(&self, needs: &[usize]) -> Handoff {
        match needs {
            [] => {
                let start = &self.start;
                // A workflow that has checked and migrated its input counts as the producer of what it passes on.
                let producer = if start.received.is_some() { &start.target } else { &start.producer };
                Handoff { payload: start.input.clone(), contract: start.contract.clone(), producer: producer.clone() }
            }
            [needed] => {
                let state = &self.steps[*needed];
                let producer = match state.units().first().and_then(|unit| unit.task) {
                    Some(task) => self.agent_of(task),
                    None => self.workflow.steps[*needed].producers().next().unwrap_or(&self.start.target),
                };
                Handoff {
                    payload: state.output(),
                    contract: state.outcome().and_then(|outcome| outcome.contract.clone()),
                    producer: producer.to_owned(),
                }
            }
            several => {
                let output =
                    |&step: &usize| (self.workflow.steps[step].id.clone(), self.steps[step].output().to_value());
                self.own_handoff(Payload::new(Value::Object(several.iter().map(output).collect())))
            }
        }
    }
}

impl Decider<'_> {
    pub(super) fn begin(&mut self, at: UnitId) {
        if let Err(error) = self.try_begin(at) {
            self.fail_unit(at, error);
        }
    }

    fn try_begin(&mut self, at: UnitId) -> Result<(), TaskError> {
        if self.run.operation(at.step).is_some() {
            return self.begin_operation(at);
        }
        let step = self.step(at);
        let unexpanded_list = if at.item.is_none() { step.for_each.clone() } else { None };
        if let Some(condition) = step.when.clone() {
            // A condition that does not read `item` is evaluated first, since it may test that the list exists.
            let is_for_each_item = unexpanded_list.is_some() && reads_item(&condition);
            let limits = &self.env.system.limits;
            if !is_for_each_item
                && !self.run.scope(at).holds(&condition, limits).map_err(|why| template_error("when", why))?
            {
                self.explain(at, format!("skipped, because `{condition}` is false"));
                self.emit(Event::Settled { at, outcome: None });
                return Ok(());
            }
        }
        if at.item.is_none()
            && let Some(note) = self.run.reuse.note(at.step)
        {
            self.explain(at, note.clone());
        }
        match unexpanded_list {
            Some(list) => self.expand(at, &list),
            None if self.step(at).agent.is_empty() => self.begin_waiting_step(at),
            None => self.assign(at),
        }
    }

    fn expand(&mut self, at: UnitId, list: &str) -> Result<(), TaskError> {
        let limits = &self.env.system.limits;
        let items = self.run.scope(at).items(list, limits).map_err(|why| template_error("for_each", why))?;
        let Some(count) = items.as_array().map(Vec::len) else {
            let why = format!("`{list}` is {}, not a list", clip(&items.to_string(), 80));
            return Err(template_error("for_each", TemplateError::Invalid(why)));
        };
        self.emit(Event::Expanded { step: at.step, items: Payload::new(items), count: Some(count) });
        Ok(())
    }

    /// Gives the unit a task, unless an earlier run's result is reused or a person must see the input first.
    pub(super) fn assign(&mut self, at: UnitId) -> Result<(), TaskError> {
        let agent = self.agent_for(at).clone();
        let mut handoff = self.handoff_for(at)?;
        if let Some(outcome) = self.run.reuse.outcome(at, &handoff, &agent) {
            if at.item.is_none() {
                self.explain(at, format!("reused the result of run {}", self.run.reuse.run_id));
            }
            self.settle(at, outcome);
            return Ok(());
        }
        let admitted = self.env.system.limits.admit(&handoff.payload);
        admitted.map_err(|why| TaskError::permanent(code::LIMIT, format!("the input {why}")))?;
        let needs_approval = self.step(at).approve == Some(Approve::Before)
            && !self.run.unit(at).input_approved
            && self.wants_approval(at, None)?;
        match self.route(&agent, &mut handoff) {
            Err(violation) => self.escalate_input(at, &agent, &handoff, violation.into()),
            Ok(_) if needs_approval => {
                let reason = format!("`{agent}` starts on this input once it is approved");
                let subject = Outcome { contract: handoff.contract, ..Outcome::complete(handoff.payload) };
                let wait = Wait::new(WaitKind::ApproveInput, Some(at), reason, subject);
                self.open_wait(Wait { producer: Some(handoff.producer), consumer: Some(agent), ..wait });
            }
            Ok(lane) => {
                if let Some(hold) = self.hold_for_delegation(at, &agent, &handoff.payload) {
                    self.hold_delegation(at, &agent, handoff, hold);
                    return Ok(());
                }
                if self.wait_for_key(at, &agent, &handoff)? {
                    return Ok(());
                }
                let name = format!("{}/{}", self.run.start.seed, self.run.tasks.len());
                let task_id = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).to_string();
                let agents = &self.env.system.agents;
                let makes_calls = |name: &str| agents.get(name).is_some_and(|agent| !agent.calls.is_empty());
                // A key must stay held until a cancelled nested run has stopped, just as if that had work to undo.
                let may_undo = self.run.plan.is_nested(&agent)
                    && (self.run.plan.may_undo(&agent, makes_calls) || !self.run.keys_over(at).is_empty())
                    && !self.env.fleet.has_old_leader();
                self.emit(Event::Assigned(Box::new(Assignment { at, task_id, agent, lane, handoff, may_undo })));
            }
        }
        Ok(())
    }

    pub(super) fn escalate_input(&mut self, at: UnitId, agent: &str, handoff: &Handoff, error: TaskError) {
        let reason = format!("from `{}` to `{agent}`, {}", handoff.producer, error.message);
        let subject = Outcome { output: handoff.payload.clone(), ..Outcome::failed(error) };
        let wait = Wait::new(WaitKind::BadInput, Some(at), reason, subject);
        self.open_wait(Wait { producer: Some(handoff.producer.clone()), consumer: Some(agent.to_owned()), ..wait });
    }

    fn agent_for(&self, at: UnitId) -> &String {
        let step = self.step(at);
        let fallback = step.fallback().filter(|_| self.run.unit(at).uses_fallback());
        fallback.and_then(|fallback| fallback.agent.as_ref()).unwrap_or(&step.agent)
    }

    /// The unit's input. The first of these that exists is used: a person's correction, a team's or a handler's
    /// choice, the `input` template, the `for_each` item, and the outputs of the steps that it needs.
    pub(super) fn handoff_for(&self, at: UnitId) -> Result<Handoff, TaskError> {
        let run = &*self.run;
        let unit = run.unit(at);
        if let Some(input) = &unit.supplied_input {
            return Ok(Handoff { payload: input.clone(), contract: None, producer: OPERATOR.to_owned() });
        }
        if let Some(input) = &unit.team_input {
            return Ok(run.own_handoff(input.clone()));
        }
        if let Some(operation) = run.operation(at.step) {
            let payload =
                if let Action::Call { input, .. } = &operation.action { input.clone() } else { Payload::default() };
            let producer = run.caller_of(at.step).unwrap_or(&run.start.target).to_owned();
            return Ok(Handoff { payload, contract: None, producer });
        }
        let step = self.step(at);
        let fallback = step.fallback().filter(|_| unit.uses_fallback());
        if let Some(template) = fallback.and_then(|fallback| fallback.input.as_ref()).or(step.input.as_ref()) {
            let input =
                run.scope(at).render(template, &self.env.system.limits).map_err(|why| template_error("input", why))?;
            return Ok(run.own_handoff(Payload::new(input)));
        }
        Ok(match run.item(at) {
            Some(item) => run.own_handoff(Payload::new(item)),
            None => run.handoff_from(&run.graph.needs[at.step]),
        })
    }

    /// Labels a handoff with a contract version that its consumer accepts, and picks the lane for that version.
    ///
    /// A label that the producer set is trusted, since the consumer checks the payload again. A version is accepted if
    /// either the manifest or a live replica says so, because during a deploy the leader may be the last to learn of
    /// it.
    fn route(&self, agent: &str, handoff: &mut Handoff) -> Result<Lane, Violation> {
        let unknown = AcceptedVersions::default();
        let accepted = self.env.system.interfaces.get(agent).map_or(&unknown, |interface| &interface.accepts);
        let lane = match &handoff.contract {
            Some(contract) if accepted.major_of(contract).is_some() || self.env.fleet.serves(agent, contract) => {
                Lane::major(contract)
            }
            Some(contract) if accepted.knows(&contract.name) => return Err(accepted.unaccepted(contract)),
            _ => match accepted.identify(&handoff.payload, |id| self.env.fleet.serves(agent, id))? {
                Some(contract) => {
                    handoff.contract = Some(contract.id.clone());
                    Lane::major(&contract.id)
                }
                None => Lane::any(),
            },
        };
        Ok(if self.run.plan.is_nested(agent) { Lane::runs(self.run.depth() + 1) } else { lane })
    }
}
