//! Reads CSV and TSV.
//!
//! `records` splits the text into rows of cells. `layout` finds the `delimiter` and the header, and `columns` matches
//! the header with the fields of the target's contract. `cell` converts each cell to its field's type, with the help of
//! `number` and `date`.

mod cell;
mod columns;
mod date;
mod delimiter;
mod layout;
mod number;
mod records;

use serde_json::{Map, Value};

use self::cell::Column;
pub(super) use self::delimiter::DELIMITERS;
use self::delimiter::delimiter_name;
use self::layout::Layout;
use self::records::{Record, RecordReader, line_error};
use super::item::{Content, Item};
use super::options::{Format, Options};
use super::source::StoredFile;
use crate::contract::{AcceptedVersions, Fields};
use crate::error::Result;
use crate::json::quote;
use crate::text::clip;

/// A table that has been checked. `check` makes a first pass over the whole file, which decides how to read it or
/// refuses it. In the second pass, `rows` reads the rows again, and `item` makes an input of each.
pub(super) struct Table {
    layout: Layout,
    columns: Vec<Column>,
    max_bytes: u64,
    /// How many rows it has below the header.
    pub total: usize,
}

impl Table {
    pub fn check(
        file: &StoredFile,
        format: Format,
        options: &Options,
        accepts: &AcceptedVersions,
        max_bytes: u64,
    ) -> Result<Self> {
        let contracts: Vec<_> = accepts.majors().filter_map(|contract| Fields::of(&contract.schema)).collect();
        let layout = Layout::find(file, format, options, &contracts, max_bytes)?;
        let columns = match &layout.header {
            Some(header) => columns::from_header(header, &contracts)?,
            None if options.header_row.is_some() => columns::for_list(&contracts)?,
            None => Vec::new(),
        };
        let mut table = Self { layout, columns, max_bytes, total: 0 };
        let mut rows = table.rows(file)?;
        let mut first_width = None;
        let mut last = None;
        while let Some(row) = rows.next()? {
            table.check_shape(&row, *first_width.get_or_insert(row.cells.len()))?;
            for column in &mut table.columns {
                column.observe(row.line, &row.cells[column.index], options)?;
            }
            table.total += 1;
            last = Some(row);
        }
        if let Some(row) = last.filter(|row| table.total > 1 && is_row_of_totals(row)) {
            return Err(line_error(
                row.line,
                "it looks like a row of totals",
                "delete it, or move it up if it is an input",
            ));
        }
        for column in &mut table.columns {
            column.finish_observing(options)?;
        }
        Ok(table)
    }

    /// Refuses a row with too many or too few cells, since its cells may then be in the wrong columns. Also refuses a
    /// value in a column that has no name, and a repeat of the header.
    fn check_shape(&self, row: &Record, first_width: usize) -> Result<()> {
        let header = self.layout.header.as_ref();
        let width = row.cells.len();
        let expected = header.map_or(1, |header| header.cells.len());
        let needed = self.columns.last().map_or(0, |column| column.index + 1);
        let is_named = |index| self.columns.binary_search_by_key(&index, |column| column.index).is_ok();
        let unnamed = (0..width).find(|index| !is_named(*index) && !row.cells[*index].trim().is_empty());
        // Rows may be wider than the header, if all are as wide as the first and the extra cells are empty.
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
                delimiter_name(self.delimiter())
            );
            return Err(line_error(row.line, &cause, &remedy));
        }
        if let Some(index) = unnamed {
            let cause = format!("column {} holds {}, but has no name", index + 1, quote(&row.cells[index]));
            return Err(line_error(row.line, &cause, "name the column, or name the header's line with --header-row"));
        }
        if header.is_some_and(|header| header.filled_cells().eq(row.filled_cells())) && self.columns.len() > 1 {
            return Err(line_error(row.line, "it repeats the header", "delete the line"));
        }
        Ok(())
    }

    /// Starts a pass over the rows below the header.
    pub fn rows(&self, file: &StoredFile) -> Result<RecordReader> {
        let read_from =
            |line| RecordReader::new(file.read()?, self.delimiter(), self.layout.quotes, line, self.max_bytes);
        let Some(header) = &self.layout.header else {
            return read_from(1 + usize::from(layout::declared_delimiter(file)?.is_some()));
        };
        let mut rows = read_from(header.line)?;
        rows.next()?;
        rows.skips_spaces = header.cells.len() > 1 && header.cells[1..].iter().all(|name| name.starts_with(' '));
        Ok(rows)
    }

    pub fn item(&self, row: Record) -> Item {
        let content = match self.read_row(&row) {
            Ok(input) => Content::Json(input.to_string().into_bytes()),
            Err(why) => Content::Invalid(why),
        };
        let cells = self.columns.iter().map(|column| (column.name.clone(), row.cell(column.index).into())).collect();
        Item { line: row.line, content, cells: Some(cells) }
    }

    /// Converts a row to an input, or says which cell does not fit its type.
    fn read_row(&self, row: &Record) -> Result<Value, String> {
        let mut object = Map::new();
        for column in &self.columns {
            let value = column.read(row.cell(column.index))?;
            let Some(field) = &column.field else { return Ok(value.unwrap_or_default()) };
            if let Some(value) = value {
                object.insert(field.clone(), value);
            }
        }
        Ok(Value::Object(object))
    }

    pub fn delimiter(&self) -> u8 {
        self.layout.delimiter
    }

    pub fn column_names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Returns a note that tells the user which line was taken for the header, and so is not run.
    pub fn describe_header(&self) -> Option<String> {
        let header = self.layout.header.as_ref()?;
        let title = if self.layout.has_title { " What stands above it is left out." } else { "" };
        Some(format!("Line {} names the columns: {}.{title}", header.line, clip(&self.column_names().join(", "), 200)))
    }
}

fn is_row_of_totals(row: &Record) -> bool {
    let mut cells = row.filled_cells().peekable();
    let label = cells.next().unwrap_or_default().trim_end_matches(':').to_lowercase();
    ["total", "totals", "grand total", "sum"].contains(&label.as_str())
        && (cells.peek().is_some() || row.cells.len() > 1)
        && cells.all(|cell| !cell.contains(char::is_alphabetic))
}
