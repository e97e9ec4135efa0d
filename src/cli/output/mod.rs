//! Everything that commands print goes through here, so that no agent's text can steer a terminal.

pub(super) mod describe;
pub(super) mod follow;
mod progress;

use std::fmt::Display;
use std::io::Write;

use console::{Alignment, Style, measure_text_width, pad_str};
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};
use crate::run::RunStatus;
use crate::text::{clip, printable};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    Unfinished = 3,
    Partial = 4,
    Interrupted = 130,
}

impl From<RunStatus> for Exit {
    fn from(status: RunStatus) -> Self {
        match status {
            RunStatus::Complete => Self::Success,
            RunStatus::Partial => Self::Partial,
            RunStatus::Failed | RunStatus::Cancelled => Self::Failed,
            RunStatus::Pending | RunStatus::Running | RunStatus::Waiting => Self::Unfinished,
        }
    }
}

/// A line of results. Returns false if the reader has gone, as `head` does.
pub(super) fn out(text: impl Display) -> bool {
    writeln!(std::io::stdout(), "{}", printable(&text.to_string())).is_ok()
}

/// A line of progress or advice.
pub(super) fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&text.to_string()));
}

/// An object of results, under the version of the JSON that commands print.
pub(super) fn out_json(fields: &impl Serialize) {
    let mut object = json!({"schema_version": "1.0.0"});
    if let (Some(object), Value::Object(fields)) = (object.as_object_mut(), json!(fields)) {
        object.extend(fields);
    }
    out(format_args!("{object:#}"));
}

/// A string as it is, anything else as JSON.
pub(super) fn readable(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("{value:#}"), str::to_owned)
}

/// Text that must keep to one line and a width.
pub(super) fn one_line(text: &str, width: usize) -> String {
    printable(&clip(text, width).replace(['\n', '\t'], " "))
}

pub(super) fn counted(count: usize, what: &str) -> String {
    format!("{count} {what}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn indented(text: &str, by: usize) -> String {
    text.lines().map(|line| format!("{:by$}{line}", "")).collect::<Vec<_>>().join("\n")
}

/// An id as a word of a shell command.
pub(super) fn quoted(word: &str) -> String {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/@".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub(super) fn status_style(status: &str) -> Style {
    match status {
        "complete" | "serving" => Style::new().green(),
        "failed" | "dead" | "cancelled" => Style::new().red(),
        "partial" | "waiting" | "draining" => Style::new().yellow(),
        _ => Style::new(),
    }
}

pub(super) fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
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
    rows.iter().for_each(|row| print(row.clone().map(|cell| status_style(&cell).apply_to(&cell).to_string())));
}

/// Prints an error with its place and its remedy, and picks the exit code.
pub(super) fn report(error: &Error) -> Exit {
    let label = |word: &str, style: Style| style.for_stderr().bold().apply_to(word.to_owned());
    let mut text = format!("{} {}\n", label("error:", Style::new().red()), printable(error.message()));
    // Spelling out a control character would move the span, so such a file gets no excerpt.
    if let Some(excerpt) = error.excerpt().filter(|excerpt| printable(&excerpt.text) == excerpt.text) {
        let first_line =
            excerpt.text.get(excerpt.span.clone()).and_then(|text| text.lines().next()).map_or(0, str::len);
        let diagnostic = MietteDiagnostic::new("").with_label(LabeledSpan::underline((excerpt.span.start, first_line)));
        let located = miette::Report::new(diagnostic).with_source_code(excerpt.text.clone());
        let theme = if console::colors_enabled_stderr() {
            GraphicalTheme::unicode()
        } else {
            GraphicalTheme::unicode_nocolor()
        };
        let mut rendered = String::new();
        if GraphicalReportHandler::new_themed(theme).render_report(&mut rendered, located.as_ref()).is_ok() {
            text.extend(rendered.lines().skip_while(|line| !line.contains('╭')).map(|line| format!("{line}\n")));
        }
    }
    if let Some(remedy) = error.remedy() {
        text += &format!("{} {}\n", label("help:", Style::new().cyan()), printable(remedy));
    }
    let _ = std::io::stderr().write_all(text.as_bytes());
    if error.kind() == ErrorKind::Usage { Exit::Usage } else { Exit::Failed }
}
