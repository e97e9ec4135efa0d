//! Detects a file's format from its extension and its first lines.

use std::io::{BufRead, Read};

use serde::de::IgnoredAny;

use super::options::Format;
use super::source::read_error;
use super::table::DELIMITERS;
use crate::error::{Error, Result};
use crate::json::{self, ParseError};

/// How many lines that are not JSON may come before the first object in a file of JSON Lines.
const MAX_PREAMBLE_LINES: usize = 20;

/// Reads a file's first lines to detect its format. It keeps the bytes that it has read, so that the caller can put
/// them back in front of a stream.
pub(super) struct FormatDetector<R> {
    pub reader: R,
    pub bytes: Vec<u8>,
    /// The most bytes that are kept. A line that goes past this limit is cut short.
    limit: u64,
}

/// What detection needs to know about a line, without the white space around it.
struct Line {
    first_byte: u8,
    last_byte: u8,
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

impl<R: BufRead> FormatDetector<R> {
    pub fn new(reader: R, max_bytes: u64) -> Self {
        Self { reader, bytes: Vec::new(), limit: max_bytes.saturating_add(2) }
    }

    /// Reads no more lines than it needs. A stream may be slow, so JSON Lines from a stream are recognized by their
    /// first line.
    pub fn detect(&mut self, extension: Option<Format>, is_stream: bool) -> Result<Format> {
        let Some(first) = self.next_line()? else { return Ok(Format::Jsonl) };
        let expects_lines = extension == Some(Format::Jsonl) || (is_stream && extension.is_none());
        let is_json = first.syntax == Syntax::Json;
        match (first.first_byte, extension) {
            (b'{', _) if first.length == 1 => Err(indented_json_error()),
            (b'[', _) if first.length == 1 => Ok(Format::Json),
            (b'{' | b'[', _)
                if is_json && (expects_lines || first.first_byte == b'{' || self.next_line()?.is_some()) =>
            {
                Ok(Format::Jsonl)
            }
            (b'[', Some(Format::Json)) => Ok(Format::Json),
            (b'[', _) if is_json => Err(Error::usage("its only line is an array, which may be one input or many")
                .help("add --format json to make a run of each item, or --format jsonl to make one run")),
            (_, Some(table @ (Format::Csv | Format::Tsv))) => Ok(table),
            (b'[', _) if first.syntax == Syntax::TooLong => {
                Ok(if expects_lines { Format::Jsonl } else { Format::Json })
            }
            (b'{' | b'[', _) if first.syntax == Syntax::Unfinished && self.value_continues(&first)? => {
                if first.first_byte == b'[' { Ok(Format::Json) } else { Err(indented_json_error()) }
            }
            (b'[', _) if first.syntax == Syntax::Unfinished => Ok(Format::Jsonl),
            (b'{', _) | (_, Some(_)) => Ok(Format::Jsonl),
            (b'"', None) if is_json && !is_stream => self.strings_or_column(),
            _ if is_json => Ok(Format::Jsonl),
            _ => self.table_or_preamble(&first),
        }
    }

    /// Whether the JSON value that `line` leaves unfinished continues on the next lines. If not, `line` is a bad line
    /// in a file of JSON Lines.
    fn value_continues(&mut self, line: &Line) -> Result<bool> {
        let Some(next) = self.next_line()? else { return Ok(line.first_byte == b'[') };
        let ends_open = b"[{,".contains(&line.last_byte);
        if next.syntax != Syntax::Json {
            return Ok(ends_open || next.first_byte != b'{');
        }
        // A truncated line can end in a comma too, but then no later line closes or continues its value.
        Ok(ends_open && self.next_line()?.is_some_and(|third| b"]},".contains(&third.first_byte)))
    }

    /// Decides about a file that starts with a JSON string. A CSV file of one column looks the same while its cells are
    /// quoted, so a line that is not JSON makes the format unknown.
    fn strings_or_column(&mut self) -> Result<Format> {
        while let Some(line) = self.next_line()? {
            match line.syntax {
                Syntax::Other | Syntax::Unfinished => return Err(unknown_format_error()),
                Syntax::Json if line.first_byte == b'"' => {}
                _ => break,
            }
        }
        Ok(Format::Jsonl)
    }

    /// Decides about a file whose first line is not JSON. It is JSON Lines if an object or an array follows soon, and
    /// otherwise a table if a line has a delimiter.
    fn table_or_preamble(&mut self, first: &Line) -> Result<Format> {
        let mut has_delimiter = first.has_delimiter;
        for _ in 0..MAX_PREAMBLE_LINES {
            match self.next_line()? {
                Some(line) if line.syntax == Syntax::Json && b"{[".contains(&line.first_byte) => {
                    return Ok(Format::Jsonl);
                }
                Some(line) => has_delimiter |= line.has_delimiter,
                None => break,
            }
        }
        if has_delimiter { Ok(Format::Csv) } else { Err(unknown_format_error()) }
    }

    /// Reads the next line that is not blank.
    fn next_line(&mut self) -> Result<Option<Line>> {
        loop {
            let start = self.bytes.len();
            let room = self.limit - start as u64;
            let read = (&mut self.reader).take(room).read_until(b'\n', &mut self.bytes).map_err(read_error)?;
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
            return Ok(Some(Line {
                first_byte: first,
                last_byte: last,
                length: text.len(),
                syntax,
                has_delimiter: has_delimiter(text),
            }));
        }
    }
}

fn has_delimiter(line: &[u8]) -> bool {
    line.iter().any(|byte| DELIMITERS.contains(byte))
}

pub(super) fn indented_json_error() -> Error {
    Error::usage("it is indented JSON, but neither JSON Lines nor one array")
        .help("write one input a line; `jq -c .` does that for objects, and `jq -c '.items[]'` for an array in one")
}

fn unknown_format_error() -> Error {
    Error::usage("it is not JSON Lines, and may or may not be a table of one column")
        .help("add --format csv if its first line names a column, or --format jsonl")
}
