//! All that is known about one step or item, or about the run as a whole, with the payloads of one attempt.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::bars::Bar;
use super::millis_between;
use crate::protocol::{LEADER, Outcome, Payload, Timestamp, Usage};
use crate::run::event::{UnitId, WaitKind};
use crate::run::state::step::Phase;
use crate::run::view::build::format_contract_at;
use crate::run::view::history::Mark;
use crate::run::{Decision, Report, Run, RunStatus};
use crate::text::clip;

/// How many attempts, waits and decisions a detail has at most. It has the latest.
const LISTED: usize = 50;

/// A larger payload is left out, unless the caller asks for it.
const MAX_PAYLOAD_BYTES: u64 = 128 * 1024;

/// One step or item, or without a `step` the run as a whole.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(crate) struct Detail {
    /// As for a step, or for a run.
    status: String,
    /// As for a step.
    kind: Option<&'static str>,
    /// Who does the work. After a gate's fallback, it is not the step's own agent.
    pub agent: Option<String>,
    /// Whether it is a call to a team's model. That has no `input` and no `output`, but a turn in the conversation.
    is_model_turn: bool,
    /// Whether the manifest has `agent` as a model agent.
    pub is_model_agent: bool,
    /// For a whole `for_each`: how many items it has.
    items: Option<usize>,
    /// The task of the attempt that is shown.
    task_id: Option<String>,
    nested_run_id: Option<String>,
    /// The `index` of the attempt that is shown. It is null if that is still under way, or if there is none.
    shown: Option<usize>,
    input: Option<ShownPayload>,
    output: Option<ShownPayload>,
    /// For an attempt, the keys that it changes, by state. For the run, the states as they are now.
    state: Option<ShownPayload>,
    /// As in a result.
    #[schemars(extend("type" = ["object", "null"]))]
    error: Value,
    /// Null unless the agent has stated one.
    confidence: Option<f64>,
    sources: Vec<String>,
    caveats: Vec<String>,
    /// The migrations that the input went through.
    migrations: Vec<String>,
    /// Why nobody takes its task.
    stalled: Option<String>,
    /// The latest 50, oldest first.
    attempts: Vec<AttemptSummary>,
    /// The latest 50 approvals, escalations and questions, oldest first.
    waits: Vec<PastWait>,
    /// The latest 50, oldest first.
    decisions: Vec<Decision>,
    bars: Vec<Bar>,
}

#[derive(Debug, Default, Serialize, JsonSchema)]
struct ShownPayload {
    /// The length of its JSON.
    bytes: u64,
    /// Whether `value` is null only because it is over 128 KiB. Ask with `whole=true` to get it.
    is_left_out: bool,
    value: Value,
    contract: Option<String>,
    producer: Option<String>,
    #[serde(skip)]
    payload: Payload,
}

#[derive(Debug, Serialize, JsonSchema)]
struct AttemptSummary {
    /// Its place among the `results` of the run's report. Pass it as `attempt` to get its payloads.
    index: usize,
    /// From 1 for each task; 0 for a result that was reused from an earlier run.
    attempt: u32,
    agent: String,
    status: RunStatus,
    /// Null unless the agent has stated one.
    confidence: Option<f64>,
    /// The beginning of the message, if it has failed.
    error: Option<String>,
    replica: Option<String>,
    agent_version: Option<String>,
    usage: Option<Usage>,
    /// From the sending of its task to its result.
    duration_ms: u64,
}

#[derive(Debug, Serialize, JsonSchema)]
struct PastWait {
    /// `approval`, `escalation` or `question`.
    kind: &'static str,
    cause: WaitKind,
    /// In words. For a question, it is the question.
    reason: String,
    since: Timestamp,
    is_open: bool,
    /// `approve`, `reject`, `retry`, `supply`, `fail` or `answer`, if a person has settled it.
    ruling: Option<String>,
    by: Option<String>,
    /// The reason that the person gave.
    remark: Option<String>,
}

impl ShownPayload {
    fn of(payload: &Payload) -> Self {
        Self { bytes: payload.size(), payload: payload.clone(), ..Self::default() }
    }

    fn of_output(outcome: &Outcome) -> Self {
        Self { contract: outcome.contract.as_ref().map(ToString::to_string), ..Self::of(&outcome.output) }
    }
}

