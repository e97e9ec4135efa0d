//! Converts the cells of a column to the type that the contract gives that column.

use serde_json::Value;

use super::records::line_error;
use super::{date, number};
use crate::cli::commands::batch::options::{DateOrder, Decimal, Options};
use crate::contract::FieldType;
use crate::error::{Error, Result};
use crate::json::{self, exact_number, quote};

/// One named column of a table. In the first pass, `observe` sees each cell and learns how the column writes numbers
/// and dates, and `finish_observing` refuses the file if that is still ambiguous. In the second pass, `read` converts
/// each cell.
pub(super) struct Column {
    /// The column's position in a row, from 0.
    pub index: usize,
    /// The name in the header.
    pub name: String,
    /// The column's key in the input. `None` if the cell is the whole input.
    pub field: Option<String>,
    /// `None` if no contract describes the column. Its cells are then strings.
    pub kind: Option<FieldType>,
    /// The decimal mark, once an option or a cell has shown it.
    pub decimal: Option<Decimal>,
    /// The order of day and month, once an option or a cell has shown it.
    pub order: Option<DateOrder>,
    /// The error for the first cell that can be read in two ways. It is raised unless another cell shows which way is
    /// right.
    pub ambiguity: Option<Error>,
    /// The same for a date with dots. Such a date usually has the day first, even beside American dates, so only a
    /// column that has the day first clears this error.
    pub dotted_ambiguity: Option<Error>,
    /// Whether a date without dots has shown the order. A date with dots says nothing about dates without them.
    pub is_order_known: bool,
}

impl Column {
    pub fn new(index: usize, name: &str) -> Self {
        Self {
            index,
            name: name.to_owned(),
            field: Some(name.to_owned()),
            kind: None,
            decimal: None,
            order: None,
            ambiguity: None,
            dotted_ambiguity: None,
            is_order_known: false,
        }
    }

    /// Learns from a cell how the column writes numbers or dates.
    pub fn observe(&mut self, line: usize, cell: &str, options: &Options) -> Result<()> {
        match &self.kind {
            Some(kind) if kind.words.iter().any(|word| word == cell.trim()) => Ok(()),
            Some(kind) if kind.date && options.date_order.is_none() => self.observe_date(line, cell.trim()),
            Some(kind) if !kind.text && (kind.integer || kind.fraction) => {
                self.observe_number(line, cell.trim(), kind.fraction, options)
            }
            _ => Ok(()),
        }
    }

    /// Fixes how the column is read, after all its cells have been observed. Fails if a cell is still ambiguous.
    pub fn finish_observing(&mut self, options: &Options) -> Result<()> {
        self.decimal = options.decimal.or(self.decimal);
        self.order = options.date_order.or(self.order);
        if let Some(ambiguity) = self.dotted_ambiguity.take().filter(|_| self.order != Some(DateOrder::Dmy)) {
            return Err(ambiguity);
        }
        let is_date = self.kind.as_ref().is_some_and(|kind| kind.date);
        let is_known = if is_date { self.is_order_known } else { self.decimal.is_some() };
        match self.ambiguity.take() {
            Some(error) if !is_known => Err(error),
            _ => Ok(()),
        }
    }

    fn observe_number(&mut self, line: usize, cell: &str, takes_fractions: bool, options: &Options) -> Result<()> {
        const REMEDY: &str = "add --decimal comma if one and a half is written 1,5, or --decimal point if it is 1.5";
        let [point, comma] = [Decimal::Point, Decimal::Comma].map(|mark| number::literal(cell, mark));
        if !takes_fractions && point.iter().chain(&comma).any(|literal| number::has_dropped_digits(literal)) {
            let remedy = "format the column as text or as a number with no decimals, and export it again";
            return Err(self.cell_error(
                line,
                cell,
                "may be an integer whose last digits a spreadsheet has dropped",
                remedy,
            ));
        }
        match (point, comma) {
            _ if options.decimal.is_some() => {}
            (Some(_), None) => self.decimal = Some(Decimal::Point),
            (None, Some(_)) => {
                return Err(self.cell_error(line, cell, "is a number only with a decimal comma", REMEDY));
            }
            (Some(point), Some(comma)) if point != comma && self.ambiguity.is_none() => {
                self.ambiguity = Some(self.cell_error(line, cell, &format!("may be {point} or {comma}"), REMEDY));
            }
            _ => {}
        }
        Ok(())
    }

