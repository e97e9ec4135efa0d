//! The broker itself: the connection, the names and set-up of its streams, and plain reads and writes on them.

pub(super) mod connect;
pub(super) mod health;
#[cfg(feature = "cli")]
pub(super) mod permissions;
mod provision;
pub(super) mod retry;
pub(super) mod streams;
pub(super) mod subjects;
