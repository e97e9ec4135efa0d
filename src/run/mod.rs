//! The logic of a run: no I/O, no clock, no randomness.
//!
//! [`Run::apply`] folds one event into the state, live and in replay alike. [`Run::decide`] turns inputs into
//! events. [`Run::effects`] says what should be happening outside, given the state. Every prefix of a log is a
//! state that `decide` can go on from, so there is no separate recovery path.

mod decide;
mod event;
mod state;
mod team;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use decide::parking::UnservedTask;
pub(crate) use decide::request::{dry_run, request_digest};
pub(crate) use decide::{Env, Fleet, Input, Offline};
pub(crate) use event::{Event, Parent, ParkedFor, Start, WaitKind};
pub(crate) use state::footprint::BASE as BASE_FOOTPRINT;
pub(crate) use state::task::{Dispatch, Effect};
pub(crate) use state::waits::OpenWait;
pub(crate) use state::{Attempt, Run};
pub(crate) use view::report::TaskReport;
pub use view::report::{Decision, Report, RunError, RunStatus, StartReport, StepReport, StepResult, Waiting};
