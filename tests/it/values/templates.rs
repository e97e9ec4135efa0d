//! Values and templates.
