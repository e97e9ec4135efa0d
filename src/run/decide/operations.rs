//! Decisions about handlers that ask for operations: taking their requests, starting the operations, and what follows
//! when a handler is suspended or asks for something else than it did before.

use std::time::Duration;

use serde_json::json;

use super::Decider;
use super::pause::PauseRequest;
use crate::protocol::{Action, EDITION_OF_APPROVED_CALLS, OperationRequest, Outcome, Payload, TaskError, code};
use crate::run::RunStatus;
use crate::run::event::{Event, PauseKind, UnitId, WaitKind};
use crate::run::state::operations::Origin;
use crate::run::state::step::Phase;
use crate::spec::Hold;
use crate::text::clip;

/// After this many suspensions in a row in which a handler has heard from no leader, it is resumed only after a pause.
const MAX_FRUITLESS_SUSPENSIONS: u32 = 3;

impl Decider<'_> {
    /// Logs the operations that are new. A request that is ignored comes again, once its replica has read the journal.
    pub(super) fn handle_requests(&mut self, task: usize, requests: Vec<OperationRequest>) {
        for request in requests {
            let state = &self.run.tasks[task];
            if state.stop.is_some() || !self.has_payloads || self.env.fleet.has_leader_before(request.action.edition())
            {
                return;
            }
            let journal = state.journal.as_deref();
            let is_known = journal.is_some_and(|journal| journal.step_of(&request.id).is_some());
            if is_known || request.ordinal != journal.map_or(0, |journal| journal.count_named(&request.name)) {
                continue;
            }
            if let Err(error) = self.check_request(task, &request) {
                return self.end_run(RunStatus::Failed, error);
            }
            let step = self.run.steps.len();
            self.emit(Event::Requested { task, request: Box::new(request) });
            self.begin_contenders_that_may_win_at_once(step);
        }
    }

    fn check_request(&self, task: usize, request: &OperationRequest) -> Result<(), TaskError> {
        let asked = || format!("`{}` asked for `{}`", self.run.agent_of(task), clip(&request.name, 128));
        let invalid = |why: &str| TaskError::permanent(code::INVALID_OPERATION, format!("{}, but {why}", asked()));
        request.action.check(&request.name).map_err(|why| invalid(&why))?;
        if request.id.len().max(request.subject.len()) > 128 {
            return Err(invalid("its id or its subject has over 128 bytes"));
        }
        let limit = self.env.system.limits.operations;
        if self.run.operations.by_step.len() >= limit && self.run.ending.is_none() {
            let cause = format!("{}, but a run may have only {limit} operations (`limits.operations`)", asked());
            return Err(TaskError::permanent(code::LIMIT, format!("{cause}; raise the limit and retry the run")));
        }
        Ok(())
    }

    /// Starts the waits of a `first`, and what a retry reuses, before its calls. If one of those ends at once, no call
    /// is made for nothing.
    fn begin_contenders_that_may_win_at_once(&mut self, first: usize) {
        for step in self.run.contenders(first) {
            let operation = &self.run.operations.by_step[&step];
            let is_reused = self.run.reuse.operation_outcome(&operation.reuse_key).is_some();
            let is_call = matches!(operation.action, Action::Call { .. });
            if (is_reused || !is_call) && matches!(self.run.unit(UnitId::of(step)).phase, Phase::New) {
                self.begin(UnitId::of(step));
            }
        }
    }

    pub(super) fn begin_operation(&mut self, at: UnitId) -> Result<(), TaskError> {
        if self.answer_from_recording(at.step) {
            return Ok(());
        }
        let operation = &self.run.operations.by_step[&at.step];
        if let Some(outcome) = self.run.reuse.operation_outcome(&operation.reuse_key).cloned() {
            self.explain(at, format!("reused the result of run {}", self.run.reuse.run_id));
            self.settle(at, outcome);
            return Ok(());
        }
        let millis = |millis: Option<u64>| millis.map(Duration::from_millis);
        let request = match operation.action.clone() {
            Action::Call { target, undo, .. } => {
                self.check_call(at, &target, undo.as_deref())?;
                return self.assign(at);
            }
            Action::Sleep { duration_ms } => PauseRequest::new(PauseKind::Sleep, millis(Some(duration_ms))),
            Action::WaitFor { schema, timeout_ms } => PauseRequest {
                schema,
                ..PauseRequest::new(PauseKind::Signal(operation.name.clone()), millis(timeout_ms))
            },
            Action::Ask { question, show, schema, timeout_ms } => {
                PauseRequest { schema, question, show, ..PauseRequest::new(PauseKind::Question, millis(timeout_ms)) }
            }
            Action::Approve { tool, arguments, schema, doubt } => {
                self.hold_tool_call(at, &tool, arguments, schema, Hold { doubt });
                return Ok(());
            }
            Action::First { .. } => unreachable!("a `first` is paused from its start"),
        };
        self.pause(at, request)
    }

    /// Checks a call against the leader's current manifest, and adds its target to the run's plan if that is new.
    fn check_call(&mut self, at: UnitId, target: &str, undo: Option<&str>) -> Result<(), TaskError> {
        let system = self.env.system;
        self.check_may_call(at, target, undo)?;
        if self.run.tokens_left() == Some(0) {
            return Err(TaskError::permanent(code::BUDGET, "the run's `token_budget` is used up"));
        }
        for name in [target].into_iter().chain(undo) {
            if !self.run.plan.has(name) {
                let plan = self.env.fleet.pin_plan(system, name);
                let plan = plan.map_err(|error| TaskError::permanent(code::REFUSED, error.message()))?;
                self.emit(Event::Planned { plan: Payload::of(&plan) });
            }
        }
        let nesting = system.limits.nesting;
        if self.run.plan.is_nested(target) && self.run.depth() >= nesting && !self.run.is_undo(at.step) {
            let message = format!("`{target}` would nest runs deeper than `limits.nesting`, which is {nesting}");
            return Err(TaskError::permanent(code::LIMIT, message));
        }
        Ok(())
    }

    pub(super) fn check_may_call(&self, at: UnitId, target: &str, undo: Option<&str>) -> Result<(), TaskError> {
        let Some(caller) = self.run.caller_of(at.step) else { return Ok(()) };
        let allowed = self.env.system.agents.get(caller).map_or(&[][..], |agent| &agent.calls);
        if let Some(name) = [target].into_iter().chain(undo).find(|name| allowed.iter().all(|known| known != name)) {
            let cause = format!("`{caller}` may not call `{}`", clip(name, 80));
            let remedy = format!("add it to the `calls` of `{caller}`, and deploy that manifest to the leader");
            return Err(TaskError::permanent(code::REFUSED, format!("{cause}; {remedy}")));
        }
        Ok(())
    }

    /// Logs a result. A suspension is logged as such, and so counts as no attempt.
    pub(super) fn record_result(&mut self, task: usize, mut outcome: Box<Outcome>, message_id: String) {
        if let Some(suspension) = outcome.suspension.clone() {
            let state = &self.run.tasks[task];
            let is_stuck = state.journal.as_ref().is_some_and(|journal| {
                journal.is_fruitless(&suspension) && journal.fruitless_suspensions >= MAX_FRUITLESS_SUSPENSIONS
            });
            let error = if state.stop.is_some() {
                TaskError::permanent(code::CANCELLED, self.run.cancellation(task).reason)
            } else if suspension.changed.is_some() {
                TaskError::permanent(code::CHANGED_OPERATION, "a replay of the handler asked for something else")
            } else if (suspension.unconfirmed && self.env.fleet.has_old_leader())
                || (is_stuck && self.env.fleet.has_leader_before(EDITION_OF_APPROVED_CALLS))
            {
                TaskError::retryable(code::SUSPENDED, "its operations wait until every leader has been upgraded")
            } else if is_stuck {
                let remedy = "if the broker has permissions, write them again with `muster deploy`";
                TaskError::retryable(code::SUSPENDED, format!("its replica hears nothing of its operations; {remedy}"))
            } else {
                return self.emit(Event::Suspended { task, suspension, usage: outcome.metadata.usage });
            };
            *outcome = Outcome {
                output: outcome.output,
                metadata: outcome.metadata,
                suspension: Some(suspension),
                ..Outcome::failed(error)
            };
        }
        self.emit(Event::Returned { task, outcome, message_id });
    }

    /// Handles a suspension that [`Self::record_result`] has logged as a failed attempt.
    pub(super) fn handle_failed_suspension(&mut self, at: UnitId, task: usize, error: TaskError, outcome: Outcome) {
        let changed = outcome.suspension.as_ref().and_then(|suspension| suspension.changed.as_ref());
        let recorded = changed.and_then(|id| self.run.tasks[task].journal.as_ref()?.step_of(id));
        let Some(recorded) = recorded.and_then(|step| self.run.operation(step)) else {
            self.explain(at, error.message);
            let until = self.env.now + self.env.system.limits.lease.0 * 4;
            // Naming the lane keeps the attempt from counting.
            return self.emit(Event::Postponed {
                task,
                until,
                lane: Some(self.run.tasks[task].assignment.lane.clone()),
            });
        };
        let reason = format!(
            "`{}` has asked for `{}` again, but not for the same thing; a handler starts from its top after each \
             suspension, so put times and random values into `once`, and give changed operations new names",
            self.run.agent_of(task),
            recorded.name
        );
        let both =
            json!({"name": recorded.name, "recorded": recorded.action.describe(None), "asked": outcome.output.value()});
        let subject = Outcome { output: Payload::new(both), error: None, ..outcome };
        self.ask_about_output(at, WaitKind::ChangedOperation, reason, subject);
    }

    /// The task of a unit whose handler has operations, and may go on with them.
    pub(super) fn resumable_task(&self, at: UnitId) -> Option<usize> {
        let has_journal = |task: &usize| self.run.tasks[*task].journal.as_ref().is_some_and(|journal| !journal.is_over);
        self.run.unit(at).task.filter(has_journal)
    }
}

impl crate::run::Run {
    /// The agent whose handler has asked for an operation. An undo has none.
    pub(in crate::run) fn caller_of(&self, step: usize) -> Option<&str> {
        match self.operation(step)?.origin {
            Origin::Handler { task, .. } => Some(self.agent_of(task)),
            Origin::First { step } => self.caller_of(step),
            Origin::Undo => None,
        }
    }
}
