//! Builds a run's report, and its parts, from the run's state.

use std::ops::Range;

use serde_json::{Value, json};

use crate::protocol::{Interruption, Metadata, Payload, StartRecord, Status, Timestamp};
use crate::run::event::{ParkedFor, UnitId};
use crate::run::state::attempt::Attempt;
use crate::run::state::task::InFlight;
use crate::run::state::{DecisionRecord, ErrorRecord};
use crate::run::{
    Decision, OpenWait, Report, Run, RunError, RunStatus, StartReport, StepReport, StepResult, TaskReport,
};
use crate::spec::OnError;

impl Run {
    /// The payloads that must be loaded for a report.
    pub fn report_payloads(&self) -> Vec<Payload> {
        let outcomes =
            self.attempts.iter().map(|attempt| &attempt.outcome).chain(self.finished.iter().map(|end| &end.outcome));
        [&self.start.input].into_iter().chain(outcomes.flat_map(|outcome| outcome.payloads())).cloned().collect()
    }

    #[cfg(test)]
    pub fn report(&self) -> Report {
        self.report_with(&self.open_waits(&Default::default()))
    }

    /// Builds the report. `waits` are the open waits of this run and of its nested runs.
    pub fn report_with(&self, waits: &[OpenWait]) -> Report {
        let start = &self.start;
        let outcome =
            self.finished.as_ref().map(|finished| &finished.outcome).filter(|outcome| outcome.status != Status::Failed);
        Report {
            finished_at: self.finished.as_ref().map(|finished| finished.at.to_string()),
            status: self.status(),
            output: outcome.map_or(Value::Null, |outcome| outcome.output.to_value()),
            confidence: outcome.map(|outcome| outcome.confidence),
            caveats: self.finished.as_ref().map(|finished| finished.outcome.caveats.clone()).unwrap_or_default(),
            summary: self.summary(),
            steps: self.step_reports(),
            results: self.results(0..self.attempts.len()),
            usage: self.usage.if_any(),
            state: json!(self.shared.states),
            decisions: self.decisions_from(0),
            errors: (0..self.errors.len()).map(|index| self.run_error(index)).collect(),
            waiting: waits.iter().map(OpenWait::describe).collect(),
            suspended: self.suspended(&Default::default()),
            interrupted: self.interrupted(),
            parent_run_id: start.parent.as_ref().map(|parent| parent.run_id.clone()),
            session_id: start.session.clone(),
            labels: start.labels.clone(),
            priority: start.priority,
            key: self.own_key(),
            trace_id: self.trace_id(),
            ..Report::pending(&start.run_id, &start.target, start.input.to_value(), start.created_at)
        }
    }

    pub(super) fn own_key(&self) -> Option<String> {
        self.keys.requests.first().filter(|request| request.at.is_none()).map(|own| own.key.text.clone())
    }

    pub(super) fn trace_id(&self) -> Option<String> {
        self.start.trace.split('-').nth(1).map(str::to_owned)
    }

    pub(super) fn run_error(&self, index: usize) -> RunError {
        let ErrorRecord { time, at, error } = &self.errors[index];
        let (step, item) = self.step_and_item(*at);
        RunError { timestamp: time.to_string(), step, item, code: error.code.clone(), message: error.message.clone() }
    }

    pub fn results(&self, attempts: Range<usize>) -> Vec<StepResult> {
        self.attempts[attempts].iter().map(|attempt| step_result(attempt, self.shows_member(attempt.at.step))).collect()
    }

    pub fn task_input(&self, task_id: &str) -> Option<&Payload> {
        Some(&self.tasks[*self.task_numbers.get(task_id)?].assignment.handoff.payload)
    }

    pub fn task_report(&self, task_id: &str) -> Option<TaskReport> {
        let assignment = &self.tasks[*self.task_numbers.get(task_id)?].assignment;
        Some(TaskReport {
            task_id: task_id.to_owned(),
            step: self.workflow.steps[assignment.at.step].id.clone(),
            item: assignment.at.item,
            agent: assignment.agent.clone(),
            nested: self.plan.is_nested(&assignment.agent),
            producer: assignment.handoff.producer.clone(),
            contract: assignment.handoff.contract.as_ref().map(ToString::to_string),
            input: assignment.handoff.payload.to_value(),
        })
    }

