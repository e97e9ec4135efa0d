//! Values and models.
