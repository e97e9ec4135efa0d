//! The outcome of a run whose steps are all done.

use super::Decider;
use super::begin::template_fault;
use super::result::given_up;
use crate::protocol::{Outcome, Payload, Ruling, Side, Status, TaskError, code};
use crate::run::RunStatus;
use crate::run::event::{Event, Wait, WaitKind};
use crate::run::state::step::{StepState, combine};

impl Decider<'_> {
    pub fn finish(&mut self) {
        match self.outcome() {
            Ok(Some(mut outcome)) => {
                let (run, start) = (&*self.run, &self.run.start);
                (outcome.changes, outcome.metadata.usage) = (run.final_changes(&outcome.output), run.usage.if_any());
                if start.parent.is_some() {
                    outcome.metadata.agent_version = self.env.system.nested_digest(&run.plan, &start.target);
                    outcome.metadata.nested = Some(Box::new(run.as_nested()));
                }
                // The session is written first, so that whoever sees the run end can build on it.
                match outcome.changes.is_some() && start.parent.is_none() && start.session.is_some() {
                    true => self.emit(Event::Concluded { outcome: Box::new(outcome) }),
                    false => self.close(outcome),
                }
            }
            Ok(None) => {}
            Err(fault) => self.end(RunStatus::Failed, fault),
        }
    }

    pub fn close(&mut self, outcome: Outcome) {
        self.emit(Event::Finished { status: outcome.status.into(), outcome: Box::new(outcome) });
    }

    /// `None` while the output waits for a person.
    fn outcome(&mut self) -> Result<Option<Outcome>, TaskError> {
        let run = &*self.run;
        let supplied = match run.waits.last().filter(|question| question.wait.at.is_none()) {
            None => None,
            Some(question) => match &question.answer {
                None => return Ok(None),
                Some(answer) if answer.ruling == Ruling::Fail => return Err(given_up(answer, &question.wait.reason)),
                Some(answer) => answer.payload.clone(),
            },
        };
        let last = run.steps.iter().rev().find_map(StepState::outcome);
        let (output, contract) = match (supplied, &run.workflow.output) {
            (Some(supplied), _) => (supplied, None),
            (None, Some(template)) => {
                let rendered = run.scope_of(0..run.steps.len()).render(template, &self.env.system.limits);
                (Payload::new(rendered.map_err(|why| template_fault("output", why))?), None)
            }
            (None, None) => last.map(|last| (last.output.clone(), last.contract.clone())).unwrap_or_default(),
        };
        self.env
            .system
            .limits
            .admit(&output)
            .map_err(|why| TaskError::permanent(code::LIMIT, format!("the output {why}")))?;
        // A team's leader has made up for the members that failed, so they leave a caveat and no gap.
        let parts =
            run.workflow.steps.iter().zip(&run.steps).filter_map(|(step, state)| Some((step, state.outcome()?)));
        let (failed, parts): (Vec<_>, Vec<_>) =
            parts.partition(|(_, part)| run.lead.is_some() && part.status == Status::Failed);
        let mut outcome = Outcome { contract, ..combine(output, parts.into_iter().map(|(_, part)| part)) };
        outcome.caveats.extend(
            failed.iter().filter_map(|(step, part)| Some(format!("{} failed: {}", step.id, part.fault()?.message))),
        );
        let left_out = fit(&mut outcome.sources) + fit(&mut outcome.caveats);
        if left_out > 0 {
            outcome.caveats.push(format!("{left_out} more sources and caveats are only in the results of the steps"));
        }

        let target = &run.start.target;
        let declared = self.env.system.ports.get(target).filter(|_| run.plan.is_nested(target));
        let Some(contract) = declared.and_then(|ports| ports.produces.as_ref()) else { return Ok(Some(outcome)) };
        outcome.contract = Some(contract.id.clone());
        let Err(violation) = contract.check(Side::Output, &outcome.output.value()) else { return Ok(Some(outcome)) };
        let (reason, producer) = (format!("from `{target}`, {violation}"), Some(target.clone()));
        let subject = Outcome { error: Some(violation.into()), ..outcome };
        self.ask(Wait { kind: WaitKind::BadOutput, at: None, reason, producer, consumer: None, subject });
        Ok(None)
    }
}

/// Cuts a list down to what one result may carry, with room for one more caveat, and says how many entries went.
fn fit(notes: &mut Vec<String>) -> usize {
    let (before, mut bytes) = (notes.len(), 0);
    notes.retain(|note| {
        bytes += note.len() + 1;
        bytes <= Outcome::NOTES_LIMIT - 100
    });
    before - notes.len()
}
