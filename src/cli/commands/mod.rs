//! The commands of `muster`: one module for each command, or for each group of related commands. `shared` has the
//! arguments and the code that several of them use.
//!
//! To add a command:
//!
//! 1. Add a module here, with a type for the arguments that derives `clap::Args` (or `Subcommand`), and a function that
//!    takes `&Globals` and the arguments, and returns `Result<Exit>`. `agents.rs` is a short example.
//! 2. In that function, reach the system with `Connection::with`, and print through `cli::output`. If `globals.json` is
//!    set, print one object with `print_json`.
//! 3. Add a variant to `Command` in `cli/args.rs`, and an arm to `execute` in `cli/dispatch.rs`.
//! 4. Describe the command in `docs/reference/cli.md`.
//!
//! A doc comment on a type that derives a trait of clap becomes text in `--help`. Use `//` for other comments there.

pub(super) mod agents;
pub(super) mod batch;
mod bulk;
mod cancel;
pub(super) mod check;
pub(super) mod contracts;
pub(super) mod demo;
pub(super) mod deploy;
pub(super) mod dev;
pub(super) mod editing;
pub(super) mod escalations;
pub(super) mod forget;
pub(super) mod init;
pub(super) mod keys;
pub(super) mod logs;
pub(super) mod mail;
pub(super) mod replay;
pub(super) mod run;
pub(super) mod runs;
pub(super) mod schedules;
pub(super) mod serve;
mod shared;
mod signal;
pub(super) mod start;
