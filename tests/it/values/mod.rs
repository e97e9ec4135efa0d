//! A value arrives as it was sent or is refused with its path, and a failure keeps its cause.

mod arbitrary;
mod contracts;
mod documents;
mod errors;
mod failures;
mod models;
mod round_trips;
mod templates;
mod versions;
