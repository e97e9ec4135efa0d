//! Figures about the whole system.
