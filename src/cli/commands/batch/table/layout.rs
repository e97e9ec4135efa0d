//! Finds a table's delimiter and header from its first rows.

use std::io::Read;

use super::DELIMITERS;
use super::columns::{is_name_of, named_fields};
use super::records::{Record, Records, refusal};
use crate::cli::commands::batch::options::{self, Format, Options, Quotes};
use crate::cli::commands::batch::source::{Stored, unreadable};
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
    /// Whether text stands above the header.
    pub has_title: bool,
}

/// The first rows, as one delimiter cuts them.
struct Sample {
    delimiter: u8,
    rows: Vec<Record>,
    /// What ended it early.
    error: Option<Error>,
}

impl Layout {
    pub fn find(file: &Stored, format: Format, options: &Options, contracts: &[Fields], longest: u64) -> Result<Self> {
        let declared = declared_delimiter(file)?;
        let first_line = options.header_row.unwrap_or(1).max(1 + usize::from(declared.is_some()));
        let sample = |delimiter| {
            Ok(Sample::new(Records::new(file.read()?, delimiter, options.quotes, first_line, longest)?, delimiter))
        };
        let Sample { delimiter, mut rows, error } = match options.delimiter.or(declared) {
            Some(delimiter) => sample(delimiter)?,
            None => {
                let mut samples = DELIMITERS.into_iter().map(sample).collect::<Result<Vec<_>>>()?;
                let usual = if format == Format::Tsv { b'\t' } else { b',' };
                samples.swap_remove(choose(&samples, usual, options.header_row.is_some_and(|line| line > 0))?)
            }
        };
        if let Some(error) = error {
            return Err(error);
        }
        let place = match options.header_row {
            Some(0) => None,
            Some(line) if rows.first().is_some_and(|row| row.line == line) => Some(0),
            Some(line) => return Err(refusal(line, "it names no columns", "give --header-row the line that does")),
            None if rows.is_empty() => None,
            None => Some(header_by_contract(&rows, contracts)?.map_or_else(|| header_by_looks(&rows), Ok)?),
        };
        let has_title = place.is_some_and(|place| place > 0);
        Ok(Self { delimiter, quotes: options.quotes, header: place.map(|place| rows.swap_remove(place)), has_title })
    }
}

/// Excel reads a first line such as `sep=;` as naming the delimiter.
pub(super) fn declared_delimiter(file: &Stored) -> Result<Option<u8>> {
    let mut head = Vec::new();
    file.read()?.take(256).read_to_end(&mut head).map_err(unreadable)?;
    let head = String::from_utf8_lossy(&head).to_lowercase();
    let line = head.split(['\r', '\n']).next().unwrap_or_default().trim_matches('"');
    Ok(line.strip_prefix("sep=").and_then(|mark| options::delimiter(mark).ok()))
}

impl Sample {
    fn new(mut records: Records, delimiter: u8) -> Self {
        let (mut sample, mut size) = (Self { delimiter, rows: Vec::new(), error: None }, 0);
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
        let like = |row: &Record| self.rows.iter().filter(|other| other.cells.len() == row.cells.len()).count();
        let commonest = self.rows.iter().map(|row| (like(row), row.cells.len())).max();
        commonest.filter(|(_, width)| *width > 1).map_or(0, |(count, _)| count)
    }

    fn splits_first_row(&self) -> bool {
        self.rows.first().is_some_and(|row| row.cells.len() > 1)
    }
}

/// The sample whose delimiter cuts the most rows alike.
fn choose(samples: &[Sample], usual: u8, starts_at_header: bool) -> Result<usize> {
    let fit = |sample: &Sample| match sample.splits_first_row() {
        false if starts_at_header => (0, false),
        splits => (sample.regular_rows(), splits),
    };
    let best = samples.iter().map(fit).max().unwrap_or_default();
    let default = samples.iter().position(|sample| sample.delimiter == usual).unwrap_or_default();
    // Cells seldom hold tabs, so a .tsv file that has them is believed.
    if best == (0, false) || (usual == b'\t' && fit(&samples[default]) != (0, false)) {
        return Ok(default);
    }
    let fitting: Vec<_> = (0..samples.len()).filter(|place| fit(&samples[*place]) == best).collect();
    if let [a, b, ..] = fitting[..] {
        let line = samples[a].rows[0].line;
        let [a, b] = [a, b].map(|place| super::shown(samples[place].delimiter));
        let cause = format!("its cells may be separated by {a} or by {b}");
        return Err(refusal(line, &cause, &format!("add --delimiter {a} or --delimiter {b}")));
    }
    Ok(fitting[0])
}

