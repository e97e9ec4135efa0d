//! Signing what this process sends, and checking what it receives.
//!
//! `keys` holds the keys and verifies signatures, `batch_sign` lets several messages share one signature, and `frames`
//! builds and checks frames with both. To *seal* bytes is to sign them for one subject, and to *open* a message is to
//! verify and decode it. The signed format itself is in `protocol/seal.rs`.

pub(super) mod batch_sign;
pub(super) mod frames;
pub(super) mod keys;
