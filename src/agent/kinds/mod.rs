//! The kinds of agent. Each turns its part of the manifest, or a Rust function, into the handlers that the host runs.

pub(super) mod exec;
#[cfg(feature = "model")]
pub(super) mod model;
pub(super) mod rust;
#[cfg(feature = "cli")]
pub(super) mod worker;
