//! The layer that talks to NATS, on which the stores and inboxes are built.
//!
//! - `connect` opens the connection and tracks its state, and `health` collects the problems that a process reports.
//! - `stream_kind` lists the streams, and `subjects` builds the subjects and the names of streams and consumers.
//! - `server` knows the JetStream domain, and which versions of the server need workarounds.
//! - `provision` creates the streams, with the limits of `sizes`, and `lanes` creates the consumers.
//! - `account` reads what the broker's account allows, and `refusal` explains a set-up that the broker refuses.
//! - `streams` reads and writes messages and signed records, and `retry` repeats a call through an outage.
//! - `walk` goes through all the old messages of a stream.
//! - `permissions` lists what each identity may do. A new subject or JetStream request must be added there too.

mod account;
pub(super) mod connect;
pub(super) mod health;
mod lanes;
#[cfg(feature = "cli")]
pub(super) mod permissions;
mod provision;
mod refusal;
pub(super) mod retry;
pub(super) mod server;
mod sizes;
pub(super) mod stream_kind;
pub(super) mod streams;
pub(super) mod subjects;
#[cfg(feature = "cli")]
pub(super) mod walk;
