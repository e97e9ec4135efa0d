//! Loads a project from disk: `muster.toml`, its contracts and its keys. The result is a [`Project`], which holds the
//! checked definitions of [`crate::spec`].
//!
//! # From TOML to a checked definition
//!
//! 1. `project` finds the manifest, and `contracts` loads the `contracts/` folder beside it.
//! 2. `document` parses the TOML, and expands `${VAR}` in the few settings that every process uses.
//! 3. `deserializer` reads the TOML into the types of `tables`, `agents`, `workflows`, `teams` and `schedules`, which
//!    have one field for each key. An unknown key is refused here.
//! 4. Those types fill in the defaults and resolve the contracts, which gives a [`System`](crate::spec::System).
//! 5. `System::check` applies the remaining rules. Its error has the path of the key at fault, and `document` turns
//!    that path into a line of the file.
//!
//! An agent or a client that cannot read the whole manifest falls back on `partial`, which reads only what it needs.
//!
//! # Adding a key
//!
//! - A key of an agent, a workflow or a team is a field in `agents`, `workflows` or `teams`, and is copied there into
//!   the type of the same name in `spec`. `shared_keys` has the keys that several of these tables take.
//! - A key of a step, of `[limits]`, `[messages]` or `[notify]`, of a model or of an MCP server needs no field here,
//!   because those tables are read straight into their types in `spec`.
//! - A new kind of agent needs its key in `agents`, where `Agent::kind` chooses the kind and `Agent::check_keys`
//!   refuses the keys of other kinds. [`crate::spec`] lists the rest.
//! - If the value may hold `${VAR}`, list the key in `variables`, so that a deployment passes the variable on.
//! - Describe every key in docs/reference/manifest.md, and in a comment on its field, which editors show to users.
//!
//! # The other files
//!
//! - `env` expands `${VAR}`, `env_file` reads `.env`, and `command` prepares a command of the manifest to be run.
//! - `venv` chooses the Python virtual environment of those commands.
//! - `schema` derives the JSON Schema for editors from the types that are parsed.
//! - `scheduled_input` builds the input of a schedule's run.
//! - `identities` reads and creates keys, and `rotation` replaces them.
//! - `lockfile` and `migration_lint` check the contract files for `muster check`.
//! - `files` and `untyped` have small helpers for the rest.

mod agents;
pub(crate) mod command;
mod contracts;
mod deserializer;
mod document;
pub(crate) mod env;
#[cfg(feature = "cli")]
pub(crate) mod env_file;
mod files;
pub(crate) mod identities;
#[cfg(feature = "cli")]
mod lockfile;
#[cfg(feature = "cli")]
mod migration_lint;
mod partial;
mod project;
#[cfg(feature = "cli")]
mod rotation;
#[cfg(feature = "cli")]
mod scheduled_input;
#[cfg(feature = "cli")]
mod schedules;
#[cfg(feature = "cli")]
mod schema;
mod shared_keys;
mod tables;
mod teams;
#[cfg(test)]
mod tests;
mod untyped;
mod variables;
mod venv;
mod workflows;

pub(crate) use contracts::{read_json, read_schema};
pub(crate) use files::{display_path, read_text, write_atomically};
#[cfg(test)]
pub(crate) use project::from_text;
pub(crate) use project::{Project, Reader};
#[cfg(feature = "cli")]
pub(crate) use schema::json_schema;
pub(crate) use variables::Variables;
