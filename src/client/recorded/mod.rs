//! The handoffs that runs have recorded. `walk` reads the runs.

mod walk;

pub(crate) use walk::Recorded;
