//! Lays out the columns and cells of a table of results. Text is escaped so that no spreadsheet runs it as a formula.

use std::collections::HashSet;
use std::io::{self, Write};

use csv::{QuoteStyle, Terminator, Writer, WriterBuilder};
use indexmap::IndexSet;
use serde_json::Value;

/// The limit on the total length of the keys that become columns. An object that would exceed it is written to a single
/// column, as JSON.
const MAX_KEY_BYTES: usize = 4096;
const TRAILING_COLUMNS: [&str; 5] = ["confidence", "caveats", "error", "line", "run_id"];

/// The layout of a table of results. Every row is first passed to `add_columns_for`. Then `write_header` starts the
/// table, and `cells` gives the cells of each row.
pub(super) struct Sheet {
    delimiter: u8,
    has_decimal_comma: bool,
    inputs: ColumnGroup,
    outputs: ColumnGroup,
}

/// The columns for the inputs, or those for the outputs. There is one for each key of the objects, and one more if some
/// value must be written whole.
#[derive(Default)]
struct ColumnGroup {
    keys: IndexSet<String>,
    key_bytes: usize,
    has_whole_column: bool,
}

impl Sheet {
    /// `columns` are those of the input, if it is a table.
    pub fn new(delimiter: u8, has_decimal_comma: bool, columns: Vec<String>) -> Self {
        let inputs = ColumnGroup { keys: columns.into_iter().collect(), ..ColumnGroup::default() };
        Self { delimiter, has_decimal_comma, inputs, outputs: ColumnGroup::default() }
    }

    /// Adds the columns that a row needs. It must be called for every row before the header is written.
    pub fn add_columns_for(&mut self, input: &Value, row: &Value) {
        self.inputs.add_columns_for(input);
        self.outputs.add_columns_for(&row["output"]);
    }

    /// Writes the header, and returns the writer for the rows.
    pub fn write_header<W: Write>(&mut self, mut out: W) -> io::Result<Writer<W>> {
        self.outputs.has_whole_column |= self.outputs.keys.is_empty();
        // Without a byte order mark, Excel does not read UTF-8.
        out.write_all("\u{feff}".as_bytes())?;
        // A spreadsheet may cut at commas and semicolons alike, which would start a new cell inside unquoted text.
        let quotes = if self.delimiter == b'\t' { QuoteStyle::Necessary } else { QuoteStyle::NonNumeric };
        let mut writer = WriterBuilder::new()
            .delimiter(self.delimiter)
            .terminator(Terminator::CRLF)
            .quote_style(quotes)
            .from_writer(out);
        writer.write_record(self.header().iter().map(|name| escape_formula(name)))?;
        Ok(writer)
    }

    fn header(&self) -> Vec<String> {
        let taken: HashSet<_> = self.inputs.keys.iter().map(|key| key.to_lowercase()).collect();
        // Muster's own columns get a prefix, as often as it takes, if the input has a column of the same name.
        let make_distinct = |mut names: Vec<String>, prefix: &str| {
            while names.iter().any(|name| taken.contains(&name.to_lowercase())) {
                names.iter_mut().for_each(|name| name.insert_str(0, prefix));
            }
            names
        };
        let mut results = vec!["status".to_owned()];
        results.extend(self.outputs.keys.iter().map(|key| format!("output.{key}")));
        if self.outputs.has_whole_column {
            results.push("output".to_owned());
        }
        results.extend(TRAILING_COLUMNS.map(str::to_owned));
        let whole_input = if self.inputs.has_whole_column { vec!["input".to_owned()] } else { Vec::new() };
        self.inputs
            .keys
            .iter()
            .cloned()
            .chain(make_distinct(whole_input, "whole."))
            .chain(make_distinct(results, "result."))
            .collect()
    }

    pub fn cells(&self, input: &Value, row: &Value) -> Vec<String> {
        let mut cells: Vec<_> = self.inputs.values(input).map(|value| self.cell(value)).collect();
        cells.push(self.cell(&row["status"]));
        cells.extend(self.outputs.values(&row["output"]).map(|value| self.cell(value)));
        cells.extend(TRAILING_COLUMNS.map(|key| match &row[key] {
            Value::Array(caveats) => {
                escape_formula(&caveats.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n"))
            }
            value => self.cell(value),
        }));
        cells
    }

    fn cell(&self, value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::String(text) => escape_formula(text),
            Value::Number(number) if self.has_decimal_comma => number.to_string().replace('.', ","),
            value => value.to_string(),
        }
    }
}

impl ColumnGroup {
    fn add_columns_for(&mut self, value: &Value) {
        let keys = value.as_object().into_iter().flat_map(|object| object.keys());
        let new: Vec<_> = keys.filter(|key| !self.keys.contains(*key)).collect();
        let key_bytes = self.key_bytes + new.iter().map(|key| key.len()).sum::<usize>();
        if key_bytes <= MAX_KEY_BYTES {
            self.key_bytes = key_bytes;
            self.keys.extend(new.into_iter().cloned());
        }
        self.has_whole_column |= !value.is_null() && !self.fits(value);
    }

    /// Whether the value is an object that is not empty, and has a column for each of its keys.
    fn fits(&self, value: &Value) -> bool {
        value.as_object().is_some_and(|object| !object.is_empty() && object.keys().all(|key| self.keys.contains(key)))
    }

    /// Returns what goes in each column of the group, with null for an empty cell.
    fn values<'a>(&'a self, value: &'a Value) -> impl Iterator<Item = &'a Value> {
        let (object, whole) = if self.fits(value) { (value, &Value::Null) } else { (&Value::Null, value) };
        self.keys.iter().map(move |key| &object[key]).chain(self.has_whole_column.then_some(whole))
    }
}

/// Puts an apostrophe before text that a spreadsheet would take for a formula. A negative number is left as it is.
fn escape_formula(text: &str) -> String {
    let is_digits = |digits: &str| {
        digits.split(['.', ',']).all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let is_formula = text.starts_with(['\t', '\r'])
        || text
            .trim_start_matches(|c: char| c.is_whitespace() || c.is_control())
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula && !text.strip_prefix('-').is_some_and(is_digits) { format!("'{text}") } else { text.to_owned() }
}
