//! A conversation with a model, until it gives a valid answer.
//!
//! Each finished call, to the model or to a tool, is stored as a checkpoint. So a replica that takes the task over goes
//! through the same turns without making the calls again. Messages are only ever added, because a server may refuse a
//! model's turn once anything before it has changed.

use std::collections::{BTreeSet, HashMap};

use futures_util::future::BoxFuture;

use super::built_in::state_update;
use super::tool_calls::ToolCalls;
use super::tools::{AgentTools, Offer};
use crate::agent::host::checkpoints::current_work;
use crate::agent::host::job::Job;
use crate::chat::checkpoints::{ModelTurn, model_checkpoint, turn_name};
use crate::chat::record::{CallRecord, Setup};
use crate::chat::{AnswerShape, Chat, Completion, Message, ToolChoice, repair_request};
use crate::model::{Answered, Caller, MeteredModel};
use crate::protocol::{Outcome, States, TaskError, Timestamp, code};

const NO_MORE_TOOLS: &str = "You may call no more tools for this request. Give the final answer now.";

/// The caller fills in the fields, and calls [`Self::hold`] once with the first prompt. In each turn the model either
/// calls tools, whose results are added to the chat, or gives an answer. An answer that does not fit `shape` goes back
/// to the model to be repaired.
pub(crate) struct Conversation<'a> {
    pub job: &'a Job,
    pub model: &'a MeteredModel,
    /// Distinguishes this conversation's checkpoints from those of the task's other conversations.
    pub name: String,
    /// What is recorded of the first prompt.
    pub setup: Setup,
    pub shape: AnswerShape<'a>,
    pub tools: Option<AgentTools<'a>>,
    /// The number of turns in which the model may call tools.
    pub max_turns: u32,
    pub max_repairs: u32,
}

/// A conversation that has ended.
pub(crate) struct Concluded {
    /// An answer that is still invalid after the last repair is a failed outcome, with its violation.
    pub outcome: Outcome,
    /// The task's own messages, from its request to the last answer.
    pub messages: Vec<Message>,
    /// What the model has changed with `update_state`.
    pub changes: States,
}

/// What one turn passes on to the next, besides the chat.
#[derive(Default)]
struct Carried {
    /// How often the model has called each tool.
    call_counts: HashMap<String, u32>,
    caveats: BTreeSet<String>,
    /// How many of the chat's messages the setup and the earlier turns account for.
    recorded_messages: usize,
    setup_digest: Option<String>,
}

