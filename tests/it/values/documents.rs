//! Values and documents.
