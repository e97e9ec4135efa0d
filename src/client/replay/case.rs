//! Replays one recorded task, compares the two results, and stores the comparison.

use std::time::Duration;

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::drive::Skipped;
use super::plan::ReplayOptions;
use super::report::{Attempted, Case, Failure, Finding, Judgement};
use crate::bus::{IndexRecord, LoadGuard};
use crate::chat::{ToolOutput, as_text};
use crate::client::conversation::calls::{MadeCall, MadeCallKind};
use crate::client::find::Lookup;
use crate::client::{Client, Found};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Address, Body, File, Outcome, Payload, Priority, Replay, Status, TaskBody, TaskError, Timestamp, digest,
};
use crate::run::replay::{
    Call, EndedTask, Impact, RecordedTask, RecordedTool, UNRECORDED, changed_calls, changed_fields, is_ignored,
};
use crate::run::{Run, RunStatus};
use crate::spec::UPDATE_STATE;
use crate::text::clip;

/// These keep a comparison small, whatever the results are.
const MAX_CHANGES: usize = 50;
const MAX_FIELDS: usize = 100;
const MAX_OF_OTHER_LISTS: usize = 20;

/// The broker's announcement of a log entry may be lost.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A recorded run with all its payloads.
pub(super) struct LoadedSource {
    pub run: Run,
    pub _held: LoadGuard,
}

pub(super) enum Ended {
    Compared { case: Box<Case>, sequence: u64 },
    Waiting { run_id: String },
    Skipped(Skipped),
}

#[derive(Clone, Copy)]
pub(super) struct Replayer<'a> {
    pub client: &'a Client,
    pub id: &'a str,
    pub options: &'a ReplayOptions,
}

/// One side of a case.
struct Side {
    run_id: String,
    task: Option<EndedTask>,
    outcome: Outcome,
    calls: Vec<Call>,
}

