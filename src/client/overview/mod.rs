//! Figures about the whole system, which a server shows on its page.
//!
//! `queues` lists the queues of keys. `activity` reads the stored results, and `figures` adds them up.

pub(crate) mod activity;
mod figures;
pub(crate) mod queues;
