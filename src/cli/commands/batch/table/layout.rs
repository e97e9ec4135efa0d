//! Finds a table's delimiter and header from its first rows.

use std::io::Read;

use super::columns::{is_name_of, named_fields};
use super::delimiter::{DELIMITERS, delimiter_name};
use super::records::{Record, RecordReader, line_error};
use crate::cli::commands::batch::options::{self, Format, Options, Quotes};
use crate::cli::commands::batch::source::{StoredFile, read_error};
use crate::contract::Fields;
use crate::error::{Error, Result};
use crate::json::quote;

const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;

pub(super) struct Layout {
    pub delimiter: u8,
    pub quotes: Option<Quotes>,
    /// `None` for a file with nothing in it, and for a list with no header.
    pub header: Option<Record>,
    /// Whether there is text above the header.
    pub has_title: bool,
}

/// The first rows of a file, as one delimiter splits them.
struct Sample {
    delimiter: u8,
    rows: Vec<Record>,
    /// The error that ended the sample early, if any.
    error: Option<Error>,
}

impl Layout {
    pub fn find(
        file: &StoredFile,
        format: Format,
        options: &Options,
        contracts: &[Fields],
        max_bytes: u64,
    ) -> Result<Self> {
        let declared = declared_delimiter(file)?;
        let first_line = options.header_row.unwrap_or(1).max(1 + usize::from(declared.is_some()));
        let sample = |delimiter| {
            Ok(Sample::new(
                RecordReader::new(file.read()?, delimiter, options.quotes, first_line, max_bytes)?,
                delimiter,
            ))
        };
        let Sample { delimiter, mut rows, error } = match options.delimiter.or(declared) {
            Some(delimiter) => sample(delimiter)?,
            None => {
                let mut samples = DELIMITERS.into_iter().map(sample).collect::<Result<Vec<_>>>()?;
                let usual = if format == Format::Tsv { b'\t' } else { b',' };
                samples.swap_remove(choose_sample(&samples, usual, options.header_row.is_some_and(|line| line > 0))?)
            }
        };
        if let Some(error) = error {
            return Err(error);
        }
        let index = match options.header_row {
            Some(0) => None,
            Some(line) if rows.first().is_some_and(|row| row.line == line) => Some(0),
            Some(line) => return Err(line_error(line, "it names no columns", "give --header-row the line that does")),
            None if rows.is_empty() => None,
            None => match header_by_contract(&rows, contracts)? {
                Some(index) => Some(index),
                None => Some(header_by_appearance(&rows)?),
            },
        };
        let has_title = index.is_some_and(|index| index > 0);
        Ok(Self { delimiter, quotes: options.quotes, header: index.map(|index| rows.swap_remove(index)), has_title })
    }
}

/// Returns the delimiter that a first line such as `sep=;` declares, which is a convention of Excel.
pub(super) fn declared_delimiter(file: &StoredFile) -> Result<Option<u8>> {
    let mut head = Vec::new();
    file.read()?.take(256).read_to_end(&mut head).map_err(read_error)?;
    let head = String::from_utf8_lossy(&head).to_lowercase();
    let line = head.split(['\r', '\n']).next().unwrap_or_default().trim_matches('"');
    Ok(line.strip_prefix("sep=").and_then(|mark| options::parse_delimiter(mark).ok()))
}

impl Sample {
    fn new(mut records: RecordReader, delimiter: u8) -> Self {
        let mut sample = Self { delimiter, rows: Vec::new(), error: None };
        let mut size = 0;
        while sample.rows.len() < SAMPLE_ROWS && size < SAMPLE_BYTES && sample.error.is_none() {
            match records.next() {
                Ok(Some(row)) => {
                    size += row.cells.iter().map(|cell| cell.len() + size_of::<String>()).sum::<usize>();
                    sample.rows.push(row);
                }
                Ok(None) => break,
                Err(error) => sample.error = Some(error),
            }
        }
        sample
    }

    /// How many rows have the commonest number of cells, or 0 if that number is one.
    fn regular_rows(&self) -> usize {
        let count_same_width =
            |row: &Record| self.rows.iter().filter(|other| other.cells.len() == row.cells.len()).count();
        let commonest = self.rows.iter().map(|row| (count_same_width(row), row.cells.len())).max();
        commonest.filter(|(_, width)| *width > 1).map_or(0, |(count, _)| count)
    }

    fn splits_first_row(&self) -> bool {
        self.rows.first().is_some_and(|row| row.cells.len() > 1)
    }
}

/// How well a delimiter fits a file. The order of the fields is the order in which they are compared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    regular_rows: usize,
    splits_first_row: bool,
}

impl Fit {
    const NONE: Self = Self { regular_rows: 0, splits_first_row: false };
}

/// Returns the index of the sample whose delimiter splits the most rows into the same number of cells. If no delimiter
/// splits anything, it chooses `usual`. A tie is an error.
fn choose_sample(samples: &[Sample], usual: u8, starts_at_header: bool) -> Result<usize> {
    let fit = |sample: &Sample| {
        let splits_first_row = sample.splits_first_row();
        if starts_at_header && !splits_first_row {
            return Fit::NONE;
        }
        Fit { regular_rows: sample.regular_rows(), splits_first_row }
    };
    let best = samples.iter().map(fit).max().unwrap_or(Fit::NONE);
    let default = samples.iter().position(|sample| sample.delimiter == usual).unwrap_or_default();
    // Cells seldom hold tabs, so if tabs split a TSV file at all, they are its delimiter.
    if best == Fit::NONE || (usual == b'\t' && fit(&samples[default]) != Fit::NONE) {
        return Ok(default);
    }
    let fitting: Vec<_> = (0..samples.len()).filter(|index| fit(&samples[*index]) == best).collect();
    if let [a, b, ..] = fitting[..] {
        let line = samples[a].rows[0].line;
        let [a, b] = [a, b].map(|index| delimiter_name(samples[index].delimiter));
        let cause = format!("its cells may be separated by {a} or by {b}");
        return Err(line_error(line, &cause, &format!("add --delimiter {a} or --delimiter {b}")));
    }
    Ok(fitting[0])
}

