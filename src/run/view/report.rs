//! A run as users see it. Commands print these types as JSON, so you may add fields, but never change one. Their doc
//! comments are published as the descriptions in the OpenAPI schemas.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::{Mismatch, Priority, Status, Timestamp, Usage, code};
use crate::run::event::WaitKind;

/// Where a run stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunStatus {
    /// Accepted, and not begun: it waits for a leader, for its turn, for its start time or for its key.
    #[default]
    Pending,
    /// A leader drives it.
    Running,
    /// Nothing can happen until a person answers.
    Waiting,
    /// Every step is done in full.
    Complete,
    /// It has an output, but a step was partial or a failure was tolerated.
    Partial,
    /// It ended without an output; `errors` says why.
    Failed,
    /// Somebody cancelled it.
    Cancelled,
}

impl RunStatus {
    /// Whether the run has ended for good.
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Waiting)
    }
}

impl fmt::Display for RunStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Everything that a run's log says. Times are RFC 3339.
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Report {
    /// The version of this JSON.
    pub schema_version: &'static str,
    /// The run's id.
    pub run_id: String,
    /// The agent, workflow or team that it runs.
    pub target: String,
    /// The request.
    pub input: Value,
    /// When it was submitted.
    #[schemars(with = "Timestamp")]
    pub created_at: String,
    /// When it ended.
    #[schemars(with = "Option<Timestamp>")]
    pub finished_at: Option<String>,
    /// Where it stands.
    pub status: RunStatus,
    /// Null until it is complete or partial.
    pub output: Value,
    /// The lowest confidence of the results that it accepted, once it is complete or partial.
    pub confidence: Option<f64>,
    /// What a reader of the output should know.
    pub caveats: Vec<String>,
    /// One line on how far it has come.
    pub summary: String,
    /// Each step, in the order of the workflow, and then each operation and undo, in the order in which they began.
    pub steps: Vec<StepReport>,
    /// The result of every attempt, in the order in which they came.
    pub results: Vec<StepResult>,
    /// Every choice that the run or a person made.
    pub decisions: Vec<Decision>,
    /// The steps and items that failed for good, and what ended the run.
    pub errors: Vec<RunError>,
    /// The logs of the last ten attempts that failed, those of nested runs too, as far as they have any. Oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<TaskLog>,
    /// The approvals, escalations and questions that are open, those of nested runs too.
    pub waiting: Vec<Waiting>,
    /// The sleeps that are open, and the waits for a signal, a key or a start time, those of nested runs too.
    pub suspended: Vec<Suspended>,
    /// The steps that were cut off, and may or may not have done their work. They are not undone.
    pub interrupted: Vec<Interrupted>,
    /// What all its calls to models have used, those of nested runs too.
    pub usage: Option<Usage>,
    /// The states as they are now, by name.
    pub state: Value,
    /// The run that this one is a step of.
    pub parent_run_id: Option<String>,
    /// The session that it belongs to.
    pub session_id: Option<String>,
    /// The labels that it was submitted with, or has from the run around it.
    pub labels: BTreeMap<String, String>,
    /// How urgent it is.
    pub priority: Priority,
    /// Its key, if its target has `per_key`. A delayed run has one once its time has come.
    pub key: Option<String>,
    /// The id of its OpenTelemetry trace.
    pub trace_id: Option<String>,
}

/// Where one step stands.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Step")]
pub struct StepReport {
    /// The step's id.
    pub id: String,
    /// `agent` for a step or a call that has one, or `sleep`, `wait_for`, `ask`, `approve`, `first` or `undo`.
    #[schemars(extend("enum" = ["agent", "sleep", "wait_for", "ask", "approve", "first", "undo"]))]
    pub kind: &'static str,
    /// For an operation: the step whose handler asked for it, or the `first` in which it contends.
    pub parent: Option<String>,
    /// Whom it calls. It is empty for a step that calls nobody.
    pub agent: String,
    /// The steps that it needs.
    pub needs: Vec<String>,
    /// `pending`, `queued`, `running`, `waiting`, `suspended`, `complete`, `partial`, `failed`, `skipped` or
    /// `cancelled`.
    #[schemars(extend("enum" = ["pending", "queued", "running", "waiting", "suspended", "complete", "partial", "failed", "skipped", "cancelled"]))]
    pub status: &'static str,
    /// For a `for_each`: how many items it has.
    pub items: Option<usize>,
    /// For a `for_each`: how many of them are done.
    pub items_done: Option<usize>,
    /// Its confidence, once it is done.
    pub confidence: Option<f64>,
    /// Why nobody takes its task, or why the task waits for a model's rate limit.
    pub stalled: Option<String>,
    /// For a step without items that has asked a person: the question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
}

