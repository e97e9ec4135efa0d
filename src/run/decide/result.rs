//! What happens to a result that has returned.
//!
//! A failure leads to another attempt, to an escalation, or to the failure of its unit. A success goes through the
//! step's `gate`, its `revise` condition and its approval, in that order, and is then accepted. Each of those checks
//! either stops the result or calls the next.

use serde_json::json;

use super::Decider;
use super::begin::template_error;
use crate::contract::Lane;
use crate::protocol::{ErrorClass, LEADER, OPERATOR, Outcome, Payload, Side, Status, TaskError, code};
use crate::run::event::{Event, UnitId, Wait, WaitKind};
use crate::run::state::step::Phase;
use crate::spec::{Approve, Exhausted};

impl Decider<'_> {
    pub(super) fn handle_result(&mut self, at: UnitId, outcome: Outcome) {
        match (outcome.task_error(), self.run.unit(at).task) {
            (Some(error), Some(task)) if outcome.suspension.is_some() => {
                self.handle_failed_suspension(at, task, error, outcome)
            }
            (Some(error), Some(task)) => self.handle_failure(at, task, error, outcome),
            // A pause has ended with a signal that breaks its schema.
            (Some(_), None) => self.escalate_output(at, outcome),
            _ if self.step(at).agent == LEADER => self.handle_completion(at, &outcome.output),
            _ => self.check_gate(at, outcome),
        }
    }

    fn handle_failure(&mut self, at: UnitId, number: usize, error: TaskError, outcome: Outcome) {
        let task = &self.run.tasks[number];
        let assignment = task.assignment.clone();
        let agent = &assignment.agent;
        if error.code == code::NEWER_CONTRACT
            && let Some(contract) = &assignment.handoff.contract
            && assignment.lane != Lane::exact(contract)
            && !self.run.plan.is_nested(agent)
        {
            let text =
                format!("a replica of `{agent}` is too old for {contract}; passing the task to one that knows it");
            self.explain(at, text);
            self.emit(Event::Postponed { task: number, until: self.env.now, lane: Some(Lane::exact(contract)) });
            self.emit(Event::Attempted { task: number });
            return;
        }
        let attempts = task.counted_attempts();
        let max_attempts = self.max_attempts(agent);
        let is_bad_input = error.violation.as_ref().is_some_and(|violation| violation.side == Side::Input);
        match error.class {
            ErrorClass::Retryable if attempts < max_attempts => {
                let pause = task.backoff();
                let again = format!("trying again in {:.1} s", pause.as_secs_f64());
                self.explain(at, format!("attempt {attempts} of {max_attempts} failed ({}); {again}", error.message));
                self.emit(Event::Postponed { task: number, until: self.env.now + pause, lane: None });
            }
            ErrorClass::ContractViolation if is_bad_input => self.escalate_input(at, agent, &assignment.handoff, error),
            ErrorClass::ContractViolation => self.escalate_output(at, Outcome { error: Some(error), ..outcome }),
            ErrorClass::Retryable | ErrorClass::Permanent => self.fail_unit(at, error),
        }
    }

    /// A nested run gets one attempt, since its own steps have their retries.
    fn max_attempts(&self, agent: &str) -> u32 {
        match (self.run.plan.agents.get(agent), self.run.team()) {
            (Some(policy), _) => policy.max_attempts,
            (None, Some(team)) if agent == LEADER => team.policy.max_attempts,
            (None, _) => 1,
        }
    }

    fn check_gate(&mut self, at: UnitId, mut outcome: Outcome) {
        let Some(gate) = self.step(at).gate.clone() else { return self.check_revise(at, outcome) };
        if outcome.confidence >= gate.retry_below {
            if outcome.confidence >= gate.caveat_below {
                let text = match outcome.stated_confidence() {
                    Some(confidence) => format!("confidence {} passes the gate", round_down(confidence)),
                    None => "it states no doubt, and passes the gate".to_owned(),
                };
                self.explain(at, text);
            } else {
                let reason = describe_low_confidence(&outcome, gate.caveat_below);
                self.add_caveat(at, &mut outcome, &reason);
            }
            return self.check_revise(at, outcome);
        }

        let earlier = &self.run.unit(at).low_confidence_results;
        if earlier.len() < gate.retries as usize {
            let with = match gate.fallback.as_ref().map(|fallback| &fallback.agent) {
                Some(Some(agent)) => format!(" with `{agent}`"),
                Some(None) => " with the fallback input".to_owned(),
                None => String::new(),
            };
            self.explain(at, format!("{}; trying again{with}", describe_low_confidence(&outcome, gate.retry_below)));
            return self.emit(Event::Reopened { at, doubted: true, input: None });
        }

        // The retries are used up, so `exhausted` decides about the best result of them all.
        let mut best = outcome;
        for other in earlier {
            if other.confidence > best.confidence {
                best = other.clone();
            }
        }
        let reason = format!("{} after {} tries", describe_low_confidence(&best, gate.retry_below), earlier.len() + 1);
        match gate.exhausted {
            Exhausted::Fail => self.halt(at, code::LOW_CONFIDENCE, &reason),
            Exhausted::Escalate => self.ask_about_output(at, WaitKind::LowConfidence, reason, best),
            Exhausted::Continue => {
                best.status = Status::Partial;
                self.add_caveat(at, &mut best, &reason);
                self.check_revise(at, best);
            }
        }
    }

    pub(super) fn check_revise(&mut self, at: UnitId, mut outcome: Outcome) {
        let Some(revise) = self.step(at).revise.clone() else { return self.check_approval(at, outcome) };
        let Some(condition) = &revise.condition else { return self.check_approval(at, outcome) };
        let scope =
            self.run.scope(at).with("output", &outcome.output.value()).with("confidence", &json!(outcome.confidence));
        let rounds = self.run.unit(at).rounds;
        match scope.holds(condition, &self.env.system.limits) {
            Err(why) => self.fail_unit(at, template_error("revise.while", why)),
            Ok(false) => {
                self.explain(at, format!("no revision, because `{condition}` is false"));
                self.check_approval(at, outcome);
            }
            Ok(true) if rounds < revise.max => self.start_revision(at, outcome.output, &format!("`{condition}` holds")),
            Ok(true) => {
                let reason = format!("`{condition}` still holds after {rounds} revisions");
                match revise.exhausted {
                    Exhausted::Fail => self.halt(at, code::EXHAUSTED, &reason),
                    Exhausted::Escalate => self.ask_about_output(at, WaitKind::RevisionsExhausted, reason, outcome),
                    Exhausted::Continue => {
                        outcome.status = Status::Partial;
                        self.add_caveat(at, &mut outcome, &reason);
                        self.check_approval(at, outcome);
                    }
                }
            }
        }
    }

    /// Asks for approval if the step needs it, and otherwise accepts the outcome.
    pub(super) fn check_approval(&mut self, at: UnitId, outcome: Outcome) {
        if self.step(at).approve == Some(Approve::After) {
            match self.wants_approval(at, Some(&outcome)) {
                Ok(true) => {
                    let reason = format!("the output of `{}` needs approval", self.producer(at));
                    return self.ask_about_output(at, WaitKind::ApproveOutput, reason, outcome);
                }
                Ok(false) => {}
                Err(error) => return self.fail_unit(at, error),
            }
        }
        match &self.run.unit(at).phase {
            Phase::Returned(returned) if **returned == outcome => self.emit(Event::Accepted { at }),
            _ => self.settle(at, outcome),
        }
    }

    /// Evaluates the step's `approve_when`. `outcome` is the result to approve, if the step has it already.
    pub(super) fn wants_approval(&mut self, at: UnitId, outcome: Option<&Outcome>) -> Result<bool, TaskError> {
        let Some(condition) = self.step(at).approve_when.clone() else { return Ok(true) };
        let mut scope = self.run.scope(at);
        if let Some(outcome) = outcome {
            scope = scope.with("output", &outcome.output.value()).with("confidence", &json!(outcome.confidence));
        }
        let holds =
            scope.holds(&condition, &self.env.system.limits).map_err(|why| template_error("approve_when", why))?;
        if !holds {
            self.explain(at, format!("no approval is needed, because `{condition}` is false"));
        }
        Ok(holds)
    }

    pub fn escalate_output(&mut self, at: UnitId, subject: Outcome) {
        let why = subject.error.as_ref().map_or("", |error| &error.message);
        let reason = format!("from `{}`, {why}", self.producer(at));
        let is_of_operation = subject.error.as_ref().is_some_and(|error| error.code == code::UNREADABLE_RESULT);
        let kind = if is_of_operation { WaitKind::UnreadableResult } else { WaitKind::BadOutput };
        self.ask_about_output(at, kind, reason, subject);
    }

    pub(super) fn ask_about_output(&mut self, at: UnitId, kind: WaitKind, reason: String, subject: Outcome) {
        let later = self.run.own_steps.iter().filter(|step| self.run.graph.needs[**step].contains(&at.step));
        let agents = later.map(|step| self.run.workflow.steps[*step].agent.as_str()).filter(|agent| !agent.is_empty());
        let consumers: Vec<&str> = agents.chain(self.run.caller_of(at.step)).collect();
        let consumer = Some(consumers.join(", ")).filter(|names| !names.is_empty());
        let producer = Some(self.producer(at).to_owned());
        let schema = self.run.unit(at).schema.clone();
        self.open_wait(Wait { producer, consumer, schema, ..Wait::new(kind, Some(at), reason, subject) });
    }

    /// Who made the unit's output. An answer of a team's model counts as the team's, and a signal or an answer as
    /// the operator's.
    pub(super) fn producer(&self, at: UnitId) -> &str {
        let agent = self.run.unit(at).task.map_or(self.step(at).agent.as_str(), |task| self.run.agent_of(task));
        match agent {
            LEADER => &self.run.start.target,
            "" => OPERATOR,
            agent => agent,
        }
    }

    pub(super) fn add_caveat(&mut self, at: UnitId, outcome: &mut Outcome, reason: &str) {
        self.explain(at, format!("{reason}; going on with a caveat"));
        let item = at.item.map(|item| format!("[{item}]")).unwrap_or_default();
        outcome.caveats.push(format!("{}{item}: {reason}", self.step(at).id));
    }

    /// Fails the unit, and says why among the run's decisions.
    fn halt(&mut self, at: UnitId, code: &str, reason: &str) {
        self.explain(at, format!("{reason}; halting"));
        self.fail_unit(at, TaskError::permanent(code, reason));
    }

    pub(super) fn start_revision(&mut self, at: UnitId, feedback: Payload, why: &str) {
        let step = self.step(at);
        let from = step.revise.as_ref().and_then(|revise| revise.from.as_ref()).unwrap_or(&step.id);
        self.explain(at, format!("{why}; revision {} goes back to `{from}`", self.run.unit(at).rounds + 1));
        self.emit(Event::Revised { at, feedback });
    }
}

fn describe_low_confidence(outcome: &Outcome, threshold: f64) -> String {
    format!("confidence {} is below {threshold}", round_down(outcome.confidence))
}

/// Rounds down to three decimals, so that a confidence just under a threshold is not shown as the threshold itself.
fn round_down(confidence: f64) -> f64 {
    (confidence * 1000.0 + 1e-9).floor() / 1000.0
}
