//! `muster replay`: gives an agent's recorded inputs to a candidate, and compares the results.
//!
//! | File | Does |
//! |---|---|
//! | `plan` | finds the recorded tasks, and an interrupted replay to go on with |
//! | `drive` | replays them, a few at a time, and keeps the replay's record up to date |
//! | `case`, `compare` | replays one, and compares its result |
//! | `stop` | finds the runs that an interrupted replay has left going |
//! | `report` | the types that are stored and shown, and the totals |
//! | `read` | reads replays back, for the page |
//!
//! The client holds no state that matters. The run of each case has an id that follows from the replay and the recorded
//! task, so a client that comes back joins the runs that it began.

mod case;
mod compare;
mod drive;
mod plan;
mod read;
mod report;
mod stop;

pub(crate) use drive::Replayed;
pub(crate) use plan::{ReplayOptions, ReplayPlan};
pub(crate) use read::CaseDetail;
pub(crate) use report::{Case, Figures, Finding, ReplayReport};
