//! What the author of a Rust agent sees. Everything public here is covered by the compatibility promise.
//!
//! `builder` has `Agent`, which serves a handler. A handler takes a `Task`, which is defined in `task` and gets more
//! methods in `messages` and `model`. It returns a `Reply` or a `Failure`, both from `reply`. `testing` runs a handler
//! without a broker.
//!
//! `Task` is a thin wrapper around the host's `Job`, so put logic that other kinds of agent also need into `Job`. A new
//! public type must be exported by `agent/mod.rs` and by `lib.rs`.

pub(super) mod builder;
mod messages;
#[cfg(feature = "model")]
pub(super) mod model;
pub(super) mod reply;
pub(super) mod task;
pub mod testing;