impl Detail {
    /// The detail of a run that has no log, because it is pending or was refused.
    pub fn before_start(report: Report) -> Self {
        let input = Some(report.input).filter(|_| report.status == RunStatus::Pending);
        let input = input.map(|input| ShownPayload::of(&Payload::new(input)));
        Self { status: report.status.to_string(), input, ..Self::default() }
    }

    /// Leaves out the large payloads, unless `whole` is set. Returns the others, which [`Self::fill`] needs loaded.
    pub fn choose_payloads(&mut self, whole: bool) -> Vec<Payload> {
        let mut chosen = Vec::new();
        for shown in self.payloads() {
            shown.is_left_out = !whole && shown.bytes > MAX_PAYLOAD_BYTES;
            if !shown.is_left_out {
                // The output of a list is made of those of its items, which are stored one by one.
                chosen.extend(shown.payload.parts().iter().cloned());
            }
        }
        chosen
    }

    pub fn fill(&mut self) {
        for shown in self.payloads().filter(|shown| !shown.is_left_out) {
            shown.value = shown.payload.to_value();
            shown.payload.release();
        }
    }

    fn payloads(&mut self) -> impl Iterator<Item = &mut ShownPayload> {
        [&mut self.input, &mut self.output, &mut self.state].into_iter().flatten()
    }

    fn show_outcome(&mut self, outcome: &Outcome) {
        let error = outcome.task_error();
        // A failure has an output only if that is what was refused.
        let has_output = error.is_none() || outcome.output.size() > Payload::default().size();
        self.output = has_output.then(|| ShownPayload::of_output(outcome));
        self.error = format_contract_at(json!(error), "/violation/contract");
        self.confidence = outcome.stated_confidence();
        self.sources.clone_from(&outcome.sources);
        self.caveats.clone_from(&outcome.caveats);
        self.migrations = outcome.metadata.received.iter().flat_map(|received| received.migrations.clone()).collect();
    }
}

impl Run {
    pub fn run_detail(&self) -> Detail {
        let start = &self.start;
        let input = ShownPayload {
            contract: start.contract.as_ref().map(ToString::to_string),
            producer: Some(start.producer.clone()),
            ..ShownPayload::of(&start.input)
        };
        let has_state = self.shared.states.0.values().any(|state| !state.is_empty());
        let mut detail = Detail {
            status: self.status().to_string(),
            input: Some(input),
            state: has_state.then(|| ShownPayload::of(&Payload::of(&self.shared.states))),
            ..self.detail_from_history(None)
        };
        if let Some(finished) = &self.finished {
            detail.show_outcome(&finished.outcome);
        }
        detail
    }

    /// Shows the attempt with the index `attempt`, or else where the unit stands now. It is `None` if that attempt is
    /// not one of this unit's.
    pub fn unit_detail(&self, at: UnitId, attempt: Option<usize>) -> Option<Detail> {
        let step = &self.workflow.steps[at.step];
        let mut detail = Detail {
            status: self.status_at(at).to_owned(),
            kind: Some(self.kind_of(at.step)),
            agent: Some(step.agent.clone()).filter(|agent| !agent.is_empty()),
            is_model_turn: step.agent == LEADER,
            items: self.item_count(at),
            ..self.detail_from_history(Some(at))
        };
        match attempt {
            Some(index) => {
                let attempt = self.attempts.get(index).filter(|attempt| attempt.at == at)?;
                detail.shown = Some(index);
                self.show_result(&mut detail, &attempt.outcome);
                self.show_task(&mut detail, self.task_numbers.get(&attempt.task_id).copied());
            }
            None if detail.items.is_some() => self.show_list(&mut detail, at.step),
            None => self.show_unit(&mut detail, at),
        }
        if detail.is_model_turn {
            detail.input = None;
            detail.output = None;
        }
        Some(detail)
    }

    fn show_list(&self, detail: &mut Detail, step: usize) {
        let state = &self.steps[step];
        detail.input = state.items.as_ref().map(ShownPayload::of);
        if let Some(outcome) = state.outcome() {
            detail.output = Some(ShownPayload::of_output(outcome));
            detail.confidence = outcome.stated_confidence();
        }
    }