/// Finds the header as the first row that names the most fields of a contract. Returns `None` if no row names enough of
/// them to rule out chance.
fn header_by_contract(rows: &[Record], contracts: &[Fields]) -> Result<Option<usize>> {
    let evidence = |index: usize, fields: &Fields| {
        let row = &rows[index];
        let required = fields.required();
        let is_complete = required.iter().all(|field| row.filled_cells().any(|cell| is_name_of(cell, field)));
        let named = named_fields(row, fields);
        (named > 1 || (named == 1 && is_complete && (index == 0 || !required.is_empty()))).then_some(named)
    };
    let named = |index: usize| contracts.iter().filter_map(|fields| evidence(index, fields)).max();
    let candidates = (0..rows.len()).rev().filter_map(|index| Some((index, named(index)?)));
    let Some((best, _)) = candidates.max_by_key(|(_, named)| *named) else { return Ok(None) };
    // A row of data may name fields too. So the rows above the header, which are left out, must look like a title and
    // not like a table.
    let may_be_header = |index: &usize| {
        let is_as_full = rows[*index].filled_cells().count() >= rows[best].filled_cells().count().max(2);
        let is_separated = rows[index + 1..=best].iter().any(|row| row.follows_empty_row);
        is_as_full && (!is_separated || named(*index).is_some())
    };
    match (0..best).find(may_be_header).map(|index| rows[index].line) {
        Some(line) => {
            let cause = format!("the header may be line {line} or line {}", rows[best].line);
            Err(line_error(line, &cause, "name the header's line with --header-row"))
        }
        None => Ok(Some(best)),
    }
}

/// Finds the header as the first row with several filled cells, and takes any rows above it for a title. Refuses the
/// file if another row could be the header too.
fn header_by_appearance(rows: &[Record]) -> Result<usize> {
    let index = rows.iter().position(|row| row.filled_cells().count() > 1).unwrap_or(0);
    let first = &rows[0];
    let header = &rows[index];
    let below = &rows[index + 1..];
    let ambiguous = |cause: String| {
        let remedy = "name the header's line with --header-row, or add a line of column names; for a table of one \
                      column, also name a --delimiter that its cells do not hold";
        Err(line_error(first.line, &cause, remedy))
    };
    if let Some(cell) = header.filled_cells().find(|cell| looks_like_value(cell)) {
        return ambiguous(format!("{} on line {} does not look like the name of a column", quote(cell), header.line));
    }
    let stands_apart =
        below.first().is_some_and(|row| row.follows_empty_row) && !below[1..].iter().any(|row| row.follows_empty_row);
    if header.filled_cells().count() == 1 {
        let is_sentence = header.filled_cells().any(|cell| cell.split_whitespace().count() > 3);
        if stands_apart || is_sentence {
            return ambiguous("it may be the header, a title or the first input".to_owned());
        }
        return Ok(0);
    }
    // Details of an export, such as its author, are followed by an empty row and then by the real header.
    let is_header_like = |at: usize| heads_column_of_digits(&below[at], &below[at + 1..]);
    if let Some(at) = (0..below.len()).find(|at| below[*at].follows_empty_row).filter(|at| is_header_like(*at)) {
        return ambiguous(format!("the header may be line {} or line {}", header.line, below[at].line));
    }
    let is_padded_title = first.cells.len() > 2 && first.filled_cells().any(|cell| cell.contains(' '));
    let is_separated = rows[1..=index].iter().any(|row| row.follows_empty_row);
    if index > 0 && !is_separated && !is_padded_title && !heads_column_of_digits(header, below) {
        return ambiguous(format!("it may be the header, or a title above the header on line {}", header.line));
    }
    Ok(index)
}

/// Whether a cell is unlikely to name a column: it is a number, a date, a URL, an email address, or a label that ends
/// in a colon.
fn looks_like_value(cell: &str) -> bool {
    let is_numeric = cell.contains(|c: char| c.is_ascii_digit()) && !cell.contains(char::is_alphabetic);
    let is_address = cell.contains("://") || cell.split_once('@').is_some_and(|(_, host)| host.contains('.'));
    is_numeric || is_address || cell.ends_with(':')
}

/// Whether a row has only names, and one of them has no digit while every cell below it has one. That is good evidence
/// of a header.
fn heads_column_of_digits(row: &Record, below: &[Record]) -> bool {
    let has_digit = |cell: &String| cell.contains(|c: char| c.is_ascii_digit());
    let heads_digits = |(column, name): (usize, &String)| {
        !name.trim().is_empty()
            && !has_digit(name)
            && below.iter().all(|row| row.cells.get(column).is_some_and(has_digit))
    };
    !below.is_empty() && !row.filled_cells().any(looks_like_value) && row.cells.iter().enumerate().any(heads_digits)
}
