//! Gives a cell the type that the contract gives its column.

use serde_json::Value;

use super::records::refusal;
use super::{date, number};
use crate::cli::commands::batch::options::{DateOrder, Decimal, Options};
use crate::contract::FieldType;
use crate::error::{Error, Result};
use crate::json::{self, exact_number, quote};

pub(super) struct Column {
    /// Among the cells of a row, from 0.
    pub place: usize,
    /// As the header has it.
    pub name: String,
    /// Its key in the input. `None` if the cell is the whole input.
    pub field: Option<String>,
    /// `None` if no contract speaks of it.
    pub kind: Option<FieldType>,
    /// How it writes numbers and dates, once an option or a cell has shown that.
    pub decimal: Option<Decimal>,
    pub order: Option<DateOrder>,
    /// The refusal for its first cell that reads in two ways. It holds unless another cell shows the way.
    pub doubt: Option<Error>,
    /// The same for a date with dots, which as a rule has the day first even beside American dates.
    pub dotted_doubt: Option<Error>,
    /// Whether a date without dots has shown the order. One with dots says nothing of the others.
    pub is_order_shown: bool,
}

impl Column {
    pub fn new(place: usize, name: &str) -> Self {
        let (name, field) = (name.to_owned(), Some(name.to_owned()));
        Self {
            place,
            name,
            field,
            kind: None,
            decimal: None,
            order: None,
            doubt: None,
            dotted_doubt: None,
            is_order_shown: false,
        }
    }

    /// Learns from a cell how the column writes numbers or dates.
    pub fn survey(&mut self, line: usize, cell: &str, options: &Options) -> Result<()> {
        match &self.kind {
            Some(kind) if kind.words.iter().any(|word| word == cell.trim()) => Ok(()),
            Some(kind) if kind.date && options.date_order.is_none() => self.survey_date(line, cell.trim()),
            Some(kind) if !kind.text && (kind.integer || kind.fraction) => {
                self.survey_number(line, cell.trim(), kind.fraction, options)
            }
            _ => Ok(()),
        }
    }

    /// Called once all cells have been surveyed.
    pub fn settle(&mut self, options: &Options) -> Result<()> {
        self.decimal = options.decimal.or(self.decimal);
        self.order = options.date_order.or(self.order);
        if let Some(doubt) = self.dotted_doubt.take().filter(|_| self.order != Some(DateOrder::Dmy)) {
            return Err(doubt);
        }
        let is_date = self.kind.as_ref().is_some_and(|kind| kind.date);
        let is_known = if is_date { self.is_order_shown } else { self.decimal.is_some() };
        self.doubt.take().filter(|_| !is_known).map_or(Ok(()), Err)
    }

    fn survey_number(&mut self, line: usize, cell: &str, takes_fractions: bool, options: &Options) -> Result<()> {
        const REMEDY: &str = "add --decimal comma if one and a half is written 1,5, or --decimal point if it is 1.5";
        let [point, comma] = [Decimal::Point, Decimal::Comma].map(|mark| number::literal(cell, mark));
        if !takes_fractions && point.iter().chain(&comma).any(|literal| number::is_abridged(literal)) {
            let remedy = "format the column as text or as a number with no decimals, and export it again";
            return Err(self.refusal(
                line,
                cell,
                "may be an integer whose last digits a spreadsheet has dropped",
                remedy,
            ));
        }
        match (point, comma) {
            _ if options.decimal.is_some() => {}
            (Some(_), None) => self.decimal = Some(Decimal::Point),
            (None, Some(_)) => return Err(self.refusal(line, cell, "is a number only with a decimal comma", REMEDY)),
            (Some(point), Some(comma)) if point != comma && self.doubt.is_none() => {
                self.doubt = Some(self.refusal(line, cell, &format!("may be {point} or {comma}"), REMEDY));
            }
            _ => {}
        }
        Ok(())
    }

    fn survey_date(&mut self, line: usize, cell: &str) -> Result<()> {
        const REMEDY: &str = "add --date-order dmy if the day comes first, or --date-order mdy if the month does";
        let order = match [DateOrder::Dmy, DateOrder::Mdy].map(|order| date::iso(cell, order)) {
            [Some(_), None] => DateOrder::Dmy,
            [None, Some(_)] => DateOrder::Mdy,
            [Some(a), Some(b)] if a != b => {
                let doubt = self.refusal(line, cell, &format!("may be {a} or {b}"), REMEDY);
                let first = if cell.contains('.') { &mut self.dotted_doubt } else { &mut self.doubt };
                first.get_or_insert(doubt);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.is_order_shown |= !cell.contains('.');
        if *self.order.get_or_insert(order) != order {
            return Err(self.refusal(line, cell, "has day and month in another order than a date above it", REMEDY));
        }
        Ok(())
    }

    fn refusal(&self, line: usize, cell: &str, cause: &str, remedy: &str) -> Error {
        refusal(line, &self.about(cell, cause), remedy)
    }

    fn about(&self, cell: &str, cause: &str) -> String {
        format!("{} in the column {} {cause}", quote(cell), quote(&self.name))
    }

    /// The cell's value, `None` if its field is to be left out, or why it does not fit.
    pub fn read(&self, cell: &str) -> Result<Option<Value>, String> {
        let Some(kind) = &self.kind else { return Ok(Some(cell.into())) };
        let is_text = kind.text && !kind.date;
        let word = if is_text { cell } else { cell.trim() };
        Ok(Some(match word {
            "" if kind.optional => return Ok(None),
            "" if kind.null => Value::Null,
            _ if is_text || kind.words.iter().any(|listed| listed == cell) => cell.into(),
            _ => match self.typed(kind, word).map_err(|why| self.about(cell, &why))? {
                Some(value) => value,
                // The contract's own check says which strings it takes.
                None if kind.text || !kind.words.is_empty() => word.into(),
                None => return Err(self.about(cell, &format!("is not {}", expected(kind)))),
            },
        }))
    }

    fn typed(&self, kind: &FieldType, word: &str) -> Result<Option<Value>, String> {
        let lowercase = word.to_lowercase();
        let mut alike = kind.words.iter().filter(|listed| listed.to_lowercase() == lowercase);
        if let (Some(listed), None) = (alike.next(), alike.next()) {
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
            && let Some(literal) = if kind.fraction { Some(literal) } else { number::whole(&literal) }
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

fn expected(kind: &FieldType) -> String {
    let kinds = [
        (kind.fraction, "a number"),
        (kind.integer && !kind.fraction, "an integer"),
        (kind.boolean, "true or false"),
        (kind.json, "an array or object in JSON"),
        (kind.null, "empty"),
    ];
    kinds.into_iter().filter_map(|(is_allowed, words)| is_allowed.then_some(words)).collect::<Vec<_>>().join(" or ")
}
