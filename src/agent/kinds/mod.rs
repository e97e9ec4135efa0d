//! The kinds of agent. Each turns its part of the manifest, or a Rust function, into the `Handlers` that the host runs.
//!
//! | Module | Key in the manifest | A task is done by |
//! |---|---|---|
//! | `rust` | `binary` | a function in the author's own program |
//! | `exec` | `exec` | a new process |
//! | `worker` | `worker` | a long-lived process |
//! | `model` | `model` | a conversation with a language model |
//!
//! `hosted` chooses among the last three for the program `muster-agent`.
//!
//! A new kind of agent takes:
//!
//! 1. Here: a module that builds a `Handler`, and an arm in `hosted::serve_hosted`. `exec` is the simplest example.
//!    The host already takes care of leases, contracts, timeouts and results. Build any HTTP client with `outgoing`.
//! 2. In `spec`: a variant of `Kind`, and an arm in `version.rs` that says what goes into the agent's digest.
//! 3. In `manifest`: the kind's keys in `agents.rs`, with the rule that selects the kind and the check for keys of
//!    other kinds. If its values may contain `${VARIABLES}`, `variables.rs` must find them.
//! 4. In `cli`: an arm in `system/launch.rs`, which checks before a start that the agent can run.
//! 5. In the docs: its keys, in docs/reference/manifest.md.

#[cfg(feature = "cli")]
mod exec;
#[cfg(feature = "cli")]
pub(super) mod hosted;
#[cfg(feature = "model")]
pub(super) mod model;
pub(super) mod rust;
#[cfg(feature = "cli")]
mod worker;
