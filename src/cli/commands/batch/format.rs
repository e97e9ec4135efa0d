//! Finds a file's format, once, from its extension and its first lines.

use std::io::{BufRead, Read};

use serde::de::IgnoredAny;

use super::options::Format;
use super::source::unreadable;
use crate::error::{Error, Result};
use crate::json::{self, ParseError};

/// How many lines that are not JSON may stand above the first object of JSON Lines.
const PREAMBLE: usize = 20;

/// Reads a file's first lines and keeps their bytes, so that a stream can be put together again.
pub(super) struct Head<R> {
    pub reader: R,
    pub bytes: Vec<u8>,
    /// The most that is kept. A line that passes it is cut.
    limit: u64,
}

struct Line {
    first: u8,
    last: u8,
    length: usize,
    syntax: Syntax,
    has_delimiter: bool,
}

#[derive(PartialEq)]
enum Syntax {
    Json,
    /// The start of a JSON value.
    Unfinished,
    TooLong,
    Other,
}

impl<R: BufRead> Head<R> {
    pub fn new(reader: R, longest: u64) -> Self {
        Self { reader, bytes: Vec::new(), limit: longest.saturating_add(2) }
    }

    /// A stream is read no further than is needed, so JSON Lines are known by their first line.
    pub fn format(&mut self, extension: Option<Format>, is_stream: bool) -> Result<Format> {
        let Some(first) = self.line()? else { return Ok(Format::Jsonl) };
        let expects_lines = extension == Some(Format::Jsonl) || (is_stream && extension.is_none());
        let is_json = first.syntax == Syntax::Json;
        match (first.first, extension) {
            (b'{', _) if first.length == 1 => Err(indented()),
            (b'[', _) if first.length == 1 => Ok(Format::Json),
            (b'{' | b'[', _) if is_json && (expects_lines || first.first == b'{' || self.line()?.is_some()) => {
                Ok(Format::Jsonl)
            }
            (b'[', Some(Format::Json)) => Ok(Format::Json),
            (b'[', _) if is_json => Err(Error::usage("its only line is an array, which may be one input or many")
                .help("add --format json to make a run of each item, or --format jsonl to make one run")),
            (_, Some(table @ (Format::Csv | Format::Tsv))) => Ok(table),
            (b'[', _) if first.syntax == Syntax::TooLong => {
                Ok(if expects_lines { Format::Jsonl } else { Format::Json })
            }
            (b'{' | b'[', _) if first.syntax == Syntax::Unfinished && self.continues(&first)? => {
                if first.first == b'[' { Ok(Format::Json) } else { Err(indented()) }
            }
            (b'[', _) if first.syntax == Syntax::Unfinished => Ok(Format::Jsonl),
            (b'{', _) | (_, Some(_)) => Ok(Format::Jsonl),
            (b'"', None) if is_json && !is_stream => self.strings_or_column(),
            _ if is_json => Ok(Format::Jsonl),
            _ => self.table_or_preamble(&first),
        }
    }

    /// Whether the value that a line leaves unfinished goes on, rather than being a bad line among good ones.
    fn continues(&mut self, line: &Line) -> Result<bool> {
        let Some(next) = self.line()? else { return Ok(line.first == b'[') };
        let asks_for_more = b"[{,".contains(&line.last);
        if next.syntax != Syntax::Json {
            return Ok(asks_for_more || next.first != b'{');
        }
        // A cut line can end in a comma too, but then no later line closes it.
        Ok(asks_for_more && self.line()?.is_some_and(|third| b"]},".contains(&third.first)))
    }

    /// One column of a CSV is JSON Lines too, for as long as each cell is quoted.
    fn strings_or_column(&mut self) -> Result<Format> {
        while let Some(line) = self.line()? {
            match line.syntax {
                Syntax::Other | Syntax::Unfinished => return Err(unknown()),
                Syntax::Json if line.first == b'"' => {}
                _ => break,
            }
        }
        Ok(Format::Jsonl)
    }

    fn table_or_preamble(&mut self, first: &Line) -> Result<Format> {
        let mut has_delimiter = first.has_delimiter;
        for _ in 0..PREAMBLE {
            match self.line()? {
                Some(line) if line.syntax == Syntax::Json && b"{[".contains(&line.first) => return Ok(Format::Jsonl),
                Some(line) => has_delimiter |= line.has_delimiter,
                None => break,
            }
        }
        if has_delimiter { Ok(Format::Csv) } else { Err(unknown()) }
    }

    /// The next line that is not blank.
    fn line(&mut self) -> Result<Option<Line>> {
        loop {
            let start = self.bytes.len();
            let room = self.limit - start as u64;
            let read = (&mut self.reader).take(room).read_until(b'\n', &mut self.bytes).map_err(unreadable)?;
            if read == 0 {
                return Ok(None);
            }
            let text = self.bytes[start..].trim_ascii();
            let (Some(&first), Some(&last)) = (text.first(), text.last()) else { continue };
            let syntax = match json::parse::<IgnoredAny>(text) {
                _ if read as u64 == room && !self.bytes.ends_with(b"\n") => Syntax::TooLong,
                Ok(_) => Syntax::Json,
                // A row of a table may begin with a long number or with NaN.
                Err(ParseError::LossyValue(_)) if b"{[".contains(&first) && !b"}]".contains(&last) => {
                    Syntax::Unfinished
                }
                Err(ParseError::LossyValue(_)) if b"{[\"".contains(&first) || !has_delimiter(text) => Syntax::Json,
                Err(ParseError::Invalid(error)) if error.is_eof() => Syntax::Unfinished,
                Err(_) => Syntax::Other,
            };
            return Ok(Some(Line { first, last, length: text.len(), syntax, has_delimiter: has_delimiter(text) }));
        }
    }
}

fn has_delimiter(line: &[u8]) -> bool {
    line.iter().any(|byte| super::table::DELIMITERS.contains(byte))
}

pub(super) fn indented() -> Error {
    Error::usage("it is indented JSON, but neither JSON Lines nor one array")
        .help("write one input a line; `jq -c .` does that for objects, and `jq -c '.items[]'` for an array in one")
}

fn unknown() -> Error {
    Error::usage("it is not JSON Lines, and may or may not be a table of one column")
        .help("add --format csv if its first line names a column, or --format jsonl")
}
