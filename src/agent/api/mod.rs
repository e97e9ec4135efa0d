//! What the author of a Rust agent sees. Everything public here is covered by the compatibility promise.

pub(super) mod builder;
mod messages;
#[cfg(feature = "model")]
pub(super) mod model;
pub(super) mod reply;
pub(super) mod task;
pub mod testing;
