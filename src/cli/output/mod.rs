//! What commands print.
//!
//! Commands print only through this module, which escapes control characters, so that text from an agent cannot send
//! commands to the user's terminal. Results go to standard output. Progress, advice and errors go to standard error.
//!
//! `print` writes lines, JSON and tables, with the helpers in `format`. `describe` puts reports into words, and
//! `progress` shows a run while it goes on, and `bar` many of them. `error` and `exit` deal with the end of a command.

mod bar;
pub(super) mod describe;
mod error;
mod exit;
mod format;
mod print;
mod progress;

pub(super) use self::bar::progress_bar;
pub(super) use self::error::print_error;
pub(super) use self::exit::{EXIT_CODES, Exit};
pub(super) use self::format::{counted, indented, one_line, shell_quoted, value_as_text};
pub(super) use self::print::{note, print_json, print_line, print_table, try_print_line};
pub(super) use self::progress::Progress;