impl Replayer<'_> {
    /// It is safe to repeat. The error is one of the broker, or one that every other case would have too.
    pub async fn replay(self, source: &LoadedSource, task: &RecordedTask) -> Result<Ended> {
        match self.try_replay(&source.run, task).await {
            Err(error) if matches!(error.kind(), ErrorKind::Usage | ErrorKind::Unreadable) => {
                let Address { run, task, .. } = task.ended.address.clone();
                Ok(Ended::Skipped(Skipped { run_id: run, task_id: Some(task), why: error.message().to_owned() }))
            }
            ended => ended,
        }
    }

    async fn try_replay(self, source: &Run, task: &RecordedTask) -> Result<Ended> {
        let ReplayOptions { agent, candidate, live, ignored_arguments, .. } = self.options;
        let mut recording = task.recording(source, candidate);
        let made = self.client.tool_calls(&task.ended.address, agent).await?;
        if !made.is_empty() {
            // A tool's recorded output holds the ruling on it already. Left in, that approval would let one more call
            // through under `--live`.
            let is_target = |name: &str| made.iter().any(|call| call.kind == MadeCallKind::Target && call.name == name);
            recording
                .operations
                .retain(|operation| operation.call.kind != "approve" || is_target(&operation.call.name));
        }
        let mut calls: Vec<Call> = recording.operations.iter().map(|operation| operation.call.clone()).collect();
        for (call, output) in own_tool_calls(made) {
            calls.extend(output.is_some().then(|| call.clone()));
            recording.tools.extend(output.map(|output| RecordedTool { call, output }));
        }
        let before = Side {
            run_id: source.start.run_id.clone(),
            task: Some(task.ended.clone()),
            outcome: task.ended.outcome.clone(),
            calls,
        };
        let replay = Replay {
            live: *live,
            ignored_arguments: ignored_arguments.clone(),
            recording: Some(Payload::of(&recording)),
            ..self.request_for(candidate)
        };
        drop(recording);
        let request = TaskBody {
            input: task.input().unstored_copy(),
            contract: task.contract().cloned(),
            replay: Some(Box::new(replay)),
            ..TaskBody::default()
        };
        let run = self.run(source, &self.run_id("case", task), request).await?;
        if run.finished.is_none() {
            return Ok(Ended::Waiting { run_id: run.start.run_id });
        }
        let (after, is_unrecorded) = self.side_of(&run).await?;
        let mut case = self.compare(source, task, &before, &after, is_unrecorded);
        if let Some(judge) = self.options.judge.as_ref().filter(|_| case.fields.iter().any(|f| f.starts_with('$'))) {
            let judged = self.judge(judge, source, task, &after).await?;
            if judged.finished.is_none() {
                return Ok(Ended::Waiting { run_id: judged.start.run_id });
            }
            case.judgement = Some(self.judgement(&judged).await?);
        }
        let sequence = self.client.bus.replays().put_case(self.id, &case.run_id, &case).await?;
        Ok(Ended::Compared { case: Box::new(case), sequence })
    }

    fn run_id(self, role: &str, task: &RecordedTask) -> String {
        format!("replay-{}", &digest(format!("{}/{role}/{}", self.id, task.ended.address.task).as_bytes())[..32])
    }

    fn request_for(self, target: &str) -> Replay {
        Replay { id: self.id.to_owned(), target: Some(target.to_owned()), ..Replay::default() }
    }

    /// Submits a run unless it exists, and waits until it has ended or waits for a person. It has the session and the
    /// labels of the recorded run, so that `muster forget` finds it, and it gives way to real work.
    async fn run(self, source: &Run, run_id: &str, request: TaskBody) -> Result<Run> {
        let client = self.client;
        let address = Address { session: source.start.session.clone(), ..Address::of_run(run_id, run_id) };
        let request = TaskBody { labels: source.start.labels.clone(), priority: Priority::Low, ..request };
        let recording = request.replay.iter().flat_map(|replay| &replay.recording);
        for (what, payload) in
            [("its input", &request.input)].into_iter().chain(recording.map(|r| ("its recording", r)))
        {
            client.bus.limits.admit(payload).map_err(|why| Error::usage(format!("{what} {why}")))?;
        }
        let mut entries = client.bus.live().watch_log(&address).await?;
        loop {
            match client.look_up(run_id).await? {
                Lookup::Found(_, Found::Started(run)) if run.finished.is_some() => return Ok(*run),
                Lookup::Found(_, Found::Started(run)) if run.status() == RunStatus::Waiting => {
                    // The run may have had its answer, and be about to wake.
                    if !client.open_within(&run, Default::default()).await?.waits.is_empty() {
                        return Ok(*run);
                    }
                }
                Lookup::Found(_, Found::Started(_) | Found::Pending(_)) => {}
                Lookup::Found(_, Found::Refused(report)) => return Err(Error::system(report.summary)),
                Lookup::Forgotten(_) => return Err(Error::not_found("its replay has been forgotten")),
                // This is also so after the broker has been restored from a copy.
                Lookup::Unknown => self.submit(&address, &request).await?,
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, entries.next()).await;
            while entries.ready().await.is_some() {}
        }
    }

    async fn submit(self, address: &Address, request: &TaskBody) -> Result<()> {
        let mut request = TaskBody { input: request.input.unstored_copy(), ..request.clone() };
        for recording in request.replay.iter_mut().flat_map(|replay| &mut replay.recording) {
            *recording = recording.unstored_copy();
        }
        let record = IndexRecord::pending(address, &request, Timestamp::now(), 0);
        let lane = Lane::runs(0).with_priority(request.priority);
        let message = self.client.send(&lane, address, Body::Task(Box::new(request)), None).await?;
        self.client.bus.index().put(&IndexRecord { message: Some(message), ..record }).await
    }

    /// The side of a replay's run, and whether it has asked for something that has no recording.
    ///
    /// Its payloads are loaded outside the memory budget. The recorded run holds a part of that already, so waiting for
    /// more could deadlock.
    async fn side_of(self, run: &Run) -> Result<(Side, bool)> {
        let candidate = &self.options.candidate;
        let task = run.ended_tasks(candidate).into_iter().find(|task| task.step == *candidate);
        let end = run.finished.as_ref().map(|finished| &finished.outcome);
        // A task that was cancelled has no outcome of its own.
        let outcome = task.as_ref().map(|task| &task.outcome).or(end).cloned().expect("the run has finished");
        let payloads = run.payloads_of_own_calls().into_iter().chain(outcome.payloads());
        self.client.bus.blobs().load(&run.start.root_id, payloads.collect()).await?;
        let operations = run.calls_of_own_task();
        let is_unrecorded = |error: &TaskError| error.code == UNRECORDED;
        let lacks_recording =
            operations.iter().filter_map(|(_, error)| error.as_ref()).chain(&outcome.error).any(is_unrecorded);
        let mut calls: Vec<Call> = operations.into_iter().map(|(call, _)| call).collect();
        if let Some(task) = &task {
            let made = self.client.tool_calls(&task.address, candidate).await?;
            calls.extend(own_tool_calls(made).map(|(call, _)| call));
        }
        Ok((Side { run_id: run.start.run_id.clone(), task, outcome, calls }, lacks_recording))
    }

    fn compare(self, source: &Run, task: &RecordedTask, before: &Side, after: &Side, is_unrecorded: bool) -> Case {
        let had_failed = before.outcome.status == Status::Failed;
        let has_failed = after.outcome.status == Status::Failed;
        let mut changes = Vec::new();
        let mut impact = Impact::default();
        // A handler that has gone on without an answer gives a result that says nothing about the change.
        if !had_failed && !has_failed && !is_unrecorded {
            changes = changed_fields(&before.outcome, &after.outcome);
            changes.retain(|change| !is_ignored(change, &self.options.ignored));
        }
        if !has_failed && !is_unrecorded {
            impact = source.impact(&self.client.project.system, task, &after.outcome);
        }
        let mut calls = changed_calls(&before.calls, &after.calls, &self.options.ignored_arguments, self.options.live);
        let has = |finding: &Finding| match finding {
            Finding::Failed => has_failed && !had_failed && !is_unrecorded,
            Finding::Breaks => !impact.breaks.is_empty(),
            Finding::Unrecorded => is_unrecorded,
            Finding::Flips => !impact.flips.is_empty(),
            Finding::Calls => !calls.is_empty() && !has_failed && !had_failed && !is_unrecorded,
            Finding::Fixed => had_failed && !has_failed && !is_unrecorded,
            Finding::Changed => !changes.is_empty(),
        };
        let findings = Finding::ALL.into_iter().filter(has).collect();
        let fields: IndexSet<String> = changes.iter().map(|change| change.field.clone()).collect();
        let more_changes = changes.len().saturating_sub(MAX_CHANGES);
        changes.truncate(MAX_CHANGES);
        calls.truncate(MAX_OF_OTHER_LISTS);
        impact.breaks.truncate(MAX_OF_OTHER_LISTS);
        impact.flips.truncate(MAX_OF_OTHER_LISTS);
        let input = File::without_content(&task.input().value());
        let has_calls = !before.calls.is_empty() || !after.calls.is_empty();
        Case {
            run_id: after.run_id.clone(),
            preview: clip(&as_text(&input), 200),
            step: task.ended.step.clone(),
            item: task.ended.item,
            findings,
            before: before.describe(has_calls),
            after: after.describe(has_calls),
            changes,
            more_changes,
            fields: fields.into_iter().take(MAX_FIELDS).collect(),
            breaks: impact.breaks,
            flips: impact.flips,
            calls,
            judgement: None,
        }
    }

    /// The judge is not under test and has no recording, so its own calls are made.
    async fn judge(self, judge: &str, source: &Run, task: &RecordedTask, after: &Side) -> Result<Run> {
        let input = json!({
            "input": task.input().to_value(),
            "before": task.ended.outcome.output.to_value(),
            "after": after.outcome.output.to_value(),
        });
        let replay = Some(Box::new(Replay { live: true, ..self.request_for(judge) }));
        let request = TaskBody { input: Payload::new(input), replay, ..TaskBody::default() };
        self.run(source, &self.run_id("judge", task), request).await
    }

    async fn judgement(self, run: &Run) -> Result<Judgement> {
        let outcome = &run.finished.as_ref().expect("the run has finished").outcome;
        self.client.bus.blobs().load(&run.start.root_id, vec![&outcome.output]).await?;
        let output = outcome.output.value();
        // A model that has no contract answers with text.
        let from_text = output.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let answer = from_text.as_ref().unwrap_or(&output);
        let score = answer.as_f64().or_else(|| answer["score"].as_f64());
        let no_score =
            || format!("its output is neither a number nor has a `score`: {}", clip(&answer.to_string(), 200));
        let error = outcome.task_error().map(|error| clip(&error.message, 1000));
        Ok(Judgement {
            run_id: run.start.run_id.clone(),
            score,
            reason: answer["reason"].as_str().map(|reason| clip(reason, 1000)),
            error: error.or_else(|| score.is_none().then(no_score)),
        })
    }
}

