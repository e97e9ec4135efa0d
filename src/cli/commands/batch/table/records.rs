//! Cuts CSV into records.
//!
//! The `csv` crate reads any bytes as some table: it joins rows at a quote that is not closed, without a word and
//! without a limit. So reading is done here, and only writing there.

use std::io::BufRead;

use crate::cli::commands::batch::options::Quotes;
use crate::cli::commands::batch::source::{Reader, unreadable};
use crate::error::{Error, Result};

/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 16_384;
const QUOTING: &str = "put the whole cell in quotes and double each quote inside it; or add --quotes text if no cell \
                       is enclosed in quotes; or name another --delimiter";

pub(in crate::cli::commands::batch) struct Record {
    /// The line on which it starts.
    pub line: usize,
    pub cells: Vec<String>,
    pub follows_empty_row: bool,
}

impl Record {
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| cell.trim()).filter(|cell| !cell.is_empty())
    }
}

pub(in crate::cli::commands::batch) struct Records {
    source: Reader,
    delimiter: u8,
    quotes: Option<Quotes>,
    longest: u64,
    /// Whether the spaces that start a cell belong to the delimiter.
    pub skips_spaces: bool,
    line: usize,
    /// The bytes read of the current record.
    size: u64,
}

impl Records {
    /// Starts at `line`. What stands above it need not be CSV.
    pub fn new(source: Reader, delimiter: u8, quotes: Option<Quotes>, line: usize, longest: u64) -> Result<Self> {
        let mut records = Self { source, delimiter, quotes, longest, skips_spaces: false, line: 1, size: 0 };
        while records.line < line && records.take()?.is_some() {}
        Ok(records)
    }

    /// The next record that has something in it.
    pub fn next(&mut self) -> Result<Option<Record>> {
        let mut follows_empty_row = false;
        while self.peek()?.is_some() {
            let record = Record { line: self.line, cells: self.cells()?, follows_empty_row };
            if record.filled().next().is_some() {
                return Ok(Some(record));
            }
            follows_empty_row = true;
        }
        Ok(None)
    }

    fn cells(&mut self) -> Result<Vec<String>> {
        let (line, mut cells) = (self.line, Vec::new());
        self.size = 0;
        loop {
            let cell = String::from_utf8(self.cell(line)?);
            cells.push(cell.map_err(|_| refusal(line, "it is not UTF-8", "save the file as UTF-8"))?);
            if cells.len() > MAX_COLUMNS {
                return Err(refusal(line, &format!("it has more than {MAX_COLUMNS} cells"), "name another --format"));
            }
            match self.take()? {
                Some(byte) if byte == self.delimiter => {}
                Some(b'\r') if self.peek()? == Some(b'\n') => return self.take().map(|_| cells),
                _ => return Ok(cells),
            }
        }
    }

    /// Stops before the delimiter or the line end.
    fn cell(&mut self, line: usize) -> Result<Vec<u8>> {
        let (mut cell, delimiter) = (Vec::new(), self.delimiter);
        self.copy_until(&mut cell, line, |bytes| bytes.iter().position(|byte| *byte != b' '))?;
        let is_quoted = self.quotes != Some(Quotes::Text) && self.peek()? == Some(b'"');
        if is_quoted || self.skips_spaces {
            cell.clear();
        }
        let opened = self.line;
        if is_quoted {
            self.quoted(&mut cell)?;
        }
        let length = cell.len();
        self.copy_until(&mut cell, line, |bytes| memchr::memchr3(delimiter, b'\r', b'\n', bytes))?;
        if is_quoted && !cell.split_off(length).trim_ascii().is_empty() {
            let cause =
                format!("a quote opens a cell, and text follows the quote that closes it on line {}", self.line);
            return Err(refusal(opened, &cause, QUOTING));
        }
        // Many programs write TSV with no quoting, and then two stray quotes would join the rows between them.
        if delimiter == b'\t' && self.quotes.is_none() && self.line > opened && cell.contains(&b'\t') {
            let cause =
                format!("its quote and that on line {} may enclose one cell, or be text in two rows", self.line);
            return Err(refusal(opened, &cause, "add --quotes enclose or --quotes text"));
        }
        Ok(cell)
    }

    fn quoted(&mut self, cell: &mut Vec<u8>) -> Result<()> {
        let opened = self.line;
        self.take()?;
        loop {
            self.copy_until(cell, opened, |bytes| memchr::memchr3(b'"', b'\r', b'\n', bytes))?;
            match self.take()? {
                None => return Err(refusal(opened, "a quote is never closed", QUOTING)),
                Some(b'"') if self.peek()? != Some(b'"') => return Ok(()),
                Some(b'"') => cell.extend(self.take()?),
                Some(line_end) => cell.push(line_end),
            }
        }
    }

    /// Copies up to the place that `find` gives, which must be before any line end.
    fn copy_until(&mut self, cell: &mut Vec<u8>, line: usize, find: impl Fn(&[u8]) -> Option<usize>) -> Result<()> {
        loop {
            let bytes = self.source.fill_buf().map_err(unreadable)?;
            let end = find(bytes);
            let length = end.unwrap_or(bytes.len());
            cell.extend_from_slice(&bytes[..length]);
            self.source.consume(length);
            self.size += length as u64;
            if self.size > self.longest {
                let cause = "the row is longer than `limits.payload`, perhaps because a quote is never closed";
                return Err(refusal(line, cause, "close the quote, shorten the row or raise the limit"));
            }
            if end.is_some() || length == 0 {
                return Ok(());
            }
        }
    }

    fn peek(&mut self) -> Result<Option<u8>> {
        Ok(self.source.fill_buf().map_err(unreadable)?.first().copied())
    }

    fn take(&mut self) -> Result<Option<u8>> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.source.consume(1);
        self.size += 1;
        if byte == b'\n' || (byte == b'\r' && self.peek()? != Some(b'\n')) {
            self.line += 1;
        }
        Ok(Some(byte))
    }
}

pub(super) fn refusal(line: usize, cause: &str, remedy: &str) -> Error {
    Error::usage(format!("line {line}: {cause}")).help(remedy)
}
