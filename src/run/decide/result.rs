//! What becomes of a result: another attempt, the gate, the revise loop, a person, or acceptance, in that order.

use serde_json::json;

use super::Decider;
use super::begin::template_fault;
use crate::contract::Lane;
use crate::protocol::{Answer, ErrorClass, LEADER, Outcome, Payload, Ruling, Side, Status, TaskError, code};
use crate::run::event::{At, Event, Wait, WaitKind};
use crate::spec::{Approve, Exhausted};

impl Decider<'_> {
    pub fn judge(&mut self, at: At, outcome: Outcome) {
        match (outcome.fault(), self.run.unit(at).task) {
            (Some(fault), Some(task)) => self.recover(at, task, fault, outcome),
            _ if self.step(at).agent == LEADER => self.deliberate(at, &outcome.output),
            _ => self.gate(at, outcome),
        }
    }

    fn recover(&mut self, at: At, number: usize, fault: TaskError, outcome: Outcome) {
        let task = &self.run.tasks[number];
        let (assignment, counted) = (task.assignment.clone(), task.attempt - task.excused);
        let agent = &assignment.agent;
        let policy =
            self.run.plan.agents.get(agent).or(self.run.team().filter(|_| agent == LEADER).map(|team| &team.policy));
        let most = policy.map_or(1, |policy| policy.max_attempts);
        let newer = assignment.handoff.contract.as_ref().filter(|label| {
            fault.code == code::NEWER_CONTRACT
                && assignment.lane != Lane::exact(label)
                && !self.run.plan.is_nested(agent)
        });
        match (fault.class, newer) {
            (_, Some(label)) => {
                self.say(
                    at,
                    format!("a replica of `{agent}` is too old for {label}; passing the task to one that knows it"),
                );
                self.emit(Event::Postponed { task: number, until: self.env.now, lane: Some(Lane::exact(label)) });
                self.emit(Event::Attempted { task: number });
            }
            (ErrorClass::Retryable, _) if counted < most => {
                let pause = task.backoff();
                let again = format!("trying again in {:.1} s", pause.as_secs_f64());
                self.say(at, format!("attempt {counted} of {most} failed ({}); {again}", fault.message));
                self.emit(Event::Postponed { task: number, until: self.env.now + pause, lane: None });
            }
            (ErrorClass::ContractViolation, _) if fault.violation.as_ref().is_some_and(|v| v.side == Side::Input) => {
                self.escalate_input(at, agent, &assignment.handoff, fault);
            }
            (ErrorClass::ContractViolation, _) => self.escalate_output(at, Outcome { error: Some(fault), ..outcome }),
            (ErrorClass::Retryable | ErrorClass::Permanent, _) => self.fail(at, fault),
        }
    }

    pub fn escalate_output(&mut self, at: At, subject: Outcome) {
        let why = subject.error.as_ref().map_or("", |fault| &fault.message);
        let reason = format!("from `{}`, {why}", self.producer(at));
        self.ask_about(at, WaitKind::BadOutput, reason, subject);
    }

    fn ask_about(&mut self, at: At, kind: WaitKind, reason: String, subject: Outcome) {
        let needs_it = |(step, needs): (usize, &Vec<usize>)| needs.contains(&at.step).then_some(step);
        let consumers = self.run.graph.needs.iter().enumerate().filter_map(needs_it);
        let consumers: Vec<&str> = consumers.map(|step| self.run.workflow.steps[step].agent.as_str()).collect();
        let consumer = Some(consumers.join(", ")).filter(|names| !names.is_empty());
        self.ask(Wait { kind, at: Some(at), reason, producer: Some(self.producer(at).to_owned()), consumer, subject });
    }

    fn producer(&self, at: At) -> &str {
        let agent = self.run.unit(at).task.map_or(&self.step(at).agent, |task| &self.run.tasks[task].assignment.agent);
        if agent == LEADER { &self.run.start.target } else { agent }
    }

    fn gate(&mut self, at: At, mut outcome: Outcome) {
        let Some(gate) = self.step(at).gate.clone() else { return self.review(at, outcome) };
        let doubted = &self.run.unit(at).doubted;
        let below =
            |outcome: &Outcome, bound: f64| format!("confidence {} is below {bound}", brief(outcome.confidence));
        if outcome.confidence >= gate.retry_below && outcome.confidence >= gate.caveat_below {
            self.say(at, format!("confidence {} passes the gate", brief(outcome.confidence)));
        } else if outcome.confidence >= gate.retry_below {
            self.caveat(at, &mut outcome, |outcome| below(outcome, gate.caveat_below));
        } else if doubted.len() < gate.retries as usize {
            let with = match &gate.fallback {
                Some(fallback) => fallback
                    .agent
                    .as_ref()
                    .map_or(" with the fallback input".to_owned(), |agent| format!(" with `{agent}`")),
                None => String::new(),
            };
            self.say(at, format!("{}; trying again{with}", below(&outcome, gate.retry_below)));
            return self.emit(Event::Reopened { at, doubted: true, input: None });
        } else {
            outcome = doubted
                .iter()
                .fold(outcome, |best, other| if other.confidence > best.confidence { other.clone() } else { best });
            let reason = format!("{} after {} tries", below(&outcome, gate.retry_below), doubted.len() + 1);
            match gate.exhausted {
                Exhausted::Fail => return self.halt(at, code::LOW_CONFIDENCE, &reason),
                Exhausted::Escalate => return self.ask_about(at, WaitKind::LowConfidence, reason, outcome),
                Exhausted::Continue => {
                    outcome.status = Status::Partial;
                    self.caveat(at, &mut outcome, |_| reason);
                }
            }
        }
        self.review(at, outcome);
    }

    fn review(&mut self, at: At, mut outcome: Outcome) {
        let revise = self.step(at).revise.clone();
        if let Some((revise, condition)) = revise.as_ref().and_then(|revise| Some((revise, revise.condition.as_ref()?)))
        {
            let scope = self
                .run
                .scope(at)
                .with("output", &outcome.output.value())
                .with("confidence", &json!(outcome.confidence));
            match scope.holds(condition, &self.env.system.limits) {
                Err(why) => return self.fail(at, template_fault("revise.while", why)),
                Ok(false) => self.say(at, format!("no revision, because `{condition}` is false")),
                Ok(true) if self.run.unit(at).rounds < revise.max => {
                    return self.send_back(at, outcome.output, &format!("`{condition}` holds"));
                }
                Ok(true) => {
                    let reason = format!("`{condition}` still holds after {} revisions", self.run.unit(at).rounds);
                    match revise.exhausted {
                        Exhausted::Fail => return self.halt(at, code::EXHAUSTED, &reason),
                        Exhausted::Escalate => {
                            return self.ask_about(at, WaitKind::RevisionsExhausted, reason, outcome);
                        }
                        Exhausted::Continue => {
                            outcome.status = Status::Partial;
                            self.caveat(at, &mut outcome, |_| reason);
                        }
                    }
                }
            }
        }
        self.sign_off(at, outcome);
    }

    fn sign_off(&mut self, at: At, outcome: Outcome) {
        if self.step(at).approve == Some(Approve::After) {
            let reason = format!("the output of `{}` needs approval", self.producer(at));
            return self.ask_about(at, WaitKind::ApproveOutput, reason, outcome);
        }
        match &self.run.unit(at).phase {
            crate::run::state::step::Phase::Returned(returned) if **returned == outcome => {
                self.emit(Event::Accepted { at })
            }
            _ => self.settle(at, Some(outcome)),
        }
    }

    fn caveat(&mut self, at: At, outcome: &mut Outcome, reason: impl FnOnce(&Outcome) -> String) {
        let reason = reason(outcome);
        self.say(at, format!("{reason}; going on with a caveat"));
        let item = at.item.map(|item| format!("[{item}]")).unwrap_or_default();
        outcome.caveats.push(format!("{}{item}: {reason}", self.step(at).id));
    }

    fn halt(&mut self, at: At, code: &str, reason: &str) {
        self.say(at, format!("{reason}; halting"));
        self.fail(at, TaskError::permanent(code, reason));
    }

    fn send_back(&mut self, at: At, feedback: Payload, why: &str) {
        let step = self.step(at);
        let from = step.revise.as_ref().and_then(|revise| revise.from.as_ref()).unwrap_or(&step.id);
        self.say(at, format!("{why}; revision {} goes back to `{from}`", self.run.unit(at).rounds + 1));
        self.emit(Event::Revised { at, feedback });
    }

    /// Logs an answer, or why it has no effect.
    pub fn hear(&mut self, answer: Box<Answer>) {
        let question = self.run.waits.get(answer.wait as usize);
        let at = question.and_then(|question| question.wait.at);
        let verb = match answer.ruling {
            Ruling::Approve => "approved it",
            Ruling::Reject => "rejected it",
            Ruling::Retry => "asked for a retry",
            Ruling::Supply => "supplied a payload",
            Ruling::Fail => "failed the run",
        };
        let reason = answer.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let text = format!("{} {verb}{reason}", answer.by);
        match question.filter(|question| question.answer.is_none() && self.run.ending.is_none()) {
            Some(question) if question.wait.kind.allows(&answer) => {
                self.say(at, text);
                self.emit(Event::Answered(answer));
            }
            Some(_) => self.say(at, format!("{text} (no effect: that does not settle this kind of wait)")),
            None => self.say(at, format!("{text} (no effect: nothing waits for that answer)")),
        }
    }

    pub fn obey(&mut self, at: At, wait: usize) {
        let question = &self.run.waits[wait];
        let (Wait { kind, reason, subject, .. }, Some(answer)) = (question.wait.clone(), question.answer.clone())
        else {
            unreachable!("a unit is `Answered` only once its wait has an answer");
        };
        match (answer.ruling, kind) {
            (Ruling::Fail, _) => self.end(crate::run::RunStatus::Failed, given_up(&answer, &reason)),
            (Ruling::Reject, _) => self.reject(at, kind, &answer, subject),
            (Ruling::Retry, WaitKind::RevisionsExhausted) => {
                self.send_back(at, subject.output, "one more round was asked for")
            }
            (Ruling::Retry, _) | (_, WaitKind::ApproveInput | WaitKind::BadInput) => {
                self.emit(Event::Reopened { at, doubted: kind == WaitKind::LowConfidence, input: answer.payload });
            }
            (Ruling::Supply, _) => self.take_supplied(at, answer.payload.unwrap_or_default(), subject),
            (Ruling::Approve, WaitKind::LowConfidence) => {
                let mut outcome = subject;
                self.caveat(at, &mut outcome, |_| reason);
                self.review(at, outcome);
            }
            (Ruling::Approve, _) => self.settle(at, Some(subject)),
        }
    }

    fn reject(&mut self, at: At, kind: WaitKind, answer: &Answer, subject: Outcome) {
        let reason = answer.reason.clone().unwrap_or_default();
        let rejected = format!("{} rejected it: {reason}", answer.by);
        match self.step(at).revise.clone() {
            Some(revise) if self.run.unit(at).rounds < revise.max => {
                self.send_back(at, Payload::new(reason.into()), "rejected")
            }
            // With `continue`, the run would go on with what a person has just refused.
            Some(revise) if revise.exhausted == Exhausted::Escalate && kind == WaitKind::ApproveOutput => {
                self.ask_about(
                    at,
                    WaitKind::RevisionsExhausted,
                    format!("no revision is left, and {rejected}"),
                    subject,
                );
            }
            _ => self.fail(at, TaskError::permanent(code::REJECTED, rejected)),
        }
    }

    /// A person's payload stands in for the output. It is held to the contract like the agent's own.
    fn take_supplied(&mut self, at: At, output: Payload, refused: Outcome) {
        let system = self.env.system;
        let broken = refused.error.as_ref().and_then(|fault| fault.violation.as_ref()?.contract.as_ref());
        let declared = system.ports.get(self.producer(at)).and_then(|ports| ports.produces.as_ref());
        let contract = broken.and_then(|id| system.catalog.get(id)).or(declared);
        let outcome =
            Outcome { sources: refused.sources, contract: contract.map(|c| c.id.clone()), ..Outcome::complete(output) };
        match contract.map_or(Ok(()), |contract| contract.check(Side::Output, &outcome.output.value())) {
            Ok(()) => self.sign_off(at, outcome),
            Err(violation) => self.escalate_output(at, Outcome { error: Some(violation.into()), ..outcome }),
        }
    }
}

impl WaitKind {
    pub fn allows(self, answer: &Answer) -> bool {
        let fits = match answer.ruling {
            Ruling::Approve => !self.is_violation(),
            Ruling::Reject => self.is_approval(),
            Ruling::Retry | Ruling::Supply | Ruling::Fail => !self.is_approval(),
        };
        fits && answer.payload.is_some() == (answer.ruling == Ruling::Supply)
    }
}

pub(super) fn given_up(answer: &Answer, wait: &str) -> TaskError {
    let reason = answer.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    TaskError::permanent(code::REJECTED, format!("{} failed the run{reason}: {wait}", answer.by))
}

/// Rounds down, so that a confidence just under a bound does not read as the bound itself.
fn brief(confidence: f64) -> f64 {
    (confidence * 1000.0 + 1e-9).floor() / 1000.0
}
