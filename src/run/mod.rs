//! The logic of a run: a state machine with no I/O, no clock and no randomness. Start reading at [`Run`].
//!
//! | Module | Holds |
//! |---|---|
//! | `event` | [`Event`]: what the run log stores |
//! | `effect` | [`Effect`]: what the leader should be doing for the run |
//! | `state` | [`Run`], and how each event changes it |
//! | `decide` | [`Run::decide`]: which events follow from an [`Input`], such as a result |
//! | `team` | the state, the decisions and the prompt that only a team's run has |
//! | `conversation` | what the log says about the conversations of models |
//! | `handoffs` | the payloads that a run has handed over under a contract, each once |
//! | `replay` | the recording of a task, and how the result of its replay differs from it |
//! | `schedule` | which times of a schedule start a run |
//! | `view` | what is read from a run, above all its [`Report`] |
//!
//! # Adding a kind of step
//!
//! Every step is a [`Step`](crate::spec::Step), whose keys select its behaviour. The name in its `agent` decides
//! whether its task goes to an agent, starts a nested run or calls a team's model. A step without one has a pause in
//! place of a task (`decide/pause.rs`), and a new way to wait should be a new kind of pause. A handler's operations and
//! the undo are steps too, which the run gains as it goes (`state/operations.rs`). A new key touches these places:
//!
//! 1. **Definition.** Add the key to `Step` in `spec/workflow.rs`, and its checks to `spec/workflow_check.rs`. Skip
//!    the key when it is unset, or an older leader will refuse runs that do not even use it.
//! 2. **Events.** In `event/mod.rs`, add an [`Event`] for each new fact that must survive a crash, and list its
//!    payloads in [`Event::payloads`] and [`Event::state_payloads`].
//! 3. **State.** Apply those events in `state/apply.rs`. What a step must remember goes into `Unit` or `Phase`, in
//!    `state/step.rs`.
//! 4. **Decision.** Emit the events from `decide/begin.rs` if the step starts differently, or from `decide/result.rs`
//!    if its result is treated differently. `decide/parking.rs` must know whatever the step waits for. A time goes
//!    into both `Run::next_alarm`, which wakes the owner of an active run, and `Run::timers`, which is stored for a
//!    parked one.
//! 5. **Effect.** If the step needs a new kind of I/O, add an [`Effect`] in `effect.rs`, and an [`Input`] in
//!    `decide/input.rs` for what comes back.
//! 6. **The leader.** Carry out that effect in `leader/effects/`.
//! 7. **Report.** Give the step its status in `view/build.rs`. A new field of the report goes in `view/report.rs`.
//!
//! A key that only chooses among existing events, as `when` does, needs just 1 and 4. Add every key to the random
//! workflows of `tests/generate.rs`, so that the simulation tests its recovery.

#[cfg(feature = "cli")]
pub(crate) mod conversation;
mod decide;
mod effect;
mod event;
#[cfg(feature = "cli")]
pub(crate) mod handoffs;
pub(crate) mod replay;
#[cfg(feature = "cli")]
pub(crate) mod schedule;
mod state;
mod team;
#[cfg(test)]
mod tests;
pub(crate) mod view;

pub(crate) use decide::Env;
pub(crate) use decide::input::{Fleet, Input, KeyInput, Offline, Standing};
pub(crate) use decide::parking::UnservedTask;
pub(crate) use decide::pause::check_against;
pub(crate) use decide::request::{dry_run, request_digest};
pub(crate) use effect::{Dispatch, Effect};
pub(crate) use event::{Event, Parent, ParkedFor, Start, WaitKind};
pub(crate) use state::Run;
pub(crate) use state::attempt::Attempt;
pub(crate) use state::footprint::BASE_FOOTPRINT;
pub(crate) use state::keys::TicketUse;
pub(crate) use state::undo::Undone;
pub(crate) use state::waits::OpenWait;
pub(crate) use view::logs::LogSource;
pub(crate) use view::report::TaskReport;
pub use view::report::{
    Decision, Interrupted, Report, RunError, RunStatus, StartReport, StepReport, StepResult, Suspended, TaskLog,
    Waiting,
};