/// The first row that names the most fields, if that cannot be chance.
fn header_by_contract(rows: &[Record], contracts: &[Fields]) -> Result<Option<usize>> {
    let evidence = |place: usize, fields: &Fields| {
        let (row, required) = (&rows[place], fields.required());
        let is_complete = required.iter().all(|field| row.filled().any(|cell| is_name_of(cell, field)));
        let named = named_fields(row, fields);
        (named > 1 || (named == 1 && is_complete && (place == 0 || !required.is_empty()))).then_some(named)
    };
    let named = |place: usize| contracts.iter().filter_map(|fields| evidence(place, fields)).max();
    let candidates = (0..rows.len()).rev().filter_map(|place| Some((place, named(place)?)));
    let Some((best, _)) = candidates.max_by_key(|(_, named)| *named) else { return Ok(None) };
    // A row of data may name fields too. What is left out above it must look like a title, and not like a table.
    let is_rival = |place: &usize| {
        let is_as_full = rows[*place].filled().count() >= rows[best].filled().count().max(2);
        let is_set_off = rows[place + 1..=best].iter().any(|row| row.follows_empty_row);
        is_as_full && (!is_set_off || named(*place).is_some())
    };
    match (0..best).find(is_rival).map(|place| rows[place].line) {
        Some(line) => {
            let cause = format!("the header may be line {line} or line {}", rows[best].line);
            Err(refusal(line, &cause, "name the header's line with --header-row"))
        }
        None => Ok(Some(best)),
    }
}

/// The first row with several cells in use. Rows of one cell above it are a title.
fn header_by_looks(rows: &[Record]) -> Result<usize> {
    let place = rows.iter().position(|row| row.filled().count() > 1).unwrap_or(0);
    let (first, header, below) = (&rows[0], &rows[place], &rows[place + 1..]);
    let doubt = |cause: String| {
        let remedy = "name the header's line with --header-row, or add a line of column names; for a table of one \
                      column, also name a --delimiter that its cells do not hold";
        Err(refusal(first.line, &cause, remedy))
    };
    if let Some(cell) = header.filled().find(|cell| is_value(cell)) {
        return doubt(format!("{} on line {} does not look like the name of a column", quote(cell), header.line));
    }
    let stands_apart =
        below.first().is_some_and(|row| row.follows_empty_row) && !below[1..].iter().any(|row| row.follows_empty_row);
    if header.filled().count() == 1 {
        let is_sentence = header.filled().any(|cell| cell.split_whitespace().count() > 3);
        if stands_apart || is_sentence {
            return doubt("it may be the header, a title or the first input".to_owned());
        }
        return Ok(0);
    }
    // Details of an export, such as its author, are followed by an empty row and then by the real header.
    let is_header_like = |at: usize| is_over_digits(&below[at], &below[at + 1..]);
    if let Some(at) = (0..below.len()).find(|at| below[*at].follows_empty_row).filter(|at| is_header_like(*at)) {
        return doubt(format!("the header may be line {} or line {}", header.line, below[at].line));
    }
    let is_padded_title = first.cells.len() > 2 && first.filled().any(|cell| cell.contains(' '));
    let is_set_off = rows[1..=place].iter().any(|row| row.follows_empty_row);
    if place > 0 && !is_set_off && !is_padded_title && !is_over_digits(header, below) {
        return doubt(format!("it may be the header, or a title above the header on line {}", header.line));
    }
    Ok(place)
}

/// A number, a date, an address or the label of a detail.
fn is_value(cell: &str) -> bool {
    let is_numeric = cell.contains(|c: char| c.is_ascii_digit()) && !cell.contains(char::is_alphabetic);
    let is_address = cell.contains("://") || cell.split_once('@').is_some_and(|(_, host)| host.contains('.'));
    is_numeric || is_address || cell.ends_with(':')
}

/// Whether a row has only names, and one with no digit stands over a column in which every cell has some.
fn is_over_digits(row: &Record, below: &[Record]) -> bool {
    let has_digit = |cell: &String| cell.contains(|c: char| c.is_ascii_digit());
    let heads = |(column, name): (usize, &String)| {
        !name.trim().is_empty()
            && !has_digit(name)
            && below.iter().all(|row| row.cells.get(column).is_some_and(has_digit))
    };
    !below.is_empty() && !row.filled().any(is_value) && row.cells.iter().enumerate().any(heads)
}
