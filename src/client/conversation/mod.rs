//! What models were sent, and what they said.
//!
//! | File | Reads |
//! |---|---|
//! | `task`, `team` | the conversation of a task from its checkpoints, and that of a team from its run's log |
//! | `checkpoints` | the checkpoints of a conversation |
//! | `setup` | what a task's model was sent first: its request, and the session's history |
//! | `steps` | the steps that tool calls and operations have become, with their approvals |
//! | `exchange` | a run as one turn of its session |
//! | `calls` | a task's tool calls, for a replay |
//!
//! `room` keeps each answer within a size, whatever the run has stored.

pub(crate) mod calls;
mod checkpoints;
mod exchange;
mod room;
mod setup;
mod steps;
mod task;
mod team;

use self::room::Room;
use super::Client;
use crate::bus::{Bus, TextReader};
use crate::chat::{Completion, ToolCall};
use crate::error::{Error, Result};
use crate::protocol::Payload;
use crate::run::Run;
use crate::run::conversation::TaskFacts;
use crate::run::conversation::view::{Call, ConversationPage, Turn};
use crate::text::clip;

/// Which part of a conversation to read.
pub(crate) struct ConversationQuery {
    /// The position of the first turn.
    pub from: u64,
    pub limit: usize,
    pub with_history: bool,
    pub with_text: bool,
}

impl Client {
    /// The conversation of a task or, without one, of the run's team. It is empty if there has been none.
    pub(crate) async fn conversation(
        &self,
        run_id: &str,
        task_id: Option<&str>,
        query: &ConversationQuery,
    ) -> Result<Option<ConversationPage>> {
        let Some(run) = self.read_run(run_id).await? else {
            return Ok(task_id.is_none().then(ConversationPage::default));
        };
        let mut reader = Reader::new(&self.bus, &run);
        let mut page = match task_id {
            Some(task_id) => match run.task_facts(task_id) {
                Some(task) => reader.task_page(&self.project.system, &task, query).await?,
                None => return Ok(None),
            },
            None => reader.team_page(query).await?,
        };
        let streaming = page.streaming_task_id.as_ref().and_then(|task_id| run.task_facts(task_id));
        if let Some(task) = streaming.filter(|_| query.with_text) {
            page.streamed_text = Some(reader.streamed_text(&task).await?);
        }
        Ok(Some(page))
    }
}

/// Puts one answer together from a run. It loads one payload at a time, and keeps of each what `room` allows.
struct Reader<'a> {
    bus: &'a Bus,
    run: &'a Run,
    room: Room,
}

impl<'a> Reader<'a> {
    fn new(bus: &'a Bus, run: &'a Run) -> Self {
        Self { bus, run, room: Room::default() }
    }

    /// Calls `read` while the payloads are in memory.
    async fn with_loaded<T>(&mut self, payloads: Vec<Payload>, read: impl FnOnce(&mut Room) -> T) -> Result<T> {
        let _held = self.bus.hold_in_memory(&self.run.start.root_id, "a part of the conversation", payloads).await?;
        Ok(read(&mut self.room))
    }

    async fn load_value(&mut self, payload: &Payload) -> Result<serde_json::Value> {
        self.with_loaded(vec![payload.clone()], |room| room.value(&payload.value())).await
    }

    /// The start of a very long text is enough. What follows comes as events, to whoever watches the run.
    async fn streamed_text(&self, task: &TaskFacts<'_>) -> Result<String> {
        let mut reader = TextReader::of_task(self.bus, task.agent, &task.address);
        reader.look().await?;
        let mut text = String::new();
        while let Some(stored) = reader.peek().await? {
            reader.advance(stored.position);
            if stored.batch.replaces {
                text.clear();
            }
            // A batch whose predecessors have expired has no known place.
            if text.len() < room::MAX_STREAMED_BYTES && (stored.batch.offset == 0 || !text.is_empty()) {
                text.push_str(&stored.batch.text);
            }
        }
        Ok(text)
    }
}

/// A turn with what the model has said in it, and each call as the model wrote it.
fn turn_of(completion: &Completion, room: &mut Room) -> Turn {
    Turn {
        reasoning: room.text(&completion.readable_reasoning()),
        text: room.text(&completion.text),
        cut_off: completion.cut_off,
        calls: completion.calls.iter().map(|call| call_of(call, room)).collect(),
        ..Turn::default()
    }
}

/// A call that has not been carried out.
fn call_of(call: &ToolCall, room: &mut Room) -> Call {
    Call {
        name: clip(&call.name, 200),
        arguments: call.arguments.as_ref().map(|arguments| room.value(arguments)).unwrap_or_default(),
        arguments_error: call.arguments.as_ref().err().map(|why| room.text(why)),
        status: "skipped",
        ..Call::default()
    }
}

fn unreadable(what: &str, error: &serde_json::Error) -> Error {
    Error::unreadable(format!("{what} cannot be read: {error}"))
}
