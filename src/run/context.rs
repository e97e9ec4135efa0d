//! Reads a run's context out of its state: the request, and the results, decisions and errors so far.

use serde_json::{Value, json};

use super::event::At;
use super::state::{Attempt, Question};
use super::{Decision, Report, Run, RunError, RunStatus, StepReport, StepResult, TaskReport, Waiting};
use crate::protocol::Status;

impl Run {
    pub fn report(&self) -> Report {
        let start = &self.start;
        let outcome =
            self.finished.as_ref().map(|finished| &finished.outcome).filter(|outcome| outcome.status != Status::Failed);
        let errors = self.errors.iter().map(|(timestamp, at, fault)| {
            let (step, item) = self.place(*at);
            RunError {
                timestamp: timestamp.to_string(),
                step,
                item,
                code: fault.code.clone(),
                message: fault.message.clone(),
            }
        });
        Report {
            finished_at: self.finished.as_ref().map(|finished| finished.at.to_string()),
            status: self.status(),
            output: outcome.map_or(Value::Null, |outcome| outcome.output.value().clone()),
            confidence: outcome.map(|outcome| outcome.confidence),
            caveats: outcome.map(|outcome| outcome.caveats.clone()).unwrap_or_default(),
            summary: self.summary(),
            steps: self.step_reports(),
            results: self.results_from(0),
            usage: self.usage.if_any(),
            state: json!(self.shared.states),
            decisions: self.decisions_from(0),
            errors: errors.collect(),
            waiting: self.open_waits(),
            parent_run_id: start.parent.as_ref().map(|parent| parent.run_id.clone()),
            session_id: start.session.clone(),
            trace_id: start.trace.split('-').nth(1).map(str::to_owned),
            ..Report::pending(&start.run_id, &start.target, start.input.value().clone(), start.created_at)
        }
    }

