//! The columns and cells of a table of results, written so that a spreadsheet shows them and obeys none.

use std::collections::HashSet;
use std::io::{self, Write};

use csv::{QuoteStyle, Terminator, Writer, WriterBuilder};
use indexmap::IndexSet;
use serde_json::Value;

/// Objects whose keys are longer than this, all together, stay in one column as JSON.
const MAX_KEY_BYTES: usize = 4096;
const AFTER_OUTPUT: [&str; 5] = ["confidence", "caveats", "error", "line", "run_id"];

pub(super) struct Sheet {
    delimiter: u8,
    has_decimal_comma: bool,
    inputs: Spread,
    outputs: Spread,
}

/// The columns over which the inputs or the outputs are spread: one for each key, and one for any other value.
#[derive(Default)]
struct Spread {
    keys: IndexSet<String>,
    key_bytes: usize,
    has_whole: bool,
}

impl Sheet {
    /// `columns` are those of the input, if it is a table.
    pub fn new(delimiter: u8, has_decimal_comma: bool, columns: Vec<String>) -> Self {
        let inputs = Spread { keys: columns.into_iter().collect(), ..Spread::default() };
        Self { delimiter, has_decimal_comma, inputs, outputs: Spread::default() }
    }

    /// To be called for every row before the first is written.
    pub fn survey(&mut self, input: &Value, row: &Value) {
        self.inputs.survey(input);
        self.outputs.survey(&row["output"]);
    }

    /// Writes the header.
    pub fn start<W: Write>(&mut self, mut out: W) -> io::Result<Writer<W>> {
        self.outputs.has_whole |= self.outputs.keys.is_empty();
        // Without a byte order mark, Excel does not read UTF-8.
        out.write_all("\u{feff}".as_bytes())?;
        // A spreadsheet may cut at commas and semicolons alike, which would start a new cell inside unquoted text.
        let quotes = if self.delimiter == b'\t' { QuoteStyle::Necessary } else { QuoteStyle::NonNumeric };
        let mut writer = WriterBuilder::new()
            .delimiter(self.delimiter)
            .terminator(Terminator::CRLF)
            .quote_style(quotes)
            .from_writer(out);
        writer.write_record(self.header().iter().map(|name| as_text(name)))?;
        Ok(writer)
    }

    fn header(&self) -> Vec<String> {
        let taken: HashSet<_> = self.inputs.keys.iter().map(|key| key.to_lowercase()).collect();
        let apart = |mut names: Vec<String>, prefix: &str| {
            while names.iter().any(|name| taken.contains(&name.to_lowercase())) {
                names.iter_mut().for_each(|name| name.insert_str(0, prefix));
            }
            names
        };
        let mut results = vec!["status".to_owned()];
        results.extend(self.outputs.keys.iter().map(|key| format!("output.{key}")));
        results.extend(self.outputs.has_whole.then(|| "output".to_owned()));
        results.extend(AFTER_OUTPUT.map(str::to_owned));
        let whole_input = Vec::from_iter(self.inputs.has_whole.then(|| "input".to_owned()));
        self.inputs.keys.iter().cloned().chain(apart(whole_input, "whole.")).chain(apart(results, "result.")).collect()
    }

    pub fn cells(&self, input: &Value, row: &Value) -> Vec<String> {
        let mut cells: Vec<_> = self.inputs.spread(input).map(|value| self.cell(value)).collect();
        cells.push(self.cell(&row["status"]));
        cells.extend(self.outputs.spread(&row["output"]).map(|value| self.cell(value)));
        cells.extend(AFTER_OUTPUT.map(|key| match &row[key] {
            Value::Array(caveats) => as_text(&caveats.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n")),
            value => self.cell(value),
        }));
        cells
    }

    fn cell(&self, value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::String(text) => as_text(text),
            Value::Number(number) if self.has_decimal_comma => number.to_string().replace('.', ","),
            value => value.to_string(),
        }
    }
}

impl Spread {
    fn survey(&mut self, value: &Value) {
        let keys = value.as_object().into_iter().flat_map(|object| object.keys());
        let new: Vec<_> = keys.filter(|key| !self.keys.contains(*key)).collect();
        let key_bytes = self.key_bytes + new.iter().map(|key| key.len()).sum::<usize>();
        if key_bytes <= MAX_KEY_BYTES {
            self.key_bytes = key_bytes;
            self.keys.extend(new.into_iter().cloned());
        }
        self.has_whole |= !value.is_null() && !self.fits(value);
    }

    fn fits(&self, value: &Value) -> bool {
        value.as_object().is_some_and(|object| !object.is_empty() && object.keys().all(|key| self.keys.contains(key)))
    }

    fn spread<'a>(&'a self, value: &'a Value) -> impl Iterator<Item = &'a Value> {
        let (object, whole) = if self.fits(value) { (value, &Value::Null) } else { (&Value::Null, value) };
        self.keys.iter().map(move |key| &object[key]).chain(self.has_whole.then_some(whole))
    }
}

/// Puts an apostrophe before text that a spreadsheet would take for a formula. A negative number is none.
fn as_text(text: &str) -> String {
    let is_digits = |digits: &str| {
        digits.split(['.', ',']).all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
    };
    let is_formula = text.starts_with(['\t', '\r'])
        || text
            .trim_start_matches(|c: char| c.is_whitespace() || c.is_control())
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula && !text.strip_prefix('-').is_some_and(is_digits) { format!("'{text}") } else { text.to_owned() }
}
