//! Writes results to standard output, and notes to standard error.

use std::fmt::Display;
use std::io::Write;

use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;
use serde_json::{Value, json};

use super::format::{one_line, status_style};
use crate::text::printable;

/// Prints a line of results. A closed standard output is ignored.
pub(crate) fn print_line(text: impl Display) {
    try_print_line(text);
}

/// Prints a line of results. Returns false if the write fails, as it does once a reader such as `head` has exited.
pub(crate) fn try_print_line(text: impl Display) -> bool {
    writeln!(std::io::stdout(), "{}", printable(&text.to_string())).is_ok()
}

/// Prints a line of progress or advice to standard error.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&text.to_string()));
}

/// Prints the fields of an object as JSON, with a `schema_version` field added.
pub(crate) fn print_json(fields: &impl Serialize) {
    let mut object = json!({"schema_version": "1.0.0"});
    if let (Some(object), Value::Object(fields)) = (object.as_object_mut(), json!(fields)) {
        object.extend(fields);
    }
    print_line(format_args!("{object:#}"));
}

/// Prints rows in aligned columns. A cell that holds a status gets the color of that status.
pub(crate) fn print_table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| one_line(&cell, 200))).collect();
    let width = |column: usize| {
        rows.iter().map(|row| measure_text_width(&row[column])).fold(headings[column].len(), usize::max)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let print = |cells: [String; N]| {
        let padded: Vec<_> =
            cells.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None)).collect();
        let _ = writeln!(std::io::stdout(), "{}", padded.join("  ").trim_end());
    };
    print(headings.map(|heading| console::style(heading).bold().to_string()));
    for row in rows {
        print(row.map(|cell| status_style(&cell).apply_to(&cell).to_string()));
    }
}
