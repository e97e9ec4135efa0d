//! The handoffs that runs have recorded. `walk` reads the runs. `check` holds their payloads against a new version of
//! a contract, and `evidence` adds up what it finds.

mod check;
mod evidence;
mod walk;

pub(crate) use check::RecordedCheck;
pub(crate) use evidence::{Evidence, PathRefusals};
pub(crate) use walk::Recorded;
