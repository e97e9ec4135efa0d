//! Reads the two sides of a case, and compares them.

use indexmap::IndexSet;

use super::plan::ReplayOptions;
use super::report::{Attempted, Case, Failure, Finding};
use crate::chat::as_text;
use crate::client::Client;
use crate::client::conversation::calls::{MadeCall, MadeCallKind};
use crate::error::Result;
use crate::protocol::{File, Outcome, Status, TaskError};
use crate::run::Run;
use crate::run::replay::{
    Call, EndedTask, Flip, Impact, RecordedTask, RecordedTool, Recording, UNRECORDED, changed_calls, changed_fields,
    is_ignored,
};
use crate::spec::{System, UPDATE_STATE};
use crate::text::clip;

/// These keep a comparison small, whatever the results are.
const MAX_CHANGES: usize = 50;
const MAX_FIELDS: usize = 100;
const MAX_OF_OTHER_LISTS: usize = 20;

/// The recorded task, or its replay.
pub(super) struct Side {
    run_id: String,
    task: Option<EndedTask>,
    pub outcome: Outcome,
    /// Its operations, and the tools that it has run itself.
    calls: Vec<Call>,
    /// Each call of its model, and whether a rule held it for a person.
    rulings: Vec<(Call, bool)>,
    /// Whether it has asked for something that has no recording.
    lacks_recording: bool,
}

/// Whether a model agent carries a call out in its own process, and the call may have an effect.
fn is_own_tool(call: &MadeCall) -> bool {
    match call.kind {
        MadeCallKind::Mcp | MadeCallKind::BuiltIn => call.name != UPDATE_STATE,
        MadeCallKind::Unknown => call.output.is_some() && call.name != UPDATE_STATE,
        MadeCallKind::Ask | MadeCallKind::Target | MadeCallKind::Refused => false,
    }
}

fn call_of(made: &MadeCall) -> Call {
    Call::of_tool(&made.name, made.arguments.clone())
}

fn rulings(made: &[MadeCall]) -> Vec<(Call, bool)> {
    let planned = made.iter().filter(|made| matches!(made.kind, MadeCallKind::Mcp | MadeCallKind::Target));
    planned.filter_map(|made| Some((call_of(made), made.was_held?))).collect()
}

impl Side {
    /// Also adds the calls of tools to the task's recording.
    pub async fn recorded(
        client: &Client,
        agent: &str,
        task: &RecordedTask,
        recording: &mut Recording,
    ) -> Result<Self> {
        let made = client.tool_calls(&task.ended.address, agent).await?;
        if !made.is_empty() {
            // A tool's recorded output holds the ruling on it already. Left in, that approval would let one more call
            // through under `--live`.
            let is_target = |name: &str| made.iter().any(|call| call.kind == MadeCallKind::Target && call.name == name);
            recording.operations.retain(|asked| asked.call.kind != "approve" || is_target(&asked.call.name));
        }
        let tools = made.iter().filter(|made| is_own_tool(made));
        recording.tools =
            tools.filter_map(|made| Some(RecordedTool { call: call_of(made), output: made.output.clone()? })).collect();
        let operations = recording.operations.iter().map(|operation| &operation.call);
        Ok(Self {
            run_id: task.ended.address.run.clone(),
            task: Some(task.ended.clone()),
            outcome: task.ended.outcome.clone(),
            calls: operations.chain(recording.tools.iter().map(|tool| &tool.call)).cloned().collect(),
            rulings: rulings(&made),
            lacks_recording: false,
        })
    }

    /// `run` has finished. Its payloads are loaded outside the memory budget, since the case goes on to read
    /// checkpoints, and waiting for the budget while holding a part of it could deadlock.
    pub async fn replayed(client: &Client, candidate: &str, run: &Run) -> Result<Self> {
        let task = run.ended_tasks(candidate).into_iter().find(|task| task.step == candidate);
        let end = &run.finished.as_ref().expect("the run has finished").outcome;
        let outcome = task.as_ref().map_or(end, |task| &task.outcome).clone();
        let payloads = run.payloads_of_own_calls().into_iter().chain(outcome.payloads());
        client.bus.blobs().load(&run.start.root_id, payloads.collect()).await?;
        let made = match &task {
            Some(task) => client.tool_calls(&task.address, candidate).await?,
            None => Vec::new(),
        };
        let (mut calls, errors): (Vec<Call>, Vec<Option<TaskError>>) = run.calls_of_own_task().into_iter().unzip();
        calls.extend(made.iter().filter(|made| is_own_tool(made)).map(call_of));
        let lacks_recording = errors.iter().flatten().chain(&outcome.error).any(|error| error.code == UNRECORDED);
        Ok(Self { run_id: run.start.run_id.clone(), task, outcome, calls, rulings: rulings(&made), lacks_recording })
    }