impl Conversation<'_> {
    /// The future is boxed, so that it is compiled once with the library and not again in every agent that asks a
    /// model.
    pub fn hold(&self, chat: Chat) -> BoxFuture<'_, Result<Concluded, TaskError>> {
        Box::pin(self.take_turns(chat))
    }

    async fn take_turns(&self, mut chat: Chat) -> Result<Concluded, TaskError> {
        let mut turns = 0;
        let mut repairs = 0;
        let mut changes = States::default();
        let mut carried = Carried { recorded_messages: chat.messages.len(), ..Carried::default() };
        chat.schema = self.shape.json();
        loop {
            let offer = self.offer_tools(&mut chat).await?;
            let reaches_limit = turns >= self.max_turns && chat.may_call_tools();
            if reaches_limit {
                chat.tool_choice = ToolChoice::None;
                chat.messages.push(Message::User(NO_MORE_TOOLS.to_owned()));
            }
            let turn = turn_name(&self.name, turns + repairs);
            let (completion, had_tools) = self.call_model(&chat, turns + repairs, &mut carried).await?;
            if reaches_limit && had_tools {
                // The turn is from before a deploy that has lowered `max_turns`.
                chat.tool_choice = ToolChoice::Auto;
                chat.messages.pop();
            } else if reaches_limit {
                carried
                    .caveats
                    .insert(format!("the model could call no more tools: `max_turns` is {}", self.max_turns));
            }
            carried.recorded_messages = chat.messages.len();

            if let Some(offer) = offer.filter(|_| had_tools && !completion.calls.is_empty()) {
                let calls = ToolCalls::new(self.job, &offer, turn, chat.files());
                let outputs = calls.run(&completion.calls, &mut carried.call_counts).await?;
                chat.messages.push(completion.to_message());
                for (call, output) in completion.calls.into_iter().zip(outputs) {
                    if let Some(update) = state_update(&call).filter(|_| !output.is_error) {
                        changes.of(update.state).extend(update.changes);
                    }
                    chat.messages.push(output.into_message(call.id));
                }
                turns += 1;
                continue;
            }

            let mut outcome = self.shape.judge(&completion, had_tools);
            chat.messages.push(completion.to_message_without_calls());
            let Some(error) = outcome.task_error().filter(|_| repairs < self.max_repairs) else {
                outcome.caveats.extend(carried.caveats);
                return Ok(Concluded { outcome, messages: chat.messages.split_off(chat.remembered), changes });
            };
            repairs += 1;
            self.job.report_progress(None, "the answer does not fit; asking again");
            // The server can enforce the schema only in a request without tools. An answer that was only cut off does
            // not need that.
            if !completion.cut_off && chat.schema.is_some() {
                chat.tool_choice = ToolChoice::None;
            }
            chat.messages.push(Message::User(repair_request(&error)));
        }
    }

    /// Puts today's tools into the chat.
    async fn offer_tools(&self, chat: &mut Chat) -> Result<Option<Offer<'_>>, TaskError> {
        let Some(tools) = &self.tools else { return Ok(None) };
        let offer = tools.offer().await?;
        chat.tools.clone_from(&offer.tools);
        Ok(Some(offer))
    }

    /// Returns the model's answer, and whether it could call tools.
    async fn call_model(&self, chat: &Chat, turn: u32, carried: &mut Carried) -> Result<(Completion, bool), TaskError> {
        let job = self.job;
        let ask = async {
            let bus =
                job.bus().ok_or_else(|| TaskError::permanent(code::MODEL, "a model is called only in a real task"))?;
            let tokens_left = job.tokens_left.map(|left| left.saturating_sub(job.usage().tokens()));
            let caller = Caller {
                bus,
                address: &job.address,
                trace: job.trace,
                progress: &job.progress,
                text: &job.activity.text,
                within: current_work(),
                waiting: &job.activity.waiting,
                delay: &job.activity.delay,
                tokens_left,
                timeout: None,
            };
            let Answered { completion, usage, caveats, model } = self.model.ask(chat, &caller).await?;
            // Nothing shows the conversation of a message's handler.
            let record = job.address.is_in_run().then(|| self.record(chat, turn, model, &completion, carried));
            Ok((ModelTurn { completion, usage, caveats, had_tools: Some(chat.may_call_tools()) }, record))
        };
        let name = model_checkpoint(&turn_name(&self.name, turn));
        let (ModelTurn { completion, usage, caveats, had_tools }, checkpoint) =
            job.once_with_record(&name, Box::pin(ask)).await?;
        carried.caveats.extend(caveats);
        carried.setup_digest = checkpoint.record.as_deref().and_then(CallRecord::read).map(|it| it.setup_digest);
        job.add_usage_once(&current_work(), &name, checkpoint.attempt, &usage);
        Ok((completion, had_tools.unwrap_or(chat.may_call_tools())))
    }

    fn record(&self, chat: &Chat, turn: u32, model: String, completion: &Completion, carried: &Carried) -> String {
        let setup = self.setup.clone().with_offer(chat);
        let mut record = CallRecord::new(model, Timestamp::now(), setup, carried.setup_digest.as_deref());
        record.turn = turn;
        record.add_told(&chat.messages[carried.recorded_messages..]);
        for call in &completion.calls {
            record.earlier_calls.extend(carried.call_counts.get(&call.name).map(|count| (call.name.clone(), *count)));
        }
        record.into_text()
    }
}
