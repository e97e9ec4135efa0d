//! Signing what this process sends, and checking what it receives.

pub(super) mod batch_sign;
pub(super) mod frames;
pub(super) mod keys;
