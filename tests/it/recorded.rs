//! `muster contracts diff --recorded`.
