//! Carries out the tool calls of one turn, side by side.
//!
//! A call's plan is stored first, and its output last. In between it may wait for operations of the run: an approval, a
//! question or a call of another agent. The task is suspended once all its calls wait, and goes through here again
//! when one of them may go on.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;
use serde_json::Value;

use super::built_in;
use super::tools::{CallPlan, Offer, Route};
use crate::agent::host::checkpoints::current_work;
use crate::agent::host::job::Job;
use crate::chat::checkpoints::{output_checkpoint, plan_checkpoint};
use crate::chat::{ToolCall, ToolOutput, attach_files, read_question, target_input};
use crate::model::CallContext;
use crate::protocol::{Action, ErrorClass, File, Payload, TaskError, Timestamp, code, digest, new_id};
use crate::run::replay::{self, RecordedTool};
use crate::spec::UPDATE_STATE;
use crate::telemetry::{Span, TraceParent, content};
use crate::text::clip;

/// The calls of one turn of the model.
pub(super) struct ToolCalls<'a> {
    job: &'a Job,
    offer: &'a Offer<'a>,
    /// The part of the checkpoints' names that stands for the conversation and the turn.
    turn: String,
    /// The files that the model may pass to a tool.
    files: Vec<File>,
    /// How many tools are at work in this process.
    running: AtomicUsize,
    /// The base64 of all the conversation's files, with those that this turn's tools have returned so far.
    file_bytes: AtomicU64,
}

/// One call, and the names under which its progress is stored.
struct Call<'a> {
    call: &'a ToolCall,
    checkpoint: String,
    /// The tool's name and a count, such as `refund-2`. The call's operations are named after it.
    step: String,
    /// In a replay: what the same call gave in the recorded task, if that has made it.
    recorded: Option<ToolOutput>,
}

enum Stage {
    Planned(CallPlan),
    Done(ToolOutput),
}

/// What an operation gives, or the message that the model gets in its place.
type ForModel<T> = Result<T, String>;

impl<'a> ToolCalls<'a> {
    pub fn new(job: &'a Job, offer: &'a Offer<'a>, turn: String, files: Vec<File>) -> Self {
        Self { job, offer, turn, file_bytes: base64_bytes(&files).into(), files, running: AtomicUsize::new(0) }
    }

    /// Returns an output for each call, in order. `counts` has how often the task has called each tool so far.
    pub async fn run(
        &self,
        calls: &[ToolCall],
        counts: &mut HashMap<String, u32>,
    ) -> Result<Vec<ToolOutput>, TaskError> {
        let mut named = Vec::new();
        for (index, call) in calls.iter().enumerate() {
            let count = counts.entry(call.name.clone()).or_default();
            *count += 1;
            let step = format!("{}-{count}", call.name);
            let recorded = recorded_output(self.job, call, counts);
            named.push(Call { call, checkpoint: output_checkpoint(&self.turn, index), step, recorded });
        }
        // All plans come first, so that the waits open in the model's order.
        let stages = try_join_all(named.iter().map(|call| self.stage_of(call))).await?;
        let mut pending = FuturesUnordered::new();
        let mut outputs = vec![None; calls.len()];
        for (index, (call, stage)) in named.iter().zip(stages).enumerate() {
            match stage {
                Stage::Done(output) => {
                    self.file_bytes.fetch_add(base64_bytes(&output.files), Ordering::Relaxed);
                    outputs[index] = Some(output);
                }
                Stage::Planned(plan) => pending.push(async move { (index, self.carry_out(call, plan).await) }),
            }
        }
        let mut failure = None;
        while let Some((index, result)) = pending.next().await {
            match result {
                Ok(output) => outputs[index] = Some(output),
                Err(error) => failure = failure.or(Some(error)),
            }
            // A tool that is at work must reach its checkpoint. A call that waits goes on waiting in the next attempt.
            if let Some(error) = failure.take_if(|_| self.running.load(Ordering::Relaxed) == 0) {
                return Err(error);
            }
        }
        Ok(outputs.into_iter().flatten().collect())
    }

    async fn stage_of(&self, call: &Call<'_>) -> Result<Stage, TaskError> {
        if let Some(output) = self.job.find_checkpoint(&current_work(), &call.checkpoint).await? {
            let unreadable = |error| format!("checkpoint `{}` cannot be read: {error}", call.checkpoint);
            return output
                .parse()
                .map(Stage::Done)
                .map_err(|error| TaskError::permanent(code::AGENT, unreadable(error)));
        }
        let make_plan = async { Ok(self.offer.plan(call.call, &self.files)) };
        Ok(Stage::Planned(self.job.once(&plan_checkpoint(&call.checkpoint), make_plan).await?.0))
    }

