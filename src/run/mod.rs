//! The logic of a run: no I/O, no clock, no randomness.
//!
//! [`Run::apply`] folds one event into the state, live and in replay alike. [`Run::decide`] turns inputs into
//! events. [`Run::effects`] says what should be happening outside, given the state. Every prefix of a log is a
//! state that `decide` can go on from, so there is no separate recovery path.

mod begin;
mod context;
mod decide;
mod event;
mod finish;
mod footprint;
mod judge;
mod lenient;
mod parking;
mod report;
mod request;
mod reuse;
mod sharing;
mod state;
mod step;
mod task;
mod team;
#[cfg(test)]
mod tests;
mod versions;
mod waits;

pub(crate) use decide::{Env, Fleet, Input, Offline};
pub(crate) use event::{Event, Parent, ParkedFor, Start, WaitKind};
pub(crate) use footprint::BASE as BASE_FOOTPRINT;
pub(crate) use parking::Untaken;
pub(crate) use report::TaskReport;
pub use report::{Decision, Report, RunError, RunStatus, StartReport, StepReport, StepResult, Waiting};
pub(crate) use request::{rehearse, request_digest};
pub(crate) use state::{Attempt, Run};
pub(crate) use task::{Dispatch, Effect};
pub(crate) use waits::OpenWait;
