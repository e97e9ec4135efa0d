//! How a command reaches a running system, or starts a local one.
//!
//! A command does its work inside [`Connection::with`]. `launch` turns the manifest into the programs that
//! `crate::local` supervises, and `idle` lets a command wait for the work that it has caused. `fingerprint`
//! tells which programs an edit concerns, and `sources` finds their code for it.

mod connection;
mod fingerprint;
mod idle;
mod launch;
mod sources;

pub(super) use self::connection::{Connection, will_be_transient};
pub(super) use self::idle::{finish_pending_work, wait_until_idle};
pub(super) use self::launch::{ProjectReader, replica_program};
