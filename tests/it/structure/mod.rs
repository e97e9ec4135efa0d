//! The shape of the repository: which module may use which, and that the docs' links lead somewhere.

mod docs;
mod layers;
mod source;
