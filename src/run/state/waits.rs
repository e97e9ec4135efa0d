//! A run's waits: its approvals and escalations.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::protocol::{Answer, Outcome, Payload, Place, Timestamp};
use crate::run::event::{Wait, WaitKind};
use crate::run::{Run, Waiting};

/// A wait of this run, and its answer once it has one.
#[derive(Debug)]
pub(in crate::run) struct WaitState {
    pub wait: Wait,
    pub asked_at: Timestamp,
    pub answer: Option<Answer>,
}

/// An open wait, with its step and item as seen from the root run. It is a stored format, in the index of waits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct OpenWait {
    pub root_id: String,
    pub run_id: String,
    pub number: u32,
    step: Option<String>,
    item: Option<usize>,
    pub since: Timestamp,
    /// After this time the wait counts as closed, even if no leader has ended the run yet.
    deadline: Option<Timestamp>,
    wait: Wait,
}

impl Run {
    /// The numbers of the waits that have no answer. This includes the waits of a run that is ending, which are no
    /// longer open.
    pub fn unanswered(&self) -> impl Iterator<Item = usize> {
        (0..self.waits.len()).filter(|number| self.waits[*number].answer.is_none())
    }

    pub fn answer_to(&self, number: u32) -> Option<&Answer> {
        self.waits.get(number as usize)?.answer.as_ref()
    }

    /// The kind of a wait, and the time at which it was opened.
    pub fn wait_began(&self, wait: u32) -> Option<(WaitKind, Timestamp)> {
        self.waits.get(wait as usize).map(|state| (state.wait.kind, state.asked_at))
    }

    /// Whether this run has opened a wait, or has nested runs that may have.
    pub fn needed_a_person(&self) -> bool {
        !self.waits.is_empty() || self.plan.workflows.len() + self.plan.teams.len() > 1
    }

    pub fn is_open(&self, number: usize) -> bool {
        self.ending.is_none() && self.waits.get(number).is_some_and(|state| state.answer.is_none())
    }

    /// `place` is the place of this run in its root run.
    pub fn open_waits(&self, place: &Place) -> Vec<OpenWait> {
        self.unanswered().filter_map(|number| self.open_wait(number, place)).collect()
    }

    pub fn open_wait(&self, number: usize, place: &Place) -> Option<OpenWait> {
        if !self.is_open(number) {
            return None;
        }
        let WaitState { wait, asked_at, .. } = &self.waits[number];
        let (own_step, item) = self.step_and_item(wait.at);
        let step = match own_step {
            _ if place.step.is_empty() => own_step,
            Some(own_step) => Some(format!("{}/{own_step}", place.step)),
            None => Some(place.step.clone()),
        };
        let subject = &wait.subject;
        let shown = Outcome {
            contract: subject.contract.clone(),
            error: subject.error.clone(),
            ..Outcome::complete(subject.output.clone())
        };
        Some(OpenWait {
            root_id: self.start.root_id.clone(),
            run_id: self.start.run_id.clone(),
            number: number as u32,
            step,
            item: place.item.or(item),
            since: *asked_at,
            deadline: place.deadline.into_iter().chain(self.deadline()).min(),
            wait: Wait { subject: shown, ..wait.clone() },
        })
    }
}

impl OpenWait {
    pub fn payload(&self) -> &Payload {
        &self.wait.subject.output
    }

    pub fn is_in_time(&self, now: Timestamp) -> bool {
        self.deadline.is_none_or(|deadline| now < deadline)
    }

    /// The wait as users see it. Its payload must have been loaded.
    pub fn describe(&self) -> Waiting {
        Waiting { payload: self.payload().to_value(), ..self.outline() }
    }

    /// Like [`Self::describe`], with null in place of the payload, so that the payload need not be loaded.
    pub fn outline(&self) -> Waiting {
        let Self { run_id, number, wait, .. } = self;
        let violation = wait.subject.error.as_ref().and_then(|error| error.violation.as_deref());
        let contract = violation.and_then(|violation| violation.contract.as_ref()).or(wait.subject.contract.as_ref());
        let mismatches = violation.iter().flat_map(|violation| &violation.mismatches);
        Waiting {
            id: format!("{run_id}:{number}"),
            run_id: run_id.clone(),
            kind: if wait.kind.is_approval() { "approval" } else { "escalation" },
            cause: json!(wait.kind).as_str().unwrap_or_default().to_owned(),
            step: self.step.clone(),
            item: self.item,
            reason: wait.reason.clone(),
            producer: wait.producer.clone(),
            consumer: wait.consumer.clone(),
            contract: contract.map(ToString::to_string),
            mismatches: mismatches.map(|mismatch| json!(mismatch)).collect(),
            payload: serde_json::Value::Null,
            since: self.since.to_string(),
            number: *number,
            wait_kind: wait.kind,
        }
    }
}
