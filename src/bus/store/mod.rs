//! What Muster keeps on the broker. Each file is one store, with its record type and a handle such as `bus.index()`.
//! Three have types with state in place of a handle: `log` is the run log, `text` has what tasks stream, and
//! `working_set` loads payloads from `blobs` within the memory budget.
//!
//! # Adding a store
//!
//! `notes.rs` is the smallest store to copy. If writers compete for a record, copy the conditional write of
//! `rate_limit.rs`. A new store needs:
//!
//! 1. **A file and a handle.** Define the record, a handle that borrows the [`Bus`](super::Bus), and the method of
//!    `Bus` that returns it. Read and write through `bus.streams()`, which signs records, and opens them only if an
//!    allowed writer has signed them. List the handle in the comment of `Bus`, and export from `bus/mod.rs` the types
//!    that callers name.
//! 2. **A stream.** Use one that keeps messages in the way you need, or add a variant to `StreamKind` and to its `ALL`,
//!    in `nats/stream_kind.rs`, where `Inbox` must stay last. In both cases, the first token of the store's subjects
//!    must be in `subject_prefixes`. A leader does not add subjects to a stream that exists already, so on a running
//!    system a new first token needs a new stream.
//! 3. **Subjects.** Build them in `nats/subjects.rs`, and wrap every id in a `Token`. If a record belongs to a run, put
//!    the id of the root run straight after the prefix, so that one filter finds all of that run's records.
//! 4. **Provisioning.** Give a new stream its configuration in `Provisioning::config`, in `nats/provision.rs`. Until an
//!    upgraded leader has started, the stream is missing: `Waits::count` shows how a reader allows for that.
//! 5. **Permissions.** In `nats/permissions.rs`, let each writer publish on the subjects, and each reader make its
//!    requests on the stream. The leader and the operator may read every stream that is not excluded there.
//! 6. **Retention.** Add records that expire with their run to the list in `erase.rs`, which `muster forget` uses
//!    too, and keep them in a stream that `old_messages.rs` reads. Other records stay until the store deletes them, or
//!    the stream's own limits do.
//! 7. **Documentation.** Add the subjects and the record's format to `docs/reference/protocol.md`.

pub(super) mod alarms;
pub(super) mod blobs;
pub(super) mod checkpoints;
pub(super) mod dead_letters;
#[cfg(feature = "cli")]
pub(super) mod ended_logs;
pub(super) mod erase;
pub(super) mod index;
pub(super) mod key_queues;
pub(super) mod log;
mod logical_clock;
pub(super) mod mail;
pub(super) mod memories;
mod notes;
#[cfg(feature = "cli")]
pub(super) mod old_messages;
#[cfg(feature = "cli")]
pub(super) mod old_requests;
pub(super) mod postings;
mod rate_limit;
pub(super) mod receipts;
#[cfg(feature = "cli")]
mod replays;
mod results;
#[cfg(feature = "cli")]
mod schedules;
pub(super) mod sessions;
pub(super) mod task_logs;
pub(super) mod text;
mod waits;
pub(super) mod working_set;
