//! The payloads that a run has handed over under a contract.
//!
//! A log has most payloads several times: as a producer's output, as the input of each consumer, and as the output of
//! the runs around them. Each is listed once, at the place where it first had its contract.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::Run;
use super::event::{UnitId, WaitKind};
use crate::protocol::{ContractId, OPERATOR, Outcome, Payload, Ruling, Side, Status, digest};

/// A payload that a run has recorded, with the version that it was sent as.
pub(crate) struct RecordedHandoff {
    pub origin: HandoffOrigin,
    pub contract: ContractId,
    /// It may not be loaded.
    pub payload: Payload,
}

/// Where a payload comes from. The step and the item are as seen from the root run.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct HandoffOrigin {
    pub run_id: String,
    pub root_run_id: String,
    pub step: Option<String>,
    pub item: Option<usize>,
    pub kind: HandoffKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HandoffKind {
    RunInput,
    /// The input of a step that is no earlier payload of that contract, such as an item or what a template has built.
    Input,
    Output,
    RunOutput,
    Signal,
    Answer,
    /// What a person has supplied in place of an input or an output.
    Correction,
}

impl Run {
    /// The ids of all the runs that this one has asked for as its steps, in that order. Some may never have begun.
    pub fn nested_run_ids(&self) -> Vec<String> {
        let assignments = self.tasks.iter().map(|task| &task.assignment);
        assignments.filter(|task| self.plan.is_nested(&task.agent)).map(|task| task.task_id.clone()).collect()
    }

    /// Whether a later release has logged something that was skipped, so that [`Self::handoffs`] may be incomplete.
    pub fn is_partly_read(&self) -> bool {
        self.has_gaps
    }

    /// The payloads of any version of a contract that come from this run, without those of its nested runs. A payload
    /// that broke its contract at the time was never handed over, and is left out.
    pub fn handoffs(&self, contract_name: &str) -> Vec<RecordedHandoff> {
        let mut list = HandoffList { run: self, contract_name, handoffs: Vec::new(), produced: HashSet::new() };
        list.add_run_input();
        list.add_results();
        list.add_supplied_outputs();
        list.add_run_output();
        list.add_task_inputs();
        list.handoffs
    }
}

struct HandoffList<'a> {
    run: &'a Run,
    contract_name: &'a str,
    handoffs: Vec<RecordedHandoff>,
    /// The digests of the payloads that the run can pass on, whether they are listed here or by another run.
    produced: HashSet<String>,
}

