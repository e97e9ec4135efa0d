//! CSV and TSV. A first pass settles all that is open, or refuses the file; the second makes an input of each row.

mod cell;
mod columns;
mod date;
mod layout;
mod number;
mod records;

use serde_json::{Map, Value};

use self::cell::Column;
use self::layout::Layout;
use self::records::{Record, Records, refusal};
use super::input::{Content, Item};
use super::options::{Format, Options};
use super::source::Stored;
use crate::contract::{AcceptedVersions, Fields};
use crate::error::Result;
use crate::json::quote;
use crate::text::clip;

pub(super) const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) struct Table {
    layout: Layout,
    columns: Vec<Column>,
    longest: u64,
    /// How many rows it has below the header.
    pub total: usize,
}

impl Table {
    pub fn check(
        file: &Stored,
        format: Format,
        options: &Options,
        accepts: &AcceptedVersions,
        longest: u64,
    ) -> Result<Self> {
        let contracts: Vec<_> = accepts.majors().filter_map(|contract| Fields::of(&contract.schema)).collect();
        let layout = Layout::find(file, format, options, &contracts, longest)?;
        let columns = match &layout.header {
            Some(header) => columns::of_header(header, &contracts)?,
            None if options.header_row.is_some() => columns::of_list(&contracts)?,
            None => Vec::new(),
        };
        let mut table = Self { layout, columns, longest, total: 0 };
        let (mut rows, mut first_width, mut last) = (table.rows(file)?, None, None);
        while let Some(row) = rows.next()? {
            table.check_shape(&row, *first_width.get_or_insert(row.cells.len()))?;
            for column in &mut table.columns {
                column.survey(row.line, &row.cells[column.place], options)?;
            }
            table.total += 1;
            last = Some(row);
        }
        if let Some(row) = last.filter(|row| table.total > 1 && is_total(row)) {
            return Err(refusal(
                row.line,
                "it looks like a row of totals",
                "delete it, or move it up if it is an input",
            ));
        }
        table.columns.iter_mut().try_for_each(|column| column.settle(options))?;
        Ok(table)
    }

    /// A cell too many or too few means that the others may stand in the wrong columns.
    fn check_shape(&self, row: &Record, first_width: usize) -> Result<()> {
        let header = self.layout.header.as_ref();
        let (width, expected) = (row.cells.len(), header.map_or(1, |header| header.cells.len()));
        let needed = self.columns.last().map_or(0, |column| column.place + 1);
        let is_named = |place| self.columns.binary_search_by_key(&place, |column| column.place).is_ok();
        let unnamed = (0..width).find(|place| !is_named(*place) && !row.cells[*place].trim().is_empty());
        let is_padded_alike = first_width > expected && width == first_width && unnamed.is_none();
        if width < needed || (width.max(first_width) > expected && !is_padded_alike) {
            let cause = match header {
                _ if width == expected => format!("it has {width} cells, but the rows above have {first_width}"),
                Some(header) => format!("it has {width} cells, but the header on line {} has {expected}", header.line),
                None => format!("it has {width} cells, but a list has one"),
            };
            let remedy = format!(
                "give each row a cell for each column, with quotes around any that holds {}; or name the --header-row \
                 or another --delimiter",
                shown(self.delimiter())
            );
            return Err(refusal(row.line, &cause, &remedy));
        }
        if let Some(place) = unnamed {
            let cause = format!("column {} holds {}, but has no name", place + 1, quote(&row.cells[place]));
            return Err(refusal(row.line, &cause, "name the column, or name the header's line with --header-row"));
        }
        if header.is_some_and(|header| header.filled().eq(row.filled())) && self.columns.len() > 1 {
            return Err(refusal(row.line, "it repeats the header", "delete the line"));
        }
        Ok(())
    }

    /// The rows below the header.
    pub fn rows(&self, file: &Stored) -> Result<Records> {
        let from = |line| Records::new(file.read()?, self.delimiter(), self.layout.quotes, line, self.longest);
        let Some(header) = &self.layout.header else {
            return from(1 + usize::from(layout::declared_delimiter(file)?.is_some()));
        };
        let mut rows = from(header.line)?;
        rows.next()?;
        rows.skips_spaces = header.cells.len() > 1 && header.cells[1..].iter().all(|name| name.starts_with(' '));
        Ok(rows)
    }

    pub fn item(&self, row: Record) -> Item {
        let cell = |column: &Column| row.cells.get(column.place).map_or("", String::as_str);
        let input = || {
            let mut object = Map::new();
            for column in &self.columns {
                match (&column.field, column.read(cell(column))?) {
                    (Some(field), value) => object.extend(value.map(|value| (field.clone(), value))),
                    (None, value) => return Ok(value.unwrap_or_default()),
                }
            }
            Ok(Value::Object(object))
        };
        let content = input().map_or_else(Content::Invalid, |input| Content::Json(input.to_string().into_bytes()));
        let cells = self.columns.iter().map(|column| (column.name.clone(), cell(column).into())).collect();
        Item { line: row.line, content, cells: Some(cells) }
    }

    pub fn delimiter(&self) -> u8 {
        self.layout.delimiter
    }

    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Says which line is not run because it was taken for the header.
    pub fn describe(&self) -> Option<String> {
        let header = self.layout.header.as_ref()?;
        let title = if self.layout.has_title { " What stands above it is left out." } else { "" };
        Some(format!("Line {} names the columns: {}.{title}", header.line, clip(&self.names().join(", "), 200)))
    }
}

fn is_total(row: &Record) -> bool {
    let mut cells = row.filled().peekable();
    let label = cells.next().unwrap_or_default().trim_end_matches(':').to_lowercase();
    ["total", "totals", "grand total", "sum"].contains(&label.as_str())
        && (cells.peek().is_some() || row.cells.len() > 1)
        && cells.all(|cell| !cell.contains(char::is_alphabetic))
}

/// A delimiter as it is typed after `--delimiter`.
fn shown(delimiter: u8) -> String {
    if delimiter == b'\t' { "tab".to_owned() } else { format!("'{}'", char::from(delimiter)) }
}
