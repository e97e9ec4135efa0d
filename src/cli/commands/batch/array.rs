//! A JSON array, cut into its items without holding more than one.

use std::io::BufRead;

use serde::de::IgnoredAny;

use super::input::{Content, Item, without_position};
use super::source::unreadable;
use crate::error::{Error, Result};
use crate::json::{self, ParseError};

pub(super) struct Array<R> {
    source: R,
    longest: u64,
    line: usize,
    /// The line on which the latest item starts.
    item_line: usize,
    count: usize,
}

/// Counts the items, and refuses a file that is not one whole array.
pub(super) fn check(source: impl BufRead, longest: u64) -> Result<usize> {
    let mut array = Array::new(source, longest);
    while let Some(item) = array.next_item()? {
        if let Content::Json(text) = item.content
            && let Err(ParseError::Invalid(error)) = json::parse::<IgnoredAny>(text)
        {
            array.line = array.item_line + error.line().saturating_sub(1);
            return Err(array.broken(&format!("item {} is not valid JSON: {}", item.line, without_position(&error))));
        }
    }
    Ok(array.count)
}

impl<R: BufRead> Array<R> {
    pub fn new(source: R, longest: u64) -> Self {
        Self { source, longest, line: 1, item_line: 1, count: 0 }
    }

    /// Not to be called again after the end.
    pub fn next_item(&mut self) -> Result<Option<Item>> {
        let mut mark = self.take()?;
        if self.count == 0 {
            if mark != Some(b'[') {
                return Err(self.broken("it does not start with `[`"));
            }
            mark = if self.peek()? == Some(b']') { self.take()? } else { Some(b',') };
        }
        match mark {
            Some(b',') => self.item().map(Some),
            Some(b']') if self.peek()?.is_none() => Ok(None),
            Some(b']') => Err(self.broken("more follows the end of the array")),
            _ => Err(self.broken(&format!("item {} is followed by neither `,` nor `]`", self.count))),
        }
    }

    /// Reads up to the next comma or closing bracket that belongs to the array.
    fn item(&mut self) -> Result<Item> {
        if self.peek()?.is_some_and(|byte| b",]".contains(&byte)) {
            return Err(self.broken("a comma has no item beside it"));
        }
        self.count += 1;
        self.item_line = self.line;
        let (mut text, mut nesting) = (Vec::new(), Nesting::default());
        loop {
            let bytes = self.source.fill_buf().map_err(unreadable)?;
            if bytes.is_empty() {
                self.line = self.item_line;
                return Err(self.broken(&format!("the file ends in item {}, before the array does", self.count)));
            }
            let end = bytes.iter().position(|byte| nesting.ends_at(*byte));
            let part = &bytes[..end.unwrap_or(bytes.len())];
            self.line += memchr::memchr_iter(b'\n', part).count();
            if text.len() as u64 <= self.longest {
                text.extend_from_slice(part);
            }
            let read = part.len();
            self.source.consume(read);
            if end.is_some() {
                break;
            }
        }
        let content = if text.len() as u64 > self.longest {
            Content::Invalid("the item is longer than `limits.payload`".to_owned())
        } else {
            Content::Json(text)
        };
        Ok(Item { line: self.count, content, cells: None })
    }

    /// The next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            match self.source.fill_buf().map_err(unreadable)?.first().copied() {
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

    fn broken(&self, cause: &str) -> Error {
        Error::usage(format!("line {}: not a JSON array: {cause}", self.line))
            .help("mend the file, or add --format jsonl if each line is an input")
    }
}

#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn ends_at(&mut self, byte: u8) -> bool {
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
