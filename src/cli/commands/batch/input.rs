//! Opens a batch's file as a series of items.
//!
//! The whole file is checked before the first item is returned, so that a file that would be misread starts no run. The
//! one exception is JSON Lines from a stream, whose lines are run as they arrive.

use std::io::{Cursor, Read};
use std::path::Path;

use super::array::{self, ArrayReader};
use super::format::FormatDetector;
use super::item::{Content, Item};
use super::lines;
use super::options::{Format, Options};
use super::source::Source;
use super::table::Table;
use crate::contract::AcceptedVersions;
use crate::error::{Error, Result};

/// A batch's file, opened and checked.
pub(super) struct Input {
    pub items: Box<dyn Iterator<Item = Item> + Send>,
    /// The number of items. `None` for JSON Lines from a stream.
    pub total: Option<usize>,
    /// `None` if the file is not a table.
    pub table: Option<TableShape>,
    /// Notes for the user on what was assumed about the file.
    pub notes: Vec<String>,
}

/// What a table of results copies from an input that is a table.
#[derive(Default)]
pub(super) struct TableShape {
    pub delimiter: u8,
    pub column_names: Vec<String>,
}

impl Input {
    /// `max_bytes` is the largest size that one input may have.
    pub fn open(path: &Path, options: &Options, accepts: &AcceptedVersions, max_bytes: u64) -> Result<Self> {
        let (format, source) = find_format(Source::open(path, options.encoding)?, path, options, max_bytes)?;
        let input = |items, total| Self { items, total, table: None, notes: Vec::new() };
        let mut file = match source {
            Source::Stream(stream) if format == Format::Jsonl => {
                return Ok(input(Box::new(lines::items(stream, max_bytes)), None));
            }
            source => source.store()?,
        };
        if format == Format::Jsonl {
            let total = lines::check(&file, max_bytes)?;
            return Ok(input(Box::new(lines::items(file.read()?, max_bytes)), Some(total)));
        }
        let is_windows_1252 = file.detect_encoding()?;
        let mut input = if format == Format::Json {
            let total = array::check(file.read()?, max_bytes)?;
            let mut array = ArrayReader::new(file.read()?, max_bytes);
            input(items_until_error(move || array.next_item()), Some(total))
        } else {
            let table = Table::check(&file, format, options, accepts, max_bytes)?;
            let total = table.total;
            let notes = Vec::from_iter(table.describe_header());
            let shape = TableShape { delimiter: table.delimiter(), column_names: table.column_names() };
            let mut rows = table.rows(&file)?;
            let items = items_until_error(move || Ok(rows.next()?.map(|record| table.item(record))));
            Self { items, total: Some(total), table: Some(shape), notes }
        };
        if is_windows_1252 {
            input
                .notes
                .push("The file is not UTF-8, so it is read as Windows-1252; --encoding names another.".to_owned());
        }
        Ok(input)
    }
}

/// Decides the format from the options, or else from the extension and the first lines. The source that it returns
/// starts at the beginning again.
fn find_format(source: Source, path: &Path, options: &Options, max_bytes: u64) -> Result<(Format, Source)> {
    let extension = Format::from_extension(path);
    let describes_table = options.delimiter.is_some() || options.header_row.is_some();
    match (options.format, source) {
        (Some(Format::Json | Format::Jsonl), _) if describes_table => {
            Err(Error::usage("--delimiter and --header-row are for tables")
                .help("leave them out, or leave out --format"))
        }
        (Some(format), source) => Ok((format, source)),
        (None, source) if describes_table => {
            Ok((extension.filter(|format| *format == Format::Tsv).unwrap_or(Format::Csv), source))
        }
        (None, Source::File(file)) => {
            Ok((FormatDetector::new(file.read()?, max_bytes).detect(extension, false)?, Source::File(file)))
        }
        (None, Source::Stream(stream)) => {
            let mut detector = FormatDetector::new(stream, max_bytes);
            let format = detector.detect(extension, true)?;
            Ok((format, Source::Stream(Box::new(Cursor::new(detector.bytes).chain(detector.reader)))))
        }
    }
}

/// Turns a read error into a last, invalid item. A file that has been checked can still fail to be read, if it has
/// changed since.
fn items_until_error(
    mut next: impl FnMut() -> Result<Option<Item>> + Send + 'static,
) -> Box<dyn Iterator<Item = Item> + Send> {
    let mut line = 0;
    let mut has_failed = false;
    Box::new(std::iter::from_fn(move || {
        if has_failed {
            return None;
        }
        let item = next().unwrap_or_else(|error| {
            has_failed = true;
            let content = Content::Invalid(format!("cannot read on: {}", error.message()));
            Some(Item { line: line + 1, content, cells: None })
        })?;
        line = item.line;
        Some(item)
    }))
}