    fn show_unit(&self, detail: &mut Detail, at: UnitId) {
        let unit = self.unit(at);
        let latest = detail.attempts.last().map(|attempt| attempt.index);
        let attempt = unit.task.and_then(|task| self.tasks[task].in_flight());
        detail.stalled = attempt.and_then(|attempt| attempt.stalled.clone());
        // Between two attempts, the last failure is what a reader wants to see.
        let is_between = unit.task.is_some_and(|task| self.open_tasks.contains(&task)) && attempt.is_none();
        let has_result =
            is_between || !matches!(unit.phase, Phase::New | Phase::Working | Phase::Blocked | Phase::Paused);
        detail.shown = latest.filter(|_| has_result);
        let last_result = detail.shown.map(|index| &self.attempts[index].outcome);
        // A person may have supplied the outcome, and a gate may have chosen that of an earlier task.
        if let Some(outcome) = unit.outcome().or(last_result) {
            self.show_result(detail, outcome);
        }
        if let Some(refused) = last_result.filter(|result| detail.output.is_none() && result.task_error().is_none()) {
            detail.output = Some(ShownPayload::of_output(refused));
        }
        detail.nested_run_id = self.nested_run_of(at);
        self.show_task(detail, unit.task);
        // What has no task yet may have been put before a person: an input to approve, or what a question shows.
        let subject = unit.wait.filter(|_| unit.task.is_none()).map(|wait| &self.waits[wait].wait.subject);
        if let Some(subject) = subject {
            detail.input = Some(ShownPayload::of(&subject.output));
        }
    }

    fn show_result(&self, detail: &mut Detail, outcome: &Outcome) {
        detail.show_outcome(outcome);
        // The changes are part of the run's state, so they are always loaded.
        let changes = outcome.changes.as_ref().map(|changes| changes.value()["states"].clone());
        let changes = changes.filter(|states| states.as_object().is_some_and(|states| !states.is_empty()));
        detail.state = changes.map(|states| ShownPayload::of(&Payload::new(states)));
    }

    fn show_task(&self, detail: &mut Detail, task: Option<usize>) {
        let Some(task) = task else { return };
        let assignment = &self.tasks[task].assignment;
        let handoff = &assignment.handoff;
        detail.agent = Some(assignment.agent.clone());
        detail.task_id = Some(assignment.task_id.clone());
        detail.nested_run_id = self.plan.is_nested(&assignment.agent).then(|| assignment.task_id.clone());
        detail.input = Some(ShownPayload {
            contract: handoff.contract.as_ref().map(ToString::to_string),
            producer: Some(handoff.producer.clone()),
            ..ShownPayload::of(&handoff.payload)
        });
    }

    fn detail_from_history(&self, at: Option<UnitId>) -> Detail {
        let mut detail = Detail { bars: self.bars(at), ..Detail::default() };
        for (_, mark) in self.history.of(at).iter().rev() {
            match mark {
                Mark::Ended { attempt } if detail.attempts.len() < LISTED => {
                    detail.attempts.push(self.attempt_summary(*attempt));
                }
                Mark::Asked { wait } if detail.waits.len() < LISTED => detail.waits.push(self.past_wait(*wait)),
                Mark::Decided { decision } if detail.decisions.len() < LISTED => {
                    detail.decisions.push(self.decision(*decision));
                }
                _ => {}
            }
        }
        detail.attempts.reverse();
        detail.waits.reverse();
        detail.decisions.reverse();
        detail
    }

    fn attempt_summary(&self, index: usize) -> AttemptSummary {
        let attempt = &self.attempts[index];
        let outcome = &attempt.outcome;
        AttemptSummary {
            index,
            attempt: attempt.number,
            agent: attempt.agent.clone(),
            status: outcome.status.into(),
            confidence: outcome.stated_confidence(),
            error: outcome.task_error().map(|error| clip(&error.message, 200)),
            replica: outcome.metadata.replica.clone(),
            agent_version: outcome.metadata.agent_version.clone(),
            usage: outcome.metadata.usage,
            duration_ms: millis_between(attempt.began_at, attempt.ended_at),
        }
    }

    fn past_wait(&self, number: usize) -> PastWait {
        let state = &self.waits[number];
        let answer = state.answer.as_ref();
        PastWait {
            kind: state.wait.kind.group(),
            cause: state.wait.kind,
            reason: state.wait.reason.clone(),
            since: state.asked_at,
            is_open: self.is_open(number),
            ruling: answer.and_then(|answer| json!(answer.ruling).as_str().map(str::to_owned)),
            by: answer.map(|answer| answer.by.clone()),
            remark: answer.and_then(|answer| answer.reason.clone()),
        }
    }
}
