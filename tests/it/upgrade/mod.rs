//! What release 26de4f1 stored still opens, and what was written against it still compiles.
//!
//! `make test-upgrade` runs that release's programs beside today's; see `tests/upgrade`.

mod old_leader;
mod rust_api;
mod store;
