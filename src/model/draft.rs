//! An answer while it is being put together, whichever provider sends it.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::joiner::{Joiner, LoneHalf};
use super::{Chat, Completion, Message, ModelError, RawJson, ToolCall};
use crate::json::{self, LossyValue, ParseError};
use crate::text::clip;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Stop {
    Finished,
    CutOff,
    Refused,
    Failed,
}

#[derive(Default)]
pub(super) struct Draft {
    pub text: Text,
    text_pieces: Joiner,
    pub refusal: String,
    pub calls: Vec<PartialCall>,
    pub reasoning: Option<Value>,
    pub reasoning_pieces: Joiner,
    pub stop: Option<Stop>,
    /// The server has said that nothing more follows.
    pub closed: bool,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
}

pub(super) struct PartialCall {
    pub index: Option<u64>,
    pub id: String,
    pub name: String,
    arguments: String,
    pieces: Joiner,
}

impl PartialCall {
    pub fn new(index: Option<u64>, id: String, name: String) -> Self {
        Self { index, id, name, arguments: String::new(), pieces: Joiner::new(LoneHalf::Escaped) }
    }

    /// Takes a piece of JSON text, or the whole value.
    pub fn extend(&mut self, arguments: RawJson) {
        if arguments.is_string() {
            let piece = self.pieces.push(arguments);
            // Some servers open a call with `{}` and then stream the real arguments.
            if self.arguments == "{}" && piece.starts_with('{') {
                self.arguments.clear();
            }
            self.arguments.push_str(&piece);
        } else if arguments.is_given() && !(arguments.is_object() && arguments.fields().next().is_none()) {
            arguments.as_written().clone_into(&mut self.arguments);
        }
    }

    pub fn has_whole_arguments(&self) -> bool {
        RawJson::new(&self.arguments).is_ok()
    }
}

/// The error is worded for the model.
pub(super) fn parse_arguments(text: &str) -> Result<Value, String> {
    if text.trim().is_empty() {
        return Ok(json!({}));
    }
    // Small models sometimes encode the object twice.
    let inner = RawJson::new(text).ok().filter(|outer| outer.is_string());
    let inner = inner.map(|outer| Joiner::new(LoneHalf::Escaped).push(outer));
    let text = inner.as_deref().filter(|inner| RawJson::new(inner).is_ok_and(RawJson::is_object)).unwrap_or(text);
    json::parse(text).map_err(|error| match error {
        ParseError::LossyValue(unkept) => refuse_call(&unkept),
        ParseError::Invalid(error) => format!("the arguments are not JSON ({error}): {}", clip(text, 500)),
    })
}

pub(super) fn refuse_call(unkept: &LossyValue) -> String {
    format!("the call was not made, because a value would change: {unkept}")
}

impl Draft {
    pub fn new(lone: LoneHalf) -> Self {
        Self { text_pieces: Joiner::new(lone), ..Self::default() }
    }

    pub fn add_text(&mut self, piece: RawJson) {
        self.text.push(&self.text_pieces.push(piece));
    }

    /// No more pieces come, so half a surrogate pair that still waits for the other stays alone.
    pub fn end_pieces(&mut self) {
        self.text.push(&self.text_pieces.finish());
        for call in &mut self.calls {
            call.arguments += &call.pieces.finish();
        }
    }

    pub fn finish(mut self, chat: &Chat) -> Result<Completion, ModelError> {
        let text = self.text.into_answer();
        if self.stop == Some(Stop::Refused) || !self.refusal.is_empty() {
            let words = [&self.refusal, &text, "no reason was given"].into_iter().find(|words| !words.is_empty());
            return Err(ModelError::Permanent(format!("the model refused: {}", words.unwrap_or_default())));
        }
        if self.stop == Some(Stop::Failed) || (self.stop.is_none() && !self.closed) {
            return Err(ModelError::Retryable("the reply ended before the answer did".into()));
        }
        let cut_off = self.stop == Some(Stop::CutOff);
        if cut_off {
            // The last call goes even if it parses, since servers close the braces of an unfinished one.
            self.calls.pop();
            self.calls.retain(PartialCall::has_whole_arguments);
        }
        let mut taken = HashSet::new();
        for message in &chat.messages {
            if let Message::Assistant { calls, .. } = message {
                taken.extend(calls.iter().map(|call| call.id.clone()));
            }
        }
        let mut calls = Vec::new();
        for call in self.calls.iter().filter(|call| !call.name.is_empty()) {
            let (mut id, mut number) = (call.id.clone(), taken.len());
            while id.is_empty() || !taken.insert(id.clone()) {
                number += 1;
                // Nine letters and digits, which is all that Mistral's templates take.
                id = format!("call{number:05}");
            }
            let reasoning = self.reasoning.take();
            calls.push(ToolCall {
                id,
                name: call.name.clone(),
                arguments: parse_arguments(&call.arguments),
                reasoning,
            });
        }
        Ok(Completion { text, calls, cut_off, input_tokens: self.input_tokens, output_tokens: self.output_tokens })
    }
}

/// The answer's text, less a leading `<think>` block. Further on, the tag is part of the answer.
#[derive(Default)]
pub(super) struct Text {
    phase: Phase,
    /// What may yet turn out to be part of a tag.
    held: String,
    answer: String,
    shown: usize,
}

#[derive(Default, PartialEq)]
enum Phase {
    #[default]
    Prompt,
    Thinking,
    Answering,
}

impl Text {
    fn push(&mut self, piece: &str) {
        self.held.push_str(piece);
        loop {
            match self.phase {
                Phase::Prompt => {
                    self.held.drain(..self.held.len() - self.held.trim_start().len());
                    if OPEN.starts_with(&self.held) {
                        return;
                    }
                    self.phase = if self.held.starts_with(OPEN) { Phase::Thinking } else { Phase::Answering };
                }
                Phase::Thinking => {
                    let Some(at) = self.held.find(CLOSE) else {
                        self.held.drain(
                            ..self
                                .held
                                .rfind('<')
                                .filter(|at| self.held.len() - at < CLOSE.len())
                                .unwrap_or(self.held.len()),
                        );
                        return;
                    };
                    self.held.drain(..at + CLOSE.len());
                    self.phase = Phase::Prompt;
                }
                Phase::Answering => return self.answer.push_str(&std::mem::take(&mut self.held)),
            }
        }
    }

    /// What has been added to the answer since the last call.
    pub fn fresh(&mut self) -> &str {
        let from = std::mem::replace(&mut self.shown, self.answer.len());
        &self.answer[from..]
    }

    fn into_answer(self) -> String {
        if self.phase == Phase::Prompt && self.held != OPEN {
            return self.held;
        }
        // Some chat templates write the opening tag themselves. No JSON string holds a line feed, so none is split.
        match self.answer.split_once("</think>\n") {
            Some((before, after)) if !before.contains(OPEN) => after.trim_start().to_owned(),
            _ => self.answer,
        }
    }
}

/// A string field, where servers mean the same by absent, null and empty.
pub(super) fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn items_of(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Adds to a string that streams in, or starts it.
pub(super) fn append(target: &mut Value, piece: &str) {
    match target {
        Value::String(text) => text.push_str(piece),
        _ => *target = piece.into(),
    }
}