impl HandoffList<'_> {
    fn wanted<'c>(&self, contract: Option<&'c ContractId>) -> Option<&'c ContractId> {
        contract.filter(|contract| contract.name == self.contract_name)
    }

    fn contract_of<'c>(&self, outcome: &'c Outcome) -> Option<&'c ContractId> {
        self.wanted(outcome.contract.as_ref()).filter(|_| outcome.status != Status::Failed)
    }

    fn add(&mut self, kind: HandoffKind, at: Option<UnitId>, contract: &ContractId, payload: &Payload) {
        let run = self.run;
        let (step, item) = run.place_of_unit(at, &run.place_in_root().unwrap_or_default());
        let origin = HandoffOrigin {
            run_id: run.start.run_id.clone(),
            root_run_id: run.start.root_id.clone(),
            step,
            item,
            kind,
        };
        self.handoffs.push(RecordedHandoff { origin, contract: contract.clone(), payload: payload.clone() });
    }

    fn add_run_input(&mut self) {
        let start = &self.run.start;
        let Some(contract) = self.wanted(start.contract.as_ref()) else { return };
        self.produced.insert(digest_of(&start.input));
        // The parent lists what it has sent. A migration has made a payload of another version from that.
        let is_migrated = start.received.as_ref().is_some_and(|received| !received.migrations.is_empty());
        if start.parent.is_none() || is_migrated {
            self.add(HandoffKind::RunInput, None, contract, &start.input);
        }
    }

    /// A result counts even if a gate or a person has then turned it down, because its producer has sent it.
    fn add_results(&mut self) {
        let run = self.run;
        for attempt in &run.attempts {
            let Some(contract) = self.contract_of(&attempt.outcome) else { continue };
            self.produced.insert(digest_of(&attempt.outcome.output));
            let is_reused = attempt.number == 0;
            let kind = match attempt.kind {
                // The earlier run or the nested one lists it, and a sleep only passes its input on.
                _ if is_reused || run.plan.is_nested(&attempt.agent) => continue,
                "sleep" => continue,
                "wait_for" => HandoffKind::Signal,
                "ask" => HandoffKind::Answer,
                _ => HandoffKind::Output,
            };
            self.add(kind, Some(attempt.at), contract, &attempt.outcome.output);
        }
    }

    /// Only the step's outcome shows that a correction has passed, and under which version.
    fn add_supplied_outputs(&mut self) {
        let run = self.run;
        let mut corrected = HashSet::new();
        for state in run.waits.iter().filter(|state| state.wait.kind != WaitKind::BadInput) {
            let Some(answer) = state.answer.as_ref().filter(|answer| answer.ruling == Ruling::Supply) else { continue };
            let Some((at, supplied)) = state.wait.at.zip(answer.payload.as_ref()) else { continue };
            // A revise loop may have reset the step since.
            let Some(outcome) = run.steps[at.step].units().get(at.index()).and_then(|unit| unit.outcome()) else {
                continue;
            };
            let Some(contract) = self.contract_of(outcome) else { continue };
            if digest_of(supplied) == digest_of(&outcome.output) && corrected.insert(at) {
                self.produced.insert(digest_of(supplied));
                self.add(HandoffKind::Correction, Some(at), contract, supplied);
            }
        }
    }

    fn add_run_output(&mut self) {
        let run = self.run;
        let Some(finished) = &run.finished else { return };
        let Some(contract) = self.contract_of(&finished.outcome) else { return };
        if !self.produced.contains(&digest_of(&finished.outcome.output)) {
            let is_supplied = run.waits.last().is_some_and(|state| {
                state.wait.at.is_none() && state.answer.as_ref().is_some_and(|answer| answer.payload.is_some())
            });
            let kind = if is_supplied { HandoffKind::Correction } else { HandoffKind::RunOutput };
            self.add(kind, None, contract, &finished.outcome.output);
        }
    }

    fn add_task_inputs(&mut self) {
        let run = self.run;
        let last_results: HashMap<&str, &Outcome> =
            run.attempts.iter().map(|attempt| (attempt.task_id.as_str(), &attempt.outcome)).collect();
        // A gate or a revise loop gives a unit a new task, often with the same input.
        let mut sent = HashSet::new();
        for task in run.tasks.iter().map(|task| &task.assignment) {
            let result = last_results.get(task.task_id.as_str());
            // During a deploy, only the consumer may know the version of its input.
            let received = result.and_then(|outcome| outcome.metadata.received.as_ref());
            let label = received.map(|received| &received.contract).or(task.handoff.contract.as_ref());
            let Some(contract) = self.wanted(label) else { continue };
            let digest = digest_of(&task.handoff.payload);
            if self.produced.contains(&digest)
                || result.is_some_and(|outcome| refuses_input(outcome, contract))
                || !sent.insert((task.at, digest))
            {
                continue;
            }
            let unit = run.steps[task.at.step].units().get(task.at.index());
            let is_supplied =
                task.handoff.producer == OPERATOR && unit.is_some_and(|unit| unit.supplied_input.is_some());
            let kind = if is_supplied { HandoffKind::Correction } else { HandoffKind::Input };
            self.add(kind, Some(task.at), contract, &task.handoff.payload);
        }
    }
}

fn refuses_input(outcome: &Outcome, contract: &ContractId) -> bool {
    let violation = outcome.error.as_ref().and_then(|error| error.violation.as_ref());
    violation.is_some_and(|violation| violation.side == Side::Input && violation.contract.as_ref() == Some(contract))
}

/// Tells equal payloads without loading one that is stored.
fn digest_of(payload: &Payload) -> String {
    match payload.blob() {
        Some(blob) => blob.digest.clone(),
        None => digest(payload.value().to_string().as_bytes()),
    }
}
