//! A run's waits: its approvals, escalations and questions.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::protocol::{Answer, Outcome, Payload, Place, Timestamp};
use crate::run::event::{UnitId, Wait, WaitKind};
use crate::run::{Run, Waiting};

/// A wait of this run, and its answer once it has one.
#[derive(Debug)]
pub(in crate::run) struct WaitState {
    pub wait: Wait,
    pub asked_at: Timestamp,
    pub answer: Option<Answer>,
    pub timed_out: bool,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    session_id: Option<String>,
}

impl Run {
    /// The numbers of the waits that are open.
    pub fn unanswered(&self) -> impl Iterator<Item = usize> {
        self.open_wait_numbers.iter().copied()
    }

    /// Returns the waits that have closed since the last call, for the owner to take out of the index.
    pub fn take_closed_waits(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.closed_waits)
    }

    pub(super) fn close_wait(&mut self, number: usize) {
        self.unnotified_waits.remove(&number);
        if self.open_wait_numbers.remove(&number) {
            self.closed_waits.push(number);
        }
    }

    pub(super) fn close_wait_of(&mut self, at: UnitId) {
        if let Some(number) = self.unit(at).wait {
            self.close_wait(number);
        }
    }

    /// The latest question that a unit has asked. An escalation about its answer may have come after it.
    pub(in crate::run) fn question_at(&self, at: UnitId) -> Option<&str> {
        let unit = self.unit(at);
        let latest = unit.wait.filter(|_| self.kind_of(at.step) == "ask")?;
        let mut earlier = self.waits[..=latest].iter().rev().map(|state| &state.wait);
        earlier.find(|wait| wait.at == Some(at) && wait.kind == WaitKind::Question).map(|wait| wait.reason.as_str())
    }

    /// Whether a question has closed at its timeout.
    pub fn has_timed_out(&self, number: u32) -> bool {
        self.waits.get(number as usize).is_some_and(|state| state.timed_out)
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
        let composites = self.plan.workflows.len() + self.plan.teams.len();
        !self.waits.is_empty() || composites > 1 || (composites == 1 && !self.operations.by_step.is_empty())
    }

    pub fn is_open(&self, number: usize) -> bool {
        self.open_wait_numbers.contains(&number)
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
        let (step, item) = self.place_of_unit(wait.at, place);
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
            item,
            session_id: self.start.session.clone(),
            since: *asked_at,
            deadline: self.deadline_within(place).into_iter().chain(wait.until).min(),
            wait: Wait { subject: shown, ..wait.clone() },
        })
    }
}

impl OpenWait {
    /// The payloads that must be loaded for [`Self::describe`].
    pub fn payloads(&self) -> impl Iterator<Item = Payload> {
        [&self.wait.subject.output].into_iter().chain(&self.wait.schema).cloned()
    }

    pub fn is_in_time(&self, now: Timestamp) -> bool {
        self.deadline.is_none_or(|deadline| now < deadline)
    }

    /// The wait as users see it. Its payloads must have been loaded.
    pub fn describe(&self) -> Waiting {
        let schema = self.wait.schema.as_ref().map(Payload::to_value).unwrap_or_default();
        Waiting { payload: self.wait.subject.output.to_value(), schema, ..self.outline() }
    }

    /// Like [`Self::describe`], with null in place of the payload and the schema, so that neither need be loaded.
    pub fn outline(&self) -> Waiting {
        let Self { run_id, number, wait, .. } = self;
        let violation = wait.subject.error.as_ref().and_then(|error| error.violation.as_deref());
        let contract = violation.and_then(|violation| violation.contract.as_ref()).or(wait.subject.contract.as_ref());
        let mismatches = violation.iter().flat_map(|violation| &violation.mismatches);
        Waiting {
            id: format!("{run_id}:{number}"),
            run_id: run_id.clone(),
            kind: wait.kind.group(),
            root_run_id: self.root_id.clone(),
            session_id: self.session_id.clone(),
            schema: serde_json::Value::Null,
            until: wait.until.map(|until| until.to_string()),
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
