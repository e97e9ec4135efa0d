//! The decisions that differ in a replay: operations are answered from the recording, and nothing is escalated.

use super::Decider;
use crate::protocol::{Action, Outcome, Payload, TaskError, code};
use crate::run::RunStatus;
use crate::run::event::{Event, UnitId, Wait, WaitKind};
use crate::run::replay::{Call, UNRECORDED};
use crate::run::state::operations::Origin;
use crate::spec::Kind;

/// A handler that catches every failure and tries again would otherwise go on until `limits.operations`.
const MAX_UNRECORDED: usize = 20;

impl Decider<'_> {
    /// Ends an operation of the handler that is replayed. Returns false if the operation is to be carried out.
    ///
    /// A `first` is answered as a whole, when any of its contenders is about to begin.
    pub(super) fn answer_from_recording(&mut self, step: usize) -> bool {
        let Some(asked) = self.asked_by_replayed_handler(step) else { return false };
        let Some(playback) = &self.run.playback else { return false };
        let operation = &self.run.operations.by_step[&asked];
        let call = Call::of_operation(&operation.name, &operation.action);
        if matches!(operation.action, Action::Sleep { .. }) {
            self.explain(UnitId::of(step), "a replay does not sleep");
            self.recall(step, None, Outcome::complete(Payload::default()), false);
        } else if let Some((position, recorded)) = playback.find(&call) {
            let winner = recorded.winner.and_then(|winner| self.run.contenders(asked).nth(winner)).unwrap_or(step);
            let agent = self.env.system.agents.get(&self.run.start.target);
            let is_model_agent = agent.is_some_and(|agent| matches!(agent.kind, Kind::Model(_)));
            let timed_out = recorded.timed_out;
            let outcome = match self.check_is_allowed(winner) {
                Ok(()) => recorded.outcome(&call, !is_model_agent),
                Err(error) => Outcome::failed(error),
            };
            self.explain(UnitId::of(winner), "answered from the recording");
            self.recall(winner, Some(position), outcome, timed_out);
        } else if self.run.start.replay.as_ref().is_some_and(|replay| replay.live) {
            return false;
        } else if playback.unrecorded < MAX_UNRECORDED {
            self.recall(step, None, Outcome::failed(call.unrecorded()), false);
        } else {
            let cause = format!("the handler has asked for over {MAX_UNRECORDED} things that have no recording");
            self.end_run(RunStatus::Failed, TaskError::permanent(UNRECORDED, cause));
        }
        true
    }

    /// The step of the operation that the replayed handler has asked for: this one, or the `first` around it.
    fn asked_by_replayed_handler(&self, step: usize) -> Option<usize> {
        self.run.playback.as_ref()?;
        match self.run.operation(step)?.origin {
            Origin::First { step } => self.asked_by_replayed_handler(step),
            Origin::Handler { task, .. } => {
                self.run.operation(self.run.tasks[task].assignment.at.step).is_none().then_some(step)
            }
            Origin::Undo => None,
        }
    }

    /// A call that today's manifest forbids fails in a replay as it would after the deploy.
    fn check_is_allowed(&self, step: usize) -> Result<(), TaskError> {
        match &self.run.operations.by_step[&step].action {
            Action::Call { target, undo, .. } => self.check_may_call(UnitId::of(step), target, undo.as_deref()),
            _ => Ok(()),
        }
    }

    fn recall(&mut self, step: usize, call: Option<usize>, outcome: Outcome, timed_out: bool) {
        self.emit(Event::Recalled { at: UnitId::of(step), call, outcome: Box::new(outcome), timed_out });
    }

    /// An escalation of a replay would reach the people who look after the real runs.
    pub(super) fn fail_instead_of_escalating(&mut self, wait: Wait) {
        let code = match wait.kind {
            WaitKind::LowConfidence => code::LOW_CONFIDENCE,
            WaitKind::RevisionsExhausted => code::EXHAUSTED,
            WaitKind::ChangedOperation => code::CHANGED_OPERATION,
            _ => code::CONTRACT,
        };
        let error = TaskError::permanent(code, &wait.reason);
        match wait.at {
            Some(at) if self.run.is_undo(at.step) => self.settle(at, Outcome::failed(error)),
            Some(at) => self.fail_unit(at, error),
            None => self.end_run(RunStatus::Failed, error),
        }
    }
}
