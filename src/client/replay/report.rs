//! What a replay has found. These types are stored, and printed as JSON, so you may add fields but never change one.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::protocol::{Timestamp, Usage};
use crate::run::RunStatus;
use crate::run::replay::{Break, CallChange, FieldChange, Flip};

/// How many fields a summary names.
const MAX_FIELDS: usize = 50;

/// A way in which the result of a replay differs. They are listed from the worst to the mildest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Finding {
    /// It fails, and the recorded task did not
    Failed,
    /// Its output would break a consumer's contract
    Breaks,
    /// It asks for something that has no recording
    Unrecorded,
    /// A gate or a condition would go the other way
    Flips,
    /// It makes other calls
    Calls,
    /// It succeeds, and the recorded task failed
    Fixed,
    /// A field differs
    Changed,
}

impl Finding {
    pub const ALL: [Self; 7] =
        [Self::Failed, Self::Breaks, Self::Unrecorded, Self::Flips, Self::Calls, Self::Fixed, Self::Changed];
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One use of `muster replay`. Times are RFC 3339.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Replay")]
pub(crate) struct ReplayReport {
    /// Its id.
    pub replay_id: String,
    /// The agent whose tasks were recorded.
    pub agent: String,
    /// The agent that is given their inputs.
    pub candidate: String,
    /// The candidate's version when the replay began, if a replica was running.
    pub version: Option<String>,
    /// The target that scores changed outputs.
    pub judge: Option<String>,
    /// Whether calls that have no recording are made.
    pub live: bool,
    /// The earliest submit of a recorded run.
    #[schemars(with = "Timestamp")]
    pub since: String,
    /// When it began.
    #[schemars(with = "Timestamp")]
    pub created_at: String,
    /// When its totals were last stored.
    #[schemars(with = "Timestamp")]
    pub updated_at: String,
    /// False while it is under way, after an interruption, and while a case waits.
    pub finished: bool,
    /// How many recorded inputs it covers.
    pub total: usize,
    /// The totals so far.
    pub summary: Summary,
}

/// The totals of a replay.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplaySummary")]
pub(crate) struct Summary {
    /// The cases that have both results.
    pub compared: usize,
    /// Those of them without a finding.
    pub same: usize,
    /// How many have each finding. A case may have several.
    pub findings: BTreeMap<Finding, usize>,
    /// The inputs that could not be replayed.
    pub skipped: usize,
    /// The cases that wait for a person or a signal, which takes `--live`.
    pub waiting: usize,
    /// The fields that have changed in the most cases.
    pub fields: Vec<FieldCount>,
    /// Those of the recorded tasks.
    pub before: Figures,
    /// Those of their replays.
    pub after: Figures,
    /// Null without a judge.
    pub judge: Option<Scores>,
}

/// In how many cases a field has changed.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct FieldCount {
    pub field: String,
    pub count: usize,
}

/// The failures, the cost and the latency of one side of a replay, without the `unrecorded` cases.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplayFigures")]
pub(crate) struct Figures {
    pub failures: usize,
    pub tokens: u64,
    /// Null if no model has prices.
    pub cost: Option<f64>,
    /// Of the cases in which both sides have succeeded, and have a `duration_ms`.
    pub p50_ms: Option<u64>,
    pub p95_ms: Option<u64>,
}

/// What the judge has made of the changed outputs.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplayScores")]
pub(crate) struct Scores {
    pub scored: usize,
    /// How often it has given no score.
    pub failed: usize,
    pub mean: Option<f64>,
    pub lowest: Option<f64>,
}

/// One recorded task, compared with its replay. Long lists and values are shortened.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplayCase")]
pub(crate) struct Case {
    /// The run that has replayed it, which is also the id of the case.
    pub run_id: String,
    /// The start of the input.
    pub preview: String,
    /// The run that was submitted. That of the recorded task may be nested in it.
    pub root_run_id: String,
    /// The recorded task's step.
    pub step: String,
    /// Its item.
    pub item: Option<usize>,
    /// The worst first. It is empty if nothing differs.
    pub findings: Vec<Finding>,
    /// The recorded task.
    pub before: Attempted,
    /// Its replay.
    pub after: Attempted,
    /// The first places that differ, if both have succeeded or both have failed.
    pub changes: Vec<FieldChange>,
    /// How many more there are.
    pub more_changes: usize,
    /// The `field` of each change, once.
    pub fields: Vec<String>,
    pub breaks: Vec<Break>,
    pub flips: Vec<Flip>,
    pub calls: Vec<CallChange>,
    pub judgement: Option<Judgement>,
}

