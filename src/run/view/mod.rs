//! Read-only views of a run: the report that users see, and the context that templates and agents are given.

mod context;
mod later_release;
pub(super) mod report;
pub(super) mod versions;
