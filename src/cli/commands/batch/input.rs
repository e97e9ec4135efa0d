//! A batch's file as a series of inputs. All but JSON Lines from a stream is checked whole before the first is given.

use std::io::{Cursor, Read};
use std::path::Path;

use serde_json::{Map, Value};

use super::array::{self, Array};
use super::format::Head;
use super::lines;
use super::options::{Format, Options};
use super::source::Source;
use super::table::Table;
use crate::contract::AcceptedVersions;
use crate::error::{Error, Result};
use crate::json::{self, ParseError};
use crate::text::{Undecodable, decode};

pub(super) struct Input {
    pub items: Box<dyn Iterator<Item = Item> + Send>,
    pub total: Option<usize>,
    /// The delimiter and the names of the columns, if it is a table.
    pub table: Option<(u8, Vec<String>)>,
    /// What was taken for granted, for the user to see.
    pub notes: Vec<String>,
}

pub(super) struct Item {
    /// From 1: the line on which it starts, or its place in an array.
    pub line: usize,
    pub content: Content,
    /// A table's row as it was written, by the names of its columns.
    pub cells: Option<Map<String, Value>>,
}

/// An input is kept as text until its turn comes, which takes less memory.
pub(super) enum Content {
    /// A line of JSON Lines, not yet decoded.
    Line(Vec<u8>),
    Json(Vec<u8>),
    Invalid(String),
}

impl Input {
    /// `longest` is the most bytes that one input may have.
    pub fn open(path: &Path, options: &Options, accepts: &AcceptedVersions, longest: u64) -> Result<Self> {
        let (format, source) = find_format(Source::open(path, options.encoding)?, path, options, longest)?;
        let input = |items, total| Self { items, total, table: None, notes: Vec::new() };
        let mut file = match source {
            Source::Stream(stream) if format == Format::Jsonl => {
                return Ok(input(Box::new(lines::items(stream, longest)), None));
            }
            source => source.store()?,
        };
        if format == Format::Jsonl {
            let total = lines::check(&file, longest)?;
            return Ok(input(Box::new(lines::items(file.read()?, longest)), Some(total)));
        }
        let is_legacy = file.settle_encoding()?;
        let mut input = if format == Format::Json {
            let total = array::check(file.read()?, longest)?;
            let mut array = Array::new(file.read()?, longest);
            input(until_broken(move || array.next_item()), Some(total))
        } else {
            let table = Table::check(&file, format, options, accepts, longest)?;
            let (total, notes, shape) =
                (table.total, Vec::from_iter(table.describe()), (table.delimiter(), table.names()));
            let mut rows = table.rows(&file)?;
            let items = until_broken(move || rows.next().map(|record| record.map(|record| table.item(record))));
            Self { items, total: Some(total), table: Some(shape), notes }
        };
        if is_legacy {
            input
                .notes
                .push("The file is not UTF-8, so it is read as Windows-1252; --encoding names another.".to_owned());
        }
        Ok(input)
    }
}

fn find_format(source: Source, path: &Path, options: &Options, longest: u64) -> Result<(Format, Source)> {
    let extension = Format::of_extension(path);
    let describes_table = options.delimiter.is_some() || options.header_row.is_some();
    match (options.format, source) {
        (Some(Format::Json | Format::Jsonl), _) if describes_table => {
            Err(Error::usage("--delimiter and --header-row are for tables")
                .help("leave them out, or leave out --format"))
        }
        (Some(format), source) => Ok((format, source)),
        (None, source) if describes_table => {
            Ok((extension.filter(|it| *it == Format::Tsv).unwrap_or(Format::Csv), source))
        }
        (None, Source::File(file)) => {
            Ok((Head::new(file.read()?, longest).format(extension, false)?, Source::File(file)))
        }
        (None, Source::Stream(stream)) => {
            let mut head = Head::new(stream, longest);
            let format = head.format(extension, true)?;
            Ok((format, Source::Stream(Box::new(Cursor::new(head.bytes).chain(head.reader)))))
        }
    }
}

/// A file that has been checked can still fail to be read, if it is changed meanwhile.
fn until_broken(
    mut next: impl FnMut() -> Result<Option<Item>> + Send + 'static,
) -> Box<dyn Iterator<Item = Item> + Send> {
    let (mut line, mut is_broken) = (0, false);
    Box::new(std::iter::from_fn(move || {
        if is_broken {
            return None;
        }
        let item = next().unwrap_or_else(|error| {
            is_broken = true;
            let content = Content::Invalid(format!("cannot read on: {}", error.message()));
            Some(Item { line: line + 1, content, cells: None })
        })?;
        line = item.line;
        Some(item)
    }))
}

impl Item {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        let cells = self.cells.iter().flatten().map(|(name, cell)| name.len() + cell.as_str().map_or(0, str::len));
        self.content.bytes().len() + cells.sum::<usize>()
    }

    /// The input, or what is wrong with it.
    pub fn parse(&self) -> Result<Value, String> {
        let line = match &self.content {
            Content::Invalid(why) => return Err(why.clone()),
            Content::Json(text) => return json::parse(text).map_err(|error| error.to_string()),
            Content::Line(line) => decode(line).map_err(|why| match why {
                Undecodable::Binary | Undecodable::Zero { .. } => "the line is not text".to_owned(),
                why => format!("{why}; {}", why.remedy()),
            })?,
        };
        json::parse(line.trim_end()).map_err(|error| match error {
            ParseError::LossyValue(unkept) => unkept.to_string(),
            // Decoding has made a line feed of each carriage return.
            _ if line.trim_end().contains('\n') => "lines end in CR alone; save the file with LF or CRLF".to_owned(),
            ParseError::Invalid(error) => format!(
                "not valid JSON at column {}: {}; each line must hold one JSON value",
                error.column(),
                without_position(&error)
            ),
        })
    }

    /// What stands beside its result, as JSON text: its cells, or its input, or the text that is no input.
    pub fn shown(self, parsed: &Result<Value, String>) -> String {
        match (self.cells, parsed) {
            (Some(cells), _) => Value::Object(cells).to_string(),
            (None, Ok(input)) => input.to_string(),
            (None, Err(_)) => Value::from(String::from_utf8_lossy(self.content.bytes().trim_ascii())).to_string(),
        }
    }
}

impl Content {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Line(bytes) | Self::Json(bytes) => bytes,
            Self::Invalid(_) => &[],
        }
    }
}

/// The parser counts lines from the start of one input, not of the file.
pub(super) fn without_position(error: &serde_json::Error) -> String {
    let position = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&position).to_owned()
}