    pub fn decisions_from(&self, first: usize) -> Vec<Decision> {
        (first..self.decisions.len()).map(|index| self.decision(index)).collect()
    }

    pub(super) fn decision(&self, index: usize) -> Decision {
        let DecisionRecord { time, at, text } = &self.decisions[index];
        let (step, item) = self.step_and_item(*at);
        Decision { timestamp: time.to_string(), step, item, text: text.clone() }
    }

    pub(super) fn summary(&self) -> String {
        let count = |n: usize, what: &str| format!("{n} {what}{}", if n == 1 { "" } else { "s" });
        let done = self.steps.iter().filter(|step| step.is_done()).count();
        let steps = count(self.steps.len(), "step");
        let results = count(self.attempts.len(), "result");
        let decisions = count(self.decisions.len(), "decision");
        let errors = count(self.errors.len(), "error");
        let undoing = self.ending.as_ref().filter(|_| self.finished.is_none() && self.may_still_wait());
        let undoing = undoing.map(|ending| format!("undoing its work after this: {}", ending.error.message));
        let why = if let Some(ending) = &self.ending {
            Some(undoing.as_ref().unwrap_or(&ending.error.message).as_str())
        } else if self.start_timer().is_some() {
            Some("it waits for its start time")
        } else if self.waits_for_key() {
            Some("it waits for a key")
        } else if self.parked_for() == Some(ParkedFor::Suspension) {
            Some("it waits for a time or a signal")
        } else if self.parked_for() == Some(ParkedFor::Room) {
            Some("it waits for its turn (`leader.concurrency`, `limits.memory`)")
        } else {
            self.stalled().map(String::as_str)
        };
        let why = why.map(|why| format!("; {why}")).unwrap_or_default();
        format!("{}: {done} of {steps} done, {results}, {decisions}, {errors}{why}", self.status())
    }

    pub fn step_reports(&self) -> Vec<StepReport> {
        (0..self.steps.len()).map(|index| self.step_report(index)).collect()
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Whether a step's report can no longer change. Only a revise loop reopens a step, and never an operation.
    pub fn is_step_final(&self, index: usize) -> bool {
        self.steps[index].is_done() && self.operation(index).is_some()
    }

    pub fn step_report(&self, index: usize) -> StepReport {
        let step = &self.workflow.steps[index];
        let state = &self.steps[index];
        let tasks: Vec<usize> = match state.items {
            Some(_) => {
                self.open_tasks.iter().copied().filter(|task| self.tasks[*task].assignment.at.step == index).collect()
            }
            None => state.units()[0].task.into_iter().filter(|task| self.open_tasks.contains(task)).collect(),
        };
        let in_flight: Vec<_> = tasks.into_iter().filter_map(|task| self.tasks[task].in_flight()).collect();
        let has_items = state.items.is_some();
        let success = state.outcome().filter(|outcome| outcome.status != Status::Failed);
        StepReport {
            id: step.id.clone(),
            kind: self.kind_of(index),
            parent: self.parent_step(index).map(|parent| self.workflow.steps[parent.step].id.clone()),
            agent: step.agent.clone(),
            needs: self.graph.needs[index].iter().map(|needed| self.workflow.steps[*needed].id.clone()).collect(),
            status: self.step_status(index, &in_flight),
            items: has_items.then_some(state.units().len()),
            items_done: has_items.then_some(state.done),
            confidence: success.map(|outcome| outcome.confidence),
            stalled: in_flight.iter().find_map(|attempt| attempt.stalled.clone()),
            question: if has_items { None } else { self.question_at(UnitId::of(index)).map(str::to_owned) },
        }
    }

    fn step_status(&self, index: usize, in_flight: &[&InFlight]) -> &'static str {
        let state = &self.steps[index];
        let none_has_started = !in_flight.is_empty() && in_flight.iter().all(|attempt| attempt.started_at.is_none());
        let tolerates_failures = self.workflow.steps[index].on_error == Some(OnError::Continue);
        let has_succeeded = state.outcome().is_some_and(|outcome| outcome.status != Status::Failed);
        if self.was_stopped(index) && state.failures > 0 && !tolerates_failures {
            "failed"
        } else if self.operation(index).is_some_and(|operation| operation.is_cancelled) && !has_succeeded {
            "cancelled"
        } else if state.is_done() {
            match state.outcome().map(|outcome| outcome.status) {
                None => "skipped",
                Some(Status::Complete) => "complete",
                Some(Status::Partial) => "partial",
                Some(Status::Failed) => "failed",
            }
        } else if state.items.is_none() && !state.unstarted.is_empty() {
            "pending"
        } else if self.was_stopped(index) {
            "cancelled"
        } else if state.paused + state.done + state.unstarted.len() == state.units().len() {
            "suspended"
        } else if state.working == 0 {
            "waiting"
        } else if state.done == 0 && none_has_started {
            "queued"
        } else {
            "running"
        }
    }
}

