//! Reads a run's context out of its state: the request, and the results, decisions and errors so far.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};

use crate::protocol::{Interruption, Metadata, Payload, StartRecord, Status, Timestamp};
use crate::run::event::{At, ParkedFor, WaitKind};
use crate::run::state::Attempt;
use crate::run::state::step::{Phase, Unit};
use crate::run::{
    Decision, OpenWait, Report, Run, RunError, RunStatus, StartReport, StepReport, StepResult, TaskReport,
};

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

    /// `waits` are its own and those of the runs inside it.
    pub fn report_with(&self, waits: &[OpenWait]) -> Report {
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
            output: outcome.map_or(Value::Null, |outcome| outcome.output.to_value()),
            confidence: outcome.map(|outcome| outcome.confidence),
            caveats: outcome.map(|outcome| outcome.caveats.clone()).unwrap_or_default(),
            summary: self.summary(),
            steps: self.step_reports(),
            results: self.results(0..self.attempts.len()),
            usage: self.usage.if_any(),
            state: json!(self.shared.states),
            decisions: self.decisions_from(0),
            errors: errors.collect(),
            waiting: waits.iter().map(OpenWait::describe).collect(),
            parent_run_id: start.parent.as_ref().map(|parent| parent.run_id.clone()),
            session_id: start.session.clone(),
            trace_id: start.trace.split('-').nth(1).map(str::to_owned),
            ..Report::pending(&start.run_id, &start.target, start.input.to_value(), start.created_at)
        }
    }

    pub fn results(&self, attempts: std::ops::Range<usize>) -> Vec<StepResult> {
        self.attempts[attempts].iter().map(|attempt| result(attempt, self.shows_member(attempt.at.step))).collect()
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
        let queued = (self.parked_for() == Some(ParkedFor::Room))
            .then(|| "it waits for its turn (`leader.concurrency`, `limits.memory`)".to_owned());
        let why = self.ending.as_ref().map(|(_, fault)| &fault.message).or(queued.as_ref()).or(self.stalled());
        let why = why.map(|why| format!("; {why}"));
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

    /// The answer that settled a wait.
    pub fn answer_to(&self, number: u32) -> Option<&crate::protocol::Answer> {
        self.waits.get(number as usize)?.answer.as_ref()
    }

    /// The nested runs in flight, as task and run id.
    pub fn nested_runs(&self) -> Vec<(usize, String)> {
        let nested =
            self.open_tasks.union(&self.blocked_tasks).filter(|task| self.plan.is_nested(self.agent_of(**task)));
        nested.map(|&task| (task, self.tasks[task].assignment.task_id.clone())).collect()
    }

    /// The agents that it may still send a task to, itself or through a nested run that has yet to begin.
    pub fn agents_ahead(&self) -> BTreeSet<String> {
        let may_go_round =
            |end: &usize| self.workflow.steps[*end].revise.is_some() && self.steps[*end].result.is_none();
        let in_a_loop_that_may_repeat = |step: usize| {
            (0..self.steps.len()).filter(may_go_round).any(|end| end == step || self.graph.loops[end].contains(&step))
        };
        let approvals = self.unanswered().map(|number| &self.waits[number].wait);
        let in_approval: HashSet<At> =
            approvals.filter(|wait| wait.kind == WaitKind::ApproveOutput).filter_map(|wait| wait.at).collect();
        let calls_again = |index: usize| {
            let step = &self.workflow.steps[index];
            let may_call = |(number, unit): (usize, &Unit)| match unit.phase {
                Phase::Done(_) => false,
                Phase::Working | Phase::Blocked => !self.plan.is_nested(&step.agent) || step.gate.is_some(),
                _ => !in_approval.contains(&self.at(index, number)),
            };
            self.steps[index].units().iter().enumerate().any(may_call)
        };
        let ahead = (0..self.steps.len()).filter(|step| in_a_loop_that_may_repeat(*step) || calls_again(*step));
        let mut names: Vec<String> = ahead.flat_map(|step| self.workflow.steps[step].callees()).cloned().collect();
        names.extend(self.team().iter().flat_map(|team| team.members.clone()));
        self.plan.agents_under(&names).into_iter().filter(|_| self.ending.is_none()).cloned().collect()
    }

    pub(crate) fn place(&self, at: Option<At>) -> (Option<String>, Option<usize>) {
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
        output: outcome.output.to_value(),
        sources: outcome.sources.clone(),
        error: spell_contract(json!(outcome.fault()), "/violation/contract"),
        metadata: spell_contract(
            json!(Metadata { starts: Vec::new(), ..outcome.metadata.clone() }),
            "/received/contract",
        ),
        changes: outcome.changes.as_ref().map_or(Value::Null, |changes| changes.value()["states"].clone()),
        starts: starts(attempt),
        shown,
        task_id: attempt.task_id.clone(),
        message_id: attempt.message_id.clone(),
        timestamp: attempt.ended_at.to_string(),
    }
}

/// The agent's own record of the starts that were cut short, with what only the leader knows from their ACKs.
fn starts(attempt: &Attempt) -> Vec<StartReport> {
    let metadata = &attempt.outcome.metadata;
    let mut interrupted = metadata.starts.clone();
    let is_known = |replica: &String| {
        metadata.replica.as_ref() == Some(replica)
            || metadata.starts.iter().any(|start| start.replica.as_ref() == Some(replica))
    };
    // A result that names no replica is from the last one that was heard of.
    let heard = &attempt.starts[..attempt.starts.len().saturating_sub(usize::from(metadata.replica.is_none()))];
    for (replica, at) in heard.iter().filter(|(replica, _)| !is_known(replica)) {
        let start =
            StartRecord { replica: Some(replica.clone()), started_at: Some(*at), ended: Interruption::ReplicaLost };
        match interrupted.iter_mut().find(|start| start.replica.is_none()) {
            Some(unnamed) => *unnamed = start,
            None => interrupted.push(start),
        }
    }
    interrupted.sort_by_key(|start| start.started_at);
    let report = |replica: Option<String>, at: Option<Timestamp>, ended: String| StartReport {
        replica,
        started_at: at.map(|at| at.to_string()),
        ended,
    };
    let last = match metadata.started_at {
        Some(at) => Some((metadata.replica.clone(), at)),
        None if interrupted.is_empty() => None,
        None => attempt.starts.get(heard.len()).map(|(replica, at)| (Some(replica.clone()), *at)),
    };
    let interrupted =
        interrupted.into_iter().map(|start| report(start.replica, start.started_at, start.ended.to_string()));
    interrupted.chain(last.map(|(replica, at)| report(replica, Some(at), "result".to_owned()))).collect()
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