    pub fn results_from(&self, first: usize) -> Vec<StepResult> {
        self.attempts.iter().skip(first).map(|attempt| result(attempt, self.shows_member(attempt.at.step))).collect()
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
            input: assignment.handoff.payload.value().clone(),
        })
    }

    pub fn decisions_from(&self, first: usize) -> Vec<Decision> {
        let decisions = self.decisions.iter().skip(first).map(|(timestamp, at, text)| {
            let (step, item) = self.place(*at);
            Decision { timestamp: timestamp.to_string(), step, item, text: text.clone() }
        });
        decisions.collect()
    }

    fn summary(&self) -> String {
        let done = self.steps.iter().filter(|step| step.result.is_some()).count();
        let count = |n: usize, what: &str| format!("{n} {what}{}", if n == 1 { "" } else { "s" });
        let (results, decisions) = (count(self.attempts.len(), "result"), count(self.decisions.len(), "decision"));
        let (steps, errors) = (count(self.steps.len(), "step"), count(self.errors.len(), "error"));
        let stalled = self.open_tasks.iter().find_map(|task| self.tasks[*task].flight()?.stalled.as_ref());
        let why = self.ending.as_ref().map(|(_, fault)| &fault.message).or(stalled).map(|why| format!("; {why}"));
        format!(
            "{}: {done} of {steps} done, {results}, {decisions}, {errors}{}",
            self.status(),
            why.unwrap_or_default()
        )
    }

    pub fn step_reports(&self) -> Vec<StepReport> {
        let report = |index: usize| {
            let (step, state) = (&self.workflow.steps[index], &self.steps[index]);
            let tasks =
                self.open_tasks.iter().map(|task| &self.tasks[*task]).filter(|task| task.assignment.at.step == index);
            let flights: Vec<_> = tasks.filter_map(|task| task.flight()).collect();
            let untouched = state.items.is_none() && !state.fresh.is_empty();
            let status = match state.result.as_ref().map(|result| result.as_ref().map(|outcome| outcome.status)) {
                _ if self.ending.is_some() && state.failures > 0 && step.on_error.is_none() => "failed",
                Some(None) => "skipped",
                Some(Some(Status::Complete)) => "complete",
                Some(Some(Status::Partial)) => "partial",
                Some(Some(Status::Failed)) => "failed",
                None if untouched => "pending",
                None if self.ending.is_some() => "cancelled",
                None if state.working == 0 => "waiting",
                None if state.done == 0 && !flights.is_empty() && flights.iter().all(|f| f.started_at.is_none()) => {
                    "queued"
                }
                None => "running",
            };
            StepReport {
                id: step.id.clone(),
                agent: step.agent.clone(),
                needs: self.graph.needs[index].iter().map(|needed| self.workflow.steps[*needed].id.clone()).collect(),
                status,
                items: state.items.as_ref().map(|_| state.units().len()),
                items_done: state.items.as_ref().map(|_| state.done),
                confidence: state.outcome().filter(|outcome| outcome.status != Status::Failed).map(|o| o.confidence),
                stalled: flights.iter().find_map(|flight| flight.stalled.clone()),
            }
        };
        (0..self.steps.len()).map(report).collect()
    }

    pub fn open_waits(&self) -> Vec<Waiting> {
        (0..self.waits.len()).filter_map(|number| self.waiting(number)).collect()
    }

    /// A wait, if it is still open.
    pub fn waiting(&self, number: usize) -> Option<Waiting> {
        let Question { wait, asked_at, answer } = self.waits.get(number)?;
        let violation = wait.subject.error.as_ref().and_then(|fault| fault.violation.as_deref());
        let contract = violation.and_then(|violation| violation.contract.as_ref()).or(wait.subject.contract.as_ref());
        let (step, item) = self.place(wait.at);
        (answer.is_none() && self.ending.is_none()).then(|| Waiting {
            id: format!("{}:{number}", self.start.run_id),
            run_id: self.start.run_id.clone(),
            kind: if wait.kind.is_approval() { "approval" } else { "escalation" },
            cause: json!(wait.kind).as_str().unwrap_or_default().to_owned(),
            step,
            item,
            reason: wait.reason.clone(),
            producer: wait.producer.clone(),
            consumer: wait.consumer.clone(),
            contract: contract.map(ToString::to_string),
            mismatches: violation
                .iter()
                .flat_map(|violation| &violation.mismatches)
                .map(|mismatch| json!(mismatch))
                .collect(),
            payload: wait.subject.output.value().clone(),
            since: asked_at.to_string(),
            number: number as u32,
            wait_kind: wait.kind,
        })
    }

    /// The answer that settled a wait.
    pub fn answer_to(&self, number: u32) -> Option<&crate::protocol::Answer> {
        self.waits.get(number as usize)?.answer.as_ref()
    }

    /// The nested runs in flight, as step, item and run id.
    pub fn nested_runs(&self) -> Vec<(String, Option<usize>, String)> {
        let assignments = self.open_tasks.iter().map(|task| &self.tasks[*task].assignment);
        let nested = assignments.filter(|assignment| self.plan.is_nested(&assignment.agent));
        nested.map(|a| (self.workflow.steps[a.at.step].id.clone(), a.at.item, a.task_id.clone())).collect()
    }

    fn place(&self, at: Option<At>) -> (Option<String>, Option<usize>) {
        (at.map(|at| self.workflow.steps[at.step].id.clone()), at.and_then(|at| at.item))
    }
}

fn result(attempt: &Attempt, shown: Option<bool>) -> StepResult {
    let outcome = &attempt.outcome;
    StepResult {
        step: attempt.step.clone(),
        item: attempt.at.item,
        agent: attempt.agent.clone(),
        status: RunStatus::from(outcome.status),
        attempt: attempt.number,
        contract: outcome.contract.as_ref().map(ToString::to_string),
        confidence: outcome.confidence,
        output: outcome.output.value().clone(),
        sources: outcome.sources.clone(),
        error: spell_contract(json!(outcome.fault()), "/violation/contract"),
        metadata: spell_contract(json!(outcome.metadata), "/received/contract"),
        changes: outcome.changes.as_ref().map_or(Value::Null, |changes| changes.value()["states"].clone()),
        shown,
        task_id: attempt.task_id.clone(),
        message_id: attempt.message_id.clone(),
        timestamp: attempt.ended_at.to_string(),
    }
}

/// Frames hold a contract's name and version apart. A report writes `name@x.y.z` everywhere.
fn spell_contract(mut within: serde_json::Value, pointer: &str) -> serde_json::Value {
    if let Some(contract) = within.pointer_mut(pointer)
        && let Some((name, version)) = contract["name"].as_str().zip(contract["version"].as_str())
    {
        *contract = json!(format!("{name}@{version}"));
    }
    within
}
