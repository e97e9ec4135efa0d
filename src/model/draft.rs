//! An answer while it is being put together, whichever provider sends it.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Chat, Completion, Message, ModelError, ToolCall};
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
    pub refusal: String,
    pub calls: Vec<PartialCall>,
    pub reasoning: Option<Value>,
    pub stop: Option<Stop>,
    /// The server has said that nothing more follows.
    pub closed: bool,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
}

#[derive(Default)]
pub(super) struct PartialCall {
    pub index: Option<u64>,
    pub id: String,
    pub name: String,
    pub arguments: String,
}

impl PartialCall {
    /// Takes a piece of JSON text, or the whole value.
    pub fn extend(&mut self, arguments: &Value) {
        match arguments {
            Value::Null => {}
            // Some servers open a call with `{}` and then stream the real arguments.
            Value::String(piece) if self.arguments == "{}" && piece.starts_with('{') => {
                piece.clone_into(&mut self.arguments)
            }
            Value::String(piece) => self.arguments.push_str(piece),
            Value::Object(fields) if fields.is_empty() => {}
            whole => self.arguments = whole.to_string(),
        }
    }

    fn parse(&self) -> Result<Value, String> {
        match serde_json::from_str(&self.arguments) {
            _ if self.arguments.trim().is_empty() => Ok(json!({})),
            // Small models sometimes encode the object twice.
            Ok(Value::String(inner)) => {
                Ok(serde_json::from_str(&inner).ok().filter(Value::is_object).unwrap_or(inner.into()))
            }
            Ok(value) => Ok(value),
            Err(error) => Err(format!("the arguments are not JSON ({error}): {}", clip(&self.arguments, 500))),
        }
    }
}

impl Draft {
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
            self.calls.retain(|call| !call.arguments.is_empty() && call.parse().is_ok());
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
            calls.push(ToolCall { id, name: call.name.clone(), arguments: call.parse(), reasoning });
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
    Opening,
    Thinking,
    Answering,
}

impl Text {
    pub fn push(&mut self, piece: &str) {
        self.held.push_str(piece);
        loop {
            match self.phase {
                Phase::Opening => {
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
                    self.phase = Phase::Opening;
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
        if self.phase == Phase::Opening && self.held != OPEN {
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
