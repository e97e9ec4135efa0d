//! Bounds the size of an answer, by cutting long texts short and leaving out the content of files.

use serde_json::{Value, json};

use crate::chat::{ToolOutput, split_files};
use crate::protocol::File;
use crate::run::conversation::view::{Call, Content};

/// More than a model is given of a tool's result, unless that is far from ASCII.
const MAX_TEXT_BYTES: usize = 128 << 10;
/// A page ends with the turn that takes its texts over this size.
const PAGE_TEXT_BYTES: usize = 2 << 20;
/// What is left for each further text of that turn, once the page has twice its size.
const MAX_LATE_TEXT_BYTES: usize = 1024;
/// The most base64 in one answer.
const MAX_FILE_BYTES: usize = 12 << 20;
pub(super) const MAX_STREAMED_BYTES: usize = 1 << 20;

/// Counts what an answer has so far.
#[derive(Default)]
pub(super) struct Room {
    text_bytes: usize,
    file_bytes: usize,
}

impl Room {
    /// Whether the page should end. It does so with a third of its files, to leave the last turn room for its own.
    pub fn is_full(&self) -> bool {
        self.text_bytes >= PAGE_TEXT_BYTES || self.file_bytes >= MAX_FILE_BYTES / 3
    }

    fn text_limit(&self) -> usize {
        if self.text_bytes < 2 * PAGE_TEXT_BYTES { MAX_TEXT_BYTES } else { MAX_LATE_TEXT_BYTES }
    }

    pub fn text(&mut self, text: &str) -> String {
        let end = (0..=self.text_limit().min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
        self.text_bytes += end;
        match text.len() - end {
            0 => text.to_owned(),
            more => format!("{}\n[{more} more bytes are not shown]", &text[..end]),
        }
    }

    pub fn file(&mut self, file: &File) -> Value {
        if self.file_bytes + file.base64().len() > MAX_FILE_BYTES {
            return file.outline();
        }
        self.file_bytes += file.base64().len();
        json!(file)
    }

    pub fn content(&mut self, text: &str, files: &[File]) -> Content {
        Content { text: self.text(text), files: files.iter().map(|file| self.file(file)).collect() }
    }

    /// Ends a call with its output.
    pub fn add_output(&mut self, call: &mut Call, output: &ToolOutput) {
        call.status = if output.is_error { "failed" } else { "complete" };
        call.result = Some(self.content(&output.content, &output.files));
    }

    /// A value as a model would be given it.
    pub fn content_of_value(&mut self, value: &Value) -> Content {
        let (text, files) = split_files(value);
        self.content(&text, &files)
    }

    /// A value that is too long, even without its files, becomes the start of its text.
    pub fn value(&mut self, value: &Value) -> Value {
        let (text, _) = split_files(value);
        if text.len() > self.text_limit() {
            return self.text(&text).into();
        }
        self.text_bytes += text.len();
        self.with_files_that_fit(value)
    }

    fn with_files_that_fit(&mut self, value: &Value) -> Value {
        if let Some(file) = File::from_value(value) {
            return self.file(&file);
        }
        match value {
            Value::Array(items) => items.iter().map(|item| self.with_files_that_fit(item)).collect(),
            Value::Object(fields) => Value::Object(
                fields.iter().map(|(key, field)| (key.clone(), self.with_files_that_fit(field))).collect(),
            ),
            other => other.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_value_becomes_its_start_and_files_become_outlines_once_they_do_not_fit() {
        let mut room = Room::default();
        let long = room.value(&json!({"a": "é".repeat(MAX_TEXT_BYTES)}));
        assert!(long.as_str().unwrap().ends_with("more bytes are not shown]"));
        assert!(!room.is_full());
        let file = File::new("a.png", "image/png", vec![0; MAX_FILE_BYTES / 2]);
        assert_eq!(room.value(&json!([file, file])), json!([file, file.outline()]));
        assert!(room.is_full());
    }
}
