//! The handoffs that runs have recorded.