impl Side {
    fn describe(&self, has_calls: bool) -> Attempted {
        let usage = self.task.as_ref().and_then(|task| task.usage.if_any());
        let metadata = &self.outcome.metadata;
        Attempted {
            run_id: self.run_id.clone(),
            task_id: self.task.as_ref().map(|task| task.address.task.clone()),
            status: self.outcome.status.into(),
            error: self
                .outcome
                .task_error()
                .map(|error| Failure { code: error.code, message: clip(&error.message, 1000) }),
            version: metadata.agent_version.clone(),
            duration_ms: if has_calls { usage.map(|usage| usage.model_ms) } else { metadata.duration_ms },
            usage,
        }
    }
}

/// The calls that a model agent carries out in its own process, each with its output if it has one.
fn own_tool_calls(mut made: Vec<MadeCall>) -> impl Iterator<Item = (Call, Option<ToolOutput>)> {
    made.retain(|call| match call.kind {
        MadeCallKind::Mcp | MadeCallKind::BuiltIn => call.name != UPDATE_STATE,
        MadeCallKind::Unknown => call.output.is_some() && call.name != UPDATE_STATE,
        MadeCallKind::Ask | MadeCallKind::Target | MadeCallKind::Refused => false,
    });
    made.into_iter().map(|call| (Call::of_tool(&call.name, call.arguments), call.output))
}
