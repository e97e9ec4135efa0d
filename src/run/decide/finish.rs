//! Finishing a run whose steps are all done: its output, its combined outcome, and the check of its contract.

use super::Decider;
use super::answer::failed_by_person;
use super::begin::template_error;
use crate::protocol::{ContractId, Outcome, Payload, Ruling, Side, Status, TaskError, code};
use crate::run::RunStatus;
use crate::run::event::{Event, Wait, WaitKind};
use crate::run::state::step::combine;

impl Decider<'_> {
    pub(super) fn finish(&mut self) {
        if let Err(error) = self.try_finish() {
            self.end_run(RunStatus::Failed, error);
        }
    }

    fn try_finish(&mut self) -> Result<(), TaskError> {
        // A wait that belongs to no unit is about an output of the run that broke its contract.
        let mut supplied = None;
        if let Some(state) = self.run.waits.last().filter(|state| state.wait.at.is_none()) {
            let Some(answer) = &state.answer else { return Ok(()) };
            if answer.ruling == Ruling::Fail {
                return Err(failed_by_person(answer, &state.wait.reason));
            }
            supplied = answer.payload.clone();
        }
        let (output, contract) = match supplied {
            Some(supplied) => (supplied, None),
            None => self.run_output()?,
        };
        let admitted = self.env.system.limits.admit(&output);
        admitted.map_err(|why| TaskError::permanent(code::LIMIT, format!("the output {why}")))?;
        let outcome = Outcome { contract, ..self.combine_steps(output) };
        self.check_run_contract(outcome);
        Ok(())
    }

    /// Renders the workflow's `output`. Without one, the output is that of the last step that was not skipped.
    fn run_output(&self) -> Result<(Payload, Option<ContractId>), TaskError> {
        let run = &*self.run;
        if let Some(template) = &run.workflow.output {
            let rendered = run.scope_of(run.own_steps.iter().copied()).render(template, &self.env.system.limits);
            return Ok((Payload::new(rendered.map_err(|why| template_error("output", why))?), None));
        }
        let last = run.own_steps.iter().rev().find_map(|step| run.steps[*step].outcome());
        Ok(last.map(|last| (last.output.clone(), last.contract.clone())).unwrap_or_default())
    }

    fn combine_steps(&self, output: Payload) -> Outcome {
        let run = &*self.run;
        let mut parts = Vec::new();
        let mut member_failures = Vec::new();
        let mut of_calls = Vec::new();
        for (index, (step, state)) in run.workflow.steps.iter().zip(&run.steps).enumerate() {
            let Some(part) = state.outcome() else { continue };
            // A handler judges the results of its calls, so only their sources and caveats count for the run.
            if run.operation(index).is_some() {
                if part.status != Status::Failed && !(part.sources.is_empty() && part.caveats.is_empty()) {
                    of_calls.push(Outcome { status: Status::Complete, ..part.clone().with_confidence(None) });
                }
                continue;
            }
            // A team's model has worked around a member's failure, so the run gets a caveat and is not partial.
            if run.team_state.is_some() && part.status == Status::Failed {
                member_failures.extend(part.task_error().map(|error| format!("{} failed: {}", step.id, error.message)));
            } else {
                parts.push(part);
            }
        }
        let mut outcome = combine(output, parts.into_iter().chain(&of_calls));
        outcome.caveats.extend(member_failures);
        outcome.caveats.extend(run.undo_caveats());
        let left_out = truncate_notes(&mut outcome.sources) + truncate_notes(&mut outcome.caveats);
        if left_out > 0 {
            outcome.caveats.push(format!("{left_out} more sources and caveats are only in the results of the steps"));
        }
        outcome
    }

    /// Concludes the run, or escalates if its output breaks the contract of its workflow or team. A single agent has
    /// checked its output itself.
    fn check_run_contract(&mut self, mut outcome: Outcome) {
        let target = &self.run.start.target;
        if self.run.plan.is_nested(target)
            && let Some(contract) =
                self.env.system.interfaces.get(target).and_then(|interface| interface.produces.as_ref())
        {
            outcome.contract = Some(contract.id.clone());
            let checked = contract.check(Side::Output, &outcome.output.value());
            if let Err(violation) = checked {
                let reason = format!("from `{target}`, {violation}");
                let wait =
                    Wait::new(WaitKind::BadOutput, None, reason, Outcome { error: Some(violation.into()), ..outcome });
                return self.open_wait(Wait { producer: Some(target.clone()), ..wait });
            }
        }
        self.conclude(outcome);
    }

    fn conclude(&mut self, mut outcome: Outcome) {
        let run = &*self.run;
        outcome.changes = run.final_changes(&outcome.output);
        outcome.metadata.usage = run.usage.if_any();
        if run.start.parent.is_some() {
            outcome.metadata.agent_version = self.env.system.nested_digest(&run.plan, &run.start.target);
            outcome.metadata.nested = Some(Box::new(run.as_nested()));
            outcome.undo = run.undo_handover();
        }
        if run.signals.unread > 0 {
            self.explain(None, format!("signals that nothing has taken: {}", run.signals.unread));
        }
        let run = &*self.run;
        // The session is saved before the run finishes, so that a client that sees the end can rely on the changes.
        let saves_session = run.start.parent.is_none() && run.start.session.is_some() && run.start.replay.is_none();
        if outcome.changes.is_some() && saves_session {
            self.emit(Event::Concluded { outcome: Box::new(outcome) });
        } else {
            self.finish_with(outcome);
        }
    }

    pub(super) fn finish_with(&mut self, outcome: Outcome) {
        self.emit(Event::Finished { status: outcome.status.into(), outcome: Box::new(outcome) });
    }
}

/// Shortens a list of sources or caveats to what one result may carry, and leaves space for one more caveat. Returns
/// how many entries it removed.
pub(super) fn truncate_notes(notes: &mut Vec<String>) -> usize {
    let before = notes.len();
    let mut bytes = 0;
    notes.retain(|note| {
        bytes += note.len() + 1;
        bytes <= Outcome::NOTES_LIMIT - 100
    });
    before - notes.len()
}
