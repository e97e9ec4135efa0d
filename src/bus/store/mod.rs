//! What Muster keeps on the broker. Each file is one store, with its record type and a handle such as `bus.index()`.

pub(super) mod alarms;
pub(super) mod blobs;
pub(super) mod checkpoints;
pub(super) mod dead_letters;
pub(super) mod index;
pub(super) mod log;
pub(super) mod mail;
mod rate_limit;
mod results;
mod sessions;
mod waits;
pub(super) mod working_set;