    async fn carry_out(&self, call: &Call<'_>, plan: CallPlan) -> Result<ToolOutput, TaskError> {
        if let Some(output) = self.output_from_recording(call, &plan.route)? {
            return self.store(call, async { Ok(output) }).await;
        }
        let arguments = match self.approved_arguments(call, &plan).await? {
            Ok(arguments) => arguments,
            Err(why) => return self.store(call, async { Ok(ToolOutput::error(&why)) }).await,
        };
        let mention_edit = |mut output: ToolOutput| {
            if call.call.arguments.as_ref() != Ok(&arguments) {
                let edited = ToolOutput::of_value(&arguments).content;
                output.content.insert_str(0, &format!("A person changed the arguments of this call to {edited}.\n\n"));
            }
            output
        };
        let action = match &plan.route {
            Route::Ask => read_question(&arguments).map(|(question, schema)| Action::Ask {
                question,
                show: Payload::default(),
                schema: Some(Payload::new(schema)),
                timeout_ms: None,
            }),
            Route::Target { takes_text } => target_input(*takes_text, &arguments, &self.files)
                .map(|input| Action::Call { target: call.call.name.clone(), input: Payload::new(input), undo: None }),
            route => {
                return self
                    .store(call, async { Box::pin(self.run_here(call, route, &arguments)).await.map(mention_edit) })
                    .await;
            }
        };
        let result = match action {
            Ok(action) => self.perform(call.step.clone(), action).await?,
            Err(why) => Err(why),
        };
        let output = result.map_or_else(|why| ToolOutput::error(&why), |value| ToolOutput::of_value(&value));
        self.store(call, async { Ok(mention_edit(output)) }).await
    }

    /// In a replay, a tool that this process would run gives what it gave before. That holds a person's ruling too, so
    /// no approval is asked for. The run's owner answers the other calls.
    fn output_from_recording(&self, call: &Call<'_>, route: &Route) -> Result<Option<ToolOutput>, TaskError> {
        let Some(replay) = &self.job.replay else { return Ok(None) };
        let has_effects = matches!(route, Route::Mcp(_) | Route::BuiltIn) && call.call.name != UPDATE_STATE;
        match (&call.recorded, &call.call.arguments) {
            _ if !has_effects => Ok(None),
            (Some(output), _) => Ok(Some(output.clone())),
            (None, Ok(arguments)) if !replay.live => {
                Err(replay::Call::of_tool(&call.call.name, arguments.clone()).unrecorded())
            }
            (None, _) => Ok(None),
        }
    }

    /// Waits for a person if the plan says so. The person may have edited the arguments.
    async fn approved_arguments(&self, call: &Call<'_>, plan: &CallPlan) -> Result<ForModel<Value>, TaskError> {
        let arguments = match (&plan.route, &call.call.arguments) {
            (Route::Refused(why), _) | (_, Err(why)) => return Ok(Err(why.clone())),
            (_, Ok(arguments)) => arguments.clone(),
        };
        let Some(schema) = &plan.approval else { return Ok(Ok(arguments)) };
        if !self.job.address.is_in_run() {
            return Ok(Err(
                "The call was not made: it needs a person's approval, which only a run can wait for.".into()
            ));
        }
        let tool = if let Route::Mcp(name) = &plan.route { name } else { &call.call.name };
        let action = Action::Approve {
            tool: tool.clone(),
            arguments: Payload::new(arguments),
            schema: Payload::new(schema.clone()),
            doubt: plan.doubt.clone(),
        };
        let approved = self.perform(format!("approve-{}", call.step), action).await?;
        Ok(approved.map_err(|why| format!("The call was not made: {why}")))
    }

    /// Has the run's owner carry out an operation, and waits for it.
    async fn perform(&self, name: String, action: Action) -> Result<ForModel<Value>, TaskError> {
        let operation = match self.job.open_operation(name, action) {
            Ok(operation) => operation,
            Err(error) if error.code == code::INVALID_OPERATION => return Ok(Err(error.message)),
            Err(error) => return Err(error),
        };
        match operation.end().await.result {
            Ok(output) => Ok(Ok(output.unwrap_or_default())),
            // A result that cannot be read goes to a person, like any other contract violation.
            Err(error) if error.class == ErrorClass::ContractViolation => Err(error),
            // Whatever the model said after such an error would be of no use, and would cost money.
            Err(error) if error.code == replay::UNRECORDED && self.job.replay.is_some() => Err(error),
            Err(error) => Ok(Err(error.message)),
        }
    }

    /// Does the work, and stores its output as the call's checkpoint. The futures from here to a tool's server are
    /// boxed, because a debug build would otherwise need nearly all of a thread's stack for them.
    async fn store(
        &self,
        call: &Call<'_>,
        work: impl Future<Output = Result<ToolOutput, TaskError>>,
    ) -> Result<ToolOutput, TaskError> {
        let within_limit = async {
            let output = self.limit_files(work.await?);
            let admitted = self.offer.source.system.limits.admit(&Payload::of(&output));
            // Failing the task would hide from the model that the tool has had its effect.
            Ok(admitted
                .map_or_else(|why| ToolOutput::error(&format!("the call was made, but its result {why}")), |()| output))
        };
        self.running.fetch_add(1, Ordering::Relaxed);
        let stored = Box::pin(self.job.once(&call.checkpoint, Box::pin(within_limit))).await;
        self.running.fetch_sub(1, Ordering::Relaxed);
        self.job.release_checkpoint(&call.checkpoint);
        Ok(stored?.0)
    }

