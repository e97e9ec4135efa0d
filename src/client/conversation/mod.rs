//! What models were sent, and what they said.

pub(crate) mod calls;
mod checkpoints;
