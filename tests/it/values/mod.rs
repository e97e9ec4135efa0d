//! A value arrives as it was sent or is refused with its path, and a failure keeps its cause.

mod contracts;
mod documents;
mod models;
mod templates;