    /// Every request carries all the conversation's files, so their total must be bounded, for the server and for this
    /// process's memory.
    fn limit_files(&self, mut output: ToolOutput) -> ToolOutput {
        let limit = self.offer.source.system.limits.payload;
        let bytes = base64_bytes(&output.files);
        let add_if_it_fits = |total: u64| Some(total + bytes).filter(|total| bytes == 0 || *total <= limit.0);
        if self.file_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_if_it_fits).is_err() {
            output.files.clear();
            output.content += &format!("\n[The files are not shown: one conversation may have only {limit} of them.]");
        }
        output
    }

    /// Runs a built-in tool or an MCP tool. A mistake that the model can correct is an output, and fails no attempt.
    async fn run_here(&self, call: &Call<'_>, route: &Route, arguments: &Value) -> Result<ToolOutput, TaskError> {
        let job = self.job;
        job.report_progress(None, &format!("calling {}", call.call.name));
        let start = Timestamp::now();
        let trace = TraceParent::derive(Some(job.trace), &new_id());
        let output = match route {
            Route::Mcp(name) => Box::pin(self.call_mcp(call, name, arguments, trace)).await,
            _ => {
                let result = built_in::call(job, call.call, arguments.clone(), self.offer.source.audience).await;
                Ok(result.map_or_else(|why| ToolOutput::error(&why), |content| ToolOutput::text(&content)))
            }
        };
        Span::emit(|| {
            let name = clip(&call.call.name, 64);
            let mut attributes = vec![
                KeyValue::new("gen_ai.operation.name", "execute_tool"),
                KeyValue::new("gen_ai.tool.name", name.clone()),
                KeyValue::new("gen_ai.tool.type", "function"),
                KeyValue::new("gen_ai.tool.call.id", call.call.id.clone()),
            ];
            attributes.extend(content("gen_ai.tool.call.arguments", arguments));
            attributes.extend(output.iter().filter_map(|output| content("gen_ai.tool.call.result", &output.content)));
            let has_failed = output.as_ref().map_or(true, |output| output.is_error);
            Some(Span {
                id: trace,
                parent: Some(job.trace),
                name: format!("execute_tool {name}"),
                kind: SpanKind::Internal,
                start,
                end: Timestamp::now(),
                attributes,
                error: has_failed.then(|| TaskError::permanent(code::TOOL, "")),
            })
        });
        output
    }

    async fn call_mcp(
        &self,
        call: &Call<'_>,
        name: &str,
        arguments: &Value,
        trace: TraceParent,
    ) -> Result<ToolOutput, TaskError> {
        let Some(tool) = self.offer.mcp_tool(name) else {
            return Ok(ToolOutput::error(&format!("the tool `{}` has been taken away", call.call.name)));
        };
        let arguments = match attach_files(arguments, &self.files) {
            Ok(arguments) => arguments,
            Err(why) => return Ok(ToolOutput::error(&why)),
        };
        let address = &self.job.address;
        // Servers store this key, so the way in which it is made must not change.
        let key = digest(format!("{}/{}", address.task, call.checkpoint).as_bytes());
        let context = CallContext {
            run_id: address.is_in_run().then_some(address.root.as_str()),
            session_id: address.session.as_deref(),
            key: &key[..32],
            trace,
        };
        let output = self.offer.source.toolbox.call(tool, arguments, &context).await;
        output.map_err(|error| error.into_task_error(code::TOOL))
    }
}

/// In a replay: the recorded output of the same call. `counts` also has how often each call has been looked up, so that
/// a repeated call gets the next output.
fn recorded_output(job: &Job, call: &ToolCall, counts: &mut HashMap<String, u32>) -> Option<ToolOutput> {
    let replay = job.replay.as_ref()?;
    let recording: Vec<RecordedTool> = replay.recording.as_ref()?.parse().ok()?;
    let ignored = &replay.ignored_arguments;
    let wanted = replay::Call::of_tool(&call.name, call.arguments.clone().ok()?).digest(ignored);
    let count = counts.entry(wanted.clone()).or_default();
    *count += 1;
    let mut same =
        recording.into_iter().filter(|tool| tool.call.name == call.name && tool.call.digest(ignored) == wanted);
    Some(same.nth(*count as usize - 1)?.output)
}

fn base64_bytes(files: &[File]) -> u64 {
    files.iter().map(|file| file.base64().len() as u64).sum()
}
