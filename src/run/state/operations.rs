//! The steps that a run gains besides those of its workflow or team: the operations of its handlers, and its undo.
//!
//! Each is a step with one unit, so it gets its task, its waits and its place in the report like any other. What is
//! special is where it comes from, its [`Origin`], and that it can be cancelled while the run goes on.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::step::{Phase, StepState, Unit};
use crate::protocol::{
    Action, JournalEntry, OperationRequest, OperationResult, Outcome, TaskError, Timestamp, code, digest,
};
use crate::run::Run;
use crate::run::event::UnitId;
use crate::spec::{OnError, Step};

#[derive(Debug)]
pub(in crate::run) struct Operation {
    pub origin: Origin,
    /// The name that the handler gave. The step's id has a number too, if the name was taken.
    pub name: String,
    pub action: Action,
    /// The unit of the workflow or team for which this is ultimately done.
    pub root: UnitId,
    /// Identifies the operation from one run to its retry. It covers the names and inputs of all that lead to it.
    pub reuse_key: String,
    /// The key of the span of the attempt that asked for it.
    pub parent_span: Option<String>,
    pub started_at: Timestamp,
    pub is_cancelled: bool,
}

#[derive(Debug)]
pub(in crate::run) enum Origin {
    /// The handler of this task has asked for it, under this id.
    Handler {
        task: usize,
        id: String,
    },
    /// It is a contender of the `first` at this step. Contenders follow their `first` in order.
    First {
        step: usize,
    },
    Undo,
}

/// All the operations of a run. The sets let a decision find its next unit without looking at those that are done.
#[derive(Debug, Default)]
pub(in crate::run) struct Operations {
    pub by_step: BTreeMap<usize, Operation>,
    pub unstarted: BTreeSet<usize>,
    pub undecided: BTreeSet<usize>,
    pub unfinished: BTreeSet<usize>,
    /// How often each name has been used for a step.
    name_uses: HashMap<String, usize>,
}

impl Operations {
    /// Keeps the sets up to date. It does nothing for a step that is no operation.
    pub fn track(&mut self, step: usize, phase: &Phase) {
        if !self.unfinished.contains(&step) {
            return;
        }
        self.unstarted.remove(&step);
        self.undecided.remove(&step);
        match phase {
            Phase::New => self.unstarted.insert(step),
            Phase::Returned(_) | Phase::Answered(_) => self.undecided.insert(step),
            Phase::Done(_) => self.unfinished.remove(&step),
            Phase::Working | Phase::Blocked | Phase::Asking | Phase::Paused => false,
        };
    }
}

impl Run {
    pub(in crate::run) fn operation(&self, step: usize) -> Option<&Operation> {
        self.operations.by_step.get(&step)
    }

    /// The step of the handler that has asked for an operation, or of the `first` in which it contends.
    pub(in crate::run) fn parent_step(&self, step: usize) -> Option<UnitId> {
        match self.operation(step)?.origin {
            Origin::Handler { task, .. } => Some(self.tasks[task].assignment.at),
            Origin::First { step } => Some(UnitId::of(step)),
            Origin::Undo => None,
        }
    }

    /// The steps of the contenders, if this step is a `first`.
    pub(in crate::run) fn contenders(&self, step: usize) -> std::ops::Range<usize> {
        let count = match self.operation(step).map(|operation| &operation.action) {
            Some(Action::First { of }) => of.len(),
            _ => 0,
        };
        step + 1..step + 1 + count
    }

    pub(super) fn apply_requested(
        &mut self,
        now: Timestamp,
        task: usize,
        request: &OperationRequest,
    ) -> Result<(), String> {
        self.in_flight_mut(task)?;
        let handler = self.tasks[task].assignment.at;
        let operation = Operation {
            origin: Origin::Handler { task, id: request.id.clone() },
            name: request.name.clone(),
            action: request.action.clone(),
            root: self.operation(handler.step).map_or(handler, |parent| parent.root),
            reuse_key: key_below(&self.reuse_key(handler), &request.id),
            parent_span: Some(self.span_key(task)),
            started_at: now,
            is_cancelled: false,
        };
        let step = self.add_operation(operation);
        self.tasks[task].journal.get_or_insert_default().open(request, step);
        if let Action::First { of } = &request.action {
            self.set_phase(UnitId::of(step), Phase::Paused)?;
            for (index, contender) in of.iter().enumerate() {
                let first = &self.operations.by_step[&step];
                self.add_operation(Operation {
                    origin: Origin::First { step },
                    name: contender.name.clone(),
                    action: contender.action.clone(),
                    reuse_key: key_below(&first.reuse_key, &index.to_string()),
                    parent_span: first.parent_span.clone(),
                    ..*first
                });
            }
        }
        Ok(())
    }

    /// Each round of a gate or of a revise loop is new work, and so has a key of its own.
    fn reuse_key(&self, at: UnitId) -> String {
        if let Some(operation) = self.operation(at.step) {
            return operation.reuse_key.clone();
        }
        let unit = self.unit(at);
        let round = unit.revision.as_ref().map_or(0, |revision| revision.round);
        format!("{}/{}/{round}/{}", self.workflow.steps[at.step].id, at.index(), unit.low_confidence_results.len())
    }

