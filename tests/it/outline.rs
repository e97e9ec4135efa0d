//! The parts of a run that the page reads.
