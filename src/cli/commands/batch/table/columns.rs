//! Matches a header with the fields of a contract.

use std::collections::HashSet;

use super::cell::Column;
use super::records::{Record, line_error};
use crate::contract::Fields;
use crate::error::{Error, Result};
use crate::json::quote;
use crate::text::clip;

/// Whether a cell names a field, ignoring case, spaces, `_` and `-`. So `Order ID` names the field `order_id`.
pub(super) fn is_name_of(cell: &str, field: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| !c.is_whitespace() && !"_-".contains(*c)).flat_map(char::to_lowercase)
    }
    letters(cell).eq(letters(field))
}

/// Counts the fields that a row names.
pub(super) fn named_fields(row: &Record, fields: &Fields) -> usize {
    fields.names().iter().filter(|field| row.filled_cells().any(|cell| is_name_of(cell, field))).count()
}

/// Returns the columns that have a name, typed by the first contract that fits the header. `contracts` has the newest
/// first. If none fits, the error is the one for the newest.
pub(super) fn from_header(header: &Record, contracts: &[Fields]) -> Result<Vec<Column>> {
    let names: Vec<&str> = header.filled_cells().collect();
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().find(|name| !seen.insert(**name)) {
        let remedy = "rename one of them, or name the header's line with --header-row";
        return Err(line_error(header.line, &format!("two columns are named {}", quote(name)), remedy));
    }
    let mut attempts = contracts.iter().map(|fields| match_contract(header, &names, fields));
    match attempts.next() {
        None => Ok(named_columns(header).collect()),
        Some(Ok(columns)) => Ok(columns),
        Some(Err(error)) => attempts.find_map(Result::ok).ok_or(error),
    }
}

/// Returns the only column of a list that has no header.
pub(super) fn for_list(contracts: &[Fields]) -> Result<Vec<Column>> {
    if !contracts.is_empty() && contracts.iter().all(Fields::takes_object) {
        return Err(Error::usage("the target takes an object, so the columns need names")
            .help("add a line of column names, and leave out --header-row 0"));
    }
    let whole = contracts.iter().find(|fields| !fields.takes_object()).map(Fields::whole);
    Ok(vec![Column { field: None, kind: whole, ..Column::new(0, "input") }])
}

fn named_columns(header: &Record) -> impl Iterator<Item = Column> {
    let names = header.cells.iter().map(|name| name.trim()).enumerate();
    names.filter(|(_, name)| !name.is_empty()).map(|(index, name)| Column::new(index, name))
}

fn match_contract(header: &Record, names: &[&str], fields: &Fields) -> Result<Vec<Column>> {
    let mut columns: Vec<_> = named_columns(header).collect();
    if !fields.takes_object() {
        let [column] = &mut columns[..] else {
            let cause = format!("it has {} columns, but the target takes one value, not an object", names.len());
            return Err(line_error(
                header.line,
                &cause,
                "keep one column, or name a --delimiter that its cells do not hold",
            ));
        };
        column.field = None;
        column.kind = Some(fields.whole());
        return Ok(columns);
    }
    let declared = fields.names();
    let mut taken = HashSet::new();
    for column in &mut columns {
        // An inexact name counts only if it matches a single field, and no other column has that field's exact name.
        let mut matching = declared.iter().filter(|field| !names.contains(field) && is_name_of(&column.name, field));
        let field = match (matching.next(), matching.next()) {
            (Some(field), None) if !declared.contains(column.name.as_str()) => (*field).to_owned(),
            _ => column.name.clone(),
        };
        if !taken.insert(field.clone()) {
            return Err(line_error(
                header.line,
                &format!("two columns name the field `{field}`"),
                "rename one of them",
            ));
        }
        column.kind = fields.field(&field);
        column.field = Some(field);
    }
    let cause = match fields.required().into_iter().find(|field| !taken.contains(*field)) {
        Some(field) => format!("no column is named `{field}`, which the target requires"),
        None if !declared.is_empty()
            && columns.iter().all(|column| column.kind.is_none())
            && fields.required().is_empty() =>
        {
            format!("no column is named after a field of the target, such as `{}`", declared[0])
        }
        None => return Ok(columns),
    };
    let cause = format!("{cause}; the columns are {}", clip(&names.join(", "), 200));
    Err(line_error(header.line, &cause, "add or rename the column, or name the --header-row or the --delimiter"))
}
