//! Values and contracts.
