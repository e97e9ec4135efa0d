//! Reads a JSON array item by item, with only one item in memory at a time.

use std::io::BufRead;

use serde::de::IgnoredAny;

use super::item::{Content, Item, without_position};
use super::source::read_error;
use crate::error::{Error, Result};
use crate::json::{self, ParseError};

pub(super) struct ArrayReader<R> {
    source: R,
    max_bytes: u64,
    line: usize,
    /// The line on which the latest item starts.
    item_line: usize,
    count: usize,
}

/// Counts the items, and refuses a file that is not one whole array.
pub(super) fn check(source: impl BufRead, max_bytes: u64) -> Result<usize> {
    let mut array = ArrayReader::new(source, max_bytes);
    while let Some(item) = array.next_item()? {
        if let Content::Json(text) = item.content
            && let Err(ParseError::Invalid(error)) = json::parse::<IgnoredAny>(text)
        {
            array.line = array.item_line + error.line().saturating_sub(1);
            return Err(array.syntax_error(&format!(
                "item {} is not valid JSON: {}",
                item.line,
                without_position(&error)
            )));
        }
    }
    Ok(array.count)
}

impl<R: BufRead> ArrayReader<R> {
    pub fn new(source: R, max_bytes: u64) -> Self {
        Self { source, max_bytes, line: 1, item_line: 1, count: 0 }
    }

    /// Returns `None` at the end of the array, and must not be called again after that.
    pub fn next_item(&mut self) -> Result<Option<Item>> {
        let mut separator = self.take()?;
        if self.count == 0 {
            if separator != Some(b'[') {
                return Err(self.syntax_error("it does not start with `[`"));
            }
            separator = if self.peek()? == Some(b']') { self.take()? } else { Some(b',') };
        }
        match separator {
            Some(b',') => self.read_item().map(Some),
            Some(b']') if self.peek()?.is_none() => Ok(None),
            Some(b']') => Err(self.syntax_error("more follows the end of the array")),
            _ => Err(self.syntax_error(&format!("item {} is followed by neither `,` nor `]`", self.count))),
        }
    }

    /// Reads up to the next comma or closing bracket that belongs to the array.
    fn read_item(&mut self) -> Result<Item> {
        if self.peek()?.is_some_and(|byte| b",]".contains(&byte)) {
            return Err(self.syntax_error("a comma has no item beside it"));
        }
        self.count += 1;
        self.item_line = self.line;
        let mut text = Vec::new();
        let mut nesting = Nesting::default();
        loop {
            let bytes = self.source.fill_buf().map_err(read_error)?;
            if bytes.is_empty() {
                self.line = self.item_line;
                return Err(self.syntax_error(&format!("the file ends in item {}, before the array does", self.count)));
            }
            let end = bytes.iter().position(|byte| nesting.advance(*byte));
            let part = &bytes[..end.unwrap_or(bytes.len())];
            self.line += memchr::memchr_iter(b'\n', part).count();
            if text.len() as u64 <= self.max_bytes {
                text.extend_from_slice(part);
            }
            let read = part.len();
            self.source.consume(read);
            if end.is_some() {
                break;
            }
        }
        let content = if text.len() as u64 > self.max_bytes {
            Content::Invalid("the item is longer than `limits.payload`".to_owned())
        } else {
            Content::Json(text)
        };
        Ok(Item { line: self.count, content, cells: None })
    }

    /// Skips white space, and returns the next byte without consuming it.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.source.fill_buf().map_err(read_error)?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() => {
                    self.line += usize::from(byte == b'\n');
                    self.source.consume(1);
                }
                next => return Ok(next),
            }
        }
    }

    fn take(&mut self) -> Result<Option<u8>> {
        let next = self.peek()?;
        self.source.consume(usize::from(next.is_some()));
        Ok(next)
    }

    fn syntax_error(&self, cause: &str) -> Error {
        Error::usage(format!("line {}: not a JSON array: {cause}", self.line))
            .help("mend the file, or add --format jsonl if each line is an input")
    }
}

/// Tracks the brackets and strings inside one item.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Takes in the next byte. Returns true if that byte is the first one after the item.
    fn advance(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b',' | b']' | b'}' if self.depth == 0 => return true,
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth -= 1,
            _ => {}
        }
        false
    }
}
