//! A conversation with a model, up to an answer that holds. Each finished call, to the model or to a tool, is a
//! checkpoint: whoever takes the task over goes through the same turns without making them again.

use futures_util::future::BoxFuture;
use futures_util::future::join_all;
use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;

use super::tools::Kit;
use crate::agent::host::job::Job;
use crate::chat::{Chat, Completion, Message, Shape, ToolCall, complaint};
use crate::model::{Answered, Caller, MeteredModel, ToolOutput};
use crate::protocol::{Changes, Outcome, States, TaskError, Timestamp, code, new_id};
use crate::telemetry::{Span, TraceParent};

pub(crate) struct Conversation<'a> {
    pub job: &'a Job,
    pub model: &'a MeteredModel,
    /// Tells its checkpoints from those of the task's other conversations.
    pub name: String,
    pub shape: Shape<'a>,
    pub kit: Option<Kit<'a>>,
    /// The answers that may call tools.
    pub max_turns: u32,
    pub max_repairs: u32,
}

impl Conversation<'_> {
    /// An answer that does not hold, after every repair, comes back as a failed outcome with its violation.
    /// Boxed, so that it is compiled once with the library and not again in every agent that asks a model.
    pub fn hold(&self, chat: Chat) -> BoxFuture<'_, Result<Outcome, TaskError>> {
        Box::pin(self.take_turns(chat))
    }

    async fn take_turns(&self, mut chat: Chat) -> Result<Outcome, TaskError> {
        let (mut turns, mut repairs, mut changes, mut caveat) = (0, 0, States::default(), None);
        chat.schema = self.shape.json();
        if let Some(kit) = &self.kit {
            chat.tools = kit.tools().await?;
        }
        loop {
            let completion = self.ask(&chat, turns + repairs).await?;
            let Some(kit) = self.kit.as_ref().filter(|_| !completion.calls.is_empty() && !chat.tools.is_empty()) else {
                let mut outcome = self.shape.judge(&completion, !chat.tools.is_empty());
                let Some(fault) = outcome.fault().filter(|_| repairs < self.max_repairs) else {
                    outcome.caveats.extend(caveat);
                    return Ok(Outcome { changes: Changes::of(changes), ..outcome });
                };
                repairs += 1;
                self.job.report(None, "the answer does not fit; asking again");
                // Without tools, the server can enforce the shape.
                chat.tools.retain(|_| completion.cut_off || chat.schema.is_none());
                chat.messages.push(Message::Assistant { text: completion.text, calls: Vec::new() });
                chat.messages.push(Message::User(complaint(&fault)));
                continue;
            };
            // Every call gets to its checkpoint before the error of one ends the attempt.
            let calls = completion
                .calls
                .iter()
                .enumerate()
                .map(|(index, call)| self.call(kit, &chat, call, turns + repairs, index));
            let outputs = join_all(calls).await.into_iter().collect::<Result<Vec<_>, _>>()?;
            chat.messages.push(Message::Assistant { text: completion.text, calls: completion.calls.clone() });
            for (call, ToolOutput { content, is_error }) in completion.calls.into_iter().zip(outputs) {
                if let Some(update) = kit.update(&call) {
                    changes.of(update.state).extend(update.changes);
                }
                chat.messages.push(Message::ToolResult { call_id: call.id, content, is_error });
            }
            turns += 1;
            if turns >= self.max_turns {
                chat.tools.clear();
                chat.messages.push(Message::User("You may call no more tools. Give the final answer now.".to_owned()));
                caveat = Some(format!("the model could call no more tools: `max_turns` is {}", self.max_turns));
            }
        }
    }

    async fn ask(&self, chat: &Chat, turn: u32) -> Result<Completion, TaskError> {
        let job = self.job;
        let ask = async {
            let bus =
                job.bus().ok_or_else(|| TaskError::permanent(code::MODEL, "a model is called only in a real task"))?;
            let tokens_left = job.tokens_left.map(|left| left.saturating_sub(job.usage().tokens()));
            let (address, progress, waiting) = (&job.address, &job.progress, &job.tally.waiting);
            let caller = Caller { bus, address, trace: job.trace, progress, waiting, tokens_left, timeout: None };
            self.model.ask(chat, &caller).await
        };
        let name = format!("chat/{}/{turn}", self.name);
        let (Answered { completion, usage }, attempt) = job.once(&name, ask).await?;
        // An earlier attempt has reported its own.
        if attempt == job.address.attempt {
            job.count(&name, &usage);
        }
        Ok(completion)
    }

    async fn call(
        &self,
        kit: &Kit<'_>,
        chat: &Chat,
        call: &ToolCall,
        turn: u32,
        index: usize,
    ) -> Result<ToolOutput, TaskError> {
        let job = self.job;
        let run = async {
            job.report(None, &format!("calling {}", call.name));
            let start = Timestamp::now();
            let output = match chat.tool_names().any(|name| name == call.name) {
                true => kit.call(job, call).await,
                false => Ok(ToolOutput::unknown_tool(&call.name, chat.tool_names())),
            };
            trace(job, call, start, output.as_ref().map_or(true, |output| output.is_error));
            output
        };
        Ok(job.once(&format!("tool/{}/{turn}/{index}", self.name), run).await?.0)
    }
}

fn trace(job: &Job, call: &ToolCall, start: Timestamp, failed: bool) {
    Span::emit(|| {
        let name = crate::text::clip(&call.name, 64);
        Some(Span {
            id: TraceParent::derive(Some(job.trace), &new_id()),
            parent: Some(job.trace),
            name: format!("execute_tool {name}"),
            kind: SpanKind::Internal,
            start,
            end: Timestamp::now(),
            attributes: vec![
                KeyValue::new("gen_ai.operation.name", "execute_tool"),
                KeyValue::new("gen_ai.tool.name", name),
                KeyValue::new("gen_ai.tool.call.id", call.id.clone()),
            ],
            fault: failed.then(|| TaskError::permanent(code::TOOL, "")),
        })
    });
}
