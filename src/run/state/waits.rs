//! A run's open approvals and escalations.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Question;
use crate::protocol::{Outcome, Payload, Place, Timestamp};
use crate::run::event::Wait;
use crate::run::{Run, Waiting};

/// A wait with its place in the root run. It is also what the index of waits stores.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct OpenWait {
    pub root_id: String,
    pub run_id: String,
    pub number: u32,
    step: Option<String>,
    item: Option<usize>,
    pub since: Timestamp,
    /// Past this, it waits for nobody, even if no leader has been there to end the run.
    deadline: Option<Timestamp>,
    wait: Wait,
}

impl Run {
    /// The numbers of the waits that have no answer. In a run that is ending they are closed all the same.
    pub fn unanswered(&self) -> impl Iterator<Item = usize> {
        (0..self.waits.len()).filter(|number| self.waits[*number].answer.is_none())
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn is_open(&self, number: usize) -> bool {
        self.ending.is_none() && self.waits.get(number).is_some_and(|question| question.answer.is_none())
    }

    /// `place` is that of this run.
    pub fn open_waits(&self, place: &Place) -> Vec<OpenWait> {
        self.unanswered().filter_map(|number| self.open_wait(number, place)).collect()
    }

    pub fn open_wait(&self, number: usize, place: &Place) -> Option<OpenWait> {
        let Question { wait, asked_at, .. } = self.waits.get(number).filter(|_| self.is_open(number))?;
        let (step, item) = self.place(wait.at);
        let outer = Some(place.step.clone()).filter(|outer| !outer.is_empty());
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
            step: outer.into_iter().chain(step).reduce(|outer, step| format!("{outer}/{step}")),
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

    /// The payload must be loaded.
    pub fn describe(&self) -> Waiting {
        Waiting { payload: self.payload().to_value(), ..self.outline() }
    }

    /// With null for its payload.
    pub fn outline(&self) -> Waiting {
        let Self { run_id, number, wait, .. } = self;
        let violation = wait.subject.error.as_ref().and_then(|fault| fault.violation.as_deref());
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
