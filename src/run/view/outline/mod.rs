//! A run in parts, for a reader that must stay quick however large the run is. No part loads more payloads than it
//! shows. The doc comments of the types are published as the descriptions in the OpenAPI schemas.
//!
//! This file has the [`Outline`], and `steps` its steps. `items` pages the items of a list, `detail` describes one
//! unit, and `timeline` pages the rows of a waterfall, whose `bars` come from the run's history.

mod bars;
pub(crate) mod detail;
pub(crate) mod items;
mod steps;
pub(crate) mod timeline;

use std::collections::BTreeMap;
use std::ops::Range;

use schemars::JsonSchema;
use serde::Serialize;

use self::steps::StepOutline;
use crate::protocol::{Priority, Timestamp, Usage};
pub(crate) use crate::run::event::UnitId;
use crate::run::{Decision, Interrupted, Report, Run, RunError, RunStatus};

/// How many errors, caveats and interrupted steps an outline has at most.
const LISTED: usize = 20;

/// Where a run stands, without its payloads, results and decisions. A key that a report has too means the same here.
#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct Outline {
    run_id: String,
    target: String,
    /// What the target is. Null until a leader has taken the run.
    target_kind: Option<TargetKind>,
    status: RunStatus,
    summary: String,
    /// It changes whenever the run's log does.
    revision: u64,
    /// The server's time, against which open work is measured.
    now: Timestamp,
    #[schemars(with = "Timestamp")]
    created_at: String,
    #[schemars(with = "Option<Timestamp>")]
    finished_at: Option<String>,
    /// Null unless an agent has stated one.
    confidence: Option<f64>,
    usage: Option<Usage>,
    parent_run_id: Option<String>,
    session_id: Option<String>,
    labels: BTreeMap<String, String>,
    priority: Priority,
    key: Option<String>,
    trace_id: Option<String>,
    trace_url: Option<String>,
    /// The run that this one is a retry of.
    retry_of: Option<String>,
    /// The replay that this run is a part of.
    replay_id: Option<String>,
    /// The error that has ended the run.
    failure: Option<RunError>,
    /// The first 20.
    errors: Vec<RunError>,
    error_count: usize,
    /// The first 20.
    caveats: Vec<String>,
    caveat_count: usize,
    /// The first 20.
    interrupted: Vec<Interrupted>,
    interrupted_count: usize,
    decision_count: usize,
    /// In the order of a report, without the operations that `from` leaves out.
    steps: Vec<StepOutline>,
    step_count: usize,
    /// The operations and undos among this many of the first steps will not change again. Pass it as `from`.
    settled: usize,
}

#[derive(Debug, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TargetKind {
    Agent,
    Workflow,
    Team,
}

/// Some of the decisions of a run, oldest first.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(crate) struct DecisionPage {
    decisions: Vec<Decision>,
    total: usize,
}

/// The part of a list that a caller asks for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Window {
    pub offset: usize,
    pub limit: usize,
}

impl Window {
    fn within(self, total: usize) -> Range<usize> {
        self.offset.min(total)..self.offset.saturating_add(self.limit).min(total)
    }
}

impl Outline {
    /// The outline of a run that has no log, because it is pending or was refused.
    pub fn before_start(report: Report, now: Timestamp) -> Self {
        Self {
            run_id: report.run_id,
            target: report.target,
            target_kind: None,
            status: report.status,
            summary: report.summary,
            revision: 0,
            now,
            created_at: report.created_at,
            finished_at: None,
            confidence: None,
            usage: None,
            parent_run_id: None,
            session_id: report.session_id,
            labels: report.labels,
            priority: report.priority,
            key: None,
            trace_id: None,
            trace_url: None,
            retry_of: None,
            replay_id: None,
            failure: report.errors.last().cloned(),
            error_count: report.errors.len(),
            errors: report.errors,
            caveats: Vec::new(),
            caveat_count: 0,
            interrupted: Vec::new(),
            interrupted_count: 0,
            decision_count: 0,
            steps: Vec::new(),
            step_count: 0,
            settled: 0,
        }
    }

    /// `link` turns the id of a trace into its URL.
    pub fn with_trace_url(self, link: impl FnOnce(&str) -> Option<String>) -> Self {
        Self { trace_url: self.trace_id.as_deref().and_then(link), ..self }
    }
}

impl Run {
    /// Leaves out the operations and undos among the first `from` steps.
    pub fn outline(&self, from: usize, now: Timestamp) -> Outline {
        let start = &self.start;
        let outcome = self.finished.as_ref().map(|finished| &finished.outcome);
        let caveats = outcome.map_or(&[][..], |outcome| &outcome.caveats);
        let mut interrupted = self.interrupted();
        let interrupted_count = interrupted.len();
        interrupted.truncate(LISTED);
        Outline {
            run_id: start.run_id.clone(),
            target: start.target.clone(),
            target_kind: Some(self.target_kind()),
            status: self.status(),
            summary: self.summary(),
            revision: self.history.events() + 1,
            now,
            created_at: start.created_at.to_string(),
            finished_at: self.finished.as_ref().map(|finished| finished.at.to_string()),
            confidence: outcome.and_then(|outcome| outcome.stated_confidence()),
            usage: self.usage.if_any(),
            parent_run_id: start.parent.as_ref().map(|parent| parent.run_id.clone()),
            session_id: start.session.clone(),
            labels: start.labels.clone(),
            priority: start.priority,
            key: self.own_key(),
            trace_id: self.trace_id(),
            trace_url: None,
            retry_of: Some(self.reuse.run_id.clone()).filter(|id| !id.is_empty()),
            replay_id: start.replay.as_ref().map(|replay| replay.id.clone()),
            failure: self.ending_error().map(|index| self.run_error(index)),
            errors: (0..self.errors.len().min(LISTED)).map(|index| self.run_error(index)).collect(),
            error_count: self.errors.len(),
            caveats: caveats.iter().take(LISTED).cloned().collect(),
            caveat_count: caveats.len(),
            interrupted,
            interrupted_count,
            decision_count: self.decisions.len(),
            steps: self.step_outlines(from),
            step_count: self.steps.len(),
            settled: self.operations.unfinished.first().copied().unwrap_or(self.steps.len()),
        }
    }

    pub fn decision_page(&self, window: Window) -> DecisionPage {
        let total = self.decisions.len();
        DecisionPage { decisions: window.within(total).map(|index| self.decision(index)).collect(), total }
    }

    /// The index of the step with this id.
    pub fn find_step(&self, id: &str) -> Option<usize> {
        self.workflow.steps.iter().position(|step| step.id == id)
    }

    fn target_kind(&self) -> TargetKind {
        if self.team().is_some() {
            TargetKind::Team
        } else if self.plan.workflows.contains_key(&self.start.target) {
            TargetKind::Workflow
        } else {
            TargetKind::Agent
        }
    }

    /// The index of the error that has ended the run. Only an undo can fail after that.
    fn ending_error(&self) -> Option<usize> {
        self.ending.as_ref()?;
        self.errors.iter().rposition(|record| record.at.is_none_or(|at| self.operation(at.step).is_none()))
    }

    /// Whether the step has this item now. A revision may have given it a shorter list.
    fn has_item(&self, step: usize, item: usize) -> bool {
        self.steps[step].items.is_some() && item < self.steps[step].units().len()
    }
}

/// JSON has times in whole milliseconds. A duration is the difference of those, so that the two agree.
fn millis_between(from: Timestamp, to: Timestamp) -> u64 {
    let millis = |time: Timestamp| time.since(Timestamp::default()).as_millis() as u64;
    millis(to).saturating_sub(millis(from))
}