/// The result of one attempt.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Result")]
pub struct StepResult {
    /// The step's id.
    pub step: String,
    /// The item of a `for_each`, from 0.
    pub item: Option<usize>,
    /// Who did the work.
    pub agent: String,
    /// `complete`, `partial` or `failed`.
    #[schemars(with = "Status")]
    pub status: RunStatus,
    /// From 1; 0 for a result that was reused from an earlier run.
    pub attempt: u32,
    /// The contract of the output, as `name@x.y.z`.
    pub contract: Option<String>,
    /// From 0 to 1.
    pub confidence: f64,
    /// The output.
    pub output: Value,
    /// What it rests on.
    pub sources: Vec<String>,
    /// For a failure: `class`, `code`, `message` and perhaps `violation`.
    #[schemars(extend("type" = ["object", "null"]))]
    pub error: Value,
    /// The keys that it changes, by state; null if none.
    pub changes: Value,
    /// The replica, the `agent_version`, the timing, the `usage` of models, and the version of the input that it
    /// received.
    #[schemars(extend("type" = "object"))]
    pub metadata: Value,
    /// Each time that a replica started the attempt, oldest first. There are several after a crash or a deploy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub starts: Vec<StartReport>,
    /// The task; for a nested run, that run's id.
    pub task_id: String,
    /// The RESULT frame.
    pub message_id: String,
    /// When it was logged.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// For a team's member: whether the team shows its answer.
    #[serde(skip)]
    pub(crate) shown: Option<bool>,
}

/// One start of an attempt.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Start")]
pub struct StartReport {
    /// The replica, unless it died before it could say so.
    pub replica: Option<String>,
    /// When it began, likewise.
    pub started_at: Option<String>,
    /// `result`, `handed_back`, `worker_died` or `replica_lost`.
    pub ended: String,
}

impl StepResult {
    /// Removes the output of a member whose team does not show its members' answers.
    pub(crate) fn conceal(&mut self) {
        if self.shown == Some(false) {
            self.output = Value::Null;
        }
    }
}

/// What one start of a handler has printed, and where it has failed.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TaskLog {
    /// The run of the task, which may be a nested one.
    pub run_id: String,
    /// The step's id. One of a nested run is `outer/inner`.
    pub step: String,
    /// The item of a `for_each`, from 0; the outermost, where loops are nested.
    pub item: Option<usize>,
    /// Who did the work.
    pub agent: String,
    /// The task.
    pub task_id: String,
    /// From 1. An attempt has several starts after a suspension, a crash or a deploy.
    pub attempt: u32,
    /// The replica that ran it.
    pub replica: String,
    /// How the start ended: `complete`, `partial`, `failed`, `suspended`, `worker_died`, or `stopped` by a cancel or a
    /// deploy.
    pub ended: String,
    /// When it ended.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// Its last lines: at most 200, and 16 KiB.
    pub printed: String,
    /// Whether it printed more before those.
    pub truncated: bool,
    /// For a failure: the traceback, the place of a panic, or how the worker died.
    pub traceback: Option<String>,
}

/// What a task was handed. It is no part of a report, where each item of a list might repeat one large input.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Task")]
pub(crate) struct TaskReport {
    pub task_id: String,
    pub step: String,
    pub item: Option<usize>,
    pub agent: String,
    /// Whether it is a run of its own, under the task's id.
    pub nested: bool,
    pub producer: String,
    pub contract: Option<String>,
    pub input: Value,
}

/// A choice, and why.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Decision {
    /// When it was made.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// The step that it is about.
    pub step: Option<String>,
    /// The item that it is about.
    pub item: Option<usize>,
    /// In words.
    pub text: String,
}

/// A failure that no further attempt follows.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct RunError {
    /// When it was logged.
    #[schemars(with = "Timestamp")]
    pub timestamp: String,
    /// The step that failed; none if it was the run as a whole.
    pub step: Option<String>,
    /// The item that failed.
    pub item: Option<usize>,
    /// A word to match on, such as `timeout`.
    pub code: String,
    /// In words.
    pub message: String,
}

