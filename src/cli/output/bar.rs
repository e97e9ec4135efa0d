//! The bar that shows how much of many things is done.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar on standard error, if that is a terminal. It is cleared when it is dropped.
pub(crate) fn progress_bar(is_quiet: bool, total: usize, what: &str) -> ProgressBar {
    if is_quiet {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left");
    ProgressBar::new(total as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(what.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