    /// Adds the operation's step, and returns its index. Its failure does not fail the run, since the handler is told.
    pub(super) fn add_operation(&mut self, operation: Operation) -> usize {
        let (agent, undo) = match &operation.action {
            Action::Call { target, undo, .. } => (target.clone(), undo.clone()),
            _ => (String::new(), None),
        };
        let id = self.unused_step_id(&operation.name);
        let step = self.steps.len();
        self.workflow.steps.push(Step { id, agent, undo, on_error: Some(OnError::Continue), ..Step::default() });
        self.graph.add_independent_step();
        self.steps.push(StepState::single(Unit::default()));
        self.operations.by_step.insert(step, operation);
        self.operations.unstarted.insert(step);
        self.operations.unfinished.insert(step);
        step
    }

    /// Takes `name` if no step has it, and otherwise the first of `name.2`, `name.3` and so on that is free.
    fn unused_step_id(&mut self, name: &str) -> String {
        let uses = &mut self.operations.name_uses;
        // A team numbers its own steps as it goes, so their ids are reserved before they exist.
        let is_of_team = |id: &str| self.team_state.as_ref().is_some_and(|state| state.may_name_a_step(id));
        let is_own = |id: &str| self.own_steps.iter().any(|step| self.workflow.steps[*step].id == id);
        let mut number = uses.get(name).copied().unwrap_or(0);
        loop {
            number += 1;
            let id = match number {
                1 => name.to_owned(),
                _ if is_of_team(&format!("{name}.{number}")) => format!("{name}-{number}"),
                _ => format!("{name}.{number}"),
            };
            if !uses.contains_key(&id) && !is_own(&id) && !is_of_team(&id) {
                uses.insert(id.clone(), 1);
                uses.insert(name.to_owned(), number);
                return id;
            }
        }
    }

    /// Passes the outcome of a step that has just been settled to whoever waits for it, if it is an operation.
    pub(super) fn end_operation(&mut self, now: Timestamp, step: usize, outcome: &Outcome) -> Result<(), String> {
        let mut result = OperationResult {
            output: if outcome.task_error().is_some() { Default::default() } else { outcome.output.clone() },
            contract: outcome.contract.clone(),
            error: outcome.task_error(),
            timed_out: self.steps[step].units().first().is_some_and(|unit| unit.timed_out),
            winner: None,
        };
        let mut ended = step;
        if let Some(&Operation { origin: Origin::First { step: first }, .. }) = self.operation(step) {
            let at = UnitId::of(first);
            self.record_decision(now, Some(at), format!("`{}` was first", self.workflow.steps[step].id));
            let won = Outcome { contract: result.contract.clone(), ..Outcome::complete(result.output.clone()) };
            self.record_wait(now, at, self.operations.by_step[&first].started_at, won.clone());
            self.set_phase(at, Phase::Done(Some(Box::new(won))))?;
            self.cancel_operations(now, self.contenders(first).collect())?;
            result.winner = Some(step - first - 1);
            ended = first;
        }
        if let Some(Operation { origin: Origin::Handler { task, id }, .. }) = self.operation(ended) {
            self.add_to_journal(*task, JournalEntry::Ended { id: id.clone(), result: Box::new(result) });
        }
        Ok(())
    }

    /// Cancels the operations at these steps that have not ended, and all that they have asked for in turn. One whose
    /// attempt is in flight ends when that attempt does.
    pub(super) fn cancel_operations(&mut self, now: Timestamp, mut steps: Vec<usize>) -> Result<(), String> {
        while let Some(step) = steps.pop() {
            let is_open = self.operations.unfinished.contains(&step);
            let Some(operation) = self.operations.by_step.get_mut(&step).filter(|_| is_open) else { continue };
            if std::mem::replace(&mut operation.is_cancelled, true) {
                continue;
            }
            let at = UnitId::of(step);
            steps.extend(self.contenders(step));
            if let Some(task) = self.unit(at).task {
                steps.extend(self.tasks[task].end_journal());
                self.stop_task(now, task)?;
                if self.tasks[task].in_flight().is_some() {
                    continue;
                }
            }
            self.stop_waiting(now, at);
            self.close_cancelled(at)?;
        }
        Ok(())
    }

    /// Marks a cancelled operation as done. One that had its result by then keeps it.
    pub(super) fn close_cancelled(&mut self, at: UnitId) -> Result<(), String> {
        let outcome = match &self.unit(at).phase {
            Phase::Returned(outcome) => (**outcome).clone(),
            _ => cancelled(),
        };
        self.set_phase(at, Phase::Done(Some(Box::new(outcome)))).map(drop)
    }

    /// Cancels the open operations of a task whose handler will not run again.
    pub(super) fn release_task(&mut self, now: Timestamp, task: Option<usize>) -> Result<(), String> {
        let steps = task.map(|task| self.tasks[task].end_journal()).unwrap_or_default();
        self.cancel_operations(now, steps)
    }
}

pub(super) fn cancelled() -> Outcome {
    Outcome::failed(TaskError::permanent(code::CANCELLED, "nothing waits for it any more"))
}

fn key_below(parent: &str, id: &str) -> String {
    digest(format!("{parent}\0{id}").as_bytes())[..32].to_owned()
}
