//! Splits CSV text into records.
//!
//! The `csv` crate accepts any bytes as a table. After a quote that is never closed, it silently joins all the
//! remaining rows into one cell, of any size. So Muster reads CSV here, and uses that crate only for writing.

use std::io::BufRead;

use crate::cli::commands::batch::options::Quotes;
use crate::cli::commands::batch::source::{Reader, read_error};
use crate::error::{Error, Result};

/// The number of columns that a spreadsheet allows.
const MAX_COLUMNS: usize = 16_384;
const QUOTING_REMEDY: &str = "put the whole cell in quotes and double each quote inside it; or add --quotes text if no cell \
                       is enclosed in quotes; or name another --delimiter";

pub(in crate::cli::commands::batch) struct Record {
    /// The line on which the record starts.
    pub line: usize,
    pub cells: Vec<String>,
    pub follows_empty_row: bool,
}

impl Record {
    /// Returns the cell at `index`, or an empty one if the row is shorter.
    pub fn cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }

    /// Returns the cells that are not blank, trimmed.
    pub fn filled_cells(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| cell.trim()).filter(|cell| !cell.is_empty())
    }
}

pub(in crate::cli::commands::batch) struct RecordReader {
    source: Reader,
    delimiter: u8,
    quotes: Option<Quotes>,
    max_bytes: u64,
    /// Whether the spaces that start a cell belong to the delimiter.
    pub skips_spaces: bool,
    line: usize,
    /// How many bytes of the current record have been read.
    size: u64,
}

impl RecordReader {
    /// Starts at `line`. The text before that line need not be CSV.
    pub fn new(source: Reader, delimiter: u8, quotes: Option<Quotes>, line: usize, max_bytes: u64) -> Result<Self> {
        let mut records = Self { source, delimiter, quotes, max_bytes, skips_spaces: false, line: 1, size: 0 };
        while records.line < line && records.take()?.is_some() {}
        Ok(records)
    }

    /// Returns the next record that is not blank.
    pub fn next(&mut self) -> Result<Option<Record>> {
        let mut follows_empty_row = false;
        while self.peek()?.is_some() {
            let record = Record { line: self.line, cells: self.read_cells()?, follows_empty_row };
            if record.filled_cells().next().is_some() {
                return Ok(Some(record));
            }
            follows_empty_row = true;
        }
        Ok(None)
    }

    fn read_cells(&mut self) -> Result<Vec<String>> {
        let line = self.line;
        let mut cells = Vec::new();
        self.size = 0;
        loop {
            let cell = String::from_utf8(self.read_cell(line)?);
            cells.push(cell.map_err(|_| line_error(line, "it is not UTF-8", "save the file as UTF-8"))?);
            if cells.len() > MAX_COLUMNS {
                return Err(line_error(
                    line,
                    &format!("it has more than {MAX_COLUMNS} cells"),
                    "name another --format",
                ));
            }
            match self.take()? {
                Some(byte) if byte == self.delimiter => {}
                Some(b'\r') if self.peek()? == Some(b'\n') => return self.take().map(|_| cells),
                _ => return Ok(cells),
            }
        }
    }

    /// Reads a cell of the record that starts on `line`, and stops before the delimiter or the line end.
    fn read_cell(&mut self, line: usize) -> Result<Vec<u8>> {
        let mut cell = Vec::new();
        let delimiter = self.delimiter;
        self.copy_until(&mut cell, line, |bytes| bytes.iter().position(|byte| *byte != b' '))?;
        let is_quoted = self.quotes != Some(Quotes::Text) && self.peek()? == Some(b'"');
        if is_quoted || self.skips_spaces {
            cell.clear();
        }
        let opening_line = self.line;
        if is_quoted {
            self.read_quoted(&mut cell)?;
        }
        let length = cell.len();
        self.copy_until(&mut cell, line, |bytes| memchr::memchr3(delimiter, b'\r', b'\n', bytes))?;
        if is_quoted && !cell.split_off(length).trim_ascii().is_empty() {
            let cause =
                format!("a quote opens a cell, and text follows the quote that closes it on line {}", self.line);
            return Err(line_error(opening_line, &cause, QUOTING_REMEDY));
        }
        // Many programs write TSV with no quoting, and then two stray quotes would join the rows between them.
        if delimiter == b'\t' && self.quotes.is_none() && self.line > opening_line && cell.contains(&b'\t') {
            let cause =
                format!("its quote and that on line {} may enclose one cell, or be text in two rows", self.line);
            return Err(line_error(opening_line, &cause, "add --quotes enclose or --quotes text"));
        }
        Ok(cell)
    }

    fn read_quoted(&mut self, cell: &mut Vec<u8>) -> Result<()> {
        let opening_line = self.line;
        self.take()?;
        loop {
            self.copy_until(cell, opening_line, |bytes| memchr::memchr3(b'"', b'\r', b'\n', bytes))?;
            match self.take()? {
                None => return Err(line_error(opening_line, "a quote is never closed", QUOTING_REMEDY)),
                Some(b'"') if self.peek()? != Some(b'"') => return Ok(()),
                Some(b'"') => cell.extend(self.take()?),
                Some(line_end) => cell.push(line_end),
            }
        }
    }

    /// Copies bytes into `cell`, up to the position that `find` returns. Lines are not counted here, so `find` must
    /// stop at any line end.
    fn copy_until(&mut self, cell: &mut Vec<u8>, line: usize, find: impl Fn(&[u8]) -> Option<usize>) -> Result<()> {
        loop {
            let bytes = self.source.fill_buf().map_err(read_error)?;
            let end = find(bytes);
            let length = end.unwrap_or(bytes.len());
            cell.extend_from_slice(&bytes[..length]);
            self.source.consume(length);
            self.size += length as u64;
            if self.size > self.max_bytes {
                let cause = "the row is longer than `limits.payload`, perhaps because a quote is never closed";
                return Err(line_error(line, cause, "close the quote, shorten the row or raise the limit"));
            }
            if end.is_some() || length == 0 {
                return Ok(());
            }
        }
    }

    fn peek(&mut self) -> Result<Option<u8>> {
        Ok(self.source.fill_buf().map_err(read_error)?.first().copied())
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

/// Makes the error that refuses the whole file because of one line.
pub(super) fn line_error(line: usize, cause: &str, remedy: &str) -> Error {
    Error::usage(format!("line {line}: {cause}")).help(remedy)
}