fn step_result(attempt: &Attempt, shown: Option<bool>) -> StepResult {
    let outcome = &attempt.outcome;
    StepResult {
        step: attempt.step.clone(),
        item: attempt.at.item,
        agent: attempt.agent.clone(),
        status: RunStatus::from(outcome.status),
        attempt: attempt.number,
        contract: outcome.contract.as_ref().map(ToString::to_string),
        confidence: outcome.confidence,
        output: outcome.output.to_value(),
        sources: outcome.sources.clone(),
        error: format_contract_at(json!(outcome.task_error()), "/violation/contract"),
        metadata: format_contract_at(
            json!(Metadata { starts: Vec::new(), ..outcome.metadata.clone() }),
            "/received/contract",
        ),
        changes: outcome.changes.as_ref().map_or(Value::Null, |changes| changes.value()["states"].clone()),
        starts: start_reports(attempt),
        shown,
        task_id: attempt.task_id.clone(),
        message_id: attempt.message_id.clone(),
        timestamp: attempt.ended_at.to_string(),
    }
}

/// The starts of an attempt that gave no result, oldest first. The result has the agent's own record of them. This adds
/// the starts that only the leader knows of, from their ACKs.
pub(super) fn interrupted_starts(attempt: &Attempt) -> Vec<StartRecord> {
    let metadata = &attempt.outcome.metadata;
    let mut interrupted = metadata.starts.clone();
    let is_known = |replica: &String| {
        metadata.replica.as_ref() == Some(replica)
            || metadata.starts.iter().any(|start| start.replica.as_ref() == Some(replica))
    };
    // A result that names no replica is taken to be from the last replica that sent an ACK.
    let other_acks = match attempt.starts.split_last() {
        Some((_, earlier)) if metadata.replica.is_none() => earlier,
        _ => &attempt.starts[..],
    };
    for (replica, at) in other_acks.iter().filter(|(replica, _)| !is_known(replica)) {
        let start =
            StartRecord { replica: Some(replica.clone()), started_at: Some(*at), ended: Interruption::ReplicaLost };
        match interrupted.iter_mut().find(|start| start.replica.is_none()) {
            Some(unnamed) => *unnamed = start,
            None => interrupted.push(start),
        }
    }
    interrupted.sort_by_key(|start| start.started_at);
    interrupted
}

/// Lists each start of an attempt: those that were interrupted, and then the one that gave the result.
fn start_reports(attempt: &Attempt) -> Vec<StartReport> {
    let metadata = &attempt.outcome.metadata;
    let interrupted = interrupted_starts(attempt);
    let ack_of_result = attempt.starts.last().filter(|_| metadata.replica.is_none());
    let report = |replica: Option<String>, at: Option<Timestamp>, ended: String| StartReport {
        replica,
        started_at: at.map(|at| at.to_string()),
        ended,
    };
    let last = match metadata.started_at {
        Some(at) => Some((metadata.replica.clone(), at)),
        None if interrupted.is_empty() => None,
        None => ack_of_result.map(|(replica, at)| (Some(replica.clone()), *at)),
    };
    let interrupted =
        interrupted.into_iter().map(|start| report(start.replica, start.started_at, start.ended.to_string()));
    interrupted.chain(last.map(|(replica, at)| report(replica, Some(at), "result".to_owned()))).collect()
}

/// Rewrites the contract at a JSON pointer as `name@x.y.z`, which is how a report shows every contract. Frames store
/// the name and the version as two fields.
pub(super) fn format_contract_at(mut json: Value, pointer: &str) -> Value {
    if let Some(contract) = json.pointer_mut(pointer)
        && let Some((name, version)) = contract["name"].as_str().zip(contract["version"].as_str())
    {
        *contract = json!(format!("{name}@{version}"));
    }
    json
}
