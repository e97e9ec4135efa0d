//! The payloads that a run has handed over.
