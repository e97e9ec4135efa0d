//! What is read from a run, as opposed to decided about it.
//!
//! `report` has the types that users see, and `build` fills them from the state, so a new field of the report touches
//! both. `later_release` lets a reader replay a log that it does not fully understand. `remaining` finds the agents
//! that a run still needs, `suspended` what it sleeps or waits for, and `versions` finds the agent versions behind its
//! results. `logs` lists the tasks that may have logs. `outline` gives a large run in parts, with the times that a
//! reader has noted in `history`.

mod build;
#[cfg(feature = "cli")]
pub(super) mod history;
mod later_release;
pub(super) mod logs;
#[cfg(feature = "cli")]
pub(crate) mod outline;
mod remaining;
pub(super) mod report;
mod suspended;
pub(super) mod versions;
