//! The jobs that every leader does in the background, apart from any one run. Each file is one job.

mod alarms;
pub(super) mod provision;
mod retention;
mod wait_index;
