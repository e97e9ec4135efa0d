//! The parts of a large run, one page at a time.
