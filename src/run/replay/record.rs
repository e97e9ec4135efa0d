//! Reads from a run's log what each task of an agent was given, what it asked for, and how it ended.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::recording::{Call, RecordedOperation, Recording};
use crate::protocol::{
    Address, ContractId, Outcome, Payload, RecordedRequest, Shared, TaskBody, TaskError, Timestamp, Usage, code,
};
use crate::run::Run;
use crate::run::event::{Event, UnitId};
use crate::run::state::operations::{Operation, Origin};
use crate::run::state::step::Unit;
use crate::run::state::task::TaskState;

/// A task that has a result of its agent's, and will get no further attempt by itself.
#[derive(Debug, Clone)]
pub(crate) struct EndedTask {
    pub address: Address,
    pub step: String,
    pub item: Option<usize>,
    pub ended_at: Timestamp,
    /// That of its last attempt.
    pub outcome: Outcome,
    /// That of all its attempts, since they share their checkpoints.
    pub usage: Usage,
    pub(super) at: UnitId,
    number: usize,
}

/// An ended task, with all that its replay needs from the log.
pub(crate) struct RecordedTask {
    pub ended: EndedTask,
    /// Its TASK as it was first sent.
    pub(super) sent: TaskBody,
    /// The steps of its operations.
    operations: Vec<usize>,
}

impl Run {
    /// The tasks of an agent that have ended, in the order in which they began. This reads no payload.
    pub fn ended_tasks(&self, agent: &str) -> Vec<EndedTask> {
        let mut by_number = BTreeMap::<usize, EndedTask>::new();
        for attempt in self.attempts.iter().filter(|attempt| attempt.agent == agent) {
            let Some(&number) = self.task_numbers.get(&attempt.task_id) else { continue };
            let mut usage = by_number.get(&number).map(|earlier| earlier.usage).unwrap_or_default();
            usage.add(&attempt.outcome.metadata.usage.unwrap_or_default());
            let ended = EndedTask {
                address: self.address(number),
                step: attempt.step.clone(),
                item: attempt.at.item,
                ended_at: attempt.ended_at,
                outcome: attempt.outcome.clone(),
                usage,
                at: attempt.at,
                number,
            };
            by_number.insert(number, ended);
        }
        let has_ended = |task: &EndedTask| {
            let was_cancelled = task.outcome.error.as_ref().is_some_and(|error| error.code == code::CANCELLED);
            matches!(self.tasks[task.number].state, TaskState::Closed) && !was_cancelled
        };
        by_number.into_values().filter(has_ended).collect()
    }

    /// The operations that the handlers of the run's own steps have asked for, as opposed to those of their callees.
    fn own_operations(&self) -> impl Iterator<Item = (usize, &Operation)> {
        let operations = self.operations.by_step.iter().map(|(step, operation)| (*step, operation));
        operations.filter(|(_, operation)| match operation.origin {
            Origin::Handler { task, .. } => self.operation(self.tasks[task].assignment.at.step).is_none(),
            Origin::First { .. } | Origin::Undo => false,
        })
    }

    /// The payloads that [`Self::calls_of_own_task`] reads.
    pub fn payloads_of_own_calls(&self) -> Vec<&Payload> {
        self.own_operations().flat_map(|(_, operation)| operation.action.payloads()).collect()
    }

    /// What the replayed handler has asked its run for, with the error of each that has failed.
    pub fn calls_of_own_task(&self) -> Vec<(Call, Option<TaskError>)> {
        let describe = |(step, operation): (usize, &Operation)| {
            let error = self.decisive_unit(step).and_then(|(unit, _)| unit.outcome()?.task_error());
            (Call::of_operation(&operation.name, &operation.action), error)
        };
        self.own_operations().map(describe).collect()
    }

    /// The unit that has an operation's result. For a `first` that is its winner's, which comes with its position.
    fn decisive_unit(&self, step: usize) -> Option<(&Unit, Option<usize>)> {
        self.operation(step).filter(|operation| !operation.is_cancelled)?;
        self.steps[step].outcome()?;
        let has_won = |contender: usize| self.operation(contender).is_some_and(|operation| !operation.is_cancelled);
        let winner = self.contenders(step).position(has_won);
        Some((self.unit(UnitId::of(winner.map_or(step, |winner| step + 1 + winner))), winner))
    }

    /// `None` if the operation was cancelled, or has not ended.
    fn recorded_operation(&self, step: usize) -> Option<RecordedOperation> {
        let operation = self.operation(step)?;
        let (unit, winner) = self.decisive_unit(step)?;
        let outcome = unit.outcome()?;
        let error = outcome.task_error();
        Some(RecordedOperation {
            call: Call::of_operation(&operation.name, &operation.action),
            output: if error.is_some() { Value::Null } else { outcome.output.to_value() },
            contract: outcome.contract.clone(),
            error,
            timed_out: unit.timed_out,
            winner,
        })
    }
}

/// Replays a log, and returns its run with the ended tasks of one agent. All the log's payloads must be loaded.
///
/// A task's context is taken at the event that assigned it, because states, a team's notes and revisions change later.
pub(crate) fn recorded_tasks(events: &[(Timestamp, Event)], agent: &str) -> Result<(Run, Vec<RecordedTask>), String> {
    let mut run = None;
    let mut sent = HashMap::new();
    for (time, event) in events {
        Run::fold(&mut run, *time, event)?;
        if let (Some(run), Event::Assigned(assignment)) = (&run, event)
            && assignment.agent == agent
        {
            let number = run.tasks.len() - 1;
            sent.insert(number, run.dispatch(number).body);
        }
    }
    let run = run.ok_or("its log is empty")?;
    let mut operations = HashMap::<usize, Vec<usize>>::new();
    for (step, operation) in &run.operations.by_step {
        if let Origin::Handler { task, .. } = operation.origin {
            operations.entry(task).or_default().push(*step);
        }
    }
    let tasks = run.ended_tasks(agent).into_iter().filter_map(|ended| {
        let operations = operations.remove(&ended.number).unwrap_or_default();
        Some(RecordedTask { sent: sent.remove(&ended.number)?, operations, ended })
    });
    let tasks = tasks.collect();
    Ok((run, tasks))
}

impl RecordedTask {
    pub fn input(&self) -> &Payload {
        &self.sent.input
    }

    pub fn contract(&self) -> Option<&ContractId> {
        self.sent.contract.as_ref()
    }

    pub(super) fn shared(&self) -> Option<Shared> {
        self.sent.shared.as_ref()?.parse().ok()
    }

    /// The recording for the agent `candidate`, without the calls of tools, which are not in the log.
    pub fn recording(&self, run: &Run, candidate: &str) -> Recording {
        let context = self.sent.context.clone().unwrap_or_default();
        let stored = context.request.blob().cloned();
        let mut shared = self.shared();
        // An agent is shown only the turns that have its own name.
        for turn in shared.iter_mut().flat_map(|shared| &mut shared.history) {
            candidate.clone_into(&mut turn.name);
        }
        Recording {
            version: Recording::VERSION,
            step: self.sent.step.clone(),
            request: if stored.is_some() { Value::Null } else { context.request.to_value() },
            stored_request: stored.map(|blob| RecordedRequest { root: run.start.root_id.clone(), blob }),
            steps: context.steps.to_value(),
            revision: context.revision.as_ref().map(Payload::to_value),
            shared,
            operations: self.operations.iter().filter_map(|step| run.recorded_operation(*step)).collect(),
            tools: Vec::new(),
            output: self.ended.outcome.output.to_value(),
        }
    }
}