/// How one side of a case has ended.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplaySide")]
pub(crate) struct Attempted {
    pub run_id: String,
    /// Null if the input was refused before the agent got it.
    pub task_id: Option<String>,
    pub status: RunStatus,
    pub error: Option<Failure>,
    /// The version of the agent.
    pub version: Option<String>,
    /// The handler's time. If it has made calls, which take no time in a replay, this is only the time of its model.
    pub duration_ms: Option<u64>,
    pub usage: Option<Usage>,
}

/// Why one side of a case has failed.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReplayError")]
pub(crate) struct Failure {
    pub code: String,
    pub message: String,
}

/// The judge's answer for one case.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Judgement {
    /// The judge's run.
    pub run_id: String,
    pub score: Option<f64>,
    pub reason: Option<String>,
    /// Why there is no score.
    pub error: Option<String>,
}

impl Case {
    /// Puts the worst cases first: by their worst finding, and then by their score.
    pub fn sort(cases: &mut [Self]) {
        let rank = |case: &Self| case.findings.first().map_or(Finding::ALL.len(), |worst| *worst as usize);
        let score = |case: &Self| case.judgement.as_ref().and_then(|judged| judged.score).unwrap_or(f64::MIN);
        let place = |case: &Self| (case.before.run_id.clone(), case.item, case.run_id.clone());
        cases.sort_by(|a, b| {
            rank(a).cmp(&rank(b)).then(score(a).total_cmp(&score(b))).then_with(|| place(a).cmp(&place(b)))
        });
    }
}

impl Summary {
    pub(super) fn of(cases: &[Case], has_judge: bool) -> Self {
        let count = |finding: Finding| cases.iter().filter(|case| case.findings.contains(&finding)).count();
        let mut counts = BTreeMap::<&str, usize>::new();
        for field in cases.iter().flat_map(|case| &case.fields) {
            *counts.entry(field).or_default() += 1;
        }
        let mut fields: Vec<_> =
            counts.into_iter().map(|(field, count)| FieldCount { field: field.to_owned(), count }).collect();
        fields.sort_by_key(|field| std::cmp::Reverse(field.count));
        fields.truncate(MAX_FIELDS);
        Self {
            compared: cases.len(),
            same: cases.iter().filter(|case| case.findings.is_empty()).count(),
            findings: Finding::ALL.into_iter().map(|finding| (finding, count(finding))).collect(),
            fields,
            before: Figures::of(cases, |case| &case.before),
            after: Figures::of(cases, |case| &case.after),
            judge: has_judge.then(|| Scores::of(cases)),
            ..Self::default()
        }
    }
}

impl Figures {
    fn of(cases: &[Case], side: impl Fn(&Case) -> &Attempted) -> Self {
        // A case that was stopped half way would make the candidate look cheap.
        let cases = cases.iter().filter(|case| !case.findings.contains(&Finding::Unrecorded));
        let mut usage = Usage::default();
        for used in cases.clone().filter_map(|case| side(case).usage) {
            usage.add(&used);
        }
        let is_timed = |side: &Attempted| side.error.is_none() && side.duration_ms.is_some();
        let timed = cases.clone().filter(|case| is_timed(&case.before) && is_timed(&case.after));
        let mut durations: Vec<u64> = timed.filter_map(|case| side(case).duration_ms).collect();
        durations.sort_unstable();
        let percentile = |share: usize| durations.get((durations.len() * share).div_ceil(100).max(1) - 1).copied();
        Self {
            failures: cases.filter(|case| side(case).error.is_some()).count(),
            tokens: usage.tokens(),
            cost: usage.cost,
            p50_ms: percentile(50),
            p95_ms: percentile(95),
        }
    }
}

impl Scores {
    fn of(cases: &[Case]) -> Self {
        let judgements = cases.iter().filter_map(|case| case.judgement.as_ref());
        let scores: Vec<f64> = judgements.clone().filter_map(|judgement| judgement.score).collect();
        Self {
            scored: scores.len(),
            failed: judgements.count() - scores.len(),
            mean: (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64),
            lowest: scores.iter().copied().min_by(f64::total_cmp),
        }
    }
}

/// The record of a replay.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct StoredReplay {
    pub report: ReplayReport,
    /// A digest of the options as they were typed. `--resume` finds a replay by it.
    pub options: String,
    /// The recorded runs were submitted from `since` on, and their tasks ended before `until`.
    pub since: Timestamp,
    pub until: Timestamp,
    /// The comparisons lie between these sequences. After an interruption, some may follow the last.
    pub first_sequence: u64,
    pub last_sequence: u64,
}