    fn observe_date(&mut self, line: usize, cell: &str) -> Result<()> {
        const REMEDY: &str = "add --date-order dmy if the day comes first, or --date-order mdy if the month does";
        let order = match [DateOrder::Dmy, DateOrder::Mdy].map(|order| date::iso(cell, order)) {
            [Some(_), None] => DateOrder::Dmy,
            [None, Some(_)] => DateOrder::Mdy,
            [Some(a), Some(b)] if a != b => {
                let ambiguity = self.cell_error(line, cell, &format!("may be {a} or {b}"), REMEDY);
                let first = if cell.contains('.') { &mut self.dotted_ambiguity } else { &mut self.ambiguity };
                first.get_or_insert(ambiguity);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.is_order_known |= !cell.contains('.');
        if *self.order.get_or_insert(order) != order {
            return Err(self.cell_error(line, cell, "has day and month in another order than a date above it", REMEDY));
        }
        Ok(())
    }

    fn cell_error(&self, line: usize, cell: &str, cause: &str, remedy: &str) -> Error {
        line_error(line, &self.describe_cell(cell, cause), remedy)
    }

    fn describe_cell(&self, cell: &str, cause: &str) -> String {
        format!("{} in the column {} {cause}", quote(cell), quote(&self.name))
    }

    /// Returns the cell's value, or `None` if its field is to be left out of the input. The error says why the cell
    /// does not fit.
    pub fn read(&self, cell: &str) -> Result<Option<Value>, String> {
        let Some(kind) = &self.kind else { return Ok(Some(cell.into())) };
        let is_text = kind.text && !kind.date;
        let word = if is_text { cell } else { cell.trim() };
        Ok(Some(match word {
            "" if kind.optional => return Ok(None),
            "" if kind.null => Value::Null,
            _ if is_text || kind.words.iter().any(|listed| listed == cell) => cell.into(),
            _ => match self.convert(kind, word).map_err(|why| self.describe_cell(cell, &why))? {
                Some(value) => value,
                // The cell is passed on as a string, and the check against the contract decides whether it is allowed.
                None if kind.text || !kind.words.is_empty() => word.into(),
                None => return Err(self.describe_cell(cell, &format!("is not {}", describe_type(kind)))),
            },
        }))
    }

    /// Tries each type that the column allows, apart from free text. Returns `None` if the word is none of them.
    fn convert(&self, kind: &FieldType, word: &str) -> Result<Option<Value>, String> {
        let lowercase = word.to_lowercase();
        let mut matching = kind.words.iter().filter(|listed| listed.to_lowercase() == lowercase);
        if let (Some(listed), None) = (matching.next(), matching.next()) {
            return Ok(Some(listed.as_str().into()));
        }
        if kind.date {
            return Ok(date::iso(word, self.order.unwrap_or(DateOrder::Dmy)).map(Value::from));
        }
        if kind.json && word.starts_with(['[', '{']) {
            return json::parse(word).map(Some).map_err(|error| format!("cannot be read as JSON: {error}"));
        }
        if (kind.integer || kind.fraction)
            && let Some(literal) = number::literal(word, self.decimal.unwrap_or(Decimal::Point))
            && let Some(literal) = if kind.fraction { Some(literal) } else { number::as_integer(&literal) }
            && let Some(number) = exact_number(&literal)
        {
            return number
                .map(|number| Some(number.into()))
                .map_err(|_| "does not fit 64 bits without rounding".to_owned());
        }
        Ok(match lowercase.as_str() {
            "true" | "t" | "yes" | "y" | "1" if kind.boolean => Some(true.into()),
            "false" | "f" | "no" | "n" | "0" if kind.boolean => Some(false.into()),
            "null" if kind.null => Some(Value::Null),
            _ => None,
        })
    }
}

fn describe_type(kind: &FieldType) -> String {
    let kinds = [
        (kind.fraction, "a number"),
        (kind.integer && !kind.fraction, "an integer"),
        (kind.boolean, "true or false"),
        (kind.json, "an array or object in JSON"),
        (kind.null, "empty"),
    ];
    kinds.into_iter().filter_map(|(is_allowed, words)| is_allowed.then_some(words)).collect::<Vec<_>>().join(" or ")
}
