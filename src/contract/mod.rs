//! Contracts: JSON Schemas with a name and a version, migrations between versions, and compatibility. Nothing here does
//! I/O; `manifest` reads the files.
//!
//! - `schema` compiles a schema, checks a value against it and explains a mismatch. `defaults` fills in its defaults,
//!   and `fields` gives the types of its fields.
//! - `catalog` holds all the contracts and migrations of a system, and `reference` has the names for sets of versions.
//! - `accepted` checks an input against the versions that its consumer accepts, and migrates it.
//! - `migration` reads, runs and lints migration files.
//! - `diff` compares two schemas, or a schema and a Rust type. `trial` holds payloads against another version.

mod accepted;
mod catalog;
mod defaults;
pub(crate) mod diff;
#[cfg(feature = "cli")]
mod fields;
mod migration;
mod reference;
mod schema;
#[cfg(feature = "cli")]
mod trial;

pub(crate) use accepted::AcceptedVersions;
pub(crate) use catalog::{Catalog, Contract, Migration};
#[cfg(feature = "cli")]
pub(crate) use fields::{FieldType, Fields};
pub(crate) use migration::DeclarativeMigration;
pub(crate) use reference::{Lane, Reference};
pub(crate) use schema::Schema;
#[cfg(feature = "cli")]
pub(crate) use trial::Trial;
