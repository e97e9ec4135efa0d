//! Prints a batch's rows and progress, and counts them for its exit code.

use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::run::Row;
use crate::cli::output::{Exit, counted, note, one_line, try_print_line};
use crate::run::RunStatus;

pub(super) struct RowPrinter {
    bar: ProgressBar,
    quiet: bool,
    /// Whether the results go to a file too, so that a terminal need not show them.
    has_file: bool,
    /// The number of rows that have each status.
    counts: IndexMap<String, usize>,
}

impl RowPrinter {
    pub fn new(total: Option<usize>, quiet: bool, has_file: bool) -> Self {
        let (bar, template) = match total {
            _ if quiet => (ProgressBar::hidden(), ""),
            Some(total) => (ProgressBar::new(total as u64), "{wide_bar} {pos}/{len} lines, {eta} left"),
            None => (ProgressBar::new_spinner(), "{spinner} {pos} lines"),
        };
        Self {
            bar: bar
                .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())),
            quiet,
            has_file,
            counts: Default::default(),
        }
    }

    /// Prints and counts a row. Returns false if standard output has been closed.
    pub fn print(&mut self, row: &Row) -> bool {
        let status = &row.status;
        *self.counts.entry(status.to_owned()).or_default() += 1;
        self.bar.inc(1);
        if let Some(error) = &row.error {
            self.bar.suspend(|| note(format_args!("line {}: {status}: {}", row.line, one_line(error, 300))));
        }
        if !console::Term::stdout().is_term() {
            return try_print_line(&row.json);
        }
        if self.has_file {
            return true;
        }
        self.bar.suspend(|| try_print_line(&row.json))
    }

    /// Prints the counts, and returns the exit code of the worst status. An invalid or unknown line counts as failed.
    pub fn finish(self) -> Exit {
        self.bar.finish_and_clear();
        if !self.quiet {
            let counts: String = self.counts.iter().map(|(status, count)| format!(", {count} {status}")).collect();
            note(format_args!("{}{counts}", counted(self.counts.values().sum(), "line")));
        }
        let exit =
            |status: &String| serde_json::from_value::<RunStatus>(json!(status)).map_or(Exit::Failed, Exit::from);
        let seen = |worst: &Exit| self.counts.keys().any(|status| exit(status) == *worst);
        [Exit::Failed, Exit::Unfinished, Exit::Partial].into_iter().find(seen).unwrap_or(Exit::Success)
    }
}