/// A sleep that is open, or a wait for a signal, a key or a start time.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Suspended {
    /// `sleep`, `signal`, `key` or `start`.
    pub kind: &'static str,
    /// The name of the sleep or of the signal, the key, or for `start` the target.
    pub name: String,
    /// The step that waits. One of a nested run is `outer/inner`.
    pub step: Option<String>,
    /// The item that waits; the outermost, where loops are nested.
    pub item: Option<usize>,
    /// The run that waits, which may be a nested one.
    pub run_id: String,
    /// Since when it waits. It is null for a key.
    #[schemars(with = "Option<Timestamp>")]
    pub since: Option<String>,
    /// When the sleep ends, the wait times out, or the run starts.
    #[schemars(with = "Option<Timestamp>")]
    pub until: Option<String>,
    /// For a key: the ids of the runs that have it now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held_by: Vec<String>,
    /// For a key: its target and its digest, by which a client finds `held_by`.
    #[serde(skip)]
    pub(crate) queue: Option<(String, String)>,
}

/// A step that was cut off by a cancel, a timeout or a crash, so that its outcome is not known.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Interrupted {
    /// The step's id.
    pub step: String,
    /// The item of a `for_each`, from 0.
    pub item: Option<usize>,
    /// Who had the task.
    pub agent: String,
    /// The step's `undo`, which was not called for it.
    pub undo: Option<String>,
}

/// An open approval, escalation or question.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "Wait")]
pub struct Waiting {
    /// Its id, as `<run id>:<number>`.
    pub id: String,
    /// The run that waits, which may be a nested one.
    pub run_id: String,
    /// The outermost run around it, which is the one that was submitted.
    pub root_run_id: String,
    /// The session of that run.
    pub session_id: Option<String>,
    /// `approval`, `escalation` or `question`.
    #[schemars(extend("enum" = ["approval", "escalation", "question"]))]
    pub kind: &'static str,
    /// `approve_input`, `approve_output`, `approve_call`, `bad_input`, `bad_output`, `low_confidence`,
    /// `revisions_exhausted`, `question`, `changed_operation`, `unreadable_result` or `undo_failed`.
    #[schemars(with = "WaitKind")]
    pub cause: String,
    /// The step that waits. One of a nested run is `outer/inner`.
    pub step: Option<String>,
    /// The item that waits; the outermost, where loops are nested.
    pub item: Option<usize>,
    /// In words. For a question, it is the question.
    pub reason: String,
    /// Who made the payload.
    pub producer: Option<String>,
    /// Who is to get it. For a tool call, it is the tool.
    pub consumer: Option<String>,
    /// The contract that it has or breaks.
    pub contract: Option<String>,
    /// For a violation: each `path`, with what was `expected` and the `actual` value.
    #[schemars(with = "Vec<Mismatch>")]
    pub mismatches: Vec<Value>,
    /// The payload in question. For a tool call, it is the arguments.
    pub payload: Value,
    /// The JSON Schema that the answer to a question or the edit of a tool call must fit, or null if any will do.
    pub schema: Value,
    /// When a question times out.
    #[schemars(with = "Option<Timestamp>")]
    pub until: Option<String>,
    /// Since when it waits.
    #[schemars(with = "Timestamp")]
    pub since: String,
    #[serde(skip)]
    pub(crate) number: u32,
    #[serde(skip)]
    pub(crate) wait_kind: WaitKind,
}

impl Report {
    pub(crate) fn concealed(mut self) -> Self {
        self.results.iter_mut().for_each(StepResult::conceal);
        self
    }

    /// Turns the report of a pending run into that of a request that was refused, so that the run never started.
    pub(crate) fn refused(mut self, why: String) -> Self {
        self.status = RunStatus::Failed;
        self.summary = format!("failed: {why}");
        self.errors.push(RunError {
            timestamp: self.created_at.clone(),
            step: None,
            item: None,
            code: code::REFUSED.to_owned(),
            message: why,
        });
        self
    }

    pub(crate) fn pending(run_id: &str, target: &str, input: Value, created_at: Timestamp) -> Self {
        Self {
            schema_version: "1.0.0",
            run_id: run_id.to_owned(),
            target: target.to_owned(),
            input,
            created_at: created_at.to_string(),
            summary: "pending: no leader has taken the run yet".to_owned(),
            ..Self::default()
        }
    }
}

impl From<Status> for RunStatus {
    fn from(status: Status) -> Self {
        match status {
            Status::Complete => Self::Complete,
            Status::Partial => Self::Partial,
            Status::Failed => Self::Failed,
        }
    }
}