    /// Each argument of each call, as `NAME.KEY`.
    pub fn argument_names(&self) -> impl Iterator<Item = String> {
        self.calls.iter().flat_map(|call| {
            call.input.as_object().into_iter().flatten().map(|(key, _)| clip(&call.argument_name(key), 200))
        })
    }

    fn describe(&self, has_calls: bool) -> Attempted {
        let usage = self.task.as_ref().and_then(|task| task.usage.if_any());
        let metadata = &self.outcome.metadata;
        let failure = |error: TaskError| Failure { code: error.code, message: clip(&error.message, 1000) };
        Attempted {
            run_id: self.run_id.clone(),
            task_id: self.task.as_ref().map(|task| task.address.task.clone()),
            status: self.outcome.status.into(),
            error: self.outcome.task_error().map(failure),
            version: metadata.agent_version.clone(),
            duration_ms: if has_calls { usage.map(|usage| usage.model_ms) } else { metadata.duration_ms },
            usage,
        }
    }
}

/// The calls that both sides have made, and that a model agent's `approve` holds on only one.
fn flipped_rules(before: &Side, after: &Side, ignored: &[String]) -> Vec<Flip> {
    let mut earlier: Vec<_> = before.rulings.iter().map(|(call, was_held)| (call.digest(ignored), *was_held)).collect();
    let flip = |(call, is_held): &(Call, bool)| {
        let digest = call.digest(ignored);
        let (_, was_held) = earlier.remove(earlier.iter().position(|(other, _)| *other == digest)?);
        (was_held != *is_held).then(|| Flip {
            step: call.name.clone(),
            key: "approve".to_owned(),
            condition: format!("a person must approve {}", clip(&call.input.to_string(), 200)),
            before: was_held.to_string(),
            after: is_held.to_string(),
        })
    };
    after.rulings.iter().filter_map(flip).collect()
}

pub(super) fn compare(
    system: &System,
    options: &ReplayOptions,
    source: &Run,
    task: &RecordedTask,
    before: &Side,
    after: &Side,
) -> Case {
    let had_failed = before.outcome.status == Status::Failed;
    let has_failed = after.outcome.status == Status::Failed;
    // A handler that has gone on without an answer gives a result that says nothing about the change.
    let has_result = !after.lacks_recording;
    let mut changes = Vec::new();
    if has_result && had_failed == has_failed {
        changes = changed_fields(&before.outcome, &after.outcome);
        changes.retain(|change| !is_ignored(change, &options.ignored));
    }
    let Impact { mut breaks, mut flips } =
        if has_result && !has_failed { source.impact(system, task, &after.outcome) } else { Impact::default() };
    flips.extend(flipped_rules(before, after, &options.ignored_arguments));
    let mut calls = changed_calls(&before.calls, &after.calls, &options.ignored_arguments, options.live);
    let has = |finding: &Finding| match finding {
        Finding::Failed => has_result && has_failed && !had_failed,
        Finding::Breaks => !breaks.is_empty(),
        Finding::Unrecorded => !has_result,
        Finding::Flips => !flips.is_empty(),
        Finding::Calls => has_result && had_failed == has_failed && !calls.is_empty(),
        Finding::Fixed => has_result && had_failed && !has_failed,
        Finding::Changed => !changes.is_empty(),
    };
    let findings = Finding::ALL.into_iter().filter(has).collect();
    let fields: IndexSet<String> = changes.iter().map(|change| change.field.clone()).collect();
    let more_changes = changes.len().saturating_sub(MAX_CHANGES);
    changes.truncate(MAX_CHANGES);
    calls.truncate(MAX_OF_OTHER_LISTS);
    breaks.truncate(MAX_OF_OTHER_LISTS);
    flips.truncate(MAX_OF_OTHER_LISTS);
    let has_calls = !before.calls.is_empty() || !after.calls.is_empty();
    Case {
        run_id: after.run_id.clone(),
        preview: clip(&as_text(&File::without_content(&task.input().value())), 200),
        root_run_id: source.start.root_id.clone(),
        step: task.ended.step.clone(),
        item: task.ended.item,
        findings,
        before: before.describe(has_calls),
        after: after.describe(has_calls),
        changes,
        more_changes,
        fields: fields.into_iter().take(MAX_FIELDS).collect(),
        breaks,
        flips,
        calls,
        judgement: None,
    }
}
