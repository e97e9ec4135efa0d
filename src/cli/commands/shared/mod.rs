//! The arguments and the code that several commands use.

pub(super) mod file_argument;
pub(super) mod filter;
pub(super) mod follow;
pub(super) mod json_argument;
pub(super) mod run_options;
pub(super) mod templates;
pub(super) mod waits;
