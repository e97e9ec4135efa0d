//! Restores what a task's model was sent first, from the record and from what that refers to.

use super::room::Room;
use super::{Reader, call_of};
use crate::chat::record::{Request, Setup};
use crate::chat::{Message, ToolOutput, history, split_files};
use crate::error::{ErrorKind, Result};
use crate::protocol::{Transcript, TurnText, digest};
use crate::run::conversation::TaskFacts;
use crate::run::conversation::view::{Content, PastMessage, SetupView};

const MIGRATED: &str = "The input is shown as it was handed over. The model was sent it after its migration.";
const LOST_TURN: &str = "A turn of the history is no longer stored, or cannot be read.";

impl Reader<'_> {
    pub(super) async fn read_setup(
        &mut self,
        setup: Setup,
        task: &TaskFacts<'_>,
        with_history: bool,
    ) -> Result<SetupView> {
        let Setup { system, request, history_turns, tools, schema } = setup;
        let mut view = SetupView {
            system: self.room.text(&system),
            history_turns,
            tools: Some(tools),
            schema,
            ..SetupView::default()
        };
        view.request = self.read_request(&request, task, &mut view.caveats).await?;
        if with_history {
            let mut messages = Vec::new();
            let run = self.run;
            for turn in run.earlier_turns(task.agent, history_turns) {
                match self.read_past_turn(turn).await? {
                    Some(more) => messages.extend(more),
                    None => view.caveats.push(LOST_TURN.to_owned()),
                }
            }
            view.caveats.dedup();
            view.history = Some(messages);
        }
        Ok(view)
    }

    async fn read_request(
        &mut self,
        request: &Request,
        task: &TaskFacts<'_>,
        caveats: &mut Vec<String>,
    ) -> Result<Content> {
        if request.input_digest.is_none() && request.files.is_empty() {
            return Ok(self.room.content(&request.text, &[]));
        }
        let read = |room: &mut Room| {
            let (input, given) = split_files(&task.input.value());
            let mut text = String::new();
            if let Some(sent) = &request.input_digest {
                if *sent != digest(input.as_bytes()) {
                    caveats.push(MIGRATED.to_owned());
                }
                text = room.text(&input);
            }
            text += &room.text(&request.text);
            let files = request.files.iter().map(|sent| match given.iter().find(|file| sent.refers_to(file)) {
                Some(file) => room.file(file),
                None => sent.outline.clone(),
            });
            Content { text, files: files.collect() }
        };
        self.with_loaded(vec![task.input.clone()], read).await
    }

    /// `None` if the turn is gone with its session, or is in a later format.
    async fn read_past_turn(&mut self, turn: &Transcript) -> Result<Option<Vec<PastMessage>>> {
        let blob = match turn.with_files.as_ref().unwrap_or(&turn.text) {
            TurnText::Inline(text) => return Ok(history::read(text).map(|turn| past_messages(&turn, &mut self.room))),
            TurnText::Blob(blob) => blob,
        };
        // The text, and the messages that are parsed from it.
        let _reserved = self.bus.memory.reserve(3 * blob.size).await;
        match self.bus.sessions().load_text(self.run.start.session.as_deref().unwrap_or_default(), blob).await {
            Ok(text) => Ok(history::read(&text).map(|turn| past_messages(&turn, &mut self.room))),
            Err(error) if error.kind() == ErrorKind::Unreadable => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Puts each file with the text that it follows, and each result with its call.
pub(super) fn past_messages(messages: &[Message], room: &mut Room) -> Vec<PastMessage> {
    let mut shown: Vec<PastMessage> = Vec::new();
    let mut latest_calls = &[][..];
    for message in messages {
        match message {
            Message::User(text) => {
                shown.push(PastMessage { role: "user", content: room.content(text, &[]), calls: Vec::new() });
            }
            Message::File(file) => {
                if let Some(last) = shown.last_mut() {
                    last.content.files.push(room.file(file));
                }
            }
            Message::Assistant { text, calls, .. } => {
                latest_calls = calls;
                let calls = calls.iter().map(|call| call_of(call, room)).collect();
                shown.push(PastMessage { role: "assistant", content: room.content(text, &[]), calls });
            }
            Message::ToolResult { call_id, content, is_error, files } => {
                let index = latest_calls.iter().position(|call| call.id == *call_id);
                if let Some(call) = shown.last_mut().zip(index).and_then(|(last, index)| last.calls.get_mut(index)) {
                    let output = ToolOutput { content: content.clone(), is_error: *is_error, files: files.clone() };
                    room.add_output(call, &output);
                }
            }
        }
    }
    shown
}
