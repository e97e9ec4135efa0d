//! The `muster` command, and the `main` functions of Muster's three programs.
//!
//! From the top down, each of these uses only those below it:
//!
//! - `programs` has the `main` functions.
//! - `dispatch` calls the function of the command that was given.
//! - `args` defines the command line.
//! - `commands` implements the commands. Its `mod.rs` says how to add one.
//! - `system` connects a command to a running system, or starts a local one.
//! - `globals` holds the options that every command has.
//! - `output` prints results, progress and errors, and defines the exit codes.

mod args;
mod commands;
mod dispatch;
mod globals;
mod output;
pub mod programs;
mod system;
