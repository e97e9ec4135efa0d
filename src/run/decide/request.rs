//! Checks on a request, before its run exists.

use crate::error::Error;
use crate::json::Sorted;
use crate::protocol::{ContractId, OPERATOR, Payload, TaskError, code, digest};
use crate::run::event::{Event, Start, WaitKind};
use crate::run::{Env, Offline, Run, RunStatus};
use crate::spec::System;

/// A digest that is equal for two requests with the same target and input. The order of an object's keys is ignored.
pub(crate) fn request_digest(target: &str, input: &Payload) -> String {
    let mut text = format!("{target}\0").into_bytes();
    serde_json::to_writer(&mut text, &Sorted(&input.value())).expect("writing to memory cannot fail");
    digest(&text)
}

impl Start {
    /// Checks the input against the contract of a workflow or a team, and migrates it. An agent does that for itself.
    pub fn admit(&mut self, system: &System) -> Result<(), TaskError> {
        if let Some(interface) = system.interfaces.get(&self.target)
            && !system.agents.contains_key(&self.target)
        {
            let admitted = interface.accepts.admit(&system.catalog, self.contract.as_ref(), &self.input)?;
            self.received = admitted.received(Some(&self.producer));
            self.input = admitted.payload;
            self.contract = admitted.contract;
        }
        Ok(())
    }
}

/// Makes the first decision of a run in memory, so that an input with which the run could not even start is refused
/// before anything is queued. Returns the contract version to send the input as.
pub(crate) fn dry_run(system: &System, target: &str, input: &Payload) -> Result<Option<ContractId>, TaskError> {
    let unknown = |error: Error| TaskError::permanent(code::REFUSED, error.message());
    system.limits.admit(input).map_err(|why| TaskError::permanent(code::LIMIT, format!("the input {why}")))?;
    let contract =
        system.target(target).map_err(unknown)?.accepts.identify(input, |_| false)?.map(|found| found.id.clone());
    if system.agents.contains_key(target) || system.teams.contains_key(target) {
        return Ok(contract);
    }
    let plan = Payload::of(&system.plan(target).map_err(unknown)?);
    // Only the leader knows the value of a `${VAR}` and the state of a session, so such a plan cannot be tried here.
    if ["${", "session_state"].iter().any(|word| plan.text().contains(word)) {
        return Ok(contract);
    }
    let mut start = Start {
        target: target.to_owned(),
        plan,
        input: input.clone(),
        producer: OPERATOR.to_owned(),
        contract: contract.clone(),
        ..Start::default()
    };
    start.admit(system)?;
    let mut run = Run::new(start).map_err(|why| TaskError::permanent(code::REFUSED, why))?;
    let env = Env { now: run.start.created_at, system, fleet: &Offline };
    for event in run.decide(&env, []) {
        // The first two cases skip the items of a `for_each`, because one bad item is no reason to refuse the others.
        match event {
            Event::Asked(wait) if wait.kind == WaitKind::BadInput && wait.at.is_some_and(|at| at.item.is_none()) => {
                let error = wait.subject.error.unwrap_or_else(|| TaskError::permanent(code::CONTRACT, &wait.reason));
                let message = format!("for `{}`, {}", wait.consumer.unwrap_or_default(), error.message);
                return Err(TaskError { message, ..error });
            }
            Event::Assigned(task) if task.at.item.is_none() && run.plan.is_nested(&task.agent) => {
                dry_run(system, &task.agent, &task.handoff.payload)?;
            }
            // A dry run has neither the session nor the labels that a key may read.
            Event::Ending { status: RunStatus::Failed, fault: error } if error.code != code::NO_KEY => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(contract)
}
