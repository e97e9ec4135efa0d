//! What the author of a Rust agent sees. Everything public here is covered by the compatibility promise.
//!
//! `builder` has `Agent`, which serves a handler. A handler takes a `Task`, which is defined in `task` and gets more
//! methods in `workflow`, `messages` and `model`. Those of `workflow` give the futures of `operation`. A handler
//! returns a `Reply` or a `Failure`, both from `reply`. `testing` runs it without a broker, and `answers` then ends its
//! operations.
//!
//! `Task` is a thin wrapper around the host's `Job`, so put logic that other kinds of agent also need into `Job`. A new
//! public type must be exported by `agent/mod.rs` and by `lib.rs`.

mod answers;
pub(super) mod builder;
mod messages;
#[cfg(feature = "model")]
pub(super) mod model;
pub mod operation;
pub(super) mod reply;
pub(super) mod task;
pub mod testing;
mod workflow;
