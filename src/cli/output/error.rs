//! Prints the error with which a command has failed.

use std::io::Write;

use console::Style;
use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic};

use super::exit::Exit;
use crate::error::{Error, ErrorKind};
use crate::text::printable;

/// Prints an error with its excerpt and its remedy, and returns the exit code for it.
pub(crate) fn print_error(error: &Error) -> Exit {
    let label = |word: &str, style: Style| style.for_stderr().bold().apply_to(word.to_owned());
    let mut text = format!("{} {}\n", label("error:", Style::new().red()), printable(error.message()));
    if let Some(excerpt) = render_excerpt(error) {
        text += &excerpt;
    }
    if let Some(remedy) = error.remedy() {
        text += &format!("{} {}\n", label("help:", Style::new().cyan()), printable(remedy));
    }
    let _ = std::io::stderr().write_all(text.as_bytes());
    if error.kind() == ErrorKind::Usage { Exit::Usage } else { Exit::Failed }
}

/// Draws the lines of the file that the error is about, with the faulty part underlined.
fn render_excerpt(error: &Error) -> Option<String> {
    // Escaping a control character would move the text under the underline, so a file that has one gets no excerpt.
    let excerpt = error.excerpt().filter(|excerpt| printable(&excerpt.text) == excerpt.text)?;
    let underline_length =
        excerpt.text.get(excerpt.span.clone()).and_then(|text| text.lines().next()).map_or(0, str::len);
    let diagnostic =
        MietteDiagnostic::new("").with_label(LabeledSpan::underline((excerpt.span.start, underline_length)));
    let located = miette::Report::new(diagnostic).with_source_code(excerpt.text.clone());
    let theme =
        if console::colors_enabled_stderr() { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
    let mut rendered = String::new();
    GraphicalReportHandler::new_themed(theme).render_report(&mut rendered, located.as_ref()).ok()?;
    // The lines above the box hold the diagnostic's message, which is empty.
    Some(rendered.lines().skip_while(|line| !line.contains('╭')).map(|line| format!("{line}\n")).collect())
}
