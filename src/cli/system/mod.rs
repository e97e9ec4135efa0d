//! How a command reaches a running system, or starts a local one.

pub(super) mod connection;
pub(super) mod launch;
